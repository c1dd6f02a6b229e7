/* From shards to one plain safetensors file. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/tensors.h"

#define LARGEST_ITEM 8

struct source {
    struct keel_contents shard;
    json_t *list; /* its catalogue */
};

/* A part is [rank, item of that rank's catalogue]. */
struct joining {
    int world;
    struct source *sources;
    json_t *sharded; /* by mesh and name, the parts of each sharded tensor */
    json_t *names;   /* that are taken */
    json_t *tensors; /* [name, parts] for each tensor of the file */
    json_t *header;
    uint64_t size;
    struct keel_output *output;
};

struct part {
    const struct keel_contents *shard;
    json_t *item;
    struct keel_tensor tensor;
    uint64_t size;
};

typedef int visitor(struct joining *joining, const char *name, json_t *parts, const struct part *first,
                    struct keel_error *err);

static bool parse_part(const struct joining *joining, int rank, json_t *item, struct part *part)
{
    part->shard = &joining->sources[rank].shard;
    part->item = item;
    if (!keel_tensor_parse(part->shard, item, &part->tensor))
        return false;
    part->size = part->shard->regions.items[part->tensor.region].size;
    return true;
}

/* False after the last. */
static bool get_part(const struct joining *joining, json_t *parts, size_t index, struct part *part)
{
    int rank;
    json_t *item;
    return json_unpack(json_array_get(parts, index), "[io]", &rank, &item) == 0 &&
           parse_part(joining, rank, item, part);
}

static const char *name_of(json_t *item)
{
    return json_string_value(json_array_get(item, KEEL_ITEM_NAME));
}

/* The list of the parts that belong with this one, or NULL if memory is short. */
static json_t *fellows_of(struct joining *joining, const struct part *part)
{
    json_t *key = json_sprintf("%" PRId64 " %s", part->tensor.mesh, name_of(part->item));
    const char *text = json_string_value(key);
    if (!json_object_get(joining->sharded, text))
        json_object_set_new(joining->sharded, text, json_array());
    json_t *parts = json_object_get(joining->sharded, text);
    json_decref(key);
    return parts;
}

static int read_source(struct joining *joining, const struct keel_checkpoint *checkpoint, int rank,
                       struct keel_error *err)
{
    struct source *source = &joining->sources[rank];
    struct part part;
    json_t *list;
    int rc = keel_contents_read(checkpoint, rank, &source->shard, err);
    if (rc != KEEL_OK || (rc = keel_tensors_list(&source->shard, &list, err)) != KEEL_OK)
        return rc;
    source->list = list;
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (!parse_part(joining, rank, json_array_get(list, i), &part))
            return keel_fail(err, KEEL_EINVAL, "%s is damaged: its catalogue does not fit its regions",
                             source->shard.path);
        if (part.tensor.mesh >= 0 && !part.tensor.is_copy &&
            json_array_append_new(fellows_of(joining, &part), json_pack("[iO]", rank, part.item)) < 0)
            return keel_fail_nomem(err);
    }
    return KEEL_OK;
}

/* They need not: a script may keep a sharded tensor on only some of its ranks. */
static bool make_a_whole(const struct joining *joining, json_t *parts)
{
    struct part first, part;
    uint64_t size = 0;
    if (!get_part(joining, parts, 0, &first))
        return false;
    for (size_t i = 0; get_part(joining, parts, i, &part); i++) {
        if (strcmp(part.tensor.dtype, first.tensor.dtype) != 0 ||
            !json_equal(keel_item_whole_shape(part.item), keel_item_whole_shape(first.item)) ||
            __builtin_add_overflow(size, part.size, &size))
            return false;
    }
    return size == first.tensor.whole_size;
}

/* Takes `parts`. A name that a lower rank has used, for other bytes, gets this rank before it. */
static int add_tensor(struct joining *joining, const struct part *first, json_t *parts,
                      struct keel_error *err)
{
    const char *name = name_of(first->item);
    json_t *given = json_object_get(joining->names, name)
                        ? json_sprintf("rank%d/%s", first->shard->rank, name)
                        : json_string(name);
    return json_array_append_new(joining->tensors, json_pack("[oo]", given, parts)) < 0 ||
                   json_object_set_new(joining->names, name, json_true()) < 0
               ? keel_fail_nomem(err)
               : KEEL_OK;
}

/* Each tensor is added once: with its first part, or from its first holder. */
static int adopt(struct joining *joining, int rank, json_t *item, struct keel_error *err)
{
    struct part part;
    if (!parse_part(joining, rank, item, &part))
        return KEEL_OK;
    json_t *parts = part.tensor.mesh >= 0 ? fellows_of(joining, &part) : NULL;
    if (json_array_size(parts) > 0)
        return json_array_get(json_array_get(parts, 0), 1) == item
                   ? add_tensor(joining, &part, json_incref(parts), err)
                   : KEEL_OK;
    const struct keel_table *table = &part.shard->table;
    if (keel_table_holder(table, table->entries[part.tensor.region].scope, rank, 0) != rank)
        return KEEL_OK;
    while (json_array_size(item) > KEEL_ITEM_BLOCK)
        json_array_remove(item, KEEL_ITEM_BLOCK);
    return add_tensor(joining, &part, json_pack("[[iO]]", rank, item), err);
}

static int choose_tensors(struct joining *joining, struct keel_error *err)
{
    const char *key;
    json_t *parts;
    json_object_foreach(joining->sharded, key, parts)
    {
        if (!make_a_whole(joining, parts))
            json_array_clear(parts);
    }
    int rc = KEEL_OK;
    for (int rank = 0; rank < joining->world; rank++)
        for (size_t i = 0; rc == KEEL_OK && i < json_array_size(joining->sources[rank].list); i++)
            rc = adopt(joining, rank, json_array_get(joining->sources[rank].list, i), err);
    return rc;
}

/* Those with the largest items first, so that each is aligned for a reader that maps the file. */
static int visit_tensors(struct joining *joining, visitor *visit, struct keel_error *err)
{
    struct part first;
    int rc = KEEL_OK;
    for (size_t item_size = LARGEST_ITEM; item_size > 0; item_size /= 2) {
        for (size_t i = 0; rc == KEEL_OK && i < json_array_size(joining->tensors); i++) {
            json_t *tensor = json_array_get(joining->tensors, i), *parts = json_array_get(tensor, 1);
            if (get_part(joining, parts, 0, &first) && first.tensor.item_size == item_size)
                rc = visit(joining, name_of(tensor), parts, &first, err);
        }
    }
    return rc;
}

static int announce(struct joining *joining, const char *name, json_t *parts, const struct part *first,
                    struct keel_error *err)
{
    (void)parts;
    struct keel_byte_span span = {joining->size, first->tensor.whole_size};
    if (span.size > KEEL_LARGEST_STATE || (joining->size += span.size) > KEEL_LARGEST_STATE)
        return keel_fail(err, KEEL_EINVAL, "%s is damaged: its tensors are impossibly large",
                         first->shard->path);
    return keel_header_add(joining->header, name, first->tensor.dtype,
                           json_incref(keel_item_whole_shape(first->item)), span, err);
}

/* Move a piece of a pool from a holder's shard: to `data`, or with that NULL to the output. */
static int move_piece(struct joining *joining, const struct keel_contents *holder, uint64_t key,
                      struct keel_byte_span piece, char *data, struct keel_error *err)
{
    const struct keel_snapshot_pool *pool = keel_table_find(&holder->table, key);
    if (!pool || keel_overlap(pool->slice, piece).size != piece.size)
        return keel_fail(err, KEEL_EINVAL, "%s is damaged: it lacks a slice that another shard counts on",
                         holder->path);
    uint64_t size, offset = keel_contents_offset(holder, pool) + (piece.start - pool->slice.start);
    int fd = -1, rc = keel_open_part(holder->path, &fd, &size, err);
    if (rc == KEEL_OK)
        rc = data ? keel_read_part(fd, holder->path, data, piece.size, offset, err)
                  : keel_output_copy(joining->output, fd, holder->path, offset, piece.size, err);
    keel_close(&fd);
    return rc;
}

static int move_region(struct joining *joining, const struct keel_contents *shard, size_t region, char *data,
                       struct keel_error *err)
{
    const struct keel_snapshot_entry *entry = &shard->table.entries[region];
    const struct keel_snapshot_pool *pool = &shard->table.pools[entry->scope];
    int rc = KEEL_OK;
    for (uint64_t done = 0; rc == KEEL_OK && done < entry->span.size;) {
        struct keel_portion piece = keel_table_portion(&shard->table, shard->rank, region, done);
        rc = move_piece(joining, &joining->sources[piece.holder].shard, pool->key, piece.span,
                        data ? data + done : NULL, err);
        done += piece.span.size;
    }
    return rc;
}

static int place(struct joining *joining, const struct part *part, char *whole, struct keel_error *err)
{
    char *data = malloc(part->size + 1);
    int rc = data ? move_region(joining, part->shard, part->tensor.region, data, err) : keel_fail_nomem(err);
    if (rc == KEEL_OK)
        keel_tensor_place(&part->tensor, data, part->size, whole);
    free(data);
    return rc;
}

static int put(struct joining *joining, const char *name, json_t *parts, const struct part *first,
               struct keel_error *err)
{
    (void)name;
    uint64_t size = first->tensor.whole_size;
    if (first->size == size && keel_tensor_is_row_major(&first->tensor))
        return move_region(joining, first->shard, first->tensor.region, NULL, err);
    struct part part;
    char *whole = calloc(size + 1, 1);
    int rc = whole ? KEEL_OK : keel_fail_nomem(err);
    for (size_t i = 0; rc == KEEL_OK && get_part(joining, parts, i, &part); i++)
        rc = place(joining, &part, whole, err);
    if (rc == KEEL_OK)
        rc = keel_output_put(joining->output, whole, size, err);
    free(whole);
    return rc;
}

static int write_file(struct joining *joining, const char *file, struct keel_error *err)
{
    int rc = visit_tensors(joining, announce, err);
    if (rc != KEEL_OK ||
        (rc = keel_header_write(joining->header, file, joining->size, NULL, &joining->output, err)) !=
            KEEL_OK ||
        (rc = keel_output_close(joining->output, visit_tensors(joining, put, err), NULL, err)) != KEEL_OK)
        return rc;
    return keel_sync_parent(file, err);
}

int keel_checkpoint_export(const struct keel_checkpoint *checkpoint, const char *file, struct keel_error *err)
{
    /* Loaders of PyTorch models look for this "format". */
    struct joining joining = {.world = checkpoint->world,
                              .sources = calloc((size_t)checkpoint->world, sizeof *joining.sources),
                              .sharded = json_object(),
                              .names = json_object(),
                              .tensors = json_array(),
                              .header = json_pack("{s{ss so so so}}", "__metadata__", "format", "pt",
                                                  "keel_export_version",
                                                  json_sprintf("%d", KEEL_CHECKPOINT_VERSION), "step",
                                                  json_sprintf("%" PRIu64, checkpoint->step), "world_size",
                                                  json_sprintf("%d", checkpoint->world))};
    int rc = joining.sources && joining.sharded && joining.names && joining.tensors && joining.header
                 ? keel_checkpoint_verify(checkpoint, NULL, err)
                 : keel_fail_nomem(err);
    for (int rank = 0; rc == KEEL_OK && rank < joining.world; rank++)
        rc = read_source(&joining, checkpoint, rank, err);
    if (rc == KEEL_OK && (rc = choose_tensors(&joining, err)) == KEEL_OK)
        rc = write_file(&joining, file, err);
    for (int rank = 0; joining.sources && rank < joining.world; rank++) {
        keel_contents_free(&joining.sources[rank].shard);
        json_decref(joining.sources[rank].list);
    }
    free(joining.sources);
    json_decref(joining.header);
    json_decref(joining.tensors);
    json_decref(joining.names);
    json_decref(joining.sharded);
    return rc;
}
