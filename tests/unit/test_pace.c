#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#include "../random.h"
#include "base/clock.h"
#include "watch/pace.h"

enum { MOST = 8, SEEDS = 40 };

/* Ranks that work, and then wait for the last. Surveys come when the agent's would, in mid-step too. */
struct job {
    struct random random;
    int world;
    int64_t work_ns, transfer_ns;
    unsigned slow;   /* a bit for each rank that takes twice as long */
    bool starved;    /* those wait for a processor meanwhile */
    bool declared;   /* or are in a section */
    int64_t spike;   /* a random rank takes so many times as long */
    size_t spike_in; /* one of so many steps */
    bool unmarked;   /* the program marks no steps */

    int64_t now, survey_at, named_at;
    struct keel_standing ranks[MOST];
    struct keel_pace paces[MOST];
    unsigned named, caught_up;
    int namings;
};

static void survey(struct job *job, const int64_t *work_ns)
{
    struct keel_standing seen[MOST];
    int64_t into_ns = job->survey_at - job->now;
    for (int rank = 0; rank < job->world; rank++) {
        seen[rank] = job->ranks[rank];
        seen[rank].seen_ns = job->survey_at;
        seen[rank].waited_ns += KEEL_GREATER(into_ns - work_ns[rank], 0);
        seen[rank].step = job->unmarked ? KEEL_NO_STEP : seen[rank].calls;
        seen[rank].presence = KEEL_ALIVE;
        if (job->starved && job->slow >> rank & 1)
            seen[rank].queued_ns += KEEL_LESSER(into_ns, work_ns[rank]) / 2;
    }
    job->survey_at += keel_judge_pace(seen, job->world, job->paces) ? KEEL_SECOND / 4 : KEEL_SECOND;
    for (int rank = 0; rank < job->world; rank++) {
        job->caught_up |= (unsigned)(job->paces[rank].news == KEEL_PACE_CAUGHT_UP) << rank;
        if (job->paces[rank].news == KEEL_PACE_STRAGGLES) {
            job->named |= 1U << rank;
            job->named_at = job->now;
            job->namings++;
        }
    }
}

static void step(struct job *job)
{
    int64_t work_ns[MOST], longest = 0;
    bool spikes = job->spike && random_below(&job->random, job->spike_in) == 0;
    int unlucky = spikes ? (int)random_below(&job->random, (size_t)job->world) : -1;
    for (int rank = 0; rank < job->world; rank++) {
        work_ns[rank] = job->work_ns + (int64_t)random_below(&job->random, (size_t)job->work_ns / 10);
        work_ns[rank] *= rank == unlucky ? job->spike : 1 + (job->slow >> rank & 1);
        longest = KEEL_GREATER(longest, work_ns[rank] + job->transfer_ns);
    }
    while (job->survey_at < job->now + longest)
        survey(job, work_ns);
    job->now += longest;
    for (int rank = 0; rank < job->world; rank++) {
        bool is_slow = job->slow >> rank & 1;
        job->ranks[rank].calls++;
        job->ranks[rank].waited_ns += longest - work_ns[rank];
        job->ranks[rank].queued_ns += is_slow && job->starved ? work_ns[rank] / 2 : 0;
        job->ranks[rank].busy_until_ns = is_slow && job->declared ? job->now : 0;
    }
}

static void run(struct job *job, int64_t for_ns)
{
    for (int64_t until = job->now + for_ns; job->now < until;)
        step(job);
}

static struct job job_of(uint64_t seed, int64_t work_ns)
{
    return (struct job){.random = {seed}, .world = 2 + (int)(seed % (MOST - 1)), .work_ns = work_ns};
}

static void half_speed_is_named_once_an_episode(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        struct job job = job_of(seed, (int64_t)(1 + seed) * KEEL_MS / 2);
        int rank = (int)random_below(&job.random, (size_t)job.world);
        for (int episode = 1; episode <= 2; episode++) {
            int64_t began = job.now;
            job.slow = 1U << rank;
            run(&job, 30 * KEEL_SECOND);
            assert_int_equal(job.named, job.slow);
            assert_in_range(job.named_at - began, 0, 6 * KEEL_SECOND);
            assert_in_range(100 * job.paces[rank].cost, 45, 55);
            job.slow = job.caught_up = 0;
            run(&job, 5 * KEEL_SECOND);
            assert_int_equal(job.caught_up, job.named);
            assert_int_equal(job.namings, episode);
        }
    }
}

static void harder_cases_take_longer(void **state)
{
    (void)state;
    struct job jobs[] = {
        {.world = 4, .work_ns = 5 * KEEL_SECOND, .slow = 4},
        {.world = 4, .work_ns = 20 * KEEL_MS, .slow = 1, .transfer_ns = 40 * KEEL_MS},
        {.world = 3, .work_ns = 20 * KEEL_MS, .slow = 2, .unmarked = true},
        {.world = 8, .work_ns = 20 * KEEL_MS, .slow = 0xf0},
    };
    for (struct job *job = jobs; job < jobs + KEEL_COUNT_OF(jobs); job++) {
        run(job, 400 * KEEL_SECOND);
        assert_int_equal(job->named, job->slow);
    }
}

static void uneven_steps_name_nobody(void **state)
{
    (void)state;
    static const int64_t works[] = {2 * KEEL_MS, 20 * KEEL_MS, 100 * KEEL_MS, 2 * KEEL_SECOND};
    for (uint64_t seed = 0; seed < SEEDS * KEEL_COUNT_OF(works); seed++) {
        struct job job = job_of(seed, works[seed % KEEL_COUNT_OF(works)]);
        job.spike_in = seed / 4 % 2 ? 1 : 50;
        job.spike = job.spike_in == 1 ? 5 : 100;
        run(&job, 10000 * job.work_ns);
        assert_int_equal(job.named, 0);
    }
}

static void an_excused_rank_is_not_named(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        struct job job = job_of(seed, 20 * KEEL_MS);
        job.slow = 1;
        job.starved = seed % 2;
        job.declared = !job.starved;
        run(&job, 60 * KEEL_SECOND);
        assert_int_equal(job.named, 0);
    }
}

static void a_slow_start_names_nobody(void **state)
{
    (void)state;
    struct job job = {.world = 4, .work_ns = 20 * KEEL_MS, .slow = 1, .unmarked = true};
    run(&job, 20 * KEEL_SECOND);
    job.unmarked = false;
    job.work_ns = 10 * KEEL_SECOND;
    run(&job, 100 * KEEL_SECOND);
    job.slow = 0;
    run(&job, 1000 * KEEL_SECOND);
    assert_int_equal(job.named, 0);
}

static void a_new_controller_does_not_name_a_rank_again(void **state)
{
    (void)state;
    struct job job = {.world = 4, .work_ns = 20 * KEEL_MS, .slow = 2, .ranks[1].slow_percent = 50};
    run(&job, 30 * KEEL_SECOND);
    job.slow = 0;
    run(&job, 5 * KEEL_SECOND);
    assert_int_equal(job.named, 0);
    assert_int_equal(job.caught_up, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(half_speed_is_named_once_an_episode),
        cmocka_unit_test(harder_cases_take_longer),
        cmocka_unit_test(uneven_steps_name_nobody),
        cmocka_unit_test(an_excused_rank_is_not_named),
        cmocka_unit_test(a_slow_start_names_nobody),
        cmocka_unit_test(a_new_controller_does_not_name_a_rank_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
