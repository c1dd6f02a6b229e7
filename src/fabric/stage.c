#include "fabric/stage.h"

#include <stdbool.h>

#include "base/clock.h"

#ifdef __x86_64__
#include <emmintrin.h>

/* One copy in this many tries the slower way. It is odd, so that it does not always fall on one slot. */
#define TRIAL_EVERY 61

static void stream(char *slot, const char *from, size_t size)
{
    size_t done = -(uintptr_t)slot % KEEL_CACHE_LINE;
    memcpy(slot, from, done);
    for (; done + KEEL_CACHE_LINE <= size; done += KEEL_CACHE_LINE)
        for (size_t at = done; at < done + KEEL_CACHE_LINE; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(slot + at), _mm_loadu_si128((const __m128i *)(from + at)));
    memcpy(slot + done, from + done, size - done);
    _mm_sfence(); /* A release store does not order streaming ones. */
}

void keel_stage_large(struct keel_stager *stager, char *slot, const char *from, size_t size)
{
    /* Streaming also sends the reader to memory, so it has to win clearly. */
    bool streaming_wins = 3 * stager->cost[1] < 2 * stager->cost[0];
    bool streaming = streaming_wins != (++stager->turn % TRIAL_EVERY == 0);
    int64_t start = keel_now(), *cost = &stager->cost[streaming];
    if (streaming)
        stream(slot, from, size);
    else
        memcpy(slot, from, size);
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
