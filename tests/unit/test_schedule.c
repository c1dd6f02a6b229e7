/* The traffic of large collectives across nodes, for more ranks than a test can start. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/util.h"
#include "coll/schedule.h"

enum { MOST_RANKS = 70 };

/* In bytes, from the first index to the second, as each end expects it. */
struct traffic {
    size_t sent[MOST_RANKS][MOST_RANKS], received[MOST_RANKS][MOST_RANKS];
    size_t scratch; /* the most that a round needs */
};

static const struct traffic *traffic_of(struct keel_shape shape)
{
    static struct traffic traffic;
    struct keel_schedule schedule = {0};
    traffic = (struct traffic){0};
    for (shape.rank = 0; shape.rank < shape.size; shape.rank++) {
        for (size_t round = 0; round < keel_schedule_rounds(&shape); round++) {
            assert_true(keel_schedule_round(&schedule, &shape, round));
            traffic.scratch = KEEL_GREATER(traffic.scratch, schedule.scratch);
            for (const struct keel_step *step = schedule.steps; step < schedule.steps + schedule.count;
                 step++) {
                if (step->kind == KEEL_STEP_SEND)
                    traffic.sent[shape.rank][step->peer] += step->size;
                if (step->kind == KEEL_STEP_RECEIVE)
                    traffic.received[step->peer][shape.rank] += step->size;
            }
        }
    }
    free(schedule.steps);
    assert_memory_equal(traffic.sent, traffic.received, sizeof traffic.sent);
    return &traffic;
}

/* What the ranks of one node send to all others. */
static size_t leaving(const struct traffic *traffic, int node, int ranks_per_node)
{
    size_t bytes = 0;
    for (int from = node * ranks_per_node; from < (node + 1) * ranks_per_node; from++)
        for (int to = 0; to < MOST_RANKS; to++)
            bytes += to / ranks_per_node != node ? traffic->sent[from][to] : 0;
    return bytes;
}

static void an_all_reduce_moves_the_fewest_bytes_between_nodes(void **state)
{
    (void)state;
    size_t bytes = 4 * KEEL_MIB;
    for (int per_node = 1; per_node <= 8; per_node *= 2) {
        for (int nodes = 2; nodes * per_node <= MOST_RANKS; nodes++) {
            const struct traffic *traffic = traffic_of((struct keel_shape){
                .kind = KEEL_CALL_ALLREDUCE, .size = nodes * per_node, .bytes = bytes, .widening = 1});
            size_t total = 0, share = bytes >> keel_tree_levels(nodes);
            for (int node = 0; node < nodes; node++) {
                assert_true(leaving(traffic, node, per_node) <= 2 * (bytes - share));
                total += leaving(traffic, node, per_node);
            }
            assert_int_equal(total, 2 * (size_t)(nodes - 1) * bytes);
        }
    }
}

static void ranks_use_few_peers_and_bounded_memory(void **state)
{
    (void)state;
    for (int size = 2; size <= MOST_RANKS; size += size < 17 ? 1 : 8) {
        for (enum keel_call_kind kind = KEEL_CALL_BROADCAST; kind <= KEEL_CALL_SCATTER; kind++) {
            if (keel_call_traits[kind].varies)
                continue;
            const struct traffic *traffic =
                traffic_of((struct keel_shape){.kind = kind,
                                               .size = size,
                                               .root = size / 3,
                                               .bytes = 300002,
                                               .widening = keel_call_traits[kind].reduces ? 2 : 1});
            int pairs = 0;
            for (int from = 0; from < size; from++)
                for (int to = 0; to < size; to++)
                    pairs += traffic->sent[from][to] > 0;
            assert_true(kind == KEEL_CALL_ALLTOALL || pairs <= 2 * size * keel_tree_levels(size));
            assert_true(traffic->scratch <= 16 * KEEL_MIB);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_all_reduce_moves_the_fewest_bytes_between_nodes),
        cmocka_unit_test(ranks_use_few_peers_and_bounded_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
