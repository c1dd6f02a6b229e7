/* Saving with no majority in reach.
 *
 * Nobody says which generation is whole, so each agent writes all that it has, newest first, and tries to
 * publish each. That succeeds for whoever completes one. Of two places, either node has everything.
 * All who have a generation write into one draft, which another of them may publish at any moment. */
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
    int64_t patience_ns;   /* for others, once its own part is written */
    char refuge[PATH_MAX]; /* where a second try would go, if that is elsewhere */
    struct keel_generation saved;
    char path[PATH_MAX];
    _Atomic enum { UNSAVED, TO_BE_SEEN, SEEN, MISSED } on_disk; /* the newest generation, at `path` */
};

static bool is_there(struct attempt *attempt)
{
    return keel_saver_prove(attempt->path, KEEL_IS_THERE, &attempt->chore.progress, NULL) == KEEL_OK;
}

/* Others have saved this step, or have gone on without this node and saved a later one. */
static bool is_outdone(struct attempt *attempt, const struct keel_batch *batch)
{
    attempt->saved = batch->making.generation;
    return keel_making_is_outdone(&batch->making, &attempt->saved.step, attempt->path) && is_there(attempt);
}

/* An older generation must not be published after a newer one. KEEL_EINVAL while parts are missing. */
static int try_to_publish(struct attempt *attempt, struct keel_batch *batch, struct keel_error *err)
{
    if (is_outdone(attempt, attempt->batches))
        return KEEL_OK;
    attempt->saved = batch->making.generation;
    int rc = keel_making_publish(&batch->making, &attempt->chore.progress, attempt->path, err);
    return rc != KEEL_OK && rc != KEEL_EINVAL && is_outdone(attempt, batch) ? KEEL_OK : rc;
}

/* One node's second try is of no use without the others' parts. */
static bool has_another_fled(const struct attempt *attempt)
{
    char draft[PATH_MAX];
    for (int i = 0; *attempt->refuge && i < attempt->count; i++) {
        struct keel_save there = {.dir = attempt->refuge, .draft = attempt->batches[i].making.save.draft};
        if (keel_draft_path(&there, draft, NULL) == KEEL_OK && access(draft, F_OK) == 0)
            return true;
    }
    return false;
}

/* Even a failure to publish may pass, as others are changing the draft. */
static int await_others(struct attempt *attempt, struct keel_error *err)
{
    int64_t deadline = keel_now() + attempt->patience_ns;
    for (;; usleep(TIME_BETWEEN_TRIES_US)) {
        bool late = keel_now() >= deadline;
        for (struct keel_batch *batch = attempt->batches; batch < attempt->batches + attempt->count;
             batch++) {
            int rc = try_to_publish(attempt, batch, err);
            if (rc == KEEL_OK || (late && rc != KEEL_EINVAL))
                return rc;
        }
        if (has_another_fled(attempt))
            return keel_fail(err, KEEL_ESYS, "another node has failed to write its part");
        if (late)
            return is_outdone(attempt, &attempt->batches[attempt->count - 1])
                       ? KEEL_OK
                       : keel_fail(err, KEEL_EINVAL,
                                   "this node has written what it has, but other ranks' parts are missing");
    }
}

static int write_and_publish(struct attempt *attempt, struct keel_error *err)
{
    for (struct keel_batch *batch = attempt->batches; batch < attempt->batches + attempt->count; batch++) {
        int rc = keel_batch_write(batch, &attempt->chore, err);
        if (rc != KEEL_OK && is_outdone(attempt, batch))
            return KEEL_OK;
        /* The parts of others stay, unless the generation is void: they would not write them again. */
        if (rc == KEEL_EPEER || (rc != KEEL_OK && !attempt->patience_ns))
            keel_checkpoint_discard(&batch->making.save);
        if (rc != KEEL_OK || (rc = try_to_publish(attempt, batch, err)) == KEEL_OK || !attempt->patience_ns)
            return rc;
    }
    return await_others(attempt, err);
}

static int save(struct keel_chore *chore, struct keel_error *err)
{
    struct attempt *attempt = (struct attempt *)chore;
    if (attempt->on_disk == TO_BE_SEEN)
        attempt->on_disk = is_there(attempt) ? SEEN : MISSED;
    if (attempt->on_disk == SEEN || is_outdone(attempt, attempt->batches))
        return KEEL_OK;
    int rc = write_and_publish(attempt, err);
    for (int i = 0; rc == KEEL_OK && i < attempt->count; i++)
        if (attempt->batches[i].making.save.step <= attempt->saved.step)
            keel_checkpoint_discard(&attempt->batches[i].making.save);
    return rc;
}

static void clear(struct keel_chore *chore)
{
    struct attempt *attempt = (struct attempt *)chore;
    for (int i = 0; i < attempt->count; i++)
        keel_batch_clear(&attempt->batches[i]);
}

/* What the view would have, if this agent were the controller. */
static struct keel_saving saving_of(const struct keel_saver *s)
{
    struct keel_saving saving = s->seen;
    saving.why = s->owed;
    saving.retry = s->retry;
    return saving;
}

static void conclude(struct keel_agent *agent, enum keel_save_outcome outcome, struct keel_generation saved,
                     const char *text)
{
    struct keel_saving saving = saving_of(agent->saver);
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
    struct keel_saving saving = saving_of(s);
    struct keel_save_result result;
    /* Parts that are missing would be so in a second try too. */
    enum keel_save_retry retry =
        chore->rc == KEEL_EINVAL ? KEEL_RETRY_NONE : keel_saver_retry(agent, chore->rc);
    if (chore->rc == KEEL_OK) {
        conclude(agent, attempt->on_disk == SEEN ? KEEL_SAVE_NEEDLESS : KEEL_SAVE_PUBLISHED, attempt->saved,
                 attempt->path);
    } else if (!keel_saving_tries_again(&saving, retry, &result)) {
        conclude(agent, KEEL_SAVE_FAILED, (struct keel_generation){0}, chore->err.text);
    } else {
        s->retry = saving.retry;
        keel_saver_tell_result(agent, NULL, result, chore->err.text);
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
    /* A controller's followers first take up to a --node-timeout to try an election. */
    int timeouts = keel_cluster_leads(agent->cluster) ? 2 : 1;
    attempt->patience_ns = places > 2 ? timeouts * agent->config->node_timeout_ns : 0;
    return rc;
}

void keel_saver_save_alone(struct keel_agent *agent)
{
    static const struct keel_chore_kind kind = {save, on_done, clear};
    struct keel_error err;
    struct attempt *attempt = keel_allocate(1, sizeof *attempt);
    const struct keel_saver *s = agent->saver;
    /* The snapshots of the job's last shape do not fit its roster, and went into a checkpoint. An agent
     * that is ending does not even begin to move. */
    bool fits = !agent->moving && agent->board->nodes == keel_agent_scene(agent).roster->places;
    int rc = fits ? gather(agent, attempt, &err) : KEEL_OK;
    if (rc == KEEL_OK && attempt->count) {
        if (!s->retry && keel_same_generation(attempt->batches[0].making.generation, s->seen.on_disk))
            attempt->on_disk = TO_BE_SEEN;
        if (!s->retry && *agent->config->checkpoints.dir)
            memcpy(attempt->refuge, s->log_dir, sizeof attempt->refuge);
        memcpy(attempt->path, s->path, sizeof attempt->path);
        keel_saver_start(agent, &attempt->chore, &kind);
        return;
    }
    clear(&attempt->chore);
    free(attempt);
    conclude(agent, rc != KEEL_OK ? KEEL_SAVE_FAILED : KEEL_SAVE_NOTHING, (struct keel_generation){0},
             rc != KEEL_OK ? err.text : "");
}
