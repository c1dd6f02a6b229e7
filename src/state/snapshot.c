#include "state/snapshot.h"

#include <string.h>
#include <sys/mman.h>

#include "base/memfd.h"
#include "base/streaming.h"
#include "state/area.h"
#include "state/layout.h"

/* A slot of this size outgrows the caches, however small its pieces are. */
#define LARGE_SLOT (16 * KEEL_MIB)
#define TINY_PIECE (16 * KEEL_KIB)
/* In `written_in`, which is only ever compared for equality. */
#define SECOND_WRITING (UINT32_C(1) << 31)

static void unmap_slot(struct keel_snapshots *snapshots, int slot)
{
    if (snapshots->slots[slot].memory)
        munmap(snapshots->slots[slot].memory, snapshots->slots[slot].size);
    snapshots->slots[slot].memory = NULL;
    snapshots->slots[slot].size = 0;
}

static int make_room(struct keel_snapshots *snapshots, int slot, size_t needed, struct keel_error *err)
{
    if (needed <= snapshots->slots[slot].size)
        return KEEL_OK;
    size_t size = keel_room_for(needed);
    void *memory;
    int fd, rc = keel_area_reserve(snapshots->client, snapshots->rank, KEEL_AREA_SLOT0 + slot, size, false,
                                   &fd, err);
    if (rc != KEEL_OK)
        return rc;
    unmap_slot(snapshots, slot);
    if ((rc = keel_memfd_map(fd, size, &memory, err)) == KEEL_OK) {
        snapshots->slots[slot].memory = memory;
        snapshots->slots[slot].size = size;
    }
    keel_close(&fd);
    return rc;
}

static void fill(char *memory, const struct keel_table *table, const struct keel_regions *regions)
{
    memcpy(memory, &table->header, sizeof table->header);
    memcpy(memory + table->header.table_start, table->pools, table->header.table_size);
    for (size_t i = 0; i < regions->count; i++) {
        const struct keel_snapshot_entry *entry = &table->entries[i];
        const struct keel_snapshot_pool *pool = &table->pools[entry->scope];
        struct keel_byte_span piece = keel_overlap(entry->span, pool->slice);
        if (piece.size == 0)
            continue;
        char *to = memory + pool->start + (piece.start - pool->slice.start);
        const char *from = (const char *)regions->items[i].data + (piece.start - entry->span.start);
        if (table->header.table_start >= LARGE_SLOT && piece.size > TINY_PIECE)
            keel_copy_streaming(to, from, piece.size);
        else
            memcpy(to, from, piece.size);
    }
}

int keel_snapshot_write(struct keel_snapshots *snapshots, const struct keel_regions *regions,
                        uint64_t generation, uint32_t epoch, uint64_t keep, struct keel_error *err)
{
    struct keel_page *page = keel_board_page(snapshots->board, snapshots->rank);
    int slot = keep != KEEL_NO_STEP && page->held[0] == keep;
    struct keel_table table;
    int rc = keel_table_plan(regions, snapshots->rank, snapshots->board->world, "", &table, err);
    if (rc == KEEL_OK &&
        (rc = make_room(snapshots, slot, keel_snapshot_size(&table.header), err)) == KEEL_OK) {
        table.header.generation = generation;
        /* No byte of the copy may be seen before the slot is disowned. The fence holds ordinary stores back,
         * and the locked instruction of this store holds back x86's streaming ones. */
        page->held[slot] = KEEL_NO_STEP;
        atomic_thread_fence(memory_order_release);
        fill(snapshots->slots[slot].memory, &table, regions);
        page->written_in[slot] = epoch == snapshots->retracted_in ? epoch | SECOND_WRITING : epoch;
        /* A page that failed meanwhile has been copied as zeros, and has ended the epoch. */
        page->held[slot] = snapshots->board->epoch == epoch ? generation : KEEL_NO_STEP;
    }
    keel_table_free(&table);
    return rc;
}

void keel_snapshot_retract(struct keel_snapshots *snapshots, uint64_t generation)
{
    struct keel_page *page = keel_board_page(snapshots->board, snapshots->rank);
    for (int slot = 0; slot < 2; slot++) {
        if (page->held[slot] == generation) {
            page->held[slot] = KEEL_NO_STEP;
            snapshots->retracted_in = page->written_in[slot];
        }
    }
}

void keel_snapshots_unmap(struct keel_snapshots *snapshots)
{
    unmap_slot(snapshots, 0);
    unmap_slot(snapshots, 1);
}
