/* The processor's own counter: cheaper than a clock, and turned into time only when someone asks. */
#pragma once

#include "base/clock.h"

static inline uint64_t keel_ticks(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return (uint64_t)keel_now();
#endif
}

/* Two of these give the counter's rate. */
struct keel_moment {
    uint64_t ticks;
    int64_t ns;
};

/* The quickest of a few readings, as the thread may lose its processor in one. */
static inline struct keel_moment keel_moment_now(void)
{
    struct keel_moment best = {0};
    uint64_t shortest = UINT64_MAX;
    for (int i = 0; i < 3; i++) {
        uint64_t before = keel_ticks();
        int64_t ns = keel_now();
        uint64_t took = keel_ticks() - before;
        if (took < shortest) {
            shortest = took;
            best = (struct keel_moment){before + took / 2, ns};
        }
    }
    return best;
}
