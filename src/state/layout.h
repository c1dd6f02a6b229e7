/* A rank's part of a snapshot, as it lies in one of the rank's two slots:
 *
 *     header | a slice of each pool | table: pools, entries, lists of holders, names
 *
 * A pool is the regions of one scope, laid end to end, and is cut into one slice for each rank that holds it.
 * The rank's own regions are a pool with one holder. Checkpoints store slices as they are, so another way of
 * cutting needs another version of their format. */
#pragma once

#include <stdint.h>

#include "base/util.h"
#include "state/regions.h"

struct keel_snapshot_header {
    uint64_t generation;
    uint64_t table_start, table_size;
    uint32_t pools, regions;
    uint32_t origin;   /* in the table: the path of the checkpoint that this was loaded from, or "" */
    uint32_t borrowed; /* the own regions are those of a rank in a job of another size */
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

struct keel_byte_span {
    uint64_t start, size;
};

static inline struct keel_byte_span keel_overlap(struct keel_byte_span a, struct keel_byte_span b)
{
    uint64_t from = KEEL_GREATER(a.start, b.start), to = KEEL_LESSER(a.start + a.size, b.start + b.size);
    return (struct keel_byte_span){from, from < to ? to - from : 0};
}

struct keel_snapshot_pool {
    uint64_t key; /* the same on all its holders */
    uint64_t size;
    uint64_t stride;             /* the size of a full slice; the last ones may be shorter, or empty */
    struct keel_byte_span slice; /* this rank's, in the pool */
    uint64_t start;              /* of that, in the slot */
    uint32_t holders;
    uint32_t list; /* in the table: their ranks, from KEEL_FIRST_LISTED_SCOPE on */
};

struct keel_snapshot_entry {
    struct keel_byte_span span; /* in the pool */
    uint32_t scope;             /* which is the pool's number */
    uint32_t name;              /* in the table */
};

/* A private copy of a slot's header and table. */
struct keel_table {
    struct keel_snapshot_header header;
    struct keel_snapshot_pool *pools; /* where the table's bytes begin */
    struct keel_snapshot_entry *entries;
};

/* Lay regions out, without looking at their data. */
int keel_table_plan(const struct keel_regions *regions, int rank, int world, const char *origin,
                    struct keel_table *table, struct keel_error *err);

int keel_table_read(int slot, struct keel_table *table, struct keel_error *err);

/* The same, but only the header and the pools may be used. */
int keel_table_read_pools(int slot, struct keel_table *table, struct keel_error *err);

int keel_table_write(const struct keel_table *table, int slot, struct keel_error *err);
void keel_table_free(struct keel_table *table);

/* The pool with this key, or NULL. */
const struct keel_snapshot_pool *keel_table_find(const struct keel_table *table, uint64_t key);

static inline const char *keel_table_name(const struct keel_table *table, size_t region)
{
    return (const char *)table->pools + table->entries[region].name;
}

static inline const char *keel_table_origin(const struct keel_table *table)
{
    return (const char *)table->pools + table->header.origin;
}

/* The holders of a pool, or NULL if it is the rank's own or everyone's. */
static inline const int *keel_table_holders(const struct keel_table *table, uint32_t scope)
{
    return scope < KEEL_FIRST_LISTED_SCOPE
               ? NULL
               : (const int *)table->pools + table->pools[scope].list / sizeof(int);
}

/* The rank that has slice number `place` of a pool, in the table of `rank`. */
static inline int keel_table_holder(const struct keel_table *table, uint32_t scope, int rank, int place)
{
    return scope == KEEL_OWN          ? rank
           : scope == KEEL_REPLICATED ? place
                                      : keel_table_holders(table, scope)[place];
}

/* As much of a region as lies in one slice. */
struct keel_portion {
    int holder, place;
    struct keel_byte_span span; /* in the pool */
};

/* The portion that has byte `offset` of a region, in the table of `rank`. */
struct keel_portion keel_table_portion(const struct keel_table *table, int rank, size_t region,
                                       uint64_t offset);
