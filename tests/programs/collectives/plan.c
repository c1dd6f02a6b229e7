#include "plan.h"

#include <stdio.h>

static size_t near(size_t bytes, enum keel_type type, struct random *random)
{
    return bytes / size_of(type) - 2 + random_below(random, 5);
}

/* Mostly at the edges: of vectors and cache lines, of a staging slot or a rank's share of it, of all four. */
static size_t random_count(enum keel_type type, int ranks, struct random *random)
{
    switch (random_below(random, 16)) {
    case 0:
        return 0;
    case 1:
    case 2:
        return 1;
    case 3:
    case 4:
        return 2 * random_below(random, 100) + 1;
    case 5:
    case 6:
    case 7:
        return near(32 << random_below(random, 2), type, random);
    case 8:
        return near(SLOT_BYTES / ranks, type, random);
    case 9:
        return near(SLOT_BYTES << random_below(random, 3), type, random);
    case 10:
        return (4 * (size_t)SLOT_BYTES + random_below(random, 24 * SLOT_BYTES / ranks)) / size_of(type);
    default:
        return random_below(random, 2 * SLOT_BYTES >> random_below(random, 14)) / size_of(type);
    }
}

struct plan plan_random(const struct team *team, enum kind kind, struct random *shared)
{
    struct plan plan = {.team = team, .kind = kind, .seed = random_bits(shared)};
    /* Half are float sums, the only results that show a wrong order. */
    bool float_sum = one_in(2, shared);
    do {
        plan.type = (enum keel_type)random_below(shared, float_sum ? KEEL_FLOAT64 + 1 : TYPES);
        plan.reduction = (enum keel_reduction)random_below(shared, float_sum ? KEEL_AVERAGE + 1 : REDUCTIONS);
    } while (!has_reduction(plan.type, plan.reduction));
    plan.count = random_count(plan.type, team->size, shared);
    plan.root = (int)random_below(shared, team->size);
    plan.receiver = (int)random_below(shared, team->size);
    return plan;
}

static size_t variable_count(const struct plan *plan, int which)
{
    struct random random = random_stream(~plan->seed, which);
    /* Now and then no part is larger than the plan's count, so that all are small or all empty. */
    size_t count = one_in(4, &random) ? 0 : random_count(plan->type, plan->team->size, &random);
    return plan->seed % 2 ? count % (plan->count + 1) : count;
}

size_t plan_part(const struct plan *plan, int from, int to)
{
    switch (plan->kind) {
    case ALLGATHERV:
        return variable_count(plan, from);
    case REDUCE_SCATTERV:
        return variable_count(plan, to);
    case ALLTOALLV:
        return variable_count(plan, from * MOST_RANKS + to);
    default:
        return plan->count;
    }
}

size_t plan_in_offset(const struct plan *plan, int from, int to)
{
    size_t offset = 0;
    for (int rank = 0; rank < to; rank++)
        offset += plan_part(plan, from, rank);
    return offset;
}

size_t plan_out_offset(const struct plan *plan, int from, int to)
{
    size_t offset = 0;
    for (int rank = 0; rank < from; rank++)
        offset += plan_part(plan, rank, to);
    return offset;
}

void plan_describe(const struct plan *plan, char *text, size_t size)
{
    static const char *const names[] = {
        "barrier",         "broadcast", "reduce",    "allreduce", "allgather", "allgatherv", "reduce_scatter",
        "reduce_scatterv", "alltoall",  "alltoallv", "gather",    "scatter",   "send",       "recv"};
    snprintf(text, size, "%s (%s, %s, count %zu, root or sender %d, tag %d) as rank %d of %d",
             names[plan->kind], formats[plan->type].name, reduction_names[plan->reduction], plan->count,
             plan->root, plan->tag, plan->team->rank, plan->team->size);
}
