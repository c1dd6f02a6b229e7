#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,f16c")))
#define VECTOR_BYTES 32
#include "kernels/vector.h"

STEP float32_lanes widen_float16(half_lanes halves)
{
    return _mm256_cvtph_ps((__m128i)halves);
}

STEP half_lanes narrow_float16(float32_lanes numbers)
{
    return (half_lanes)_mm256_cvtps_ph(numbers, _MM_FROUND_TO_NEAREST_INT);
}

static bool runs_here(void)
{
    /* Clang's __builtin_cpu_supports does not know F16C. */
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const struct keel_variant keel_variant_avx2 = {"avx2", runs_here, KEEL_VARIANT_TABLES};
#endif
