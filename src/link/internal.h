/* A link goes through its stages in order; an accepted one starts at the handshake. Whatever ends it only
 * releases its socket: the owner is told, and the link freed, from the link's timer. */
#pragma once

#include <event2/buffer.h>
#include <netinet/in.h>
#include <sys/queue.h>

#include "link/credentials.h"
#include "link/link.h"

/* Patience is counted in ticks of a timer, so a pause of this process, however long, uses up only one. */
#define KEEL_PATIENCE_TICKS 8

enum keel_link_stage {
    KEEL_LINK_LOOKING_UP,
    KEEL_LINK_CONNECTING,
    KEEL_LINK_SHAKING_HANDS,
    KEEL_LINK_GREETING,
    KEEL_LINK_OPEN,
    KEEL_LINK_ENDED,
};

union keel_ip_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

enum { KEEL_ADDRESS_SIZE = INET6_ADDRSTRLEN + 16 /* with an interface's name */ };

/* Each end's first frame. Every release starts it with `protocol`. */
struct keel_greeting {
    char protocol[32];
    unsigned char binding_digest[SHA256_DIGEST_LENGTH];
    char binding[128]; /* its start, for messages */
};

struct keel_link {
    struct keel_links *links;
    TAILQ_ENTRY(keel_link) in_all, in_callers;
    enum keel_link_stage stage;
    bool is_caller; /* it was accepted, and has not proved itself yet */
    bool owned;     /* the owner knows it and has not closed it */
    bool closing;
    uint64_t tag;

    int fd; /* while looking up, where the answer arrives */
    SSL *session;
    struct event *readable, *writable, *timer;
    int ticks;
    struct keel_dial *dial;
    char local[KEEL_ADDRESS_SIZE], peer[KEEL_ADDRESS_SIZE];

    struct evbuffer *output;
    int write_error;
    uint32_t header; /* a frame's size, in network order */
    char *frame;     /* NULL while the header is being read */
    size_t received; /* of the header or the frame */

    enum keel_link_end end;
    char *why;
};

struct keel_links {
    struct event_base *base;
    struct keel_link_handlers handlers;
    struct keel_credentials *credentials;
    struct keel_greeting greeting;
    int64_t patience_ns;
    bool *destroyed;                      /* tells a handler's caller that there is nothing to return to */
    TAILQ_HEAD(, keel_link) all, callers; /* oldest first */
    int caller_count;
    struct keel_listener *listeners;
    struct event *check_timer, *log_timer;
    int lines_logged;
    long lines_withheld;
};

/* ---- stages.c ---- */

void keel_link_timer_set(struct event *timer, int64_t ns);

/* A warning that strangers can cause, so only so many a second are written. */
void keel_links_complain(struct keel_links *links, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Take over fd, or -1, in place of the last one. */
void keel_link_attach(struct keel_link *link, int fd);

/* Begin a stage with fresh patience. */
void keel_link_enter(struct keel_link *link, enum keel_link_stage stage);

void keel_link_finish(struct keel_link *link, enum keel_link_end end, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

void keel_link_await_tick(struct keel_link *link);
void keel_link_hang_up(struct keel_link *link);
void keel_caller_release(struct keel_link *link);

/* ---- link.c ---- */

struct keel_link *keel_link_create(struct keel_links *links);
void keel_link_free(struct keel_link *link);

/* ---- stream.c ---- */

void keel_greeting_fill(struct keel_greeting *greeting, const char *binding);

/* Start TLS on the connected socket. */
void keel_stream_start(struct keel_link *link, const union keel_ip_address *peer);

/* Do what the socket allows now. Only `read` calls the owner, who may destroy everything. */
void keel_stream_shake_hands(struct keel_link *link);
void keel_stream_receive(struct keel_link *link);
void keel_stream_write(struct keel_link *link);

/* ---- dial.c ---- */

void keel_dial_start(struct keel_link *link, const char *host, int port);
void keel_dial_on_answer(struct keel_link *link);
void keel_dial_on_connected(struct keel_link *link);
void keel_dial_on_failure(struct keel_link *link, int cause);

/* ---- listen.c ---- */

void keel_listeners_close(struct keel_links *links);

/* ---- address.c ---- */

enum { KEEL_MOST_ADDRESSES = 16 };

struct keel_lookup {
    int error; /* getaddrinfo's */
    int count;
    union keel_ip_address addresses[KEEL_MOST_ADDRESSES];
};

struct keel_dial {
    struct keel_lookup found;
    int tried;
    int cause; /* the failure that tells most */
};

/* False if host is no numeric address. Never blocks. */
bool keel_lookup_numeric(const char *host, int port, struct keel_lookup *found);

/* A descriptor from which one struct keel_lookup can be read later, or -1. Close it at any time. */
int keel_lookup_start(const char *host, int port);

socklen_t keel_address_size(const union keel_ip_address *address);
void keel_address_format(const union keel_ip_address *address, char text[KEEL_ADDRESS_SIZE]);
