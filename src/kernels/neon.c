#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET
#define VECTOR_BYTES 16
#include "kernels/vector.h"

STEP float32_lanes widen_float16(half_lanes halves)
{
    return (float32_lanes)vcvt_f32_f16((float16x4_t)halves);
}

STEP half_lanes narrow_float16(float32_lanes numbers)
{
    return (half_lanes)vcvt_f16_f32((float32x4_t)numbers);
}

const struct keel_variant keel_variant_neon = {"neon", NULL, KEEL_VARIANT_TABLES};
#endif
