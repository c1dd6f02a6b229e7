/* A seeded property test of keel.h's communication, run on every rank:
 *
 *     keel run -n N -- collectives SEED CASES [CHECK]
 *
 * Case after case takes the next routine check, or always the named one. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "trial.h"

static const struct check {
    const char *name;
    void (*run)(struct trial *trial);
} checks[] = {
    {"each-collective", check_each_collective},
    {"overlapping-groups", check_overlapping_groups},
    {"twin-groups", check_twin_groups},
    {"two-threads", check_two_threads},
    {"barrier-holds", check_barrier_holds},
    {"cutting", check_cutting},
    {"ring", check_ring},
    {"tags", check_tags},
    /* These two run only by name. */
    {"bad-arguments", check_bad_arguments},
    {"huge-count", check_huge_count},
};
enum { CHECKS = sizeof checks / sizeof *checks, ROUTINE_CHECKS = CHECKS - 2 };

static const struct check *find_check(const char *name)
{
    for (int i = 0; i < CHECKS; i++)
        if (strcmp(checks[i].name, name) == 0)
            return &checks[i];
    return NULL;
}

static void run_case(struct keel_job *job, const struct check *check, uint64_t seed, uint64_t number)
{
    int rank = keel_rank(keel_world(job));
    struct trial trial = {.job = job, .shared = random_stream(seed, number)};
    trial.own = random_stream(trial.shared.state, rank);
    snprintf(trial.name, sizeof trial.name, "rank %d, seed %" PRIu64 ", case %" PRIu64 " (%s)", rank, seed,
             number, check->name);
    if (keel_size(keel_world(job)) > MOST_RANKS)
        fail(&trial, "the test takes at most %d ranks", MOST_RANKS);
    check->run(&trial);
}

int main(int argc, char **argv)
{
    const struct check *only = argc == 4 ? find_check(argv[3]) : NULL;
    if (argc != 3 && !only) {
        fprintf(stderr, "usage: collectives SEED CASES [CHECK]\n");
        return 2;
    }
    uint64_t seed = strtoull(argv[1], NULL, 10), cases = strtoull(argv[2], NULL, 10);
    struct trial setup = {.name = "collectives"};
    expect_ok(&setup, keel_join(&setup.job, &setup.err), "keel_join");
    for (uint64_t number = 0; number < cases; number++)
        run_case(setup.job, only ? only : &checks[number % ROUTINE_CHECKS], seed, number);
    printf("rank %d passed %" PRIu64 " cases\n", keel_rank(keel_world(setup.job)), cases);
    keel_leave(setup.job);
    return 0;
}
