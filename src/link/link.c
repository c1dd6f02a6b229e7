/* One link as its owner sees it, and its events. */
#include "link/internal.h"

#include <errno.h>

#include "base/text.h"

static void on_ready(evutil_socket_t fd, short what, void *context)
{
    (void)fd;
    struct keel_link *link = context;
    if (link->stage == KEEL_LINK_LOOKING_UP)
        keel_dial_on_answer(link);
    else if (link->stage == KEEL_LINK_CONNECTING)
        keel_dial_on_connected(link);
    else if (link->stage == KEEL_LINK_SHAKING_HANDS)
        keel_stream_shake_hands(link);
    else if (what & EV_READ)
        keel_stream_receive(link);
    else if (link->stage == KEEL_LINK_OPEN)
        keel_stream_write(link);
}

static void release(struct keel_link *link)
{
    if (link->readable)
        event_free(link->readable);
    if (link->writable)
        event_free(link->writable);
    if (link->timer)
        event_free(link->timer);
    if (link->output)
        evbuffer_free(link->output);
    free(link->why);
    free(link);
}

/* It leaves the list first, as the owner may destroy all the rest. */
static void report_end(struct keel_link *link)
{
    struct keel_link_handlers handlers = link->links->handlers;
    TAILQ_REMOVE(&link->links->all, link, in_all);
    if (link->owned)
        handlers.on_end(handlers.owner, link, link->end, link->why ? link->why : "out of memory");
    release(link);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_link *link = context;
    char time[32];
    if (link->stage == KEEL_LINK_ENDED)
        report_end(link);
    else if (++link->ticks < KEEL_PATIENCE_TICKS)
        keel_link_await_tick(link);
    else if (link->stage == KEEL_LINK_CONNECTING)
        keel_dial_on_failure(link, ETIMEDOUT);
    else
        keel_link_finish(link, KEEL_LINK_SILENT, "it was silent: no handshake within %s",
                         keel_format_duration(time, link->links->patience_ns));
}

struct keel_link *keel_link_create(struct keel_links *links)
{
    struct keel_link *link = malloc(sizeof *link);
    if (!link)
        return NULL;
    *link = (struct keel_link){
        .links = links,
        .fd = -1,
        .readable = event_new(links->base, -1, 0, on_ready, link),
        .writable = event_new(links->base, -1, 0, on_ready, link),
        .timer = evtimer_new(links->base, on_timer, link),
        .output = evbuffer_new(),
    };
    if (!link->readable || !link->writable || !link->timer || !link->output) {
        release(link);
        return NULL;
    }
    TAILQ_INSERT_TAIL(&links->all, link, in_all);
    return link;
}

struct keel_link *keel_link_dial(struct keel_links *links, const char *host, int port)
{
    struct keel_dial *dial = calloc(1, sizeof *dial);
    struct keel_link *link = dial ? keel_link_create(links) : NULL;
    if (!link) {
        free(dial);
        return NULL;
    }
    link->dial = dial;
    link->owned = true;
    keel_dial_start(link, host, port);
    return link;
}

void keel_link_free(struct keel_link *link)
{
    keel_link_hang_up(link);
    TAILQ_REMOVE(&link->links->all, link, in_all);
    release(link);
}

static bool queue_frame(struct evbuffer *output, const struct iovec *parts, int count, size_t size)
{
    uint32_t header = htonl((uint32_t)size);
    bool queued = evbuffer_add(output, &header, sizeof header) == 0;
    for (int i = 0; queued && i < count; i++)
        queued = parts[i].iov_len == 0 || evbuffer_add(output, parts[i].iov_base, parts[i].iov_len) == 0;
    return queued;
}

void keel_link_send(struct keel_link *link, const struct iovec *parts, int count)
{
    if (link->stage == KEEL_LINK_ENDED || link->write_error)
        return;
    size_t size = 0, backlog = keel_link_backlog(link);
    for (int i = 0; i < count; i++)
        size += parts[i].iov_len;
    if (size > KEEL_LARGEST_FRAME)
        keel_link_finish(link, KEEL_LINK_REJECTED, "a frame of %zu bytes is too large to send", size);
    else if (backlog + size > 2 * KEEL_LARGEST_FRAME)
        keel_link_finish(link, KEEL_LINK_SILENT, "it has left %zu bytes unread", backlog);
    else if (!queue_frame(link->output, parts, count, size))
        keel_link_finish(link, KEEL_LINK_SILENT, "out of memory for a frame of %zu bytes", size);
    else if (link->stage == KEEL_LINK_OPEN && backlog == 0)
        keel_stream_write(link);
}

void keel_link_close(struct keel_link *link)
{
    link->owned = false;
    link->closing = true;
    if (link->stage == KEEL_LINK_OPEN) {
        keel_link_enter(link, KEEL_LINK_OPEN);
        keel_stream_write(link);
    } else if (link->stage != KEEL_LINK_ENDED) {
        keel_link_hang_up(link);
    }
}

size_t keel_link_backlog(const struct keel_link *link)
{
    return evbuffer_get_length(link->output);
}

uint64_t *keel_link_tag(struct keel_link *link)
{
    return &link->tag;
}

const char *keel_link_local_address(const struct keel_link *link)
{
    return link->local;
}

const char *keel_link_peer_address(const struct keel_link *link)
{
    return link->peer;
}
