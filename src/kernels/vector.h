/* The vector kernels, for any width. The file that includes this defines TARGET and VECTOR_BYTES before it,
 * and the two float16 conversions after it. */
#pragma once

#include <stdint.h>

#define VECTOR __attribute__((vector_size(VECTOR_BYTES)))

typedef uint64_t operand VECTOR; /* lanes of any type; a cast between vectors keeps the bits */
typedef float float32_lanes VECTOR;
typedef double float64_lanes VECTOR;
typedef int8_t int8_lanes VECTOR;
typedef int16_t int16_lanes VECTOR;
typedef int32_t int32_lanes VECTOR;
typedef int64_t int64_lanes VECTOR;
typedef uint8_t uint8_lanes VECTOR;
typedef uint16_t uint16_lanes VECTOR;
typedef uint32_t uint32_lanes VECTOR;
typedef uint64_t uint64_lanes VECTOR;
typedef uint16_t half_lanes __attribute__((vector_size(VECTOR_BYTES / 2)));

#include "kernels/tree.h"

STEP float32_lanes widen_float16(half_lanes halves);
STEP half_lanes narrow_float16(float32_lanes numbers); /* to the nearest, and from a tie to the even */

STEP operand choose(operand mask, operand if_set, operand if_clear)
{
    return (mask & if_set) | (~mask & if_clear);
}

#define IS_NAN(lanes) ((operand)((lanes) != (lanes)))
#define NEVER(lanes) ((operand){0})

STEP operand canonical_float32(operand numbers)
{
    return choose(IS_NAN((float32_lanes)numbers), (operand)((uint32_lanes){0} + KEEL_FLOAT32_NAN), numbers);
}

STEP operand canonical_float64(operand numbers)
{
    return choose(IS_NAN((float64_lanes)numbers), (operand){0} + KEEL_FLOAT64_NAN, numbers);
}

STEP half_lanes narrow_bfloat16(uint32_lanes bits)
{
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, half_lanes);
}

/* `widened` is an expression in `lanes`, and `narrowed` one in `result`. */
#define ACCESS(type, element_t, lanes_t, widened, narrowed)                                                  \
    enum { size_##type = sizeof(element_t), stride_##type = sizeof(lanes_t) };                               \
    STEP operand load_##type(const char *from)                                                               \
    {                                                                                                        \
        lanes_t lanes;                                                                                       \
        memcpy(&lanes, from, sizeof lanes);                                                                  \
        return (operand)(widened);                                                                           \
    }                                                                                                        \
    STEP void store_##type(char *to, operand result)                                                         \
    {                                                                                                        \
        lanes_t lanes = (lanes_t)(narrowed);                                                                 \
        memcpy(to, &lanes, sizeof lanes);                                                                    \
    }

ACCESS(float16, uint16_t, half_lanes, widen_float16(lanes),
       narrow_float16((float32_lanes)canonical_float32(result)))
ACCESS(bfloat16, uint16_t, half_lanes, __builtin_convertvector(lanes, uint32_lanes) << 16,
       narrow_bfloat16((uint32_lanes)canonical_float32(result)))
ACCESS(float32, float, operand, lanes, canonical_float32(result))
ACCESS(float64, double, operand, lanes, canonical_float64(result))
ACCESS(boolean, uint8_t, uint8_lanes, lanes != 0, (uint8_lanes)result & 1)

#define OPERATOR(name, lanes_t, symbol)                                                                      \
    STEP operand name(operand left, operand right)                                                           \
    {                                                                                                        \
        return (operand)((lanes_t)left symbol(lanes_t) right);                                               \
    }

OPERATOR(and_bits, operand, &)
OPERATOR(or_bits, operand, |)
OPERATOR(xor_bits, operand, ^)

/* The processors' own min and max will not do for floats: they differ over NaN and over 0 against -0. */
#define EXTREME(name, lanes_t, beats, is_nan)                                                                \
    STEP operand name(operand left, operand right)                                                           \
    {                                                                                                        \
        return choose((operand)((lanes_t)right beats(lanes_t) left) | is_nan((lanes_t)right), right, left);  \
    }

#define ARITHMETIC(type, sum_lanes_t, is_nan)                                                                \
    OPERATOR(add_##type, sum_lanes_t, +)                                                                     \
    OPERATOR(multiply_##type, sum_lanes_t, *)                                                                \
    EXTREME(min_##type, type##_lanes, <, is_nan)                                                             \
    EXTREME(max_##type, type##_lanes, >, is_nan)

#define FLOAT(type, element_t)                                                                               \
    ARITHMETIC(type, type##_lanes, IS_NAN)                                                                   \
    STEP operand divide_##type(operand sum, int inputs)                                                      \
    {                                                                                                        \
        return (operand)((type##_lanes)sum / (element_t)inputs);                                             \
    }

FLOAT(float32, float)
FLOAT(float64, double)

/* Division goes lane by lane: no instruction does it, and the divisor may not fit a lane. */
#define INTEGER(type, unsigned_lanes_t)                                                                      \
    ACCESS(type, type##_t, operand, lanes, result)                                                           \
    ARITHMETIC(type, unsigned_lanes_t, NEVER)                                                                \
    STEP operand divide_##type(operand sum, int inputs)                                                      \
    {                                                                                                        \
        type##_lanes lanes = (type##_lanes)sum;                                                              \
        for (int lane = 0; lane < VECTOR_BYTES / size_##type; lane++)                                        \
            lanes[lane] = (type##_t)(lanes[lane] / inputs);                                                  \
        return (operand)lanes;                                                                               \
    }

INTEGER(int8, uint8_lanes)
INTEGER(int16, uint16_lanes)
INTEGER(int32, uint32_lanes)
INTEGER(int64, uint64_lanes)
INTEGER(uint8, uint8_lanes)
INTEGER(uint16, uint16_lanes)
INTEGER(uint32, uint32_lanes)
INTEGER(uint64, uint64_lanes)

/* The loop is a function of its own so that a few elements do not pay for its stack frame. */
#define KERNEL(name, TYPE, REDUCTION, type, combine, divide, loop)                                           \
    static TARGET __attribute__((noinline)) void name##_loop(void *out, const void *const *in, int inputs,   \
                                                             size_t bytes)                                   \
    {                                                                                                        \
        loop((struct recipe){stride_##type, load_##type, combine, divide, store_##type}, out, in, inputs, 0, \
             bytes);                                                                                         \
    }                                                                                                        \
    static void name##_kernel(void *out, const void *const *in, int inputs, size_t count)                    \
    {                                                                                                        \
        size_t bytes = count * size_##type, tail = bytes - bytes % stride_##type;                            \
        if (tail > 0)                                                                                        \
            name##_loop(out, in, inputs, tail);                                                              \
        if (tail < bytes)                                                                                    \
            keel_scalar_##name(out, in, inputs, tail, bytes);                                                \
    }

KEEL_EACH_KERNEL(KERNEL)

#define CONVERSION(name, TYPE, stage, from, to, divide)                                                      \
    static TARGET void name##_conversion(void *out, const void *in, size_t count, int divisor)               \
    {                                                                                                        \
        size_t steps = count * size_##from / stride_##from;                                                  \
        convert((struct recipe){stride_##from, load_##from, NULL, divide, store_##to}, out, stride_##to, in, \
                steps, divisor);                                                                             \
        keel_scalar_##name((char *)out + steps * stride_##to, (const char *)in + steps * stride_##from,      \
                           count - steps * stride_##from / size_##from, divisor);                            \
    }

KEEL_EACH_CONVERSION(CONVERSION)
