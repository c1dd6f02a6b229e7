/* The recovery's state machine: single decisions, then seeded runs against a model of the ranks. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "../random.h"
#include "base/clock.h"
#include "base/settings.h"
#include "control/recovery.h"

#define RANKS 3
#define NONE KEEL_NO_STEP

static struct keel_recovery *machine;
static int64_t now;
static uint32_t epoch;

static struct keel_actions feed(struct keel_event event)
{
    event.now_ns = now;
    struct keel_actions act = keel_recovery_step(machine, event);
    epoch = act.epoch ? act.epoch : epoch;
    return act;
}

static struct keel_actions tell(enum keel_event_type type, int rank)
{
    return feed((struct keel_event){.type = type, .rank = rank, .epoch = epoch});
}

static struct keel_actions kill_at(int rank, uint64_t step)
{
    return feed((struct keel_event){.type = KEEL_EV_DIED, .rank = rank, .step = step, .from_outside = true});
}

static struct keel_event readiness(int rank, uint64_t held0, uint64_t held1, uint64_t frontier)
{
    return (struct keel_event){.type = KEEL_EV_READY,
                               .rank = rank,
                               .epoch = epoch,
                               .ready = {{held0, held1}, frontier, true, {0}, 0}};
}

static struct keel_actions finish_step(uint64_t step)
{
    return feed((struct keel_event){.type = KEEL_EV_STEP_DONE, .epoch = epoch, .step = step});
}

static void resume_at(uint64_t generation)
{
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(feed(readiness(rank, generation, NONE, generation + 1)).resume, rank == RANKS - 1);
}

static void create(int64_t max_restarts)
{
    keel_recovery_destroy(machine);
    machine = keel_recovery_create(RANKS, (struct keel_policy){.recover = true,
                                                               .max_restarts = max_restarts,
                                                               .stuck_after_ns = KEEL_AUTO,
                                                               .choice_ns = 30 * KEEL_SECOND});
    now = 0;
    epoch = 1;
}

static void begin_running(int64_t max_restarts)
{
    create(max_restarts);
    tell(KEEL_EV_JOINED, 0);
    tell(KEEL_EV_PROTECTS, 0);
    resume_at(NONE);
    assert_true(finish_step(0).running);
}

static int destroy(void **state)
{
    (void)state;
    keel_recovery_destroy(machine);
    machine = NULL;
    return 0;
}

static void a_recovery_is_timed_by_phase(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    kill_at(1, 7);
    now += KEEL_MS;
    feed(readiness(0, 6, 7, 8));
    now += KEEL_MS;
    feed(readiness(2, 6, 7, 8));
    now += 30 * KEEL_MS;
    feed(readiness(1, 6, 7, 8));
    now += 9 * KEEL_MS;
    struct keel_event done = {.type = KEEL_EV_STEP_DONE,
                              .epoch = keel_recovery_course(machine)->epoch,
                              .step = 7,
                              .stepping_ns = 5 * KEEL_MS};
    struct keel_recovered times = feed(done).recovery;
    assert_int_equal(times.stopped_ns, 2 * KEEL_MS);
    assert_int_equal(times.started_ns, 32 * KEEL_MS);
    assert_int_equal(times.loaded_ns, 36 * KEEL_MS);
    assert_int_equal(times.took_ns, 41 * KEEL_MS);
}

static void the_newest_generation_that_all_hold_is_chosen(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    assert_int_equal(kill_at(1, 7).replace, 1);
    assert_int_equal(keel_course_prologue(keel_recovery_course(machine)), KEEL_PROLOGUE_REPLAY);
    feed(readiness(0, 8, 7, 8));
    feed(readiness(2, 6, 7, 8));
    struct keel_actions act = feed(readiness(1, NONE, 7, 8));
    assert_true(act.resume);
    assert_int_equal(act.from.generation, 7);
    now += 5 * KEEL_MS;
    act = finish_step(7);
    assert_true(act.recovered && !act.running && !act.recovery.restarted);
    assert_int_equal(act.recovery.steps_repeated, 1);
    assert_int_equal(act.recovery.took_ns, 5 * KEEL_MS);
    assert_false(finish_step(7).recovered);
}

static void word_from_an_old_epoch_is_ignored(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    kill_at(1, 7);
    struct keel_event stale = readiness(0, 7, NONE, 8);
    feed(stale);
    kill_at(2, 7);
    feed(stale);
    assert_false(feed((struct keel_event){.type = KEEL_EV_STEP_DONE, .epoch = stale.epoch}).recovered);
    feed(readiness(1, 7, NONE, 8));
    assert_false(feed(readiness(2, 7, NONE, 8)).resume);
    assert_true(feed(readiness(0, 7, NONE, 8)).resume);
}

static void restarts_are_counted_over_the_last_hour(void **state)
{
    (void)state;
    static const int minutes[] = {0, 30, 61, 91};
    begin_running(2);
    for (uint64_t i = 0; i < KEEL_COUNT_OF(minutes); i++) {
        now = minutes[i] * 60 * KEEL_SECOND;
        assert_int_equal(kill_at(0, i).verdict, KEEL_GOES_ON);
        assert_int_equal(kill_at(1, i).verdict, KEEL_GOES_ON);
        resume_at(i);
        finish_step(i);
    }
    now += 29 * 60 * KEEL_SECOND;
    assert_int_equal(kill_at(2, 9).verdict, KEEL_OUT_OF_RESTARTS);
}

static void only_deaths_at_a_step_make_a_crash_loop(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    kill_at(1, 7);
    kill_at(1, 7);
    for (int i = 0; i < KEEL_CRASHES_AT_A_STEP; i++)
        assert_int_equal(kill_at(1, NONE).verdict, KEEL_GOES_ON);
    assert_int_equal(kill_at(1, 7).verdict, KEEL_CRASH_LOOP);
}

static void a_survivor_gets_the_jobs_own_timeout(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    feed((struct keel_event){.type = KEEL_EV_TIMEOUT, .timeout_ns = 7200 * KEEL_SECOND});
    assert_int_equal(kill_at(0, 3).wake_at_ns, 7200 * KEEL_SECOND);
    feed(readiness(1, 3, NONE, 4));
    now = 7199 * KEEL_SECOND;
    assert_int_equal(tell(KEEL_EV_TIMER, 0).restart, KEEL_RESTART_NONE);
    now += KEEL_SECOND;
    assert_int_equal(tell(KEEL_EV_TIMER, 0).restart, KEEL_RESTART_WEDGED);
    for (int rank = 0; rank < RANKS; rank++)
        assert_int_equal(keel_recovery_was_wedged(machine, rank), rank == 2);
    assert_int_equal(keel_course_prologue(keel_recovery_course(machine)), KEEL_PROLOGUE_CONFIRM);
}

static void declared_work_extends_a_survivors_time(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    int64_t patience = now = kill_at(0, 3).wake_at_ns;
    struct keel_actions act = feed((struct keel_event){.type = KEEL_EV_TIMER, .busy_until_ns = KEEL_NEVER});
    assert_true(act.restart == KEEL_RESTART_NONE && act.wake_at_ns == 2 * patience);
    struct keel_event after_the_work = {.type = KEEL_EV_TIMER, .busy_until_ns = 2 * patience - 5};
    now = act.wake_at_ns;
    now = feed(after_the_work).wake_at_ns;
    assert_int_equal(now, 3 * patience - 5);
    assert_int_equal(feed(after_the_work).restart, KEEL_RESTART_WEDGED);
}

static void a_survivor_that_has_left_the_loop_restarts_all(void **state)
{
    (void)state;
    begin_running(KEEL_AUTO);
    kill_at(0, 3);
    assert_int_equal(tell(KEEL_EV_LEFT, 1).restart, KEEL_RESTART_OUTSIDE_LOOP);
}

static void an_early_kill_waits_to_learn_whether_the_job_protects_state(void **state)
{
    (void)state;
    create(KEEL_AUTO);
    assert_true(kill_at(1, NONE).blame);
    assert_int_equal(tell(KEEL_EV_PROTECTS, 0).restart, KEEL_RESTART_OUTSIDE_LOOP);

    create(KEEL_AUTO);
    now = kill_at(1, NONE).wake_at_ns;
    assert_false(feed((struct keel_event){.type = KEEL_EV_DIED, .rank = 0, .step = NONE}).blame);
    struct keel_actions act = tell(KEEL_EV_TIMER, 0);
    assert_int_equal(act.verdict, KEEL_UNPROTECTED);
    assert_int_equal(act.culprit, 1);
}

static void a_rank_that_exits_before_the_loop_is_missed(void **state)
{
    (void)state;
    create(KEEL_AUTO);
    assert_int_equal(tell(KEEL_EV_EXITED, 2).absent, -1);
    assert_int_equal(feed(readiness(0, NONE, NONE, 0)).absent, 2);
}

/* A rank of the model does one thing a turn, and notices a new epoch only where a real one does. */
struct model_rank {
    enum { PARKING, PARKED, STEPPING, DISOWNING, WRITING, VOTING } at;
    uint32_t epoch;
    uint64_t held[2], next, frontier;
    int slot;
};

static struct model_rank model[RANKS];
static uint64_t committed; /* the newest generation whose vote some rank has passed */

static bool holds(const struct model_rank *rank, uint64_t generation)
{
    return rank->held[0] == generation || rank->held[1] == generation;
}

static void check_and_resume(struct keel_resume from)
{
    assert_in_range(from.generation, committed, committed + 1);
    assert_in_range(from.frontier, from.generation, from.generation + 1);
    for (struct model_rank *rank = model; rank < model + RANKS; rank++) {
        assert_true(rank->at == PARKED && rank->epoch == epoch && holds(rank, from.generation));
        rank->slot = rank->held[0] == from.generation;
        rank->held[rank->slot] = NONE;
        rank->next = committed = from.generation;
        rank->at = STEPPING;
    }
}

static void vote(struct model_rank *rank)
{
    for (const struct model_rank *other = model; other < model + RANKS; other++)
        if (!holds(other, rank->next))
            return;
    committed = KEEL_GREATER(committed, rank->next);
    feed((struct keel_event){.type = KEEL_EV_STEP_DONE, .epoch = rank->epoch, .step = rank->next - 1});
    rank->slot = !rank->slot;
    rank->at = STEPPING;
}

static void take_turn(int number)
{
    struct model_rank *rank = &model[number];
    struct keel_actions act;
    if (rank->epoch != epoch && rank->at != DISOWNING && rank->at != WRITING)
        rank->at = PARKING;
    switch (rank->at) {
    case PARKING:
        rank->at = PARKED;
        rank->epoch = epoch;
        if ((act = feed(readiness(number, rank->held[0], rank->held[1], rank->frontier))).resume)
            check_and_resume(act.from);
        break;
    case STEPPING:
        rank->next++;
        rank->frontier = KEEL_GREATER(rank->frontier, rank->next);
        rank->at = DISOWNING;
        break;
    case DISOWNING:
    case WRITING:
        rank->held[rank->slot] = rank->at == WRITING ? rank->next : NONE;
        rank->at++;
        break;
    case VOTING:
        vote(rank);
        break;
    case PARKED:
        break;
    }
}

static void no_order_of_kills_loses_a_committed_step(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 500; seed++) {
        struct random random = random_stream(seed, 0);
        begin_running(1000000);
        committed = 0;
        for (int rank = 0; rank < RANKS; rank++)
            model[rank] = (struct model_rank){STEPPING, epoch, {0, NONE}, 0, 0, 1};
        for (uint64_t turn = 0; turn < 3000; turn++) {
            int rank = (int)random_below(&random, RANKS);
            if (random_below(&random, 25) > 0) {
                take_turn(rank);
                continue;
            }
            assert_int_equal(kill_at(rank, turn).replace, rank);
            model[rank].at = PARKING;
        }
        assert_true(committed > 10);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_recovery_is_timed_by_phase),
        cmocka_unit_test(the_newest_generation_that_all_hold_is_chosen),
        cmocka_unit_test(word_from_an_old_epoch_is_ignored),
        cmocka_unit_test(restarts_are_counted_over_the_last_hour),
        cmocka_unit_test(only_deaths_at_a_step_make_a_crash_loop),
        cmocka_unit_test(a_survivor_gets_the_jobs_own_timeout),
        cmocka_unit_test(declared_work_extends_a_survivors_time),
        cmocka_unit_test(a_survivor_that_has_left_the_loop_restarts_all),
        cmocka_unit_test(an_early_kill_waits_to_learn_whether_the_job_protects_state),
        cmocka_unit_test(a_rank_that_exits_before_the_loop_is_missed),
        cmocka_unit_test(no_order_of_kills_loses_a_committed_step),
    };
    return cmocka_run_group_tests(tests, NULL, destroy);
}
