/* The chores that write shards and publish them. */
#include "agent/saving_making.h"

#include <string.h>

#include "base/error.h"
#include "control/bytes.h"

struct writing {
    struct keel_chore chore;
    struct keel_batch batch;
};

struct publishing {
    struct keel_chore chore;
    struct keel_making making;
    enum keel_proof proof;
    char path[PATH_MAX];
};

static int write_shards(struct keel_chore *chore, struct keel_error *err)
{
    return keel_batch_write(&((struct writing *)chore)->batch, chore, err);
}

static void clear_writing(struct keel_chore *chore)
{
    keel_batch_clear(&((struct writing *)chore)->batch);
}

static void fail_round(struct keel_agent *agent, const struct keel_error *err)
{
    if (agent->saver->seen.why && !agent->released)
        keel_saver_answer(
            agent, (struct keel_saving_answer){.failed = true, .retry = keel_saver_retry(agent, err->code)},
            err->text);
}

static void on_written(struct keel_agent *agent, struct keel_chore *chore)
{
    const struct keel_batch *batch = &((struct writing *)chore)->batch;
    if (chore->rc != KEEL_OK && agent->saver->chore_round == agent->saver->seen.round)
        fail_round(agent, &chore->err);
    for (int i = 0; chore->rc == KEEL_OK && i < batch->count; i++)
        agent->saver->making.shards[batch->pieces[i].rank] = batch->making.shards[batch->pieces[i].rank];
}

static const struct keel_chore_kind writing_kind = {write_shards, on_written, clear_writing};

bool keel_chore_writes(const struct keel_chore *chore, struct keel_generation generation)
{
    return chore && chore->kind == &writing_kind &&
           keel_same_generation(((const struct writing *)chore)->batch.making.generation, generation);
}

bool keel_chore_reads_slots(const struct keel_chore *chore)
{
    return !((const struct writing *)chore)->batch.copied;
}

static void turn_to_chosen(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    if (s->making.shards && s->making.number == s->seen.concluded &&
        keel_same_generation(s->making.generation, s->seen.chosen))
        return;
    keel_making_clear(&s->making);
    keel_making_begin(agent, &s->making, s->seen.chosen);
}

static bool is_to_write(const struct keel_agent *agent, enum keel_side side)
{
    const struct keel_saver *s = agent->saver;
    int place = keel_side_place(agent, side);
    bool was_asked = s->surveyed.round + 1 == s->seen.round;
    return was_asked && place != KEEL_NO_PLACE &&
           (s->stood_in[side] == s->seen.round) == (side == KEEL_WARD_SIDE) &&
           !s->making.shards[s->making.first_ranks[place]].size;
}

void keel_saver_write(struct keel_agent *agent)
{
    struct keel_saver *s = agent->saver;
    struct keel_error err;
    turn_to_chosen(agent);
    bool sides[KEEL_SIDES] = {is_to_write(agent, KEEL_OWN_SIDE), is_to_write(agent, KEEL_WARD_SIDE)};
    if (!sides[KEEL_OWN_SIDE] && !sides[KEEL_WARD_SIDE]) {
        keel_saver_answer(agent, (struct keel_saving_answer){0}, NULL);
        return;
    }
    struct writing *writing = keel_allocate(1, sizeof *writing);
    if (keel_batch_gather(agent, &writing->batch, s->seen.chosen, sides, &err) != KEEL_OK) {
        keel_batch_clear(&writing->batch);
        free(writing);
        fail_round(agent, &err);
        return;
    }
    /* Without room for a copy, the ranks wait for the disk. */
    writing->batch.copies = s->seen.why < KEEL_SAVE_RESIZE &&
                            keel_memory_has_room(agent->memory, keel_batch_size(&writing->batch));
    keel_saver_start(agent, &writing->chore, &writing_kind);
}

static int publish(struct keel_chore *chore, struct keel_error *err)
{
    struct publishing *publishing = (struct publishing *)chore;
    int rc = keel_making_publish(&publishing->making, &chore->progress, publishing->path, err);
    if (rc == KEEL_OK && publishing->proof != KEEL_IS_THERE)
        rc = keel_saver_prove(publishing->path, publishing->proof, &chore->progress, err);
    if (rc == KEEL_OK)
        keel_checkpoints_prune(publishing->making.dir, publishing->making.keep, &chore->progress);
    return rc;
}

static void clear_publishing(struct keel_chore *chore)
{
    keel_making_clear(&((struct publishing *)chore)->making);
}

static void on_published(struct keel_agent *agent, struct keel_chore *chore)
{
    if (chore->rc == KEEL_OK)
        keel_making_clear(&agent->saver->making);
    if (agent->saver->chore_round != agent->saver->seen.round)
        return;
    if (chore->rc == KEEL_OK)
        keel_saver_answer(agent, (struct keel_saving_answer){0}, ((struct publishing *)chore)->path);
    else
        fail_round(agent, &chore->err);
}

static struct publishing *copy_making(struct keel_agent *agent)
{
    const struct keel_making *making = &agent->saver->making;
    struct publishing *publishing = keel_allocate(1, sizeof *publishing);
    publishing->proof = keel_saver_proof_needed(agent);
    keel_making_begin(agent, &publishing->making, making->generation);
    memcpy(publishing->making.shards, making->shards, (size_t)making->save.world * sizeof *making->shards);
    return publishing;
}

void keel_saver_publish(struct keel_agent *agent)
{
    static const struct keel_chore_kind kind = {publish, on_published, clear_publishing};
    turn_to_chosen(agent);
    keel_saver_start(agent, &copy_making(agent)->chore, &kind);
}

static int discard(struct keel_chore *chore, struct keel_error *err)
{
    (void)err;
    keel_checkpoint_discard(&((struct publishing *)chore)->making.save);
    return KEEL_OK;
}

static void on_discarded(struct keel_agent *agent, struct keel_chore *chore)
{
    (void)agent, (void)chore;
}

/* On a full disk, the remains of a save that has failed are in the way of everything else. */
void keel_saver_discard(struct keel_agent *agent)
{
    static const struct keel_chore_kind kind = {discard, on_discarded, clear_publishing};
    struct keel_saver *s = agent->saver;
    if (!keel_same_generation(s->making.generation, s->seen.on_disk) && !s->disk_hangs) {
        struct publishing *publishing = keel_allocate(1, sizeof *publishing);
        publishing->making = s->making;
        publishing->making.save.dir = publishing->making.dir;
        s->making = (struct keel_making){0};
        keel_saver_start(agent, &publishing->chore, &kind);
    }
    keel_making_clear(&s->making);
}
