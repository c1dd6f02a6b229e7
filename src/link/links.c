/* What all links of an agent share: the credentials, and the way out. */
#include "link/internal.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "base/clock.h"
#include "base/error.h"

#define DELIVERY_POLL (2 * KEEL_MS) /* no event tells that the peer has acknowledged everything */

static void on_log_window_over(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_links *links = context;
    if (links->lines_withheld > 0)
        keel_log(KEEL_WARNING, "%ld more warnings about connections were left out", links->lines_withheld);
    links->lines_logged = 0;
    links->lines_withheld = 0;
}

/* A link outlives the expiry of its peer's certificate, but not a revocation. */
static void on_check_due(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_links *links = context;
    struct keel_link *link;
    char warning[KEEL_WHY_SIZE];
    int64_t next = keel_credentials_check(links->credentials, warning);
    if (next == KEEL_NEVER)
        return;
    keel_link_timer_set(links->check_timer, next);
    TAILQ_FOREACH (link, &links->all, in_all)
        if ((link->stage == KEEL_LINK_GREETING || link->stage == KEEL_LINK_OPEN) &&
            !keel_credentials_admit(links->credentials, link->session))
            keel_link_finish(link, KEEL_LINK_REJECTED, "its certificate is revoked");
    if (*warning && links->handlers.on_warning)
        links->handlers.on_warning(links->handlers.owner, warning);
}

int keel_links_create(struct event_base *base, const struct keel_tls_options *tls, const char *binding,
                      int64_t patience_ns, struct keel_link_handlers handlers, struct keel_links **made,
                      struct keel_error *err)
{
    struct keel_links *links = malloc(sizeof *links);
    if (!links)
        return keel_fail_nomem(err);
    *links = (struct keel_links){
        .base = base,
        .handlers = handlers,
        .patience_ns = patience_ns,
        .check_timer = evtimer_new(base, on_check_due, links),
        .log_timer = evtimer_new(base, on_log_window_over, links),
    };
    TAILQ_INIT(&links->all);
    TAILQ_INIT(&links->callers);
    keel_greeting_fill(&links->greeting, binding);
    int rc = links->check_timer && links->log_timer
                 ? keel_credentials_create(tls, binding, &links->credentials, err)
                 : keel_fail_nomem(err);
    if (rc != KEEL_OK) {
        keel_links_destroy(links, 0);
        return rc;
    }
    keel_link_timer_set(links->check_timer, 0);
    *made = links;
    return KEEL_OK;
}

static bool has_undelivered(const struct keel_link *link)
{
    int unacknowledged = 0;
    if (link->stage == KEEL_LINK_OPEN && !link->write_error)
        ioctl(link->fd, SIOCOUTQ, &unacknowledged);
    return keel_link_backlog(link) > 0 || unacknowledged > 1; /* the end of the stream counts as one */
}

static void free_links(struct keel_links *links, bool undelivered_too)
{
    for (struct keel_link *link = TAILQ_FIRST(&links->all), *next; link; link = next) {
        next = TAILQ_NEXT(link, in_all);
        if (undelivered_too || !has_undelivered(link))
            keel_link_free(link);
    }
}

static void move_event(struct event *event, struct event_base *base)
{
    bool waiting = event_pending(event, EV_READ | EV_WRITE, NULL);
    event_del(event);
    event_base_set(base, event);
    if (waiting)
        event_add(event, NULL);
}

static void move_link(struct keel_link *link, struct event_base *base)
{
    move_event(link->readable, base);
    move_event(link->writable, base);
    move_event(link->timer, base);
    link->owned = false;
    link->closing = true;
    if (link->stage == KEEL_LINK_OPEN)
        keel_stream_write(link);
}

/* On a loop of its own, so that none of the owner's events run. */
static void linger(struct keel_links *links, int64_t linger_ns)
{
    struct event_base *base = event_base_new();
    if (!base)
        return;
    struct keel_link *link;
    struct timeval turn = {.tv_usec = DELIVERY_POLL / KEEL_US};
    links->base = base;
    TAILQ_FOREACH (link, &links->all, in_all)
        move_link(link, base);
    for (int64_t start = keel_now(); !TAILQ_EMPTY(&links->all) && keel_now() - start < linger_ns;) {
        event_base_loopexit(base, &turn);
        event_base_dispatch(base);
        free_links(links, false);
    }
    free_links(links, true);
    event_base_free(base);
}

void keel_links_destroy(struct keel_links *links, int64_t linger_ns)
{
    if (!links)
        return;
    if (links->destroyed)
        *links->destroyed = true;
    keel_listeners_close(links);
    free_links(links, false);
    if (linger_ns > 0 && !TAILQ_EMPTY(&links->all))
        linger(links, linger_ns);
    free_links(links, true);
    on_log_window_over(-1, 0, links);
    if (links->check_timer)
        event_free(links->check_timer);
    if (links->log_timer)
        event_free(links->log_timer);
    keel_credentials_destroy(links->credentials);
    free(links);
}
