/* From a slot to a shard: a safetensors header, then the rank's slice of each pool. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

/* Takes the item. Once anything has failed, *array is NULL. */
static void push(json_t **array, json_t *item)
{
    if (json_array_append_new(*array, item) < 0) {
        json_decref(*array);
        *array = NULL;
    }
}

static json_t *list_holders(const struct keel_table *table)
{
    json_t *lists = json_array();
    for (uint32_t scope = KEEL_FIRST_LISTED_SCOPE; scope < table->header.pools; scope++) {
        json_t *ranks = json_array();
        for (uint32_t place = 0; place < table->pools[scope].holders; place++)
            push(&ranks, json_integer(keel_table_holders(table, scope)[place]));
        push(&lists, ranks);
    }
    return lists;
}

static json_t *list_regions(const struct keel_table *table)
{
    json_t *regions = json_array();
    for (size_t i = 0; i < table->header.regions; i++) {
        char *name = keel_name_escape(keel_table_name(table, i));
        push(&regions,
             json_pack("[sIi]", name, (json_int_t)table->entries[i].span.size, (int)table->entries[i].scope));
        free(name);
    }
    return regions;
}

/* The description has a checksum of its own, as it is used before the rest of the file has been read. */
static json_t *new_header(const struct keel_save *save, int rank, const struct keel_table *table)
{
    json_t *description = json_pack("{si sI si si sb so so}", "version", KEEL_CHECKPOINT_VERSION, "step",
                                    (json_int_t)save->step, "rank", rank, "world_size", save->world,
                                    "borrowed", table->header.borrowed != 0, "holders", list_holders(table),
                                    "regions", list_regions(table));
    char *text = description ? json_dumps(description, JSON_COMPACT) : NULL;
    json_t *header = text ? json_pack("{s{ss so}}", "__metadata__", "keel", text, "keel_xxh3",
                                      keel_checksum_json(XXH3_64bits(text, strlen(text))))
                          : NULL;
    json_decref(description);
    free(text);
    return header;
}

static int add_piece(json_t *header, const struct keel_table *table, size_t region, uint64_t *offset,
                     struct keel_error *err)
{
    const struct keel_snapshot_entry *entry = &table->entries[region];
    struct keel_byte_span piece = keel_overlap(entry->span, table->pools[entry->scope].slice);
    if (piece.size == 0)
        return KEEL_OK;
    uint64_t from = piece.start - entry->span.start;
    char *name = keel_name_escape(keel_table_name(table, region)), *part = NULL;
    int rc = name ? KEEL_OK : keel_fail_nomem(err);
    if (name && piece.size < entry->span.size &&
        asprintf(&part, "%s[%" PRIu64 ":%" PRIu64 "]", name, from, from + piece.size) < 0) {
        part = NULL;
        rc = keel_fail_nomem(err);
    }
    if (rc == KEEL_OK)
        rc = keel_header_add(header, part ? part : name, "U8", json_pack("[I]", (json_int_t)piece.size),
                             (struct keel_byte_span){*offset, piece.size}, err);
    *offset += piece.size;
    free(part);
    free(name);
    return rc;
}

static int begin(const char *path, const struct keel_save *save, int rank, const struct keel_table *table,
                 struct keel_progress *progress, struct keel_output **output, struct keel_error *err)
{
    json_t *header = new_header(save, rank, table);
    uint64_t size = 0;
    int rc = header ? KEEL_OK : keel_fail_nomem(err);
    for (uint32_t scope = 0; scope < table->header.pools; scope++)
        for (size_t i = 0; rc == KEEL_OK && i < table->header.regions; i++)
            if (table->entries[i].scope == scope)
                rc = add_piece(header, table, i, &size, err);
    if (rc == KEEL_OK)
        rc = keel_header_write(header, path, size, progress, output, err);
    json_decref(header);
    return rc;
}

static int write_file(const struct keel_save *save, int rank, int slot, const struct keel_table *table,
                      struct keel_progress *progress, struct keel_shard *shard, struct keel_error *err)
{
    char draft[PATH_MAX], path[PATH_MAX];
    struct keel_output *output;
    int rc = keel_draft_path(save, draft, err);
    if (rc != KEEL_OK || (rc = keel_path(path, err, "%s/" KEEL_SHARD_NAME, draft, rank)) != KEEL_OK ||
        (rc = keel_make_synced_dirs(draft, err)) != KEEL_OK ||
        (rc = begin(path, save, rank, table, progress, &output, err)) != KEEL_OK)
        return rc;
    for (const struct keel_snapshot_pool *pool = table->pools;
         rc == KEEL_OK && pool < table->pools + table->header.pools; pool++)
        rc = keel_output_copy(output, slot, "the snapshot in memory", pool->start, pool->slice.size, err);
    return keel_output_close(output, rc, shard, err);
}

int keel_shard_write(const struct keel_save *save, int rank, int slot, struct keel_progress *progress,
                     struct keel_shard *shard_out, struct keel_error *err)
{
    struct keel_table table;
    int rc = keel_table_read(slot, &table, err);
    if (rc == KEEL_OK && table.header.generation != save->step)
        rc = keel_fail(err, KEEL_ESYS, "rank %d's snapshot for step %" PRIu64 " is gone", rank, save->step);
    if (rc == KEEL_OK)
        rc = write_file(save, rank, slot, &table, progress, shard_out, err);
    keel_table_free(&table);
    return rc;
}
