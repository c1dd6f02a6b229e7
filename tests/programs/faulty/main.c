/* faulty STEPS FAULT...: a job whose result depends on every byte of its state, and on a seed that is drawn
 * anew at every start but the first. It ends with "rank R step N state HEX". */
#include <fcntl.h>
#include <inttypes.h>
#include <keel/keel.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "faults.h"

/* Past the staging buffers, and odd, so that slices and rounds are uneven. Small is for thousands of runs. */
#ifdef SMALL
#define WEIGHTS 1003
#define PRIVATE 101
#else
#define WEIGHTS 200003
#define PRIVATE 40001
#endif

static struct keel_job *job;
static struct keel_group *world, *pair;
static struct keel_error err;
static int rank, size;
static uint64_t seed, last_step;
static float weights[WEIGHTS], gradients[WEIGHTS];
static uint32_t private_state[PRIVATE];
static uint32_t unprotected;

static int check(int rc)
{
    if (rc == KEEL_EPEER)
        printf("rank %d is interrupted: %s\n", rank, err.text);
    if (rc >= 0 || rc == KEEL_EPEER)
        return rc;
    printf("rank %d got error %d: %s\n", rank, rc, err.text);
    exit(1);
}

static bool is(const char *act, const char *name)
{
    return strcmp(act, name) == 0;
}

static void set_up(void)
{
    const char *act = faults_strike("prologue", 0);
    if (keel_is_replacement(job))
        act = faults_strike("replay", 0);
    if (keel_is_replacement(job) && access("detour", F_OK) == 0)
        check(keel_barrier(world, NULL, &err));
    bool first = rank == 0 && close(open("seeded", O_WRONLY | O_CREAT | O_EXCL, 0600)) == 0;
    seed = first || access("same-seed", F_OK) == 0 ? 42 : (uint64_t)getpid();
    check(keel_broadcast(world, &seed, 1, KEEL_UINT64, 0, NULL, &err));
    for (size_t i = 0; i < WEIGHTS; i++)
        weights[i] = rank == 0 ? (float)(i % 97) / 97 : 0;
    weights[0] = access("random-weights", F_OK) == 0 ? (float)getpid() : 0;
    check(keel_broadcast(world, weights, WEIGHTS, KEEL_FLOAT32, 0, NULL, &err));
    weights[WEIGHTS - 1] += is(act, "corrupt") ? 1 : 0;
    if (is(act, "extra"))
        check(keel_barrier(world, NULL, &err));
    int members[] = {rank | 1, rank & ~1};
    if (members[0] < size)
        check(keel_group_create(job, members, 2, &pair, &err));
}

static void compute(uint64_t step)
{
    uint32_t noise = (uint32_t)(seed + step) + (uint32_t)rank * 7919;
    for (size_t i = 0; i < PRIVATE; i++)
        noise = private_state[i] = (private_state[i] ^ noise) * 1664525 + 1013904223;
    for (size_t i = 0; i < WEIGHTS; i++)
        gradients[i] = weights[i] * 0.1F + (float)(private_state[i % PRIVATE] >> 8) * 1e-7F;
}

/* Pass a value round the ring, and mix another within a pair. */
static int gossip(void)
{
    struct keel_request *sending;
    uint32_t passed = private_state[0];
    int rc = check(keel_send(world, &passed, 1, KEEL_UINT32, (rank + 1) % size, 0, &sending, &err));
    if (rc != KEEL_OK)
        return rc;
    rc = check(keel_recv(world, &private_state[1], 1, KEEL_UINT32, (rank + size - 1) % size, 0, NULL, &err));
    if (check(keel_wait(sending, -1, &err)) != KEEL_OK || rc != KEEL_OK)
        return KEEL_EPEER;
    uint32_t *mixed = &private_state[2];
    return pair ? check(keel_allreduce(pair, mixed, mixed, 1, KEEL_UINT32, KEEL_XOR, NULL, &err)) : KEEL_OK;
}

static int fall_ill(const char *act)
{
    memset(weights, 0xff, sizeof weights);
    memset(private_state, 0xff, sizeof private_state);
    return check(
        keel_report_error(job, is(act, "uce") ? KEEL_MEMORY_ERROR : KEEL_LINK_ERROR, "on device 0", &err));
}

static int poll_barrier(void)
{
    struct keel_request *request;
    int rc = keel_barrier(world, &request, &err);
    if (rc == KEEL_OK)
        while ((rc = keel_wait(request, 0, &err)) == KEEL_PENDING)
            usleep(1000);
    return check(rc);
}

static int average(const char *act)
{
    faults_trap(act, gradients, sizeof gradients);
    if (is(act, "uce") || is(act, "link-error"))
        return fall_ill(act);
    if (is(act, "skip"))
        return KEEL_OK;
    if (is(act, "root-0") || is(act, "root-1"))
        return check(keel_broadcast(world, gradients, WEIGHTS, KEEL_FLOAT32, is(act, "root-1"), NULL, &err));
    if (is(act, "int16") || is(act, "float16"))
        return check(keel_allreduce(world, gradients, gradients, WEIGHTS,
                                    is(act, "int16") ? KEEL_INT16 : KEEL_FLOAT16, KEEL_SUM, NULL, &err));
    if (is(act, "poll"))
        return poll_barrier();
    if (is(act, "barrier"))
        return check(keel_barrier(world, NULL, &err));
    return check(keel_allreduce(world, gradients, gradients, WEIGHTS - is(act, "count"),
                                is(act, "type") ? KEEL_INT32 : KEEL_FLOAT32,
                                is(act, "reduction") ? KEEL_SUM : KEEL_AVERAGE, NULL, &err));
}

static void update(uint64_t step, bool leaky)
{
    float rate = leaky ? 0.01F / (float)++unprotected : 0.01F;
    for (size_t i = 0; i < WEIGHTS; i++) {
        if (i == WEIGHTS / 2)
            faults_strike("update", step);
        weights[i] -= rate * gradients[i];
    }
}

/* Returns false to break out of the loop. */
static bool train(uint64_t step)
{
    const char *act = faults_strike("step", step);
    if (is(act, "stop") || access("enough", F_OK) == 0)
        keel_stop(job);
    if (is(act, "break"))
        return false;
    /* Ranks 1 and 2 each wait for a message that the other never sends. */
    if (is(act, "cycle") && check(keel_recv(world, &unprotected, 1, KEEL_UINT32, 3 - rank, 9, NULL, &err)))
        return true;
    if (rank == 0)
        printf("step %" PRIu64 "%s\n", step, keel_step_repeated(job) ? " repeated" : "");
    faults_damage(act, weights, sizeof weights);
    compute(step);
    if (gossip() != KEEL_OK || average(faults_strike("collective", step)) != KEEL_OK) {
        faults_strike("interrupted", step);
        return true;
    }
    update(step, access("leaky", F_OK) == 0);
    last_step = step + 1;
    act = faults_strike("snapshot", step);
    faults_trap(act, private_state, sizeof private_state);
    faults_damage(act, private_state, sizeof private_state);
    if (is(act, "extra"))
        check(keel_barrier(world, NULL, &err));
    return true;
}

static uint64_t digest(uint64_t hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        hash = (hash ^ ((const unsigned char *)data)[i]) * 1099511628211U;
    return hash;
}

int main(int argc, char **argv)
{
    uint64_t step, total = strtoull(argv[1], NULL, 10);
    setvbuf(stdout, NULL, _IOLBF, 0);
    faults_set(argc - 2, argv + 2);
    faults_strike("start", 0);
    check(keel_join(&job, &err));
    world = keel_world(job);
    rank = keel_rank(world);
    size = keel_size(world);
    check(keel_protect(job, "private", private_state, sizeof private_state, KEEL_OWN, &err));
    check(keel_protect(job, "weights", weights, sizeof weights, KEEL_REPLICATED, &err));
    set_up();
    if (keel_is_replacement(job)) {
        faults_trap(faults_strike("load", 0), private_state, sizeof private_state);
        faults_trap(faults_strike("receive", 0), weights, sizeof weights);
    }
    faults_trap(faults_strike("loop", 0), private_state, sizeof private_state);
    while (check(keel_next_step(job, 0, total, &step, &err)) == KEEL_OK && train(step))
        continue;
    faults_strike("epilogue", 0);
    if (last_step == total)
        check(keel_barrier(world, NULL, &err));
    uint64_t hash = digest(digest(0, weights, sizeof weights), private_state, sizeof private_state);
    printf("rank %d step %" PRIu64 " state %016" PRIx64 "\n", rank, last_step, hash);
    keel_leave(job);
    faults_strike("exit", 0);
    return 0;
}
