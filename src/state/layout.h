/* A rank's part of a snapshot, as it lies in one of the rank's two slots:
 *
 *     header | slice | own regions | entries | names
 *
 * The replicated regions, laid end to end, are cut into one slice for each rank. This never reaches a
 * disk, so it has no version of its own. */
#pragma once

#include <stdint.h>

#include "base/util.h"

#define KEEL_SLICE_START KEEL_CACHE_LINE

struct keel_snapshot_header {
    uint64_t generation;
    uint64_t slice_size; /* the same on all ranks; the last slices may not be full */
    uint64_t table_start, table_size;
    uint64_t regions;
};

static inline uint64_t keel_snapshot_size(const struct keel_snapshot_header *header)
{
    return header->table_start + header->table_size;
}

/* With some slack, since pickled values change their size a little from step to step. */
static inline size_t keel_room_for(size_t size)
{
    return keel_round_up(size + size / 128, 64 * KEEL_KIB);
}

struct keel_snapshot_entry {
    uint64_t start; /* in the slot if the region is the rank's own, else among the replicated bytes */
    uint64_t size;
    uint32_t scope;
    uint32_t name_start; /* in the table */
};
