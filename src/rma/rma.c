/* What all one-sided operations may have to say. */
#include "rma/internal.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/error.h"

void keel_rma_say(const struct keel_rma *rma, enum keel_rma_level level, const char *format, ...)
{
    static const char *const names[] = {"info", "debug", "trace"};
    char text[256];
    va_list args;
    if (rma->host.options->log_level < level)
        return;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    fprintf(stderr, "keel: rank %d: one-sided %s: %s\n", rma->host.rank, names[level - KEEL_RMA_INFO], text);
}

int keel_rma_refuse_rank(const struct keel_rma *rma, enum keel_call_kind kind, int rank,
                         struct keel_error *err)
{
    return keel_fail(err, KEEL_EINVAL, "%s: there is no rank %d; the job has ranks 0 to %d",
                     keel_call_name(kind), rank, rma->host.board->world - 1);
}
