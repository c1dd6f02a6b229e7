/* The reductions of keel.h, written from its words and sharing nothing with the kernels, and inputs that
 * tell a right answer from a nearly right one. An element travels as its bits in a uint64_t. */
#pragma once

#include <keel/keel.h>
#include <math.h>
#include <string.h>

#include "random.h"

enum { TYPES = KEEL_BOOL + 1, REDUCTIONS = KEEL_XOR + 1, MOST_INPUTS = 1024 };

static const struct format {
    const char *name;
    int bits;
    int fraction_bits; /* 0 unless it is a float */
    bool is_signed;
} formats[TYPES] = {
    [KEEL_FLOAT16] = {"float16", 16, 10, true}, [KEEL_BFLOAT16] = {"bfloat16", 16, 7, true},
    [KEEL_FLOAT32] = {"float32", 32, 23, true}, [KEEL_FLOAT64] = {"float64", 64, 52, true},
    [KEEL_INT8] = {"int8", 8, 0, true},         [KEEL_UINT8] = {"uint8", 8, 0, false},
    [KEEL_INT16] = {"int16", 16, 0, true},      [KEEL_UINT16] = {"uint16", 16, 0, false},
    [KEEL_INT32] = {"int32", 32, 0, true},      [KEEL_UINT32] = {"uint32", 32, 0, false},
    [KEEL_INT64] = {"int64", 64, 0, true},      [KEEL_UINT64] = {"uint64", 64, 0, false},
    [KEEL_BOOL] = {"bool", 8, 0, false},
};

static const char *const reduction_names[REDUCTIONS] = {"sum", "average", "product", "min",
                                                        "max", "and",     "or",      "xor"};

static inline size_t size_of(enum keel_type type)
{
    return (size_t)formats[type].bits / 8;
}

static inline bool has_reduction(enum keel_type type, enum keel_reduction reduction)
{
    return formats[type].fraction_bits ? reduction < KEEL_AND
                                       : type != KEEL_BOOL || reduction != KEEL_AVERAGE;
}

/* These two count on a little-endian processor, as all of Keel's are. */
static inline uint64_t get_element(enum keel_type type, const void *buffer, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)buffer + index * size_of(type), size_of(type));
    return bits;
}

static inline void set_element(enum keel_type type, void *buffer, size_t index, uint64_t bits)
{
    memcpy((char *)buffer + index * size_of(type), &bits, size_of(type));
}

static inline uint64_t sign_bit(const struct format *format)
{
    return UINT64_C(1) << (format->bits - 1);
}

static inline uint64_t exponent_unit(const struct format *format)
{
    return UINT64_C(1) << format->fraction_bits;
}

static inline uint64_t infinity_bits(const struct format *format)
{
    return sign_bit(format) - exponent_unit(format);
}

static inline int exponent_bias(const struct format *format)
{
    return (int)(infinity_bits(format) >> format->fraction_bits) / 2;
}

static inline double decode_float(const struct format *format, uint64_t bits)
{
    uint64_t magnitude = bits & (sign_bit(format) - 1), fraction = bits & (exponent_unit(format) - 1);
    int exponent = (int)(magnitude >> format->fraction_bits),
        shift = exponent_bias(format) + format->fraction_bits;
    double number = exponent == 0 ? ldexp((double)fraction, 1 - shift)
                                  : ldexp((double)(exponent_unit(format) + fraction), exponent - shift);
    if (magnitude >= infinity_bits(format))
        number = fraction ? NAN : INFINITY;
    return bits & sign_bit(format) ? -number : number;
}

static inline uint64_t encode_float(const struct format *format, double number)
{
    if (isnan(number))
        return infinity_bits(format) | exponent_unit(format) / 2;
    uint64_t sign = signbit(number) ? sign_bit(format) : 0;
    int bias = exponent_bias(format), exponent = ilogb(number);
    if (exponent > bias)
        return sign | infinity_bits(format);
    if (exponent < 1 - bias)
        exponent = 1 - bias;
    /* The significand's leading 1, or a 2 after rounding up, carries into the exponent. */
    uint64_t significand = (uint64_t)rint(ldexp(fabs(number), format->fraction_bits - exponent));
    return sign | ((uint64_t)(exponent + bias - 1) * exponent_unit(format) + significand);
}

static inline int left_subtree(int inputs)
{
    int left = 1;
    while (2 * left < inputs)
        left *= 2;
    return left;
}

static inline double float_tree(const struct format *format, enum keel_reduction reduction,
                                const uint64_t *in, int inputs)
{
    if (inputs == 1)
        return decode_float(format, in[0]);
    int split = left_subtree(inputs);
    double a = float_tree(format, reduction, in, split),
           b = float_tree(format, reduction, in + split, inputs - split);
    if (isnan(a) || isnan(b))
        return NAN;
    switch (reduction) {
    case KEEL_MIN:
        return a <= b ? a : b;
    case KEEL_MAX:
        return a >= b ? a : b;
    case KEEL_PRODUCT:
        return format->bits == 64 ? a * b : (float)a * (float)b;
    default:
        return format->bits == 64 ? a + b : (float)a + (float)b;
    }
}

static inline uint64_t reduce_floats(const struct format *format, enum keel_reduction reduction,
                                     const uint64_t *in, int inputs)
{
    double result = float_tree(format, reduction, in, inputs);
    if (reduction == KEEL_AVERAGE)
        result = format->bits == 64 ? result / inputs : (float)result / (float)inputs;
    return encode_float(format, result);
}

static inline uint64_t combine_integers(const struct format *format, enum keel_reduction reduction,
                                        uint64_t a, uint64_t b)
{
    uint64_t flip = format->is_signed ? sign_bit(format) : 0;
    switch (reduction) {
    case KEEL_PRODUCT:
        return a * b;
    case KEEL_MIN:
        return (a ^ flip) < (b ^ flip) ? a : b;
    case KEEL_MAX:
        return (a ^ flip) > (b ^ flip) ? a : b;
    case KEEL_AND:
        return a & b;
    case KEEL_OR:
        return a | b;
    case KEEL_XOR:
        return a ^ b;
    default:
        return a + b;
    }
}

static inline uint64_t reduce_integers(const struct format *format, enum keel_reduction reduction,
                                       const uint64_t *in, int inputs)
{
    uint64_t result = in[0], mask = 2 * sign_bit(format) - 1;
    for (int i = 1; i < inputs; i++)
        result = combine_integers(format, reduction, result, in[i]) & mask;
    if (reduction != KEEL_AVERAGE)
        return result;
    bool negative = format->is_signed && (result & sign_bit(format));
    return negative ? -((-result & mask) / inputs) & mask : result / inputs;
}

static inline uint64_t reduce_bools(enum keel_reduction reduction, const uint64_t *in, int inputs)
{
    int trues = 0;
    for (int i = 0; i < inputs; i++)
        trues += in[i] != 0;
    if (reduction == KEEL_XOR)
        return trues % 2;
    return reduction == KEEL_PRODUCT || reduction == KEEL_MIN || reduction == KEEL_AND ? trues == inputs
                                                                                       : trues > 0;
}

static inline void reference_reduce(enum keel_type type, enum keel_reduction reduction, void *out,
                                    const void *const *in, int inputs, size_t count)
{
    const struct format *format = &formats[type];
    uint64_t column[MOST_INPUTS] = {0};
    for (size_t i = 0; i < count; i++) {
        for (int input = 0; input < inputs; input++)
            column[input] = get_element(type, in[input], i);
        set_element(type, out, i,
                    type == KEEL_BOOL       ? reduce_bools(reduction, column, inputs)
                    : format->fraction_bits ? reduce_floats(format, reduction, column, inputs)
                                            : reduce_integers(format, reduction, column, inputs));
    }
}

/* Zero, denormals, the extremes, infinity and both kinds of NaN; for an integer, the ends of its range. */
static inline uint64_t edge_element(const struct format *format, struct random *random)
{
    uint64_t unit = exponent_unit(format), infinity = infinity_bits(format);
    uint64_t edges[] = {0, 0, 1, unit - 1, unit, infinity - 1, infinity, infinity + 1, sign_bit(format) - 1};
    return edges[random_below(random, sizeof edges / sizeof *edges)] ^
           (random_bits(random) & sign_bit(format));
}

/* One of `inputs` elements that will be combined. Most floats are near 1, so that their sums round and
 * their order shows; NaN and false are rare enough not to decide every result. */
static inline uint64_t random_element(enum keel_type type, int inputs, struct random *random)
{
    const struct format *format = &formats[type];
    uint64_t bits = random_bits(random);
    size_t kind = random_below(random, 8 * (size_t)inputs);
    if (kind == 0)
        return edge_element(format, random);
    if (kind == 1)
        return bits;
    if (!format->fraction_bits)
        return type == KEEL_BOOL && kind < 8 ? 0 : bits | 1;
    uint64_t exponent = exponent_bias(format) - 3 + random_below(random, 6);
    return (bits & ~infinity_bits(format)) | exponent * exponent_unit(format);
}

static inline void random_fill(enum keel_type type, void *buffer, size_t count, int inputs,
                               struct random *random)
{
    for (size_t i = 0; i < count; i++)
        set_element(type, buffer, i, random_element(type, inputs, random));
}
