/* Ranks that die, exit or hang while others need them. The last rank is the victim. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "scenes.h"

static bool create(const char *path)
{
    int fd = open(path, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
    return fd >= 0 && close(fd) == 0;
}

/* A barrier, after which the victim waits until the fault cannot find another rank still in it. */
static void meet_fate(const char *fate)
{
    char path[32];
    meet();
    snprintf(path, sizeof path, "past-%d", self);
    CHECK(create(path));
    if (self != ranks - 1)
        return;
    for (int rank = 0; rank < ranks; rank++)
        for (snprintf(path, sizeof path, "past-%d", rank); access(path, F_OK) != 0;)
            usleep(1000);
    if (strcmp(fate, "die") == 0)
        raise(SIGKILL);
    if (strcmp(fate, "exit") == 0)
        _Exit(0);
    while (strcmp(fate, "hang") == 0)
        pause();
}

/* The agent gives this rank the time to say it. */
static void tell(int rc)
{
    printf("rank %d got %d: %s\n", self, rc, err.text);
    _Exit(1);
}

/* The mutex's home is rank 1, which is innocent. */
void play_holder(const char *fate)
{
    struct keel_mutexes *mutexes;
    signal(SIGTERM, SIG_IGN);
    OK(keel_mutexes_create(world, 1, &mutexes, &err));
    if (self == ranks - 1)
        OK(keel_lock(mutexes, 1, 0, &err));
    meet_fate(fate);
    tell(keel_lock(mutexes, 1, 0, &err));
}

/* The others look at their gets in turn without and with a limit on the time. */
void play_target(const char *fate)
{
    struct keel_allocation *allocation = allocate(sizeof(int64_t));
    int64_t value;
    int rc = KEEL_OK, victim = ranks - 1;
    signal(SIGTERM, SIG_IGN);
    meet_fate(fate);
    for (int ticket; rc == KEEL_OK;) {
        rc = keel_get(job, victim, at(allocation, victim, 0), &value, sizeof value, &ticket, &err);
        for (int timeout_ms = 0;
             rc >= 0 && (rc = keel_rma_wait(job, ticket, timeout_ms, &err)) == KEEL_PENDING;)
            timeout_ms = 5 - timeout_ms;
    }
    tell(rc);
}

void play_deadlock(void)
{
    struct keel_mutexes *mutexes;
    OK(keel_mutexes_create(world, 1, &mutexes, &err));
    OK(keel_lock(mutexes, self, 0, &err));
    meet();
    tell(keel_lock(mutexes, (self + 1) % ranks, 0, &err));
}

struct ledger {
    struct keel_allocation *lasting; /* or NULL */
    struct keel_mutexes *mutexes;
    struct keel_allocation *passing;
    int64_t sum;
};

static void strike(const char *fate, uint64_t step)
{
    if (self != ranks - 1 || step != 3 || !create("struck"))
        return;
    if (strcmp(fate, "retry") == 0)
        keel_report_error(job, KEEL_LINK_ERROR, "as planned", &err);
    else
        raise(SIGKILL);
}

/* Adds to every rank's lasting part, and leaves the sums in flight at the end of the step. */
static int add_to_lasting(const struct ledger *ledger, const char *fate, uint64_t step)
{
    static const int64_t one = 1;
    int rc = keel_lock(ledger->mutexes, 0, 0, &err), ticket;
    if (rc == KEEL_OK) {
        strike(fate, step);
        rc = keel_unlock(ledger->mutexes, 0, 0, &err);
    }
    for (int rank = 0; rank < ranks && rc == KEEL_OK; rank++)
        rc = keel_accumulate(job, rank, KEEL_RMA_INT64, &(int64_t){(int64_t)step + 1}, &one,
                             at(ledger->lasting, rank, 0), sizeof one, &ticket, &err);
    return rc;
}

/* Each step's allocation is freed in the next. */
static int add_to_passing(struct ledger *ledger, const char *fate, uint64_t step)
{
    int64_t value;
    if (ledger->passing &&
        keel_get(job, self, at(ledger->passing, self, 0), &value, sizeof value, NULL, &err) == KEEL_EINVAL)
        printf("%s\n", err.text);
    int rc = keel_rma_free(ledger->passing, &err);
    ledger->passing = NULL;
    if (rc != KEEL_OK || (rc = keel_rma_allocate(world, sizeof value, &ledger->passing, &err)) != KEEL_OK ||
        (rc = keel_barrier(world, NULL, &err)) != KEEL_OK)
        return rc;
    strike(fate, step);
    for (int rank = 0; rank < ranks && rc == KEEL_OK; rank++)
        rc = keel_fetch_add(job, rank, KEEL_RMA_INT64, at(ledger->passing, rank, 0), (int64_t)step + 1, NULL,
                            &err);
    if (rc == KEEL_OK && (rc = keel_rma_barrier(world, &err)) == KEEL_OK)
        ledger->sum += *(int64_t *)keel_rma_base(ledger->passing, self);
    return rc;
}

/* Sets the sum to 0, by a get that is still in flight when the loop begins. */
static void begin_to_clear(const struct keel_allocation *lasting, int64_t *sum)
{
    int next = (self + 1) % ranks, ticket;
    struct keel_vector zero = {(void *[]){at(lasting, next, sizeof *sum)}, (void *[]){sum}, 1, sizeof *sum};
    OK(keel_get_vector(job, next, &zero, 1, &ticket, &err));
}

/* With the fate "alone", all allocating is done in the loop. */
void play_loop(const char *fate)
{
    struct ledger ledger = {0};
    int64_t *sum = &ledger.sum;
    uint64_t step;
    int rc;
    if (strcmp(fate, "alone") != 0) {
        ledger.lasting = allocate(2 * sizeof *sum);
        sum = keel_rma_base(ledger.lasting, self);
        OK(keel_mutexes_create(world, 1, &ledger.mutexes, &err));
        begin_to_clear(ledger.lasting, sum);
    }
    OK(keel_protect(job, "sum", sum, sizeof *sum, KEEL_OWN, &err));
    while ((rc = keel_next_step(job, 0, 6, &step, &err)) == KEEL_OK) {
        rc = ledger.lasting ? add_to_lasting(&ledger, fate, step) : add_to_passing(&ledger, fate, step);
        CHECK(rc == KEEL_OK || rc == KEEL_EPEER);
    }
    CHECK(rc == KEEL_DONE);
    printf("rank %d step 6 sum %" PRId64 "\n", self, *sum);
}
