/* The order in which inputs are combined, written once for scalars and for vectors of every width.
 *
 * Before including this, define TARGET (function attributes that select the instruction set) and `operand`
 * (what one step of a loop works on). Everything here is inlined into a kernel whose recipe is a constant,
 * so no call through a pointer is left. */
#pragma once

#include <string.h>

#include "base/util.h"
#include "kernels/variants.h"

#define STEP static inline TARGET __attribute__((unused))
#define LOOP static inline TARGET __attribute__((always_inline))

enum {
    BLOCK_STEPS =
        8, /* steps taken in one pair of inputs before moving on, so that whole cache lines are used */
    MOST_SUBTREES = 30, /* one for each bit of the number of pairs */
};

struct recipe {
    size_t stride; /* the bytes that load reads and store writes */
    operand (*load)(const char *from);
    operand (*combine)(operand left, operand right);
    operand (*divide)(operand sum, int inputs); /* NULL except for an average */
    void (*store)(char *to, operand result);
};

LOOP operand one(struct recipe recipe, const void *const *in, size_t at)
{
    return recipe.load((const char *)in[0] + at);
}

LOOP operand two(struct recipe recipe, const void *const *in, size_t at)
{
    return recipe.combine(one(recipe, in, at), one(recipe, in + 1, at));
}

LOOP operand three(struct recipe recipe, const void *const *in, size_t at)
{
    return recipe.combine(two(recipe, in, at), one(recipe, in + 2, at));
}

LOOP operand four(struct recipe recipe, const void *const *in, size_t at)
{
    return recipe.combine(two(recipe, in, at), two(recipe, in + 2, at));
}

LOOP operand eight(struct recipe recipe, const void *const *in, size_t at)
{
    return recipe.combine(four(recipe, in, at), four(recipe, in + 4, at));
}

LOOP void finish(struct recipe recipe, char *to, operand result, int inputs)
{
    recipe.store(to, recipe.divide ? recipe.divide(result, inputs) : result);
}

/* The pointers are copied so that they can stay in registers: a store to out might change in[]. */
#define DIRECT(tree, inputs, ...)                                                                            \
    LOOP void reduce_##tree(struct recipe recipe, char *out, const void *const *in, size_t from, size_t to)  \
    {                                                                                                        \
        const void *const held[inputs] = {__VA_ARGS__};                                                      \
        for (size_t at = from; at < to; at += recipe.stride)                                                 \
            finish(recipe, out + at, tree(recipe, held, at), inputs);                                        \
    }

DIRECT(two, 2, in[0], in[1])
DIRECT(three, 3, in[0], in[1], in[2])
DIRECT(four, 4, in[0], in[1], in[2], in[3])
DIRECT(eight, 8, in[0], in[1], in[2], in[3], in[4], in[5], in[6], in[7])

/* The finished subtrees wait on a stack, one for each set bit of the number of pairs seen. A new pair
 * merges with as many as a binary counter would carry, and the last one with all that are left. */
LOOP void reduce_block(struct recipe recipe, char *out, const void *const *in, int inputs, size_t from,
                       size_t steps)
{
    operand subtrees[MOST_SUBTREES][BLOCK_STEPS];
    int depth = 0;
    for (int input = 0; input < inputs; input += 2) {
        bool last = input >= inputs - 2, alone = input == inputs - 1;
        int kept = last ? 0 : depth;
        for (int pairs = input / 2; !last && pairs % 2; pairs /= 2)
            kept--;
        for (size_t step = 0; step < steps; step++) {
            size_t at = from + step * recipe.stride;
            operand merged = alone ? one(recipe, in + input, at) : two(recipe, in + input, at);
            for (int level = depth; level > kept; level--)
                merged = recipe.combine(subtrees[level - 1][step], merged);
            if (last)
                finish(recipe, out + at, merged, inputs);
            else
                subtrees[kept][step] = merged;
        }
        depth = kept + 1;
    }
}

/* These two reduce bytes [from, to), a whole number of strides. */
LOOP void reduce_in_blocks(struct recipe recipe, char *out, const void *const *in, int inputs, size_t from,
                           size_t to)
{
    for (size_t at = from; at < to; at += BLOCK_STEPS * recipe.stride)
        reduce_block(recipe, out, in, inputs, at, KEEL_LESSER(BLOCK_STEPS, (to - at) / recipe.stride));
}

LOOP void reduce_directly(struct recipe recipe, char *out, const void *const *in, int inputs, size_t from,
                          size_t to)
{
    if (inputs == 2)
        reduce_two(recipe, out, in, from, to);
    else if (inputs == 4)
        reduce_four(recipe, out, in, from, to);
    else if (inputs == 3)
        reduce_three(recipe, out, in, from, to);
    else if (inputs == 8)
        reduce_eight(recipe, out, in, from, to);
    else
        reduce_in_blocks(recipe, out, in, inputs, from, to);
}

/* The recipe loads from `in`, whose stride is its own, and stores to `out`. */
LOOP void convert(struct recipe recipe, char *out, size_t out_stride, const char *in, size_t steps,
                  int divisor)
{
    for (size_t step = 0; step < steps; step++)
        finish(recipe, out + step * out_stride, recipe.load(in + step * recipe.stride), divisor);
}
