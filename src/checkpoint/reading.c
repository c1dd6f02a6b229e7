/* What a shard's header says. Any bytes may be in the file. */
#include <endian.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/allocate.h"
#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

#define damaged(contents, err, how) keel_fail(err, KEEL_EINVAL, "%s is damaged: %s", (contents)->path, how)

static int read_header(int fd, uint64_t size, struct keel_contents *contents, json_t **header,
                       struct keel_error *err)
{
    uint64_t length;
    int rc = keel_read_part(fd, contents->path, &length, sizeof length, 0, err);
    if (rc != KEEL_OK)
        return rc;
    length = le64toh(length);
    if (length == 0 || length > KEEL_LARGEST_HEADER || sizeof length + length > size)
        return damaged(contents, err, "its header has an impossible length");
    contents->data_start = sizeof length + length;
    char *text = malloc(length);
    rc = text ? keel_read_part(fd, contents->path, text, length, sizeof length, err) : keel_fail_nomem(err);
    if (rc == KEEL_OK && !(*header = json_loadb(text, length, 0, NULL)))
        rc = damaged(contents, err, "its header is not JSON");
    free(text);
    return rc;
}

static json_t *description_in(json_t *header)
{
    const char *text, *digits;
    uint64_t checksum;
    bool sound =
        json_unpack(header, "{s{ss ss}}", "__metadata__", "keel", &text, "keel_xxh3", &digits) == 0 &&
        keel_checksum_parse(digits, &checksum) && checksum == XXH3_64bits(text, strlen(text));
    return sound ? json_loads(text, 0, NULL) : NULL;
}

/* These two fail with KEEL_ENOMEM, or for nonsense with any other code. */
static int add_holders(struct keel_contents *contents, const json_t *list, int world)
{
    size_t count = json_array_size(list);
    int *ranks = keel_allocate(count, sizeof *ranks);
    uint32_t scope, next = keel_regions_scopes(&contents->regions);
    bool sound = count <= (size_t)world;
    for (size_t i = 0; sound && i < count; i++)
        sound = json_unpack(json_array_get(list, i), "i", &ranks[i]) == 0;
    int rc =
        sound ? keel_regions_scope(&contents->regions, ranks, (int)count, contents->rank, world, &scope, NULL)
              : KEEL_EINVAL;
    free(ranks);
    return rc == KEEL_OK && scope != next ? KEEL_EINVAL : rc;
}

static int add_region(struct keel_regions *regions, json_t *region, uint64_t *total)
{
    const char *text;
    json_int_t size, scope;
    if (json_unpack(region, "[sII]", &text, &size, &scope) < 0 ||
        (uint64_t)size > KEEL_LARGEST_STATE - *total || (uint64_t)scope >= keel_regions_scopes(regions))
        return KEEL_EINVAL;
    *total += (uint64_t)size;
    char *name = keel_name_unescape(text);
    int rc = keel_regions_add(regions, name, NULL, (size_t)size, (uint32_t)scope, NULL);
    free(name);
    return rc;
}

static int understand(const struct keel_checkpoint *checkpoint, json_t *description,
                      struct keel_contents *contents, struct keel_error *err)
{
    json_int_t version, step, rank, world;
    json_t *lists, *regions;
    int borrowed;
    uint64_t total = 0;
    if (json_unpack(description, "{sI sI sI sI sb so so}", "version", &version, "step", &step, "rank", &rank,
                    "world_size", &world, "borrowed", &borrowed, "holders", &lists, "regions", &regions) < 0)
        return damaged(contents, err, "its header lacks a field");
    if (version != KEEL_CHECKPOINT_VERSION || (uint64_t)step != checkpoint->step || rank != contents->rank ||
        world != checkpoint->world)
        return damaged(contents, err, "it belongs to another rank or checkpoint");
    int rc = json_is_array(lists) && json_is_array(regions) ? KEEL_OK : KEEL_EINVAL;
    for (size_t i = 0; rc == KEEL_OK && i < json_array_size(lists); i++)
        rc = add_holders(contents, json_array_get(lists, i), checkpoint->world);
    for (size_t i = 0; rc == KEEL_OK && i < json_array_size(regions); i++)
        rc = add_region(&contents->regions, json_array_get(regions, i), &total);
    if (rc != KEEL_OK)
        return rc == KEEL_ENOMEM ? keel_fail_nomem(err)
                                 : damaged(contents, err, "its list of regions makes no sense");
    rc = keel_table_plan(&contents->regions, contents->rank, checkpoint->world, "", &contents->table, err);
    contents->table.header.borrowed = (uint32_t)borrowed;
    return rc;
}

int keel_contents_read(const struct keel_checkpoint *checkpoint, int rank, struct keel_contents *contents,
                       struct keel_error *err)
{
    const struct keel_table *table = &contents->table;
    json_t *header = NULL, *description = NULL;
    uint64_t size;
    *contents = (struct keel_contents){.rank = rank};
    int fd, rc = keel_path(contents->path, err, "%s/" KEEL_SHARD_NAME, checkpoint->path, rank);
    if (rc != KEEL_OK || (rc = keel_open_part(contents->path, &fd, &size, err)) != KEEL_OK)
        return rc;
    if ((rc = read_header(fd, size, contents, &header, err)) == KEEL_OK &&
        !(description = description_in(header)))
        rc = damaged(contents, err, "its header does not match its checksum");
    if (rc == KEEL_OK && (rc = understand(checkpoint, description, contents, err)) == KEEL_OK &&
        keel_contents_offset(contents, table->pools + table->header.pools) != checkpoint->shards[rank].size)
        rc = damaged(contents, err, "its size is not that of its regions");
    json_decref(description);
    json_decref(header);
    keel_close(&fd);
    return rc;
}

void keel_contents_free(struct keel_contents *contents)
{
    keel_regions_clear(&contents->regions);
    keel_table_free(&contents->table);
}

uint64_t keel_contents_offset(const struct keel_contents *contents, const struct keel_snapshot_pool *pool)
{
    uint64_t offset = contents->data_start;
    for (const struct keel_snapshot_pool *earlier = contents->table.pools; earlier < pool; earlier++)
        offset += earlier->slice.size;
    return offset;
}
