/* Kernels that take one element at a time: for the tails of vector loops, and for older processors. */
#include <math.h>
#include <stdint.h>

#define TARGET

typedef uint64_t operand; /* an element's bits; those above the type's width do not count */

#include "kernels/tree.h"

#define CASTS(type, number_t, bits_t)                                                                        \
    STEP number_t as_##type(operand bits)                                                                    \
    {                                                                                                        \
        return (union {                                                                                      \
                   bits_t bits;                                                                              \
                   number_t number;                                                                          \
               }){.bits = (bits_t)bits}                                                                      \
            .number;                                                                                         \
    }                                                                                                        \
    STEP bits_t bits_of_##type(number_t number)                                                              \
    {                                                                                                        \
        return (union {                                                                                      \
                   bits_t bits;                                                                              \
                   number_t number;                                                                          \
               }){.number = number}                                                                          \
            .bits;                                                                                           \
    }

CASTS(float32, float, uint32_t)
CASTS(float64, double, uint64_t)

STEP uint32_t canonical_float32(operand bits)
{
    return isnan(as_float32(bits)) ? KEEL_FLOAT32_NAN : (uint32_t)bits;
}

STEP uint64_t canonical_float64(operand bits)
{
    return isnan(as_float64(bits)) ? KEEL_FLOAT64_NAN : bits;
}

/* bits / 2^shift, to the nearest and from a tie to the even. */
STEP uint32_t shift_rounding(uint32_t bits, uint32_t shift)
{
    return (bits + (1U << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

enum { FLOAT16_REBIAS = 127 - 15, FLOAT16_INFINITY = 0x7c00, FLOAT16_NAN = 0x7e00 };

static uint32_t widen_float16(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU, sign = (half & 0x8000U) << 16;
    if (magnitude >= FLOAT16_INFINITY)
        return sign | 0x7f800000 | magnitude << 13;
    if (magnitude < 0x400)
        return sign | bits_of_float32((float)magnitude * 0x1p-24F);
    return sign | (magnitude + (FLOAT16_REBIAS << 10)) << 13;
}

static uint16_t narrow_float16(uint32_t bits)
{
    if (isnan(as_float32(bits)))
        return FLOAT16_NAN;
    uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    uint32_t exponent = magnitude >> 23;
    if (exponent > FLOAT16_REBIAS)
        return sign | KEEL_LESSER(shift_rounding(magnitude - (FLOAT16_REBIAS << 23), 13), FLOAT16_INFINITY);
    /* A denormal: the leading 1 is spelt out, and each step down in exponent costs one more bit. */
    return sign |
           shift_rounding((magnitude & 0x7fffff) | 0x800000, KEEL_LESSER(14 + FLOAT16_REBIAS - exponent, 25));
}

/* `widened` is an expression in `element`, and `narrowed` one in `result`. */
#define ACCESS(type, bits_t, widened, narrowed)                                                              \
    enum { stride_##type = sizeof(bits_t) };                                                                 \
    STEP operand load_##type(const char *from)                                                               \
    {                                                                                                        \
        bits_t element;                                                                                      \
        memcpy(&element, from, sizeof element);                                                              \
        return (widened);                                                                                    \
    }                                                                                                        \
    STEP void store_##type(char *to, operand result)                                                         \
    {                                                                                                        \
        bits_t element = (bits_t)(narrowed);                                                                 \
        memcpy(to, &element, sizeof element);                                                                \
    }

ACCESS(float16, uint16_t, widen_float16(element), narrow_float16((uint32_t)result))
ACCESS(bfloat16, uint16_t, (operand)element << 16, shift_rounding(canonical_float32(result), 16))
ACCESS(float32, uint32_t, element, canonical_float32(result))
ACCESS(float64, uint64_t, element, canonical_float64(result))
ACCESS(boolean, uint8_t, element != 0, result)

/* `result` is an expression in `left` and `right`. */
#define COMBINE(name, result)                                                                                \
    STEP operand name(operand left, operand right)                                                           \
    {                                                                                                        \
        return (result);                                                                                     \
    }

COMBINE(and_bits, (left & right))
COMBINE(or_bits, (left | right))
COMBINE(xor_bits, (left ^ right))

#define FLOAT(type, number_t)                                                                                \
    COMBINE(add_##type, bits_of_##type(as_##type(left) + as_##type(right)))                                  \
    COMBINE(multiply_##type, bits_of_##type(as_##type(left) * as_##type(right)))                             \
    COMBINE(min_##type, as_##type(right) < as_##type(left) || isnan(as_##type(right)) ? right : left)        \
    COMBINE(max_##type, as_##type(right) > as_##type(left) || isnan(as_##type(right)) ? right : left)        \
    STEP operand divide_##type(operand sum, int inputs)                                                      \
    {                                                                                                        \
        return bits_of_##type(as_##type(sum) / (number_t)inputs);                                            \
    }

FLOAT(float32, float)
FLOAT(float64, double)

#define INTEGER(type, bits_t)                                                                                \
    ACCESS(type, bits_t, element, result)                                                                    \
    COMBINE(add_##type, (left + right))                                                                      \
    COMBINE(multiply_##type, (left * right))                                                                 \
    COMBINE(min_##type, (type##_t)right < (type##_t)left ? right : left)                                     \
    COMBINE(max_##type, (type##_t)right > (type##_t)left ? right : left)                                     \
    STEP operand divide_##type(operand sum, int inputs)                                                      \
    {                                                                                                        \
        return (bits_t)((type##_t)sum / inputs);                                                             \
    }

INTEGER(int8, uint8_t)
INTEGER(int16, uint16_t)
INTEGER(int32, uint32_t)
INTEGER(int64, uint64_t)
INTEGER(uint8, uint8_t)
INTEGER(uint16, uint16_t)
INTEGER(uint32, uint32_t)
INTEGER(uint64, uint64_t)

#define KERNEL(name, TYPE, REDUCTION, type, combine, divide, loop)                                           \
    void keel_scalar_##name(void *out, const void *const *in, int inputs, size_t from, size_t to)            \
    {                                                                                                        \
        loop((struct recipe){stride_##type, load_##type, combine, divide, store_##type}, out, in, inputs,    \
             from, to);                                                                                      \
    }                                                                                                        \
    static void name##_kernel(void *out, const void *const *in, int inputs, size_t count)                    \
    {                                                                                                        \
        keel_scalar_##name(out, in, inputs, 0, count *stride_##type);                                        \
    }

KEEL_EACH_KERNEL(KERNEL)

#define CONVERSION(name, TYPE, stage, from, to, divide)                                                      \
    void keel_scalar_##name(void *out, const void *in, size_t count, int divisor)                            \
    {                                                                                                        \
        convert((struct recipe){stride_##from, load_##from, NULL, divide, store_##to}, out, stride_##to, in, \
                count, divisor);                                                                             \
    }                                                                                                        \
    static void name##_conversion(void *out, const void *in, size_t count, int divisor)                      \
    {                                                                                                        \
        keel_scalar_##name(out, in, count, divisor);                                                         \
    }

KEEL_EACH_CONVERSION(CONVERSION)

const struct keel_variant keel_variant_scalar = {"scalar", NULL, KEEL_VARIANT_TABLES};
