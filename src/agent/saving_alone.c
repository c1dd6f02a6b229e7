/* Saving with no majority in reach.
 *
 * Nobody says which generation is whole, so each agent writes all that it has, newest first, and tries to
 * publish each. That succeeds for whoever completes one. Of two places, either node has everything. */
#include "agent/saving_making.h"

#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "control/bytes.h"

#define MOST_GENERATIONS (2 * KEEL_SIDES)
#define TIME_BETWEEN_TRIES_US 50000

struct attempt {
    struct keel_chore chore;
    struct keel_batch batches[MOST_GENERATIONS];
    int count;
    int64_t patience_ns; /* for others, once its own part is written */
    struct keel_generation saved;
    char path[PATH_MAX];
    _Atomic enum { UNSAVED, TO_BE_SEEN, SEEN, MISSED } on_disk; /* the newest generation, at `path` */
};

static bool try_to_publish(struct attempt *attempt, struct keel_batch *batch, struct keel_error *err)
{
    attempt->saved = batch->making.generation;
    return keel_making_publish(&batch->making, &attempt->chore.progress, attempt->path, err) == KEEL_OK;
}

static bool await_others(struct attempt *attempt)
{
    for (int64_t deadline = keel_now() + attempt->patience_ns; keel_now() < deadline;) {
        usleep(TIME_BETWEEN_TRIES_US);
        for (int i = 0; i < attempt->count; i++)
            if (try_to_publish(attempt, &attempt->batches[i], NULL))
                return true;
    }
    return false;
}

static bool is_there(struct attempt *attempt, struct keel_error *err)
{
    return keel_saver_prove(attempt->path, KEEL_IS_THERE, &attempt->chore.progress, err) == KEEL_OK;
}

/* The others may have gone on without this node, and have saved later steps. */
static int save(struct keel_chore *chore, struct keel_error *err)
{
    struct attempt *attempt = (struct attempt *)chore;
    /* An agent that has joined since knows no path to look at. */
    if (attempt->on_disk == TO_BE_SEEN)
        attempt->on_disk = !*attempt->path || is_there(attempt, err) ? SEEN : MISSED;
    if (attempt->on_disk == SEEN)
        return KEEL_OK;
    for (struct keel_batch *batch = attempt->batches; batch < attempt->batches + attempt->count; batch++) {
        attempt->saved = batch->making.generation;
        if (batch == attempt->batches &&
            keel_making_is_outdone(&batch->making, &attempt->saved.step, attempt->path) &&
            is_there(attempt, err))
            return KEEL_OK;
        attempt->saved = batch->making.generation;
        int rc = keel_batch_write(batch, chore, err);
        if (rc != KEEL_OK) {
            keel_checkpoint_discard(&batch->making.save);
            return rc;
        }
        if (try_to_publish(attempt, batch, err))
            return KEEL_OK;
    }
    if (!attempt->patience_ns)
        return err->code;
    return await_others(attempt)
               ? KEEL_OK
               : keel_fail(err, KEEL_EPEER,
                           "this node has written what it has, but other ranks' parts are missing");
}

static void clear(struct keel_chore *chore)
{
    struct attempt *attempt = (struct attempt *)chore;
    for (int i = 0; i < attempt->count; i++)
        keel_batch_clear(&attempt->batches[i]);
}

static void conclude(struct keel_agent *agent, enum keel_save_outcome outcome, struct keel_generation saved,
                     const char *text)
{
    struct keel_saving saving = agent->saver->seen;
    saving.why = agent->saver->owed;
    saving.retry = agent->saver->retry;
    struct keel_save_result result = keel_saving_result(&saving, outcome, saved);
    agent->exit_status = result.resumable ? KEEL_EXIT_SAVED : KEEL_EXIT_FAILED;
    keel_saver_tell_result(agent, NULL, result, text);
}

static void on_done(struct keel_agent *agent, struct keel_chore *chore)
{
    const struct attempt *attempt = (struct attempt *)chore;
    struct keel_saver *s = agent->saver;
    if (attempt->on_disk == MISSED)
        s->seen.on_disk = (struct keel_generation){0};
    if (chore->rc == KEEL_OK) {
        conclude(agent, attempt->on_disk == SEEN ? KEEL_SAVE_NEEDLESS : KEEL_SAVE_PUBLISHED, attempt->saved,
                 attempt->path);
    } else if (chore->rc == KEEL_EPEER || !keel_saver_retry(agent, chore->rc)) {
        conclude(agent, KEEL_SAVE_FAILED, (struct keel_generation){0}, chore->err.text);
    } else {
        s->retry = keel_saver_retry(agent, chore->rc);
        keel_saver_tell_result(
            agent, NULL,
            (struct keel_save_result){.why = s->owed, .outcome = KEEL_SAVE_FAILED, .retry = s->retry},
            chore->err.text);
        keel_saver_save_alone(agent);
    }
}

/* The newest generation below `step` that is worth writing. */
static struct keel_generation next_below(const struct keel_holding holdings[KEEL_SIDES], int places,
                                         uint64_t step)
{
    struct keel_generation next = {0};
    for (int i = 0; i < MOST_GENERATIONS; i++) {
        struct keel_generation candidate = holdings[i / 2].slots[i % 2];
        bool lacks_a_part = places == 2 && !(keel_holding_has(holdings[KEEL_OWN_SIDE], candidate) &&
                                             keel_holding_has(holdings[KEEL_WARD_SIDE], candidate));
        if (candidate.written_in && !lacks_a_part && candidate.step < step &&
            (!next.written_in || candidate.step > next.step))
            next = candidate;
    }
    return next;
}

static int gather(struct keel_agent *agent, struct attempt *attempt, struct keel_error *err)
{
    const struct keel_holding holdings[] = {keel_side_holding(agent, KEEL_OWN_SIDE),
                                            keel_side_holding(agent, KEEL_WARD_SIDE)};
    int places = agent->board->nodes, rc = KEEL_OK;
    struct keel_generation generation = {.step = KEEL_NO_STEP};
    while (rc == KEEL_OK && (places > 2 || !attempt->count) &&
           (generation = next_below(holdings, places, generation.step)).written_in) {
        bool sides[] = {keel_holding_has(holdings[0], generation), keel_holding_has(holdings[1], generation)};
        rc = keel_batch_gather(agent, &attempt->batches[attempt->count++], generation, sides, err);
    }
    attempt->patience_ns = places > 2 ? agent->config->node_timeout_ns : 0;
    return rc;
}

void keel_saver_save_alone(struct keel_agent *agent)
{
    static const struct keel_chore_kind kind = {save, on_done, clear};
    struct keel_error err;
    struct attempt *attempt = keel_allocate(1, sizeof *attempt);
    const struct keel_saver *s = agent->saver;
    /* The snapshots of the job's last shape do not fit its roster, and went into a checkpoint. */
    int rc = agent->moving ? KEEL_OK : gather(agent, attempt, &err);
    if (rc == KEEL_OK && attempt->count) {
        if (!s->retry && keel_same_generation(attempt->batches[0].making.generation, s->seen.on_disk))
            attempt->on_disk = TO_BE_SEEN;
        memcpy(attempt->path, s->path, sizeof attempt->path);
        keel_saver_start(agent, &attempt->chore, &kind);
        return;
    }
    clear(&attempt->chore);
    free(attempt);
    conclude(agent, rc != KEEL_OK ? KEEL_SAVE_FAILED : KEEL_SAVE_NOTHING, (struct keel_generation){0},
             rc != KEEL_OK ? err.text : "");
}
