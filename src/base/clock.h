#pragma once

#include <stdint.h>
#include <time.h>

#define KEEL_US INT64_C(1000)
#define KEEL_MS INT64_C(1000000)
#define KEEL_SECOND INT64_C(1000000000)
#define KEEL_NEVER INT64_MAX

/* Nanoseconds on the monotonic clock: for every deadline and duration. */
static inline int64_t keel_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * KEEL_SECOND + now.tv_nsec;
}

/* Unix seconds: only for what people read. */
static inline double keel_wall_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}
