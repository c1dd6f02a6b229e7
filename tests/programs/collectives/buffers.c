#include "buffers.h"

#include <stdlib.h>

enum { GUARD = 128, UNTOUCHED = 0xa5, LEAST_PERIOD = 500 };

/* Each rank's input repeats a pattern, which keeps the slow reference away from megabytes of data. The
 * period is odd and changes from plan to plan, so that data put in the wrong place still shows. */
struct patterns {
    size_t element_size, period;
    void *of[MOST_RANKS + 1]; /* of each rank, then of their reduction */
};

/* A rank's buffers, in elements. Where one is the rank's own part of the other, it starts at own_part. */
struct shape {
    size_t in, out, own_part;
};

static struct shape shape_of(const struct plan *plan)
{
    int me = plan->team->rank, size = plan->team->size;
    size_t mine = plan_part(plan, me, me), sent = plan_in_offset(plan, me, size),
           received = plan_out_offset(plan, size, me);
    switch (plan->kind) {
    case BARRIER:
        return (struct shape){0, 0, 0};
    case ALLGATHER:
    case ALLGATHERV:
    case GATHER:
        return (struct shape){mine, received, plan_out_offset(plan, me, me)};
    case REDUCE_SCATTER:
    case REDUCE_SCATTERV:
    case SCATTER:
        return (struct shape){sent, mine, plan_in_offset(plan, me, me)};
    case ALLTOALL:
    case ALLTOALLV:
        return (struct shape){sent, received, 0};
    default:
        return (struct shape){mine, mine, 0};
    }
}

static bool uses_input(const struct plan *plan)
{
    if (plan->kind == BROADCAST || plan->kind == SCATTER)
        return plan->team->rank == plan->root;
    return plan->kind != RECV;
}

static bool uses_output(const struct plan *plan)
{
    if (plan->kind == REDUCE || plan->kind == GATHER)
        return plan->team->rank == plan->root;
    return plan->kind != SEND;
}

static struct patterns patterns_create(const struct plan *plan)
{
    int size = plan->team->size;
    struct patterns patterns = {size_of(plan->type), (LEAST_PERIOD + plan->seed % LEAST_PERIOD) | 1, {0}};
    for (int rank = 0; rank < size; rank++) {
        struct random random = random_stream(plan->seed, rank);
        patterns.of[rank] = allocate(patterns.period * patterns.element_size);
        random_fill(plan->type, patterns.of[rank], patterns.period, size, &random);
    }
    patterns.of[size] = allocate(patterns.period * patterns.element_size);
    reference_reduce(plan->type, plan->reduction, patterns.of[size], (const void *const *)patterns.of, size,
                     patterns.period);
    return patterns;
}

/* Write elements [first, first + count) of a source, and return their end. */
static unsigned char *spell(const struct patterns *patterns, int source, size_t first, size_t count,
                            unsigned char *to)
{
    for (size_t at = first % patterns->period; count > 0; at = 0) {
        size_t run = count < patterns->period - at ? count : patterns->period - at;
        to = mempcpy(to, (const char *)patterns->of[source] + at * patterns->element_size,
                     run * patterns->element_size);
        count -= run;
    }
    return to;
}

static void spell_output(const struct plan *plan, const struct patterns *patterns, struct shape shape,
                         unsigned char *out)
{
    int me = plan->team->rank, size = plan->team->size;
    switch (plan->kind) {
    case BROADCAST:
    case SCATTER:
    case RECV:
        spell(patterns, plan->root, shape.own_part, shape.out, out);
        break;
    case ALLGATHER:
    case ALLGATHERV:
    case GATHER:
        for (int from = 0; from < size; from++)
            out = spell(patterns, from, 0, plan_part(plan, from, me), out);
        break;
    case ALLTOALL:
    case ALLTOALLV:
        for (int from = 0; from < size; from++)
            out = spell(patterns, from, plan_in_offset(plan, from, me), plan_part(plan, from, me), out);
        break;
    default:
        spell(patterns, size, shape.own_part, shape.out, out);
    }
}

static struct guarded guarded_create(size_t count, enum keel_type type, struct random *own)
{
    size_t start = GUARD + random_below(own, 16) * size_of(type),
           size = start + count * size_of(type) + GUARD;
    return (struct guarded){size, start, memset(allocate(size), UNTOUCHED, size), allocate(size)};
}

static struct buffers lay_out(const struct plan *plan, struct shape shape, struct random *own)
{
    bool can_share = uses_input(plan) && uses_output(plan) && plan->kind != ALLTOALLV;
    struct buffers buffers = {.in_place = can_share && (plan->kind == BROADCAST || one_in(2, own))};
    bool in_is_part = shape.in < shape.out, out_is_part = shape.out < shape.in;
    bool same_start = plan->kind != ALLGATHERV && plan->kind != REDUCE_SCATTERV && one_in(3, own);
    size_t part = same_start ? 0 : shape.own_part * size_of(plan->type);
    buffers.input = guarded_create(buffers.in_place ? 0 : shape.in, plan->type, own);
    buffers.output = guarded_create(buffers.in_place && out_is_part ? shape.in : shape.out, plan->type, own);
    unsigned char *out = buffers.output.actual + buffers.output.start;
    buffers.in =
        buffers.in_place ? out + (in_is_part ? part : 0) : buffers.input.actual + buffers.input.start;
    buffers.out = buffers.in_place && out_is_part ? out + part : out;
    return buffers;
}

struct buffers buffers_create(const struct plan *plan, struct random *own)
{
    struct shape shape = shape_of(plan);
    struct patterns patterns = patterns_create(plan);
    struct buffers buffers = lay_out(plan, shape, own);
    if (uses_input(plan))
        spell(&patterns, plan->team->rank, 0, shape.in, buffers.in);
    memcpy(buffers.input.expected, buffers.input.actual, buffers.input.size);
    memcpy(buffers.output.expected, buffers.output.actual, buffers.output.size);
    if (uses_output(plan))
        spell_output(plan, &patterns, shape,
                     buffers.output.expected + ((unsigned char *)buffers.out - buffers.output.actual));
    for (int source = 0; source <= plan->team->size; source++)
        free(patterns.of[source]);

    if ((!uses_input(plan) || shape.in == 0) && one_in(2, own))
        buffers.in = NULL;
    if ((!uses_output(plan) || shape.out == 0) && one_in(2, own))
        buffers.out = NULL;
    return buffers;
}

static void verify_and_destroy(struct guarded *guarded, const struct trial *trial, const char *what,
                               const char *role)
{
    if (memcmp(guarded->actual, guarded->expected, guarded->size) != 0) {
        size_t at = 0;
        while (guarded->actual[at] == guarded->expected[at])
            at++;
        fail(trial, "%s: byte %td of the %s of %zu bytes is 0x%02x, not 0x%02x (0x%02x is untouched)", what,
             (ptrdiff_t)(at - guarded->start), role, guarded->size - guarded->start - GUARD,
             guarded->actual[at], guarded->expected[at], UNTOUCHED);
    }
    free(guarded->actual);
    free(guarded->expected);
}

void buffers_verify_and_destroy(struct buffers *buffers, const struct trial *trial, const char *what)
{
    verify_and_destroy(&buffers->input, trial, what, "input");
    verify_and_destroy(&buffers->output, trial, what, buffers->in_place ? "in-place buffer" : "output");
}
