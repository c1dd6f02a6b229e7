/* The sizes and checksums of a place's shards reach the publisher as a receipt in the draft. So they outlive
 * the node that wrote them, and need no controller. */
#include "agent/saving_making.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/sidecar.h"
#include "control/bytes.h"

#define COPIED_AT_ONCE (16 * KEEL_MIB)

static const struct keel_sidecar receipt = {"receipt", 1};

void keel_making_begin(struct keel_agent *agent, struct keel_making *making,
                       struct keel_generation generation)
{
    const struct keel_saver *s = agent->saver;
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    size_t layout_size = ((size_t)roster->places + 1) * sizeof *making->first_ranks;
    /* Those who save alone keep out of the majority's draft, and no save has that of one being discarded. */
    uint64_t name[] = {XXH3_64bits(agent->job_id, strlen(agent->job_id)), generation.step,
                       generation.written_in, s->alone ? UINT64_MAX : s->seen.concluded};
    *making = (struct keel_making){
        .save = {making->dir, XXH3_64bits(name, sizeof name), generation.step, keel_roster_world(roster)},
        .generation = generation,
        .number = s->seen.concluded,
        .keep = (int)agent->config->checkpoints.keep,
        .older_serial = s->retry == KEEL_RETRY_ELSEWHERE ? 0 : s->older_serial,
        .places = roster->places,
        .first_ranks = memcpy(keel_allocate(1, layout_size), keel_roster_first_ranks(roster), layout_size),
        .shards = keel_allocate((size_t)keel_roster_world(roster), sizeof *making->shards)};
    memcpy(making->dir, keel_saver_destination(s), sizeof making->dir);
    memcpy(making->job, agent->job_id, sizeof making->job);
}

void keel_making_clear(struct keel_making *making)
{
    free(making->first_ranks);
    free(making->shards);
    *making = (struct keel_making){0};
}

static size_t receipt_size(const struct keel_making *making, int place)
{
    return (size_t)(making->first_ranks[place + 1] - making->first_ranks[place]) * sizeof *making->shards;
}

int keel_batch_gather(struct keel_agent *agent, struct keel_batch *batch, struct keel_generation generation,
                      const bool sides[KEEL_SIDES], struct keel_error *err)
{
    int rc = KEEL_OK;
    keel_making_begin(agent, &batch->making, generation);
    size_t most = (size_t)KEEL_LESSER(batch->making.save.world, KEEL_SIDES * KEEL_MAX_LOCAL_RANKS);
    batch->pieces = keel_allocate(most, sizeof *batch->pieces);
    batch->copy_fds = memset(keel_allocate(most, sizeof(int)), -1, most * sizeof(int));
    for (enum keel_side side = 0; side < KEEL_SIDES; side++) {
        batch->places[side] = sides[side] ? keel_side_place(agent, side) : KEEL_NO_PLACE;
        if (sides[side] && rc == KEEL_OK)
            rc = keel_side_pieces(agent, side, generation, batch->pieces, &batch->count, err);
    }
    return rc;
}

void keel_batch_clear(struct keel_batch *batch)
{
    for (int i = 0; i < batch->count; i++) {
        keel_piece_drop(&batch->pieces[i]);
        keel_close(&batch->copy_fds[i]);
    }
    free(batch->pieces);
    free(batch->copy_fds);
    keel_making_clear(&batch->making);
}

static uint64_t size_of(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 ? (uint64_t)file.st_size : 0;
}

uint64_t keel_batch_size(const struct keel_batch *batch)
{
    uint64_t size = 0;
    for (int i = 0; i < batch->count; i++)
        size += size_of(batch->pieces[i].slot_fd);
    return size;
}

struct work {
    struct keel_batch *batch;
    struct keel_progress *progress;
};

static int copy_piece(void *context, int number, struct keel_error *err)
{
    const struct work *work = context;
    const struct keel_piece *piece = &work->batch->pieces[number];
    int *copy = &work->batch->copy_fds[number], rc = keel_memfd_create("keel-saving", copy, err);
    off_t offset = 0;
    for (ssize_t moved = 1; rc == KEEL_OK && moved > 0; work->progress->bytes++)
        if ((moved = sendfile(*copy, piece->slot_fd, &offset, COPIED_AT_ONCE)) < 0)
            rc =
                keel_fail(err, KEEL_ESYS, "cannot copy rank %d's snapshot: %s", piece->rank, strerror(errno));
    return rc == KEEL_OK ? keel_piece_check(piece, err) : rc;
}

static int write_piece(void *context, int number, struct keel_error *err)
{
    const struct work *work = context;
    struct keel_batch *batch = work->batch;
    const struct keel_piece *piece = &batch->pieces[number];
    int rc = keel_shard_write(&batch->making.save, piece->rank,
                              batch->copies ? batch->copy_fds[number] : piece->slot_fd, work->progress,
                              &batch->making.shards[piece->rank], err);
    keel_close(&batch->copy_fds[number]);
    if (rc == KEEL_OK && !batch->copies)
        rc = keel_piece_check(piece, err);
    return rc == KEEL_OK ? keel_record_save(&batch->making.save, piece, err) : rc;
}

int keel_batch_write(struct keel_batch *batch, struct keel_chore *chore, struct keel_error *err)
{
    const struct keel_making *making = &batch->making;
    struct work work = {batch, &chore->progress};
    int rc = batch->copies ? keel_chore_spread(batch->count, copy_piece, &work, err) : KEEL_OK;
    batch->copied = batch->copies;
    keel_chore_ring(chore);
    if (rc == KEEL_OK)
        rc = keel_chore_spread(batch->count, write_piece, &work, err);
    for (const int *place = batch->places; place < batch->places + KEEL_SIDES; place++)
        if (rc == KEEL_OK && making->places > 1 && *place != KEEL_NO_PLACE)
            rc = keel_sidecar_write(&making->save, making->first_ranks[*place], receipt,
                                    &making->shards[making->first_ranks[*place]],
                                    receipt_size(making, *place), err);
    return rc;
}

static int read_receipt(struct keel_making *making, const char *draft, int place, struct keel_error *err)
{
    int first = making->first_ranks[place];
    void *data;
    size_t size;
    int rc = keel_sidecar_read(draft, first, receipt, &data, &size, err);
    if (rc == KEEL_OK && data && size == receipt_size(making, place))
        memcpy(&making->shards[first], data, size);
    else if (rc == KEEL_OK)
        rc = keel_fail(err, KEEL_EINVAL,
                       "rank %d's shard is not to be seen in %.800s; all nodes must share the checkpoint "
                       "directory",
                       first, making->dir);
    free(data);
    return rc;
}

bool keel_making_is_outdone(const struct keel_making *making, uint64_t *step_out, char path_out[PATH_MAX])
{
    struct keel_listed *list;
    size_t count;
    if (keel_checkpoints_list(making->dir, &list, &count, NULL) != KEEL_OK)
        return false;
    bool outdone = count > 0 && list->serial > making->older_serial && list->step >= making->save.step &&
                   snprintf(path_out, PATH_MAX, "%s/%s", making->dir, list->name) < PATH_MAX;
    *step_out = outdone ? list->step : 0;
    free(list);
    return outdone;
}

int keel_making_publish(struct keel_making *making, struct keel_progress *progress, char path_out[PATH_MAX],
                        struct keel_error *err)
{
    char draft[PATH_MAX];
    uint64_t step;
    int rc = keel_draft_path(&making->save, draft, err);
    if (rc != KEEL_OK)
        return rc;
    for (int place = 0; place < making->places && rc == KEEL_OK; place++, progress->bytes++)
        if (!making->shards[making->first_ranks[place]].size)
            rc = read_receipt(making, draft, place, err);
    if (rc == KEEL_OK)
        rc = keel_checkpoint_publish(&making->save, making->shards, making->job, progress, path_out, err);
    if (rc != KEEL_OK && (access(draft, F_OK) == 0 || !keel_making_is_outdone(making, &step, path_out) ||
                          step != making->save.step))
        return rc;
    for (int place = 0; place < making->places && making->places > 1; place++, progress->bytes++)
        keel_sidecar_remove(path_out, making->first_ranks[place], receipt);
    return KEEL_OK;
}
