#include "fabric/stage.h"

#include <stdbool.h>

#include "base/clock.h"
#include "base/streaming.h"

#ifdef __x86_64__
/* One copy in so many is timed, and one timed copy in so many tries the slower way. Both are odd, so that
 * they do not always fall on one slot. */
#define TIMED_EVERY 9
#define TRIAL_EVERY 15

static void copy(char *slot, const char *from, size_t size, bool streaming)
{
    if (streaming)
        keel_copy_streaming(slot, from, size);
    else
        memcpy(slot, from, size);
}

void keel_stage_large(struct keel_stager *stager, char *slot, const char *from, size_t size)
{
    /* Streaming also sends the reader to memory, so it has to win clearly. */
    bool streaming_wins = 3 * stager->cost[1] < 2 * stager->cost[0];
    if (++stager->turn % TIMED_EVERY != 0) {
        copy(slot, from, size, streaming_wins);
        return;
    }
    bool streaming = streaming_wins != (stager->turn % (TIMED_EVERY * TRIAL_EVERY) == 0);
    int64_t start = keel_now(), *cost = &stager->cost[streaming];
    copy(slot, from, size, streaming);
    int64_t measured = (keel_now() - start) * (int64_t)KEEL_KIB / (int64_t)(size / KEEL_KIB);
    /* Bounded, because a copy that was preempted says nothing about the stores. */
    *cost = *cost ? (3 * *cost + KEEL_LESSER(measured, 2 * *cost)) / 4 : measured;
}
#else
void keel_stage_large(struct keel_stager *stager, char *slot, const char *from, size_t size)
{
    (void)stager;
    memcpy(slot, from, size);
}
#endif
