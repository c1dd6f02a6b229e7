/* A link's way from stage to stage, and its end. */
#include "link/internal.h"

#include <errno.h>
#include <stdarg.h>
#include <string.h>

#include "base/clock.h"
#include "base/memfd.h"

#define LOG_WINDOW (10 * KEEL_SECOND)

enum { LINES_PER_WINDOW = 30 };

void keel_link_timer_set(struct event *timer, int64_t ns)
{
    int64_t us = (ns + KEEL_US - 1) / KEEL_US;
    struct timeval delay = {.tv_sec = us / 1000000, .tv_usec = us % 1000000};
    evtimer_add(timer, &delay);
}

void keel_links_complain(struct keel_links *links, const char *format, ...)
{
    if (links->lines_logged == LINES_PER_WINDOW) {
        links->lines_withheld++;
        return;
    }
    if (links->lines_logged++ == 0)
        keel_link_timer_set(links->log_timer, LOG_WINDOW);
    char line[KEEL_WHY_SIZE + 2 * KEEL_ADDRESS_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    keel_log(KEEL_WARNING, "%s", line);
}

void keel_caller_release(struct keel_link *link)
{
    if (!link->is_caller)
        return;
    TAILQ_REMOVE(&link->links->callers, link, in_callers);
    link->links->caller_count--;
    link->is_caller = false;
}

void keel_link_await_tick(struct keel_link *link)
{
    keel_link_timer_set(link->timer, link->links->patience_ns / KEEL_PATIENCE_TICKS);
}

/* Keeps errno. */
void keel_link_attach(struct keel_link *link, int fd)
{
    int cause = errno;
    event_callback_fn on_ready = event_get_callback(link->readable);
    event_del(link->readable);
    event_del(link->writable);
    keel_close(&link->fd);
    link->fd = fd;
    event_assign(link->readable, link->links->base, fd, EV_READ | EV_PERSIST, on_ready, link);
    event_assign(link->writable, link->links->base, fd, EV_WRITE, on_ready, link);
    errno = cause;
}

void keel_link_enter(struct keel_link *link, enum keel_link_stage stage)
{
    link->stage = stage;
    link->ticks = 0;
    if (stage == KEEL_LINK_ENDED)
        keel_link_timer_set(link->timer, 0);
    else if (stage == KEEL_LINK_OPEN && !link->closing)
        event_del(link->timer); /* from here on the kernel keeps the patience */
    else
        keel_link_await_tick(link);
}

void keel_link_hang_up(struct keel_link *link)
{
    keel_caller_release(link);
    keel_link_attach(link, -1);
    SSL_free(link->session);
    free(link->dial);
    free(link->frame);
    link->session = NULL;
    link->dial = NULL;
    link->frame = NULL;
    evbuffer_drain(link->output, evbuffer_get_length(link->output));
    keel_link_enter(link, KEEL_LINK_ENDED);
}

void keel_link_finish(struct keel_link *link, enum keel_link_end end, const char *format, ...)
{
    char why[KEEL_WHY_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why, sizeof why, format, arguments);
    va_end(arguments);
    if (link->is_caller || end == KEEL_LINK_REJECTED)
        keel_links_complain(link->links, "%s %s: %s",
                            link->is_caller ? "refused a connection from" : "no link with", link->peer, why);
    link->end = end;
    link->why = link->owned ? strdup(why) : NULL;
    keel_link_hang_up(link);
}
