#include "state/layout.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memfd.h"

_Static_assert(sizeof(struct keel_snapshot_header) <= KEEL_CACHE_LINE, "slices begin in the second line");

static int allocate(struct keel_table *table, struct keel_error *err)
{
    if (table->header.table_size > UINT32_MAX || !(table->pools = calloc(1, table->header.table_size)))
        return keel_fail_nomem(err);
    table->entries = (struct keel_snapshot_entry *)(table->pools + table->header.pools);
    return KEEL_OK;
}

static size_t measure(const struct keel_regions *regions, const char *origin)
{
    size_t size = keel_regions_scopes(regions) * sizeof(struct keel_snapshot_pool) + strlen(origin) + 1;
    for (size_t i = 0; i < regions->list_count; i++)
        size += (size_t)regions->lists[i].count * sizeof(int);
    for (size_t i = 0; i < regions->count; i++)
        size += sizeof(struct keel_snapshot_entry) + strlen(regions->items[i].name) + 1;
    return size;
}

/* Returns the place in the table at which it has put the bytes. */
static uint32_t append(struct keel_table *table, char **end, const void *data, size_t size)
{
    char *start = *end;
    *end = mempcpy(start, data, size);
    return (uint32_t)(start - (char *)table->pools);
}

static void cut(struct keel_snapshot_pool *pool, struct keel_holders holders)
{
    pool->key = holders.key;
    pool->holders = (uint32_t)holders.count;
    pool->stride = keel_round_up(keel_divide_up(pool->size, pool->holders), KEEL_CACHE_LINE);
    pool->slice = keel_overlap((struct keel_byte_span){(uint64_t)holders.place * pool->stride, pool->stride},
                               (struct keel_byte_span){0, pool->size});
}

int keel_table_plan(const struct keel_regions *regions, int rank, int world, const char *origin,
                    struct keel_table *table, struct keel_error *err)
{
    *table = (struct keel_table){.header = {.table_start = KEEL_CACHE_LINE,
                                            .table_size = measure(regions, origin),
                                            .pools = keel_regions_scopes(regions),
                                            .regions = (uint32_t)regions->count}};
    int rc = allocate(table, err);
    if (rc != KEEL_OK)
        return rc;
    char *end = (char *)(table->entries + regions->count);
    for (size_t i = 0; i < regions->list_count; i++)
        table->pools[KEEL_FIRST_LISTED_SCOPE + i].list =
            append(table, &end, regions->lists[i].ranks, (size_t)regions->lists[i].count * sizeof(int));
    for (size_t i = 0; i < regions->count; i++) {
        const struct keel_region *region = &regions->items[i];
        uint32_t name = append(table, &end, region->name, strlen(region->name) + 1);
        table->entries[i] = (struct keel_snapshot_entry){
            {table->pools[region->scope].size, region->size}, region->scope, name};
        table->pools[region->scope].size += region->size;
    }
    table->header.origin = append(table, &end, origin, strlen(origin) + 1);
    for (uint32_t scope = 0; scope < table->header.pools; scope++) {
        cut(&table->pools[scope], keel_regions_holders(regions, scope, rank, world));
        table->pools[scope].start = table->header.table_start;
        table->header.table_start += table->pools[scope].stride;
    }
    return KEEL_OK;
}

static int read_table(int slot, bool whole, struct keel_table *table, struct keel_error *err)
{
    struct keel_snapshot_header *header = &table->header;
    *table = (struct keel_table){0};
    int rc = keel_memfd_read(slot, header, sizeof *header, 0, err);
    if (!whole)
        header->table_size = header->pools * sizeof *table->pools;
    if (rc == KEEL_OK && header->table_size == 0)
        rc = keel_fail(err, KEEL_ESYS, "a slot holds no snapshot");
    if (rc == KEEL_OK && (rc = allocate(table, err)) == KEEL_OK &&
        (rc = keel_memfd_read(slot, table->pools, header->table_size, header->table_start, err)) != KEEL_OK)
        keel_table_free(table);
    return rc;
}

int keel_table_read(int slot, struct keel_table *table, struct keel_error *err)
{
    return read_table(slot, true, table, err);
}

int keel_table_read_pools(int slot, struct keel_table *table, struct keel_error *err)
{
    return read_table(slot, false, table, err);
}

int keel_table_write(const struct keel_table *table, int slot, struct keel_error *err)
{
    int rc = keel_memfd_write(slot, table->pools, table->header.table_size, table->header.table_start, err);
    return rc == KEEL_OK ? keel_memfd_write(slot, &table->header, sizeof table->header, 0, err) : rc;
}

void keel_table_free(struct keel_table *table)
{
    free(table->pools);
    *table = (struct keel_table){0};
}

const struct keel_snapshot_pool *keel_table_find(const struct keel_table *table, uint64_t key)
{
    for (uint32_t scope = 0; scope < table->header.pools; scope++)
        if (table->pools[scope].key == key)
            return &table->pools[scope];
    return NULL;
}

struct keel_portion keel_table_portion(const struct keel_table *table, int rank, size_t region,
                                       uint64_t offset)
{
    const struct keel_snapshot_entry *entry = &table->entries[region];
    uint64_t stride = table->pools[entry->scope].stride, place = (entry->span.start + offset) / stride;
    return (struct keel_portion){keel_table_holder(table, entry->scope, rank, (int)place), (int)place,
                                 keel_overlap(entry->span, (struct keel_byte_span){place * stride, stride})};
}
