/* Taking calls. Anyone may call, so callers that have not proved themselves are capped, and make way for
 * newer ones: a member needs its place for only a round trip or two. */
#include "link/internal.h"

#include <errno.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memfd.h"

#define PAUSE (10 * KEEL_MS)

enum { MOST_CALLERS = 256, CALLS_AT_ONCE = 16, TICKS_OF_GRACE = 2 };

struct keel_listener {
    struct keel_links *links;
    struct keel_listener *next;
    int fd, most_callers;
    struct event *calling, *pause;
};

/* We write nothing until a whole and acceptable hello has come. */
static bool is_mute(const struct keel_link *link)
{
    return BIO_number_written(SSL_get_wbio(link->session)) == 0;
}

static bool send_away(struct keel_link *caller)
{
    keel_link_finish(caller, KEEL_LINK_SILENT, "it had not proved itself when its place was needed");
    return true;
}

static bool send_away_laggard(struct keel_links *links)
{
    struct keel_link *oldest = TAILQ_FIRST(&links->callers);
    return oldest && oldest->ticks >= TICKS_OF_GRACE && send_away(oldest);
}

/* A flood of mute callers goes at once. A crowd of members starting together is left to finish. */
static bool make_room(struct keel_links *links)
{
    struct keel_link *caller, *oldest_mute = NULL;
    int mute = 0;
    TAILQ_FOREACH (caller, &links->callers, in_callers)
        if (is_mute(caller) && mute++ == 0)
            oldest_mute = caller;
    return mute > links->caller_count / 2 ? send_away(oldest_mute) : send_away_laggard(links);
}

static void pause_listening(struct keel_listener *listener)
{
    event_del(listener->calling);
    keel_link_timer_set(listener->pause, PAUSE);
}

static void on_pause_over(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_listener *listener = context;
    event_add(listener->calling, NULL);
}

static void take_call(struct keel_links *links, int fd, const union keel_ip_address *peer)
{
    struct keel_link *link = keel_link_create(links);
    if (!link) {
        close(fd);
        return;
    }
    link->is_caller = true;
    links->caller_count++;
    TAILQ_INSERT_TAIL(&links->callers, link, in_callers);
    keel_link_attach(link, fd);
    keel_stream_start(link, peer);
}

/* Only the first call is known to be there, so only it may cost another caller its place. */
static void on_calling(evutil_socket_t socket, short what, void *context)
{
    (void)what;
    struct keel_listener *listener = context;
    struct keel_links *links = listener->links;
    if (links->caller_count >= listener->most_callers && !make_room(links)) {
        pause_listening(listener);
        return;
    }
    for (int taken = 0; taken < CALLS_AT_ONCE && links->caller_count < listener->most_callers; taken++) {
        union keel_ip_address peer = {0};
        int fd = accept4(socket, &peer.any, &(socklen_t){sizeof peer}, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0) {
            take_call(links, fd, &peer);
            continue;
        }
        if (taken == 0 && errno != EAGAIN && errno != ECONNABORTED) {
            keel_links_complain(links, "cannot take a connection: %s%s", strerror(errno),
                                errno == EMFILE ? "; raise ulimit -n" : "");
            if (!send_away_laggard(links))
                pause_listening(listener);
        }
        return;
    }
}

static int open_socket(const union keel_ip_address *address)
{
    int on = 1, off = 0;
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->any.sa_family == AF_INET6)
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
    if (bind(fd, &address->any, keel_address_size(address)) != 0 || listen(fd, KEEL_MAX_NODES) != 0)
        keel_close(&fd);
    return fd;
}

static int open_address(const char *address, int port)
{
    struct keel_lookup found;
    if (keel_lookup_numeric(address, port, &found))
        return open_socket(&found.addresses[0]);
    errno = found.error == EAI_MEMORY ? ENOMEM : EINVAL;
    return -1;
}

/* Strangers may hold a quarter of the descriptors at most. */
static int most_callers(void)
{
    struct rlimit files = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &files);
    return (int)KEEL_LESSER(files.rlim_cur / 4, MOST_CALLERS);
}

static void close_listener(struct keel_listener *listener)
{
    if (listener->calling)
        event_free(listener->calling);
    if (listener->pause)
        event_free(listener->pause);
    close(listener->fd);
    free(listener);
}

/* Takes over fd. */
static int add_listener(struct keel_links *links, int fd, struct keel_error *err)
{
    struct keel_listener *listener = malloc(sizeof *listener);
    if (!listener) {
        close(fd);
        return keel_fail_nomem(err);
    }
    *listener = (struct keel_listener){
        .links = links,
        .next = links->listeners,
        .fd = fd,
        .most_callers = most_callers(),
        .calling = event_new(links->base, fd, EV_READ | EV_PERSIST, on_calling, listener),
        .pause = evtimer_new(links->base, on_pause_over, listener),
    };
    if (!listener->calling || !listener->pause || event_add(listener->calling, NULL) != 0) {
        close_listener(listener);
        return keel_fail_nomem(err);
    }
    links->listeners = listener;
    return KEEL_OK;
}

int keel_links_listen(struct keel_links *links, const char *address, int port, int *port_out,
                      struct keel_error *err)
{
    int fd = open_address(*address ? address : "::", port);
    if (fd < 0 && !*address && (errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL))
        fd = open_address("0.0.0.0", port);
    if (fd < 0)
        return keel_fail(err, KEEL_ESYS, "cannot listen on port %d%s%s: %s", port, *address ? " of " : "",
                         address, strerror(errno));
    union keel_ip_address bound = {0};
    getsockname(fd, &bound.any, &(socklen_t){sizeof bound});
    int rc = add_listener(links, fd, err);
    if (rc == KEEL_OK && port_out)
        *port_out = ntohs(bound.any.sa_family == AF_INET ? bound.v4.sin_port : bound.v6.sin6_port);
    return rc;
}

void keel_listeners_close(struct keel_links *links)
{
    for (struct keel_listener *listener; (listener = links->listeners);) {
        links->listeners = listener->next;
        close_listener(listener);
    }
}
