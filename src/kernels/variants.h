/* One set of kernels for each instruction set. All give the same bits. */
#pragma once

#include "kernels/kernels.h"

/* X(name, TYPE, REDUCTION, type, combine, divide, loop) for each distinct kernel; keel_variant_find maps the
 * rest to these. A float's family is the type it is combined in. Direct loops take long to compile, so only
 * the kernels that carry bulk data have them: sums, and averages of floats. */
#define KEEL_EACH_KERNEL(X)                                                                                  \
    KEEL_FLOAT_KERNELS(X, float16, KEEL_FLOAT16, float32)                                                    \
    KEEL_FLOAT_KERNELS(X, bfloat16, KEEL_BFLOAT16, float32)                                                  \
    KEEL_FLOAT_KERNELS(X, float32, KEEL_FLOAT32, float32)                                                    \
    KEEL_FLOAT_KERNELS(X, float64, KEEL_FLOAT64, float64)                                                    \
    KEEL_INTEGER_KERNELS(X, int8, KEEL_INT8, KEEL_UINT8)                                                     \
    KEEL_INTEGER_KERNELS(X, int16, KEEL_INT16, KEEL_UINT16)                                                  \
    KEEL_INTEGER_KERNELS(X, int32, KEEL_INT32, KEEL_UINT32)                                                  \
    KEEL_INTEGER_KERNELS(X, int64, KEEL_INT64, KEEL_UINT64)                                                  \
    KEEL_BITWISE_KERNELS(X, boolean, KEEL_BOOL)

#define KEEL_FLOAT_KERNELS(X, type, TYPE, family)                                                            \
    KEEL_SIGN_BLIND_KERNELS(X, type, TYPE, family)                                                           \
    KEEL_SIGN_AWARE_KERNELS(X, type, TYPE, family, reduce_directly)

#define KEEL_INTEGER_KERNELS(X, type, SIGNED, UNSIGNED)                                                      \
    KEEL_SIGN_BLIND_KERNELS(X, u##type, UNSIGNED, u##type)                                                   \
    KEEL_BITWISE_KERNELS(X, u##type, UNSIGNED)                                                               \
    KEEL_SIGN_AWARE_KERNELS(X, u##type, UNSIGNED, u##type, reduce_in_blocks)                                 \
    KEEL_SIGN_AWARE_KERNELS(X, type, SIGNED, type, reduce_in_blocks)

#define KEEL_SIGN_BLIND_KERNELS(X, type, TYPE, family)                                                       \
    X(sum_##type, TYPE, KEEL_SUM, type, add_##family, NULL, reduce_directly)                                 \
    X(product_##type, TYPE, KEEL_PRODUCT, type, multiply_##family, NULL, reduce_in_blocks)

#define KEEL_SIGN_AWARE_KERNELS(X, type, TYPE, family, average_loop)                                         \
    X(average_##type, TYPE, KEEL_AVERAGE, type, add_##family, divide_##family, average_loop)                 \
    X(min_##type, TYPE, KEEL_MIN, type, min_##family, NULL, reduce_in_blocks)                                \
    X(max_##type, TYPE, KEEL_MAX, type, max_##family, NULL, reduce_in_blocks)

#define KEEL_BITWISE_KERNELS(X, type, TYPE)                                                                  \
    X(and_##type, TYPE, KEEL_AND, type, and_bits, NULL, reduce_in_blocks)                                    \
    X(or_##type, TYPE, KEEL_OR, type, or_bits, NULL, reduce_in_blocks)                                       \
    X(xor_##type, TYPE, KEEL_XOR, type, xor_bits, NULL, reduce_in_blocks)

/* The scalar kernels over bytes [from, to) of every buffer. The vector kernels leave their tails to these. */
#define KEEL_DECLARE_SCALAR(name, ...)                                                                       \
    void keel_scalar_##name(void *out, const void *const *in, int inputs, size_t from, size_t to);
KEEL_EACH_KERNEL(KEEL_DECLARE_SCALAR)

/* X(name, TYPE, stage, from, to, divide) for each conversion. */
#define KEEL_EACH_CONVERSION(X)                                                                              \
    KEEL_HALF_CONVERSIONS(X, float16, KEEL_FLOAT16)                                                          \
    KEEL_HALF_CONVERSIONS(X, bfloat16, KEEL_BFLOAT16)                                                        \
    KEEL_DIVISION(X, float32, KEEL_FLOAT32, float32)                                                         \
    KEEL_DIVISION(X, float64, KEEL_FLOAT64, float64)                                                         \
    KEEL_INTEGER_DIVISIONS(X, int8, KEEL_INT8, KEEL_UINT8)                                                   \
    KEEL_INTEGER_DIVISIONS(X, int16, KEEL_INT16, KEEL_UINT16)                                                \
    KEEL_INTEGER_DIVISIONS(X, int32, KEEL_INT32, KEEL_UINT32)                                                \
    KEEL_INTEGER_DIVISIONS(X, int64, KEEL_INT64, KEEL_UINT64)

#define KEEL_HALF_CONVERSIONS(X, type, TYPE)                                                                 \
    X(widening_##type, TYPE, KEEL_WIDEN, type, float32, NULL)                                                \
    X(narrowing_##type, TYPE, KEEL_NARROW, float32, type, NULL)                                              \
    KEEL_DIVISION(X, type, TYPE, float32)

#define KEEL_INTEGER_DIVISIONS(X, type, SIGNED, UNSIGNED)                                                    \
    KEEL_DIVISION(X, type, SIGNED, type)                                                                     \
    KEEL_DIVISION(X, u##type, UNSIGNED, u##type)

#define KEEL_DIVISION(X, type, TYPE, family)                                                                 \
    X(dividing_##type, TYPE, KEEL_DIVIDE, family, type, divide_##family)

enum { KEEL_WIDEN, KEEL_NARROW, KEEL_DIVIDE, KEEL_CONVERSIONS };

#define KEEL_DECLARE_CONVERSION(name, ...) keel_conversion keel_scalar_##name;
KEEL_EACH_CONVERSION(KEEL_DECLARE_CONVERSION)

#define KEEL_FLOAT32_NAN UINT32_C(0x7fc00000)
#define KEEL_FLOAT64_NAN UINT64_C(0x7ff8000000000000)

struct keel_variant {
    const char *name;
    bool (*runs_here)(void); /* NULL if every processor of the architecture runs it */
    keel_kernel *kernels[KEEL_TYPE_COUNT][KEEL_REDUCTION_COUNT];
    keel_conversion *conversions[KEEL_TYPE_COUNT][KEEL_CONVERSIONS];
};

#define KEEL_KERNEL_ENTRY(name, TYPE, REDUCTION, ...) [TYPE][REDUCTION] = name##_kernel,
#define KEEL_CONVERSION_ENTRY(name, TYPE, stage, ...) [TYPE][stage] = name##_conversion,
#define KEEL_VARIANT_TABLES                                                                                  \
    {KEEL_EACH_KERNEL(KEEL_KERNEL_ENTRY)},                                                                   \
    {                                                                                                        \
        KEEL_EACH_CONVERSION(KEEL_CONVERSION_ENTRY)                                                          \
    }

extern const struct keel_variant keel_variant_scalar, keel_variant_avx2, keel_variant_avx512,
    keel_variant_neon;

/* The variants that this processor runs, fastest first, then NULL. */
const struct keel_variant *keel_variant_at(int index);

/* As keel_kernel_find and keel_stages_find, in the given variant. */
keel_kernel *keel_variant_find(const struct keel_variant *variant, enum keel_type type,
                               enum keel_reduction reduction);
struct keel_stages keel_variant_stages(const struct keel_variant *variant, enum keel_type type,
                                       enum keel_reduction reduction);
