/* The exchange's clock, and its lines in the log. */
#include "agent/exchange_internal.h"

#include <stdarg.h>
#include <stdio.h>

#define LONGEST_TICK (250 * KEEL_MS)

void keel_exchange_note(const struct keel_exchange *exchange, const char *format, ...)
{
    const struct keel_config *config = exchange->agent->config;
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    keel_log(config->mpi.debug ? (enum keel_log_level)config->log.level : KEEL_DEBUG, "%s", text);
}

void keel_exchange_note_arrival(const struct keel_exchange *exchange, const struct keel_letter *letter,
                                size_t size, const char *way)
{
    static const char *const subjects[] = {"a fence", "Keel's fence", "a question", "an answer", "thanks"};
    keel_exchange_note(exchange, "%zu bytes of %s have come from place %d over %s, with a %s header", size,
                       subjects[letter->kind], letter->from, way, letter->native ? "native" : "portable");
}

int64_t keel_exchange_tick_ns(const struct keel_exchange *exchange)
{
    return KEEL_LESSER(exchange->agent->config->node_timeout_ns / KEEL_TICKS_TO_LOSS, LONGEST_TICK);
}

int64_t keel_exchange_timeout_ns(const struct keel_exchange *exchange, const struct keel_exchange_call *call)
{
    return call->timeout_ns > 0 ? call->timeout_ns : exchange->agent->config->mpi.timeout_ns;
}

void keel_exchange_keep_ticking(struct keel_exchange *exchange)
{
    if (!evtimer_pending(exchange->ticking, NULL) &&
        (exchange->asked || keel_fences_need_ticks(exchange->fences[false]) ||
         keel_fences_need_ticks(exchange->fences[true])))
        keel_timer_set(exchange->ticking, keel_exchange_tick_ns(exchange));
}
