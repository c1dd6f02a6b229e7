/* Who holds up a job: single cases, then seeded graphs of waits against a plain walk along them. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "../random.h"
#include "base/clock.h"
#include "watch/stall.h"

#define WORLD 8
#define SECONDS(n) ((n)*KEEL_SECOND)

static struct keel_limits limits;
static struct keel_standing ranks[WORLD];
static unsigned guilty;

static int all_compute(void **state)
{
    (void)state;
    limits =
        (struct keel_limits){.running = {SECONDS(10), SECONDS(100)}, .starting = {SECONDS(15), SECONDS(300)}};
    for (int rank = 0; rank < WORLD; rank++)
        ranks[rank] = (struct keel_standing){.presence = KEEL_ALIVE,
                                             .phase = KEEL_PHASE_STEP,
                                             .node = rank / 2,
                                             .calls = 9,
                                             .still_ns = SECONDS(20)};
    return 0;
}

static void waits(int rank, int awaited)
{
    ranks[rank].wait = KEEL_WAIT_PEER;
    ranks[rank].in_call = true;
    ranks[rank].awaited = awaited;
}

static void all_still_for(int64_t ns)
{
    for (int rank = 0; rank < WORLD; rank++)
        ranks[rank].still_ns = ns;
}

static struct keel_stall judge(void)
{
    struct keel_part parts[WORLD];
    struct keel_stall stall = keel_find_stall(ranks, WORLD, limits, parts);
    guilty = 0;
    for (int rank = 0; rank < WORLD; rank++)
        guilty |= (unsigned)parts[rank].guilty << rank;
    return stall;
}

static void expect(enum keel_stall_kind kind, bool is_fault, unsigned culprits)
{
    struct keel_stall stall = judge();
    assert_int_equal(stall.kind, kind);
    assert_int_equal(stall.is_fault, is_fault);
    assert_int_equal(guilty, culprits);
}

static void long_work_that_nobody_waits_for_is_no_stall(void **state)
{
    (void)state;
    all_still_for(SECONDS(1000));
    expect(KEEL_STALL_NONE, false, 0);
}

static void a_rank_that_was_just_let_go_is_not_blamed(void **state)
{
    (void)state;
    all_still_for(SECONDS(1000));
    waits(0, 1);
    expect(KEEL_STALL_STUCK, true, 1 << 1);
    ranks[1].still_ns = KEEL_MS;
    expect(KEEL_STALL_NONE, false, 0);
}

static void a_late_waiter_is_not_blamed_under_a_short_limit(void **state)
{
    (void)state;
    limits.running = (struct keel_patience){KEEL_NEVER, SECONDS(1)};
    waits(0, 1);
    waits(1, 2);
    ranks[1].still_ns = 900 * KEEL_MS;
    expect(KEEL_STALL_NONE, false, 0);
    ranks[1].still_ns = SECONDS(1);
    expect(KEEL_STALL_STUCK, true, 1 << 2);
    waits(3, 2);
    ranks[1].still_ns = 600 * KEEL_MS;
    expect(KEEL_STALL_STUCK, true, 1 << 2);
}

static void a_section_excuses_until_it_is_overdue(void **state)
{
    (void)state;
    waits(0, 1);
    strcpy(ranks[1].section, "saving");
    expect(KEEL_STALL_NONE, false, 0);
    ranks[1].overdue = true;
    expect(KEEL_STALL_STUCK, false, 1 << 1);
}

static void a_fault_takes_those_near_the_limit_too(void **state)
{
    (void)state;
    all_still_for(SECONDS(100));
    for (int rank = 0; rank < 3; rank++)
        waits(rank, rank + 3);
    ranks[3].still_ns = SECONDS(99);
    ranks[5].still_ns = SECONDS(20);
    expect(KEEL_STALL_STUCK, true, 1 << 3 | 1 << 4);
}

static void a_start_has_its_own_limit(void **state)
{
    (void)state;
    all_still_for(SECONDS(200));
    for (int rank = 1; rank < WORLD; rank++)
        ranks[rank].wait = KEEL_WAIT_LOOP;
    ranks[0].phase = KEEL_PHASE_PROLOGUE;
    expect(KEEL_STALL_STUCK, false, 1);
    ranks[0].phase = KEEL_PHASE_STARTING;
    all_still_for(SECONDS(300));
    expect(KEEL_STALL_ABSENT, true, 1);
}

static void an_unanswered_ping_makes_a_cycle_a_link(void **state)
{
    (void)state;
    waits(0, 2);
    waits(2, 4);
    waits(4, 0);
    expect(KEEL_STALL_CYCLE, false, 1 << 0 | 1 << 2 | 1 << 4);
    ranks[2].reach = KEEL_PINGED;
    expect(KEEL_STALL_NONE, false, 0);
    ranks[2].reach = KEEL_UNREACHED;
    expect(KEEL_STALL_LINK, false, 1 << 2 | 1 << 4);
    assert_int_equal(judge().witness, 2);
    ranks[2].reach = KEEL_BROKEN;
    expect(KEEL_STALL_BROKEN, true, 1 << 2 | 1 << 4);
}

static void a_node_that_has_not_answered_explains_a_wait(void **state)
{
    (void)state;
    waits(0, 2);
    ranks[0].reach = KEEL_UNREACHED;
    ranks[2] = (struct keel_standing){0};
    expect(KEEL_STALL_NONE, false, 0);
}

static void snapshots_that_never_come_back_are_named(void **state)
{
    (void)state;
    for (int rank = 2; rank < WORLD; rank++)
        ranks[rank].wait = KEEL_WAIT_LOOP;
    ranks[0] = ranks[1] = (struct keel_standing){.presence = KEEL_NO_PROCESS, .refilling = true};
    all_still_for(SECONDS(20));
    expect(KEEL_STALL_NONE, false, 0);
    all_still_for(SECONDS(200));
    expect(KEEL_STALL_REFILL, false, 1 << 0 | 1 << 1);
    all_still_for(SECONDS(400));
    expect(KEEL_STALL_REFILL, true, 1 << 0 | 1 << 1);
}

static void the_wait_for_addresses_counts_from_the_last_arrival(void **state)
{
    (void)state;
    all_still_for(SECONDS(1000));
    for (int rank = 0; rank < WORLD; rank++)
        ranks[rank].wait = KEEL_WAIT_ADDRESSES;
    expect(KEEL_STALL_UNEXPLAINED, true, 0);
    waits(2, 0);
    ranks[2].reach = KEEL_UNREACHED;
    expect(KEEL_STALL_UNEXPLAINED, true, 0);
    ranks[3].still_ns = KEEL_MS;
    expect(KEEL_STALL_NONE, false, 0);
}

static void a_wait_for_a_key_accuses_only_the_one_rank_that_could_set_it(void **state)
{
    (void)state;
    all_still_for(SECONDS(1000));
    ranks[1].wait = KEEL_WAIT_STORE;
    expect(KEEL_STALL_ANY_SETTER, false, 0);
    assert_int_equal(judge().witness, 1);
    ranks[7].phase = KEEL_PHASE_STARTING;
    expect(KEEL_STALL_ABSENT, true, 1 << 7);
    ranks[7].presence = KEEL_EXITED;
    for (int rank = 2; rank < 7; rank++)
        waits(rank, 1);
    expect(KEEL_STALL_STUCK, true, 1 << 0);
    strcpy(ranks[0].section, "downloading");
    expect(KEEL_STALL_NONE, false, 0);
    ranks[0].section[0] = '\0';
    waits(0, 1);
    expect(KEEL_STALL_NO_SETTER, true, 1 << 1);
}

static void firmer_grounds_come_before_a_wait_for_a_key(void **state)
{
    (void)state;
    ranks[1].wait = KEEL_WAIT_STORE;
    waits(2, 3);
    expect(KEEL_STALL_STUCK, false, 1 << 3);
}

static void a_stopped_rank_is_named_when_all_others_have_exited(void **state)
{
    (void)state;
    for (int rank = 0; rank < WORLD; rank++)
        ranks[rank].presence = KEEL_STOPPED;
    expect(KEEL_STALL_NONE, false, 0);
    for (int rank = 1; rank < WORLD; rank++)
        ranks[rank].presence = KEEL_EXITED;
    expect(KEEL_STALL_STOPPED, false, 1 << 0);
}

static void a_stop_does_not_hide_an_absence_when_only_the_start_is_watched(void **state)
{
    (void)state;
    limits.only_start = true;
    waits(0, 2);
    ranks[1].presence = ranks[2].presence = KEEL_STOPPED;
    expect(KEEL_STALL_NONE, false, 0);
    ranks[2].phase = KEEL_PHASE_STARTING;
    expect(KEEL_STALL_ABSENT, false, 1 << 2);
}

/* Each rank waits for a random one, or computes. A walk of WORLD steps ends at a chain's end or on a cycle.
 */
static void any_graph_of_waits_names_its_ends_or_else_its_cycles(void **state)
{
    struct random seed = {1};
    int cycles = 0;
    for (int trial = 0; trial < 20000; trial++) {
        unsigned ends = 0, circling = 0;
        all_compute(state);
        for (int rank = 0; rank < WORLD; rank++)
            if (random_below(&seed, 6) > 0)
                waits(rank, (int)random_below(&seed, WORLD));
        for (int start = 0; start < WORLD; start++) {
            int rank = start;
            for (int step = 0; step < WORLD && ranks[rank].wait; step++) {
                rank = ranks[rank].awaited;
                circling |= (unsigned)(rank == start) << start;
            }
            ends |= (unsigned)(rank != start && !ranks[rank].wait) << rank;
        }
        expect(ends       ? KEEL_STALL_STUCK
               : circling ? KEEL_STALL_CYCLE
                          : KEEL_STALL_NONE,
               false, ends ? ends : circling);
        cycles += !ends && circling;
    }
    assert_true(cycles > 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(long_work_that_nobody_waits_for_is_no_stall, all_compute),
        cmocka_unit_test_setup(a_rank_that_was_just_let_go_is_not_blamed, all_compute),
        cmocka_unit_test_setup(a_late_waiter_is_not_blamed_under_a_short_limit, all_compute),
        cmocka_unit_test_setup(a_section_excuses_until_it_is_overdue, all_compute),
        cmocka_unit_test_setup(a_fault_takes_those_near_the_limit_too, all_compute),
        cmocka_unit_test_setup(a_start_has_its_own_limit, all_compute),
        cmocka_unit_test_setup(an_unanswered_ping_makes_a_cycle_a_link, all_compute),
        cmocka_unit_test_setup(a_node_that_has_not_answered_explains_a_wait, all_compute),
        cmocka_unit_test_setup(snapshots_that_never_come_back_are_named, all_compute),
        cmocka_unit_test_setup(the_wait_for_addresses_counts_from_the_last_arrival, all_compute),
        cmocka_unit_test_setup(a_wait_for_a_key_accuses_only_the_one_rank_that_could_set_it, all_compute),
        cmocka_unit_test_setup(firmer_grounds_come_before_a_wait_for_a_key, all_compute),
        cmocka_unit_test_setup(a_stopped_rank_is_named_when_all_others_have_exited, all_compute),
        cmocka_unit_test_setup(a_stop_does_not_hide_an_absence_when_only_the_start_is_watched, all_compute),
        cmocka_unit_test(any_graph_of_waits_names_its_ends_or_else_its_cycles),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
