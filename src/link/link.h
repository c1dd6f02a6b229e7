/* Control connections between agents: frames over TLS 1.3, on a libevent loop.
 *
 * Both ends prove that they belong to the job before a frame is passed on. Whoever does not is logged and
 * sent away, and the owner never hears of that caller. The process must ignore SIGPIPE. */
#pragma once

#include <event2/event.h>
#include <sys/uio.h>

#include "base/settings.h"
#include "base/util.h"

#define KEEL_LARGEST_FRAME (256 * KEEL_MIB)

struct keel_links;
struct keel_link;

enum keel_link_end {
    KEEL_LINK_CLOSED,   /* it was open, and the peer closed or reset it */
    KEEL_LINK_REFUSED,  /* nothing listens there */
    KEEL_LINK_SILENT,   /* no answer in time, no route, no such name, or a handshake broken off */
    KEEL_LINK_REJECTED, /* one side would not accept the other's key, certificate, job or release */
};

/* Called from the event loop only, never from inside a function below. They may call any of those. */
struct keel_link_handlers {
    /* An accepted link is first heard of here. The frame is aligned as by malloc, and freed on return. */
    void (*on_frame)(void *owner, struct keel_link *link, const void *frame, size_t size);
    /* The link is freed on return. Not called after keel_link_close. */
    void (*on_end)(void *owner, struct keel_link *link, enum keel_link_end end, const char *why);
    void (*on_warning)(void *owner, const char *text); /* for the user: a certificate is about to expire */
    void *owner;
};

/* Loads and checks the credentials. `binding` names the job: both ends must give the same. A link whose
 * handshake, or whose sent data, gets no answer for `patience_ns` ends as silent. */
int keel_links_create(struct event_base *base, const struct keel_tls_options *tls, const char *binding,
                      int64_t patience_ns, struct keel_link_handlers handlers, struct keel_links **links,
                      struct keel_error *err);

/* Closes all links, once what they have queued is written or `linger_ns` is over. */
void keel_links_destroy(struct keel_links *links, int64_t linger_ns);

/* `address` is numeric, or "" for all of IPv4 and IPv6. Port 0 takes any. */
int keel_links_listen(struct keel_links *links, const char *address, int port, int *port_out,
                      struct keel_error *err);

/* `host` is a name or a numeric address; looking it up never blocks the loop. Frames may be sent at once.
 * NULL if memory is short. */
struct keel_link *keel_link_dial(struct keel_links *links, const char *host, int port);

/* Queue one frame. A link whose peer has let too much pile up ends as silent. */
void keel_link_send(struct keel_link *link, const struct iovec *parts, int count);

/* An open link still delivers what it has queued; one that is not open yet is dropped. */
void keel_link_close(struct keel_link *link);

/* Bytes queued and not yet written. */
size_t keel_link_backlog(const struct keel_link *link);

/* One word for the owner, 0 at first. */
uint64_t *keel_link_tag(struct keel_link *link);

/* The numeric addresses of the two ends, once a frame has come. IPv4 is never given as mapped IPv6. */
const char *keel_link_local_address(const struct keel_link *link);
const char *keel_link_peer_address(const struct keel_link *link);
