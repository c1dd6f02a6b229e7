/* Collectives on one group, and on several at once. */
#include <pthread.h>

#include "batch.h"

enum { TEAMS = 3, OPERATIONS = 12 };

static struct plan any_collective(const struct team *team, struct random *shared)
{
    return plan_random(team, (enum kind)random_below(shared, COLLECTIVES), shared);
}

static void run_each_collective(struct trial *trial, const struct team *team, enum manner manner)
{
    struct batch batch = {.trial = trial};
    int kinds[COLLECTIVES];
    shuffle(kinds, COLLECTIVES, &trial->shared);
    for (int i = 0; i < COLLECTIVES; i++) {
        struct plan plan = plan_random(team, (enum kind)kinds[i], &trial->shared);
        batch_start(&batch, &plan, manner);
    }
    batch_finish(&batch);
}

void check_each_collective(struct trial *trial)
{
    struct team team = team_random(trial);
    run_each_collective(trial, &team, BLOCKING);
    run_each_collective(trial, &team, NON_BLOCKING);
    team_destroy(trial, &team);
}

void check_overlapping_groups(struct trial *trial)
{
    struct batch batch = {.trial = trial};
    struct team teams[TEAMS];
    for (int i = 0; i < TEAMS; i++)
        teams[i] = team_random(trial);
    for (int i = 0; i < OPERATIONS; i++) {
        struct plan plan = any_collective(&teams[random_below(&trial->shared, TEAMS)], &trial->shared);
        batch_start(&batch, &plan, EITHER);
    }
    batch_finish(&batch);
    for (int i = 0; i < TEAMS; i++)
        team_destroy(trial, &teams[i]);
}

/* Order is agreed only within a group, so each rank interleaves the two in its own way. */
void check_twin_groups(struct trial *trial)
{
    struct batch batch = {.trial = trial};
    struct team first = team_random(trial), second = team_twin(trial, &first);
    struct random streams[2] = {random_stream(random_bits(&trial->shared), 0)};
    streams[1] = random_stream(random_bits(&trial->shared), 1);
    int order[OPERATIONS];
    shuffle(order, OPERATIONS, &trial->own);
    for (int i = 0; i < OPERATIONS; i++) {
        struct plan plan = any_collective(order[i] % 2 ? &second : &first, &streams[order[i] % 2]);
        batch_start(&batch, &plan, NON_BLOCKING);
    }
    batch_finish(&batch);
    team_destroy(trial, &first);
    team_destroy(trial, &second);
}

struct worker {
    struct trial trial;
    struct team team;
};

static void *work(void *argument)
{
    struct worker *worker = argument;
    run_each_collective(&worker->trial, &worker->team, EITHER);
    return NULL;
}

void check_two_threads(struct trial *trial)
{
    struct team first = team_random(trial), second = team_random(trial);
    if (second.group == keel_world(trial->job))
        second = team_twin(trial, &second);
    struct worker workers[2] = {{*trial, first}, {*trial, second}};
    workers[1].trial.shared = random_stream(trial->shared.state, 1);
    workers[1].trial.own = random_stream(trial->own.state, 1);
    pthread_t thread;
    if (pthread_create(&thread, NULL, work, &workers[1]) != 0)
        fail(trial, "cannot start a thread");
    work(&workers[0]);
    pthread_join(thread, NULL);
    team_destroy(trial, &first);
    team_destroy(trial, &second);
}

/* One rank stays out until each of the others has told it that the barrier is still pending. */
void check_barrier_holds(struct trial *trial)
{
    struct team team = team_random(trial);
    struct keel_error *err = &trial->err;
    int late = (int)random_below(&trial->shared, team.size);
    char token = 0;
    if (team.rank == late) {
        for (int peer = 0; peer < team.size; peer++)
            if (peer != late)
                expect_ok(trial, keel_recv(team.group, &token, 1, KEEL_INT8, peer, 0, NULL, err), "recv");
        expect_ok(trial, keel_barrier(team.group, NULL, err), "the late barrier");
    } else if (team.rank >= 0) {
        struct keel_request *barrier;
        expect_ok(trial, keel_barrier(team.group, &barrier, err), "starting a barrier");
        if (keel_wait(barrier, 0, err) != KEEL_PENDING || keel_wait(barrier, 2, err) != KEEL_PENDING)
            fail(trial, "a barrier ended without rank %d of %d", late, team.size);
        expect_ok(trial, keel_send(team.group, &token, 1, KEEL_INT8, late, 0, NULL, err), "send");
        expect_ok(trial, keel_wait(barrier, -1, err), "waiting for a barrier");
    }
    team_destroy(trial, &team);
}
