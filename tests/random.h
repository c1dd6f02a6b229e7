/* Seeded randomness for tests: SplitMix64. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct random {
    uint64_t state;
};

static inline uint64_t random_bits(struct random *random)
{
    uint64_t bits = random->state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

static inline size_t random_below(struct random *random, size_t limit)
{
    return limit > 1 ? random_bits(random) % limit : 0;
}

/* One of a seed's many unrelated sequences. */
static inline struct random random_stream(uint64_t seed, uint64_t stream)
{
    struct random first = {seed}, second = {random_bits(&first) + stream};
    return (struct random){random_bits(&second)};
}
