/* Every variant of the kernels that this processor runs, bit for bit against the plain reference. */
#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "../reference.h"
#include "base/util.h"
#include "kernels/variants.h"

enum { SEED = 1, GUARD = 64, GUARD_BYTE = 0xa5, HALF_PATTERNS = 1 << 16, MOST_VARIANTS = 4 };

static const struct keel_variant *variants[MOST_VARIANTS + 1];

struct problem {
    enum keel_type type;
    int inputs;
    size_t count;
    const void *in[MOST_INPUTS];
    char *allocations[MOST_INPUTS];
    struct random random;
};

static char *allocate(size_t size)
{
    char *memory = malloc(KEEL_GREATER(size, 1));
    if (!memory)
        abort();
    return memory;
}

/* Each input starts at any alignment and ends with its allocation, so that ASan sees a read too far. */
static struct problem problem_create(enum keel_type type, int inputs, size_t count)
{
    struct problem problem = {type, inputs, count,
                              .random = random_stream(SEED, (count * TYPES + type) * MOST_INPUTS + inputs)};
    for (int input = 0; input < inputs; input++) {
        size_t offset = random_below(&problem.random, 64);
        problem.allocations[input] = allocate(offset + count * size_of(type));
        problem.in[input] = problem.allocations[input] + offset;
        random_fill(type, problem.allocations[input] + offset, count, inputs, &problem.random);
    }
    return problem;
}

static void problem_set(struct problem *problem, int input, size_t index, uint64_t bits)
{
    set_element(problem->type, (void *)problem->in[input], index, bits);
}

static void problem_destroy(struct problem *problem)
{
    for (int input = 0; input < problem->inputs; input++)
        free(problem->allocations[input]);
}

static void check_kernel(struct problem *problem, enum keel_reduction reduction,
                         const struct keel_variant *variant, bool in_place, const void *expected)
{
    enum keel_type type = problem->type;
    size_t bytes = problem->count * size_of(type), before = GUARD + random_below(&problem->random, 64);
    char *guarded = memset(allocate(before + bytes + GUARD), GUARD_BYTE, before + bytes + GUARD),
         *out = guarded + before;
    size_t shared = random_below(&problem->random, problem->inputs);
    const void *original = problem->in[shared];
    if (in_place)
        problem->in[shared] = memcpy(out, original, bytes);
    keel_variant_find(variant, type, reduction)(out, problem->in, problem->inputs, problem->count);
    problem->in[shared] = original;

    for (size_t i = 0; i < problem->count; i++)
        if (get_element(type, out, i) != get_element(type, expected, i))
            fail_msg("%s %s of %d %s inputs%s: element %zu of %zu is %#" PRIx64 ", not %#" PRIx64,
                     variant->name, reduction_names[reduction], problem->inputs, formats[type].name,
                     in_place ? " in place" : "", i, problem->count, get_element(type, out, i),
                     get_element(type, expected, i));
    for (int i = 0; i < GUARD; i++)
        assert_true((uint8_t)out[-1 - i] == GUARD_BYTE && (uint8_t)out[bytes + i] == GUARD_BYTE);
    free(guarded);
}

/* Each subtree's sum is kept in the place of its first input. */
static void check_stages(const struct problem *problem, enum keel_reduction reduction,
                         const struct keel_variant *variant, const void *expected)
{
    struct keel_stages stages = keel_variant_stages(variant, problem->type, reduction);
    size_t bytes = problem->count * size_of(problem->type), wide = bytes * stages.widening;
    char *sums = allocate(wide * problem->inputs), *out = stages.finish ? allocate(bytes) : sums;
    for (int input = 0; input < problem->inputs; input++) {
        if (stages.widen)
            stages.widen(sums + input * wide, problem->in[input], problem->count, 0);
        else
            memcpy(sums + input * wide, problem->in[input], bytes);
    }
    for (int half = 1; half < problem->inputs; half *= 2)
        for (int left = 0; left + half < problem->inputs; left += 2 * half)
            stages.combine(sums + left * wide,
                           (const void *[]){sums + left * wide, sums + (left + half) * wide}, 2,
                           problem->count);
    if (stages.finish)
        stages.finish(out, sums, problem->count, problem->inputs);
    if (memcmp(out, expected, bytes) != 0)
        fail_msg("%s %s of %d %s inputs of %zu differs when taken in stages", variant->name,
                 reduction_names[reduction], problem->inputs, formats[problem->type].name, problem->count);
    if (stages.finish)
        free(out);
    free(sums);
}

static void check_and_destroy(struct problem *problem)
{
    char *expected = allocate(problem->count * size_of(problem->type));
    for (enum keel_reduction reduction = 0; reduction <= KEEL_XOR; reduction++) {
        if (!has_reduction(problem->type, reduction))
            continue;
        reference_reduce(problem->type, reduction, expected, problem->in, problem->inputs, problem->count);
        for (int i = 0; variants[i]; i++) {
            check_kernel(problem, reduction, variants[i], false, expected);
            check_kernel(problem, reduction, variants[i], true, expected);
            if (problem->inputs > 1)
                check_stages(problem, reduction, variants[i], expected);
        }
    }
    free(expected);
    problem_destroy(problem);
}

static void check_every_type(int inputs, size_t count)
{
    for (enum keel_type type = 0; type <= KEEL_BOOL; type++) {
        struct problem problem = problem_create(type, inputs, count);
        check_and_destroy(&problem);
    }
}

static void few_inputs(void **state)
{
    (void)state;
    static const size_t counts[] = {0, 1, 2, 7, 33, 64, 127, 512, 1099};
    for (int inputs = 1; inputs <= 17; inputs++)
        for (size_t i = 0; i < KEEL_COUNT_OF(counts); i++)
            check_every_type(inputs, counts[i]);
}

static void many_inputs(void **state)
{
    (void)state;
    static const int inputs[] = {31, 32, 33, 100, 255, 256, 257, 1023, 1024};
    for (size_t i = 0; i < KEEL_COUNT_OF(inputs); i++)
        check_every_type(inputs[i], 67);
}

static void every_length_of_tail(void **state)
{
    (void)state;
    for (size_t count = 1; count <= 129; count++) {
        check_every_type(2, count);
        check_every_type(5, count);
    }
}

static void edge_values_meet_each_other(void **state)
{
    (void)state;
    for (enum keel_type type = 0; type <= KEEL_BOOL; type++) {
        for (int inputs = 1; inputs <= 9; inputs++) {
            struct problem problem = problem_create(type, inputs, 2047);
            for (int input = 0; input < inputs; input++)
                for (size_t i = 0; i < problem.count; i++)
                    problem_set(&problem, input, i, edge_element(&formats[type], &problem.random));
            check_and_destroy(&problem);
        }
    }
}

/* Alone; with 0, where the average is a tie for every other denormal; and with values of any size. */
static void every_16_bit_float(void **state)
{
    (void)state;
    for (enum keel_type type = KEEL_FLOAT16; type <= KEEL_BFLOAT16; type++) {
        for (int inputs = 1; inputs <= 3; inputs++) {
            struct problem problem = problem_create(type, inputs, HALF_PATTERNS);
            for (size_t bits = 0; bits < HALF_PATTERNS; bits++) {
                problem_set(&problem, 0, bits, bits);
                if (inputs > 1)
                    problem_set(&problem, 1, bits, inputs == 2 ? 0 : random_bits(&problem.random));
            }
            check_and_destroy(&problem);
        }
    }
}

/* Worked out from keel.h, in case the kernels and the reference misread it in the same way. */
static void known_answers(void **state)
{
    (void)state;
    static const struct {
        enum keel_type type;
        enum keel_reduction reduction;
        int inputs;
        uint64_t in[5], out;
    } answers[] = {
        /* ((2^24 + 1) + (1 + 1)) + 0 is 2^24 + 2; from left to right it would be 2^24. */
        {KEEL_FLOAT32, KEEL_SUM, 5, {0x4b800000, 0x3f800000, 0x3f800000, 0x3f800000, 0}, 0x4b800001},
        {KEEL_FLOAT16, KEEL_SUM, 3, {0x6800, 0x3c00, 0x3c00}, 0x6801}, /* 2048 + 1 + 1, rounded once */
        {KEEL_FLOAT16, KEEL_AVERAGE, 2, {0x7bff, 0x7bff}, 0x7bff},     /* the sum alone would overflow */
        {KEEL_BFLOAT16, KEEL_SUM, 2, {0x4380, 0x3f80}, 0x4380},        /* 256 + 1 is a tie */
        {KEEL_FLOAT32, KEEL_SUM, 1, {0xff800001}, 0x7fc00000},
        {KEEL_FLOAT16, KEEL_MAX, 2, {0x7c00, 0xfc01}, 0x7e00},
        {KEEL_FLOAT32, KEEL_MIN, 2, {0, 0x80000000}, 0},
        {KEEL_FLOAT32, KEEL_MAX, 2, {0x80000000, 0}, 0x80000000},
        {KEEL_INT8, KEEL_AVERAGE, 2, {100, 101}, (uint8_t)-27}, /* 201 wraps to -55 */
        {KEEL_BOOL, KEEL_AND, 2, {1, 2}, 1},
        {KEEL_BOOL, KEEL_XOR, 2, {1, 2}, 0},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(answers); i++) {
        const uint64_t *in = answers[i].in;
        uint64_t out = 0;
        keel_kernel_find(answers[i].type, answers[i].reduction)(
            &out, (const void *[]){in, in + 1, in + 2, in + 3, in + 4}, answers[i].inputs, 1);
        assert_int_equal(out, answers[i].out);
    }
}

static void find_gives_the_fastest_kernel_or_none(void **state)
{
    (void)state;
    for (enum keel_type type = 0; type <= KEEL_BOOL; type++) {
        for (enum keel_reduction reduction = 0; reduction <= KEEL_XOR; reduction++) {
            keel_kernel *kernel = keel_kernel_find(type, reduction);
            assert_int_equal(kernel != NULL, has_reduction(type, reduction));
            assert_true(kernel == keel_variant_find(variants[0], type, reduction));
        }
    }
    assert_true(!keel_kernel_find(KEEL_TYPE_COUNT, KEEL_SUM) && !keel_kernel_find(KEEL_INT8, -1));
}

static void names_and_sizes(void **state)
{
    (void)state;
    for (enum keel_type type = 0; type <= KEEL_BOOL; type++) {
        assert_int_equal(keel_type_size(type), size_of(type));
        assert_true(strcmp(keel_type_name(type), formats[type].name) == 0);
    }
    for (enum keel_reduction reduction = 0; reduction <= KEEL_XOR; reduction++)
        assert_true(strcmp(keel_reduction_name(reduction), reduction_names[reduction]) == 0);
}

int main(void)
{
    for (int i = 0; i < MOST_VARIANTS && (variants[i] = keel_variant_at(i)); i++)
        print_message("checking the %s kernels\n", variants[i]->name);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(few_inputs),
        cmocka_unit_test(many_inputs),
        cmocka_unit_test(every_length_of_tail),
        cmocka_unit_test(edge_values_meet_each_other),
        cmocka_unit_test(every_16_bit_float),
        cmocka_unit_test(known_answers),
        cmocka_unit_test(find_gives_the_fastest_kernel_or_none),
        cmocka_unit_test(names_and_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
