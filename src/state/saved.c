#include "state/saved.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memfd.h"
#include "state/area.h"
#include "state/layout.h"

struct keel_saved {
    struct keel_snapshot_header header;
    struct keel_snapshot_entry *table;
    struct keel_sharing sharing;
    int rank;
    int first, count; /* the ranks whose slots it reads itself: all, or on several nodes only its own */
    bool shares;
    int slots[];
};

static int open_slot(struct keel_client *client, struct keel_board *board, int rank, uint64_t generation,
                     int *fd, struct keel_error *err)
{
    for (int slot = 0; slot < 2; slot++)
        if (keel_board_page(board, rank)->held[slot] == generation)
            return keel_area_open(client, rank, KEEL_AREA_SLOT0 + slot, fd, err);
    return keel_fail(err, KEEL_ESYS, "rank %d's snapshot for step %" PRIu64 " is gone", rank, generation);
}

static int read_table(struct keel_saved *saved, struct keel_error *err)
{
    int fd = saved->slots[saved->rank - saved->first];
    int rc = keel_memfd_read(fd, &saved->header, sizeof saved->header, 0, err);
    if (rc != KEEL_OK)
        return rc;
    if (!(saved->table = malloc(saved->header.table_size + sizeof *saved->table)))
        return keel_fail_nomem(err);
    return keel_memfd_read(fd, saved->table, saved->header.table_size, saved->header.table_start, err);
}

int keel_saved_open(struct keel_client *client, struct keel_board *board, int rank, uint64_t generation,
                    struct keel_sharing sharing, struct keel_saved **saved_out, struct keel_error *err)
{
    bool shares = board->nodes > 1;
    int count = shares ? 1 : board->ranks;
    struct keel_saved *saved = malloc(sizeof *saved + (size_t)count * sizeof(int));
    if (!saved)
        return keel_fail_nomem(err);
    *saved =
        (struct keel_saved){.sharing = sharing, .rank = rank, .first = shares ? rank : 0, .shares = shares};
    int rc = KEEL_OK;
    for (; rc == KEEL_OK && saved->count < count; saved->count++) {
        saved->slots[saved->count] = -1;
        rc = open_slot(client, board, saved->first + saved->count, generation, &saved->slots[saved->count],
                       err);
    }
    if (rc == KEEL_OK && (rc = read_table(saved, err)) == KEEL_OK)
        *saved_out = saved;
    else
        keel_saved_close(saved);
    return rc;
}

void keel_saved_close(struct keel_saved *saved)
{
    if (!saved)
        return;
    for (int i = 0; i < saved->count; i++)
        keel_close(&saved->slots[i]);
    free(saved->table);
    free(saved);
}

static const char *name_of(const struct keel_saved *saved, size_t region)
{
    return (const char *)saved->table + saved->table[region].name_start;
}

size_t keel_saved_size(const struct keel_saved *saved, size_t region)
{
    return region < saved->header.regions ? saved->table[region].size : 0;
}

static int read_slices(struct keel_saved *saved, size_t start, char *data, size_t size,
                       struct keel_error *err)
{
    size_t slice_size = saved->header.slice_size;
    int rc = KEEL_OK;
    for (size_t done = 0, piece; rc == KEEL_OK && done < size; done += piece) {
        int rank = (int)((start + done) / slice_size);
        size_t offset = (start + done) % slice_size;
        piece = KEEL_LESSER(size - done, slice_size - offset);
        if (!saved->shares || rank == saved->rank)
            rc = keel_memfd_read(saved->slots[rank - saved->first], data + done, piece,
                                 KEEL_SLICE_START + offset, err);
        if (rc == KEEL_OK && saved->shares)
            rc = saved->sharing.share(saved->sharing.context, rank, data + done, piece, err);
    }
    return rc;
}

int keel_saved_read(struct keel_saved *saved, size_t region, void *data, size_t size, struct keel_error *err)
{
    if (region >= saved->header.regions)
        return keel_fail(err, KEEL_EINVAL, "the snapshot has no region %zu", region);
    const struct keel_snapshot_entry *entry = &saved->table[region];
    if (size != entry->size)
        return keel_fail(err, KEEL_EMISMATCH,
                         "region \"%s\" has %zu bytes now, but %" PRIu64 " in the snapshot",
                         name_of(saved, region), size, entry->size);
    if (entry->scope == KEEL_REPLICATED)
        return read_slices(saved, entry->start, data, size, err);
    return keel_memfd_read(saved->slots[saved->rank - saved->first], data, size, entry->start, err);
}

int keel_saved_restore(struct keel_saved *saved, const struct keel_regions *regions, struct keel_error *err)
{
    if (regions->count != saved->header.regions)
        return keel_fail(err, KEEL_EMISMATCH,
                         "%zu regions are protected now, but %" PRIu64 " in the snapshot", regions->count,
                         saved->header.regions);
    int rc = KEEL_OK;
    for (size_t i = 0; rc == KEEL_OK && i < regions->count; i++) {
        const char *name = name_of(saved, i);
        const struct keel_region *region = &regions->items[i];
        if (strcmp(region->name, name) != 0 && !(region = keel_regions_find(regions, name)))
            return keel_fail(err, KEEL_EMISMATCH, "region \"%s\" is in the snapshot, but not protected now",
                             name);
        rc = keel_saved_read(saved, i, region->data, region->size, err);
    }
    return rc;
}
