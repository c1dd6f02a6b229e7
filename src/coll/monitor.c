/* The task monitor: a line in the log for each interval that an operation stays unfinished.
 *
 * Its clock starts when a wait for the operation first goes to sleep, so one that flows pays nothing. */
#include "coll/internal.h"

#include <stdio.h>

#include "base/clock.h"
#include "base/text.h"

static void log_overrun(const struct keel_request *request, int64_t elapsed_ns)
{
    const struct keel_engine *engine = request->engine;
    char call[200], elapsed[32], awaited[32] = "the ranks' addresses";
    keel_label_describe(&request->label, true, call, sizeof call);
    if (!request->lane->spans || keel_post_has_met(engine->post))
        snprintf(awaited, sizeof awaited, "rank %d", request->lane->awaited);
    keel_log(KEEL_WARNING,
             "StreamTaskMonitor: rank %d has spent %s on %s, in a group of %d, and waits for %s",
             engine->rank, keel_format_duration(elapsed, elapsed_ns), call, request->group->size, awaited);
}

void keel_request_monitor(struct keel_request *request)
{
    int64_t now = keel_now();
    if (!request->slow_since_ns)
        request->slow_since_ns = now;
    int64_t elapsed_ns = now - request->slow_since_ns;
    int64_t intervals = elapsed_ns / request->engine->checks.monitor_ns;
    if (intervals > request->intervals_logged)
        log_overrun(request, elapsed_ns);
    request->intervals_logged = intervals;
}
