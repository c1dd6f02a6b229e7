/* From shards to a slot.
 *
 * A rank takes its list of regions, and its own ones, from its donor: the shard of its own number or, in a
 * larger job, of that modulo the old size. Only in a job of another size does its slice reach into other
 * shards. */
#include <stdlib.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

/* The pools of a slot that are being filled. */
struct target {
    int slot;
    const struct keel_snapshot_pool *pools;
    uint32_t first_scope, end_scope;
};

static int deliver(const struct target *target, const struct keel_contents *source, const char *chunk,
                   struct keel_byte_span in_file, struct keel_error *err)
{
    int rc = KEEL_OK;
    for (uint32_t scope = target->first_scope; rc == KEEL_OK && scope < target->end_scope; scope++) {
        const struct keel_snapshot_pool *from = &source->table.pools[scope], *to = &target->pools[scope];
        struct keel_byte_span wanted = keel_overlap(from->slice, to->slice);
        uint64_t offset = keel_contents_offset(source, from) + (wanted.start - from->slice.start);
        struct keel_byte_span piece = keel_overlap((struct keel_byte_span){offset, wanted.size}, in_file);
        if (piece.size > 0)
            rc = keel_memfd_write(target->slot, chunk + (piece.start - in_file.start), piece.size,
                                  to->start + (wanted.start - to->slice.start) + (piece.start - offset), err);
    }
    return rc;
}

/* Read all of a shard, for its checksum. */
static int scan(const struct keel_checkpoint *checkpoint, const struct keel_contents *source,
                const struct target *target, struct keel_progress *progress, struct keel_error *err)
{
    const struct keel_shard *shard = &checkpoint->shards[source->rank];
    XXH3_state_t *hash = XXH3_createState();
    char *chunk = malloc(KEEL_CHUNK);
    uint64_t size;
    int fd = -1, rc = hash && chunk ? keel_open_part(source->path, &fd, &size, err) : keel_fail_nomem(err);
    if (rc == KEEL_OK)
        XXH3_64bits_reset(hash);
    for (struct keel_byte_span piece = {0}; rc == KEEL_OK && piece.start < shard->size;
         piece.start += piece.size) {
        piece.size = KEEL_LESSER(shard->size - piece.start, KEEL_CHUNK);
        if ((rc = keel_read_part(fd, source->path, chunk, piece.size, piece.start, err)) != KEEL_OK)
            break;
        XXH3_64bits_update(hash, chunk, piece.size);
        if ((rc = deliver(target, source, chunk, piece, err)) == KEEL_OK)
            rc = keel_progress_add(progress, piece.size, source->path, err);
    }
    if (rc == KEEL_OK && XXH3_64bits_digest(hash) != shard->checksum)
        rc = keel_fail(err, KEEL_EINVAL, "%s is damaged: its checksum is not the one in the manifest",
                       source->path);
    keel_close(&fd);
    free(chunk);
    XXH3_freeState(hash);
    return rc;
}

static int check_resizable(const struct keel_checkpoint *checkpoint, const struct keel_contents *shard,
                           int world, struct keel_error *err)
{
    for (size_t i = 0; world != checkpoint->world && i < shard->regions.count; i++)
        if (shard->regions.items[i].scope >= KEEL_FIRST_LISTED_SCOPE)
            return keel_fail(
                err, KEEL_EMISMATCH,
                "checkpoint %s needs its world size of %d, and this job has %d ranks: \"%.300s\" is "
                "held by only some ranks",
                checkpoint->path, checkpoint->world, world, shard->regions.items[i].name);
    return KEEL_OK;
}

/* Free `donor` and `table` also after a failure. */
static int plan(const struct keel_checkpoint *checkpoint, int rank, int world, struct keel_contents *donor,
                struct keel_table *table, struct keel_error *err)
{
    *table = (struct keel_table){0};
    int rc = keel_contents_read(checkpoint, rank % checkpoint->world, donor, err);
    if (rc != KEEL_OK || (rc = check_resizable(checkpoint, donor, world, err)) != KEEL_OK)
        return rc;
    rc = keel_table_plan(&donor->regions, rank, world, checkpoint->path, table, err);
    table->header.generation = checkpoint->step;
    table->header.borrowed = donor->table.header.borrowed || world != checkpoint->world;
    return rc;
}

int keel_checkpoint_measure(const struct keel_checkpoint *checkpoint, int rank, int world, size_t *size_out,
                            struct keel_error *err)
{
    struct keel_contents donor;
    struct keel_table table;
    int rc = plan(checkpoint, rank, world, &donor, &table, err);
    if (rc == KEEL_OK)
        *size_out = keel_room_for(keel_snapshot_size(&table.header));
    keel_table_free(&table);
    keel_contents_free(&donor);
    return rc;
}

static int load_other(const struct keel_checkpoint *checkpoint, int rank, int world,
                      const struct target *target, struct keel_progress *progress, struct keel_error *err)
{
    struct keel_contents source;
    int rc = keel_contents_read(checkpoint, rank, &source, err);
    if (rc == KEEL_OK && source.table.pools[KEEL_REPLICATED].size != target->pools[KEEL_REPLICATED].size)
        rc = keel_fail(err, KEEL_EINVAL,
                       "%s is damaged: its replicated state is not that of the other shards", source.path);
    if (rc == KEEL_OK && (rc = check_resizable(checkpoint, &source, world, err)) == KEEL_OK)
        rc = scan(checkpoint, &source, target, progress, err);
    keel_contents_free(&source);
    return rc;
}

/* Between them the ranks read every shard: also one that holds nothing for a smaller job. */
static int load_others(const struct keel_checkpoint *checkpoint, int rank, int world,
                       const struct keel_contents *donor, const struct target *target,
                       struct keel_progress *progress, struct keel_error *err)
{
    uint64_t stride = donor->table.pools[KEEL_REPLICATED].stride;
    int rc = KEEL_OK;
    for (int other = 0; rc == KEEL_OK && other < checkpoint->world; other++) {
        struct keel_byte_span slice = {(uint64_t)other * stride, stride};
        bool unread = slice.start >= target->pools[KEEL_REPLICATED].size && other % world == rank;
        if (other != donor->rank &&
            (unread || keel_overlap(slice, target->pools[KEEL_REPLICATED].slice).size > 0))
            rc = load_other(checkpoint, other, world, target, progress, err);
    }
    return rc;
}

int keel_checkpoint_load(const struct keel_checkpoint *checkpoint, int rank, int world, int slot,
                         struct keel_progress *progress, struct keel_error *err)
{
    struct keel_contents donor;
    struct keel_table table;
    int rc = plan(checkpoint, rank, world, &donor, &table, err);
    struct target all = {slot, table.pools, 0, table.header.pools};
    struct target replicated = {slot, table.pools, KEEL_REPLICATED, KEEL_REPLICATED + 1};
    if (rc == KEEL_OK && (rc = scan(checkpoint, &donor, &all, progress, err)) == KEEL_OK &&
        (rc = load_others(checkpoint, rank, world, &donor, &replicated, progress, err)) == KEEL_OK)
        rc = keel_table_write(&table, slot, err);
    keel_table_free(&table);
    keel_contents_free(&donor);
    return rc;
}

int keel_checkpoint_verify(const struct keel_checkpoint *checkpoint, struct keel_progress *progress,
                           struct keel_error *err)
{
    int rc = KEEL_OK;
    for (int rank = 0; rc == KEEL_OK && rank < checkpoint->world; rank++) {
        struct keel_contents shard;
        if ((rc = keel_contents_read(checkpoint, rank, &shard, err)) == KEEL_OK)
            rc = scan(checkpoint, &shard, &(struct target){.slot = -1}, progress, err);
        keel_contents_free(&shard);
    }
    return rc;
}
