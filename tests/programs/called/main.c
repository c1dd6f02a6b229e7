/* called FAULT...: eight steps with every callback, each of which prints its name and its step.
 *
 * A fault is RANK:POINT:ACTION, where the point is a callback, or `step` or `update` for the beginning and
 * the end of the fourth step, `end` for after the loop, or `error` for after its failure. It happens once, or
 * with RANK:POINT:ACTION! every time. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <keel/keel.h>
#include <keel/rma.h>

enum { STEPS = 8, FAULTY_STEP = 3 };

static const char *const names[] = {"stop",     "clean", "rebuild", "repair",
                                    "rollback", "save",  "rename",  "exit"};
static struct keel_job *job;
static char **faults;
static int rank;
static uint64_t state = 1, steps_done;
static atomic_bool stopped;

static const char *action_at(const char *point)
{
    char prefix[32];
    size_t length = (size_t)snprintf(prefix, sizeof prefix, "%d:%s:", rank, point);
    for (char **fault = faults; *fault; fault++)
        if (strncmp(*fault, prefix, length) == 0 &&
            (strchr(*fault, '!') || close(open(*fault, O_CREAT | O_EXCL | O_WRONLY, 0600)) == 0))
            return *fault + length;
    return "";
}

static int reach(const char *point, struct keel_error *err)
{
    const char *action = action_at(point);
    if (strstr(action, "kill"))
        raise(SIGKILL);
    if (strstr(action, "hang") || strstr(action, "block") || strstr(action, "wait"))
        dprintf(STDOUT_FILENO, "%d waits\n", rank);
    while (strstr(action, "hang") || (strstr(action, "block") && !stopped) ||
           (strstr(action, "wait") && access("go", F_OK) != 0))
        usleep(2000);
    if (strstr(action, "flip"))
        state ^= 1;
    if (strstr(action, "trouble"))
        return keel_report_error(job, KEEL_LINK_ERROR, NULL, err);
    if (strstr(action, "allocate"))
        return keel_rma_allocate(keel_world(job), 1, &(struct keel_allocation *){NULL}, err);
    if (strstr(action, "barrier"))
        return keel_barrier(keel_world(job), NULL, err);
    return strstr(action, "fail") ? snprintf(err->text, sizeof err->text, "no luck") : 0;
}

static int call_back(void *context, uint64_t step, struct keel_error *err)
{
    const char *name = *(const char *const *)context;
    dprintf(STDOUT_FILENO, "%d %s %" PRId64 "\n", rank, name, (int64_t)step);
    stopped = name == names[KEEL_ON_STOP];
    int rc = reach(name, err);
    if (rc == 0 && name == names[KEEL_ON_REBUILD])
        return keel_barrier(keel_world(job), NULL, err);
    return rc || (name == names[KEEL_ON_REPAIR] && steps_done != step);
}

static int train(struct keel_error *err)
{
    uint64_t step;
    int rc;
    while ((rc = keel_next_step(job, 0, STEPS, &step, err)) == KEEL_OK) {
        uint64_t own = state * (uint64_t)(rank + 3) + step;
        steps_done++;
        rc = step == FAULTY_STEP ? reach("step", err) : KEEL_OK;
        if (rc == KEEL_OK)
            rc = keel_allreduce(keel_world(job), &own, &state, 1, KEEL_UINT64, KEEL_SUM, NULL, err);
        if (rc == KEEL_OK && step == FAULTY_STEP)
            rc = reach("update", err);
        if (rc != KEEL_OK && rc != KEEL_EPEER)
            break;
    }
    return rc;
}

int main(int argc, char **argv)
{
    struct keel_error err;
    faults = argv + (argc > 0);
    int rc = keel_join(&job, &err);
    if (rc != KEEL_OK)
        return 1;
    rank = keel_rank(keel_world(job));
    keel_protect(job, "state", &state, sizeof state, KEEL_REPLICATED, &err);
    keel_protect(job, "steps", &steps_done, sizeof steps_done, KEEL_REPLICATED, &err);
    for (enum keel_occasion occasion = 0; occasion <= KEEL_ON_EXIT && rc == KEEL_OK; occasion++)
        rc = keel_on(job, occasion, call_back, (void *)&names[occasion], &err);
    if (rc != KEEL_OK || keel_on(job, KEEL_ON_EXIT + 1, call_back, NULL, NULL) != KEEL_EINVAL)
        return 1;
    if (train(&err) != KEEL_DONE || reach("end", &err) != KEEL_OK) {
        reach("error", &err);
        _exit(1); /* at once, which must not cut the last callbacks short */
    }
    rc = keel_on(job, KEEL_ON_STOP, call_back, NULL, NULL);
    dprintf(STDOUT_FILENO, "rank %d step %" PRIu64 " state %" PRIx64 "\n", rank, steps_done, state);
    keel_leave(job);
    return rc != KEEL_EINVAL;
}
