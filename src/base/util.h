#pragma once

#include <stddef.h>

#define KEEL_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define KEEL_LESSER(a, b) ((a) < (b) ? (a) : (b))
#define KEEL_GREATER(a, b) ((a) > (b) ? (a) : (b))
#define KEEL_KIB ((size_t)1 << 10)
#define KEEL_MIB ((size_t)1 << 20)
#define KEEL_CACHE_LINE 64

static inline size_t keel_divide_up(size_t value, size_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline size_t keel_round_up(size_t value, size_t unit)
{
    return keel_divide_up(value, unit) * unit;
}
