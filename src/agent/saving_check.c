/* A snapshot that is on disk is not written again. But before the job lets go of it, the checkpoint must be
 * seen to be there still: it may have been moved or removed during a pause, or between two rare snapshots.
 * A job that goes on through a checkpoint has it read back first, and can then still stay as it is. */
#include "agent/saver.h"

#include <string.h>

#include "base/error.h"
#include "control/bytes.h"

struct checking {
    struct keel_chore chore;
    enum keel_proof proof;
    char path[PATH_MAX];
};

enum keel_proof keel_saver_proof_needed(const struct keel_agent *agent)
{
    if (agent->saver->seen.why != KEEL_SAVE_RESIZE)
        return KEEL_IS_THERE;
    return keel_agent_course(agent)->errand == KEEL_STRATEGY_MIGRATE ? KEEL_READS_BACK : KEEL_LOADS_RESIZED;
}

static int check_resizable(const struct keel_checkpoint *checkpoint, struct keel_error *err)
{
    size_t size;
    int rc = KEEL_OK;
    for (int rank = 0; rc == KEEL_OK && rank < checkpoint->world; rank++)
        rc = keel_checkpoint_measure(checkpoint, rank, checkpoint->world + 1, &size, err);
    return rc == KEEL_EMISMATCH
               ? keel_fail(err, rc, "state that only some ranks hold would not load at another world size")
               : rc;
}

int keel_saver_prove(const char *path, enum keel_proof proof, struct keel_progress *progress,
                     struct keel_error *err)
{
    struct keel_checkpoint *checkpoint = NULL;
    int rc = keel_checkpoint_open(path, &checkpoint, err);
    if (rc == KEEL_OK && proof >= KEEL_LOADS_RESIZED)
        rc = check_resizable(checkpoint, err);
    if (rc == KEEL_OK && proof >= KEEL_READS_BACK)
        rc = keel_checkpoint_verify(checkpoint, progress, err);
    keel_checkpoint_close(checkpoint);
    return rc;
}

static int check(struct keel_chore *chore, struct keel_error *err)
{
    const struct checking *checking = (struct checking *)chore;
    return keel_saver_prove(checking->path, checking->proof, &chore->progress, err);
}

static void on_checked(struct keel_agent *agent, struct keel_chore *chore)
{
    if (chore->rc == KEEL_EINVAL || chore->rc == KEEL_EMISMATCH)
        agent->saver->missed_in = agent->saver->chore_round;
}

static bool is_first_holder(const struct keel_agent *agent)
{
    for (int place = 0; place < agent->board->node; place++)
        if (keel_scene_holder(keel_agent_scene(agent), place))
            return false;
    return true;
}

bool keel_saver_check(struct keel_agent *agent, struct keel_holding own)
{
    static const struct keel_chore_kind kind = {check, on_checked, NULL};
    struct keel_saver *s = agent->saver;
    if (s->chore)
        return s->chore->kind == &kind;
    if (s->checked_in == s->seen.round || s->seen.why < KEEL_SAVE_RESIZE ||
        !keel_holding_has(own, s->seen.on_disk))
        return false;
    struct checking *checking = keel_allocate(1, sizeof *checking);
    memcpy(checking->path, s->path, sizeof checking->path);
    checking->proof = is_first_holder(agent) ? keel_saver_proof_needed(agent) : KEEL_IS_THERE;
    s->checked_in = s->seen.round;
    keel_saver_start(agent, &checking->chore, &kind);
    return true;
}
