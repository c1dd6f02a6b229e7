#include "state/saved.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memfd.h"
#include "state/area.h"

struct slot {
    int fd;
    struct keel_table table; /* without its entries, in another rank's */
};

struct keel_saved {
    const struct keel_table *table;
    struct keel_sharing sharing;
    int rank, world;
    int first, count; /* the ranks whose slots it reads itself: all, or on several nodes only its own */
    bool shares;
    struct slot slots[];
};

static int open_slot(struct keel_client *client, struct keel_board *board, int rank, uint64_t generation,
                     bool own, struct slot *slot, struct keel_error *err)
{
    const struct keel_page *page = keel_board_page(board, rank);
    int which = page->held[0] != generation;
    *slot = (struct slot){.fd = -1};
    if (page->held[which] != generation)
        return keel_fail(err, KEEL_ESYS, "rank %d's snapshot for step %" PRIu64 " is gone", rank, generation);
    int rc = keel_area_open(client, rank, KEEL_AREA_SLOT0 + which, &slot->fd, err);
    if (rc != KEEL_OK)
        return rc;
    return own ? keel_table_read(slot->fd, &slot->table, err)
               : keel_table_read_pools(slot->fd, &slot->table, err);
}

int keel_saved_open(struct keel_client *client, struct keel_board *board, int rank, uint64_t generation,
                    struct keel_sharing sharing, struct keel_saved **saved_out, struct keel_error *err)
{
    bool shares = board->nodes > 1;
    int count = shares ? 1 : board->ranks, first = shares ? rank : 0;
    struct keel_saved *saved = malloc(sizeof *saved + (size_t)count * sizeof(struct slot));
    if (!saved)
        return keel_fail_nomem(err);
    *saved = (struct keel_saved){.table = &saved->slots[rank - first].table,
                                 .sharing = sharing,
                                 .rank = rank,
                                 .world = board->world,
                                 .first = first,
                                 .shares = shares};
    int rc = KEEL_OK;
    for (int owner = first; rc == KEEL_OK && saved->count < count; owner++)
        rc = open_slot(client, board, owner, generation, owner == rank, &saved->slots[saved->count++], err);
    if (rc == KEEL_OK)
        *saved_out = saved;
    else
        keel_saved_close(saved);
    return rc;
}

void keel_saved_close(struct keel_saved *saved)
{
    if (!saved)
        return;
    for (int i = 0; i < saved->count; i++) {
        keel_close(&saved->slots[i].fd);
        keel_table_free(&saved->slots[i].table);
    }
    free(saved);
}

const struct keel_table *keel_saved_table(const struct keel_saved *saved)
{
    return saved->table;
}

static int read_slice(const struct keel_saved *saved, int holder, uint64_t key, struct keel_byte_span piece,
                      char *data, struct keel_error *err)
{
    const struct slot *slot = &saved->slots[holder - saved->first];
    const struct keel_snapshot_pool *pool = keel_table_find(&slot->table, key);
    if (!pool || keel_overlap(pool->slice, piece).size != piece.size)
        return keel_fail(err, KEEL_EMISMATCH, "rank %d's snapshot lacks its slice of the state of rank %d",
                         holder, saved->rank);
    return keel_memfd_read(slot->fd, data, piece.size, pool->start + piece.start - pool->slice.start, err);
}

static int read_region(struct keel_saved *saved, size_t region, void *data, struct keel_error *err)
{
    const struct keel_snapshot_entry *entry = &saved->table->entries[region];
    const struct keel_snapshot_pool *pool = &saved->table->pools[entry->scope];
    bool shares = saved->shares && pool->holders > 1;
    int rc = KEEL_OK;
    for (uint64_t done = 0; rc == KEEL_OK && done < entry->span.size;) {
        struct keel_portion piece = keel_table_portion(saved->table, saved->rank, region, done);
        if (!shares || piece.holder == saved->rank)
            rc = read_slice(saved, piece.holder, pool->key, piece.span, (char *)data + done, err);
        if (rc == KEEL_OK && shares)
            rc = saved->sharing.share(saved->sharing.context, keel_table_holders(saved->table, entry->scope),
                                      (int)pool->holders, piece.place, (char *)data + done, piece.span.size,
                                      err);
        done += piece.span.size;
    }
    return rc;
}

static const struct keel_snapshot_pool *next_by_key(const struct keel_table *table,
                                                    const struct keel_snapshot_pool *last)
{
    const struct keel_snapshot_pool *next = NULL;
    for (const struct keel_snapshot_pool *pool = table->pools; pool < table->pools + table->header.pools;
         pool++)
        if ((!last || pool->key > last->key) && (!next || pool->key < next->key))
            next = pool;
    return next;
}

int keel_saved_read_all(struct keel_saved *saved, void *const *places, struct keel_error *err)
{
    const struct keel_table *table = saved->table;
    int rc = KEEL_OK;
    for (const struct keel_snapshot_pool *pool = NULL; rc == KEEL_OK && (pool = next_by_key(table, pool));)
        for (size_t i = 0; rc == KEEL_OK && i < table->header.regions; i++)
            if (places[i] && &table->pools[table->entries[i].scope] == pool)
                rc = read_region(saved, i, places[i], err);
    return rc;
}

/* Find the region that takes saved region number i. */
static int match(const struct keel_saved *saved, size_t i, const struct keel_regions *regions, bool *matched,
                 void **place, struct keel_error *err)
{
    const struct keel_snapshot_entry *entry = &saved->table->entries[i];
    const char *name = keel_table_name(saved->table, i);
    const struct keel_region *region = i < regions->count && strcmp(regions->items[i].name, name) == 0
                                           ? &regions->items[i]
                                           : keel_regions_find(regions, name);
    if (!region)
        return keel_fail(err, KEEL_EMISMATCH, "region \"%.300s\" was saved, but is not protected now", name);
    if (region->size != entry->span.size)
        return keel_fail(err, KEEL_EMISMATCH,
                         "region \"%.300s\" has %zu bytes now, but was saved with %" PRIu64, name,
                         region->size, entry->span.size);
    if (keel_regions_holders(regions, region->scope, saved->rank, saved->world).key !=
        saved->table->pools[entry->scope].key)
        return keel_fail(err, KEEL_EMISMATCH, "region \"%.300s\" was saved as held by other ranks than now",
                         name);
    matched[region - regions->items] = true;
    *place = region->data;
    return KEEL_OK;
}

static int match_all(const struct keel_saved *saved, const struct keel_regions *regions, bool *matched,
                     void **places, struct keel_error *err)
{
    const struct keel_table *table = saved->table;
    bool borrowed = table->header.borrowed;
    int rc = KEEL_OK;
    for (size_t i = 0; rc == KEEL_OK && i < table->header.regions; i++)
        if (!borrowed || table->entries[i].scope != KEEL_OWN)
            rc = match(saved, i, regions, matched, &places[i], err);
    for (size_t i = 0; rc == KEEL_OK && i < regions->count; i++)
        if (!matched[i] && (!borrowed || regions->items[i].scope != KEEL_OWN))
            rc = keel_fail(err, KEEL_EMISMATCH, "region \"%.300s\" is protected now, but was not saved",
                           regions->items[i].name);
    return rc;
}

int keel_saved_restore(struct keel_saved *saved, const struct keel_regions *regions, struct keel_error *err)
{
    void **places = calloc(saved->table->header.regions + 1, sizeof *places);
    bool *matched = calloc(regions->count + 1, sizeof *matched);
    int rc = places && matched ? match_all(saved, regions, matched, places, err) : keel_fail_nomem(err);
    if (rc == KEEL_OK)
        rc = keel_saved_read_all(saved, places, err);
    free(places);
    free(matched);
    return rc;
}
