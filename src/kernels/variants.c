#include "kernels/variants.h"

#include <stdatomic.h>

#include "base/util.h"

static const struct keel_variant *const fastest_first[] = {
#if defined(__x86_64__)
    &keel_variant_avx512,
    &keel_variant_avx2,
#elif defined(__aarch64__)
    &keel_variant_neon,
#endif
    &keel_variant_scalar,
};

const struct keel_variant *keel_variant_at(int index)
{
    for (size_t i = 0; i < KEEL_COUNT_OF(fastest_first); i++) {
        const struct keel_variant *variant = fastest_first[i];
        if ((!variant->runs_here || variant->runs_here()) && index-- == 0)
            return variant;
    }
    return NULL;
}

static enum keel_reduction logical_form(enum keel_reduction reduction)
{
    if (reduction == KEEL_SUM || reduction == KEEL_MAX)
        return KEEL_OR;
    return reduction == KEEL_PRODUCT || reduction == KEEL_MIN ? KEEL_AND : reduction;
}

static enum keel_type unsigned_form(enum keel_type type)
{
    switch (type) {
    case KEEL_INT8:
        return KEEL_UINT8;
    case KEEL_INT16:
        return KEEL_UINT16;
    case KEEL_INT32:
        return KEEL_UINT32;
    case KEEL_INT64:
        return KEEL_UINT64;
    default:
        return type;
    }
}

keel_kernel *keel_variant_find(const struct keel_variant *variant, enum keel_type type,
                               enum keel_reduction reduction)
{
    if ((unsigned)type >= KEEL_TYPE_COUNT || (unsigned)reduction >= KEEL_REDUCTION_COUNT)
        return NULL;
    if (type == KEEL_BOOL)
        return variant->kernels[type][logical_form(reduction)];
    /* A signed type has kernels of its own only where the sign matters. */
    keel_kernel *kernel = variant->kernels[type][reduction];
    return kernel ? kernel : variant->kernels[unsigned_form(type)][reduction];
}

struct keel_stages keel_variant_stages(const struct keel_variant *variant, enum keel_type type,
                                       enum keel_reduction reduction)
{
    keel_conversion *const *conversions = variant->conversions[type];
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the scalar variant is always there */
    bool half = conversions[KEEL_WIDEN], average = reduction == KEEL_AVERAGE;
    return (struct keel_stages){
        .widening = half ? 2 : 1,
        .widen = conversions[KEEL_WIDEN],
        .finish = conversions[average ? KEEL_DIVIDE : KEEL_NARROW],
        .combine = keel_variant_find(variant, half ? KEEL_FLOAT32 : type, average ? KEEL_SUM : reduction)};
}

static const struct keel_variant *fastest_variant(void)
{
    /* Asking the processor takes microseconds in a virtual machine. Threads that race get the same answer. */
    static const struct keel_variant *_Atomic fastest;
    const struct keel_variant *variant = atomic_load_explicit(&fastest, memory_order_relaxed);
    if (!variant) {
        variant = keel_variant_at(0);
        atomic_store_explicit(&fastest, variant, memory_order_relaxed);
    }
    return variant;
}

keel_kernel *keel_kernel_find(enum keel_type type, enum keel_reduction reduction)
{
    return keel_variant_find(fastest_variant(), type, reduction);
}

struct keel_stages keel_stages_find(enum keel_type type, enum keel_reduction reduction)
{
    return keel_variant_stages(fastest_variant(), type, reduction);
}
