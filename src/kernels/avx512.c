#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))
#define VECTOR_BYTES 64
#include "kernels/vector.h"

STEP float32_lanes widen_float16(half_lanes halves)
{
    return _mm512_cvtph_ps((__m256i)halves);
}

STEP half_lanes narrow_float16(float32_lanes numbers)
{
    return (half_lanes)_mm512_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT);
}

static bool runs_here(void)
{
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

const struct keel_variant keel_variant_avx512 = {"avx512", runs_here, KEEL_VARIANT_TABLES};
#endif
