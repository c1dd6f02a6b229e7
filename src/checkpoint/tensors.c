#include "checkpoint/tensors.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/files.h"

/* The own region in which python/keel/torch/_image.py names its tensors. */
#define CATALOGUE "keel.torch catalogue"

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {{"BOOL", 1}, {"U8", 1},  {"I8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"U16", 2},
              {"I16", 2},  {"F16", 2}, {"BF16", 2}, {"U32", 4},     {"I32", 4},     {"F32", 4},
              {"U64", 8},  {"I64", 8}, {"F64", 8},  {"C64", 8}};

static int read_catalogue(const struct keel_contents *shard, struct keel_byte_span span, json_t **list,
                          struct keel_error *err)
{
    uint64_t size, offset = keel_contents_offset(shard, &shard->table.pools[KEEL_OWN]) + span.start;
    char *text = malloc(span.size + 1);
    int fd = -1, rc = text ? keel_open_part(shard->path, &fd, &size, err) : keel_fail_nomem(err);
    if (rc == KEEL_OK && (rc = keel_read_part(fd, shard->path, text, span.size, offset, err)) == KEEL_OK) {
        *list = json_loadb(text, span.size, 0, NULL);
        if (!json_is_array(*list)) {
            json_decref(*list);
            rc = keel_fail(err, KEEL_EINVAL, "%s is damaged: its catalogue is not a JSON list", shard->path);
        }
    }
    keel_close(&fd);
    free(text);
    return rc;
}

int keel_tensors_list(const struct keel_contents *shard, json_t **list_out, struct keel_error *err)
{
    const struct keel_regions *regions = &shard->regions;
    const struct keel_region *catalogue = keel_regions_find(regions, CATALOGUE);
    if (catalogue && catalogue->scope == KEEL_OWN)
        return read_catalogue(shard, shard->table.entries[catalogue - regions->items].span, list_out, err);
    json_t *list = json_array();
    bool made = list;
    for (size_t i = 0; made && i < regions->count; i++) {
        char *name = keel_name_escape(regions->items[i].name);
        json_int_t size = (json_int_t)regions->items[i].size;
        made = json_array_append_new(list, json_pack("[sIs[I][i]]", name, (json_int_t)i, "U8", size, 1)) == 0;
        free(name);
    }
    if (!made) {
        json_decref(list);
        return keel_fail_nomem(err);
    }
    *list_out = list;
    return KEEL_OK;
}

static bool parse_numbers(const json_t *list, int count, uint64_t *numbers)
{
    bool sound = json_is_array(list) && json_array_size(list) == (size_t)count;
    for (int i = 0; sound && i < count; i++) {
        const json_t *number = json_array_get(list, (size_t)i);
        numbers[i] = (uint64_t)json_integer_value(number);
        sound = json_is_integer(number) && numbers[i] <= KEEL_LARGEST_STATE;
    }
    return sound;
}

static bool fits(const struct keel_tensor *tensor, uint64_t size)
{
    uint64_t bytes = tensor->item_size, last = 0, reach;
    for (int i = 0; i < tensor->dimensions; i++)
        if (__builtin_mul_overflow(bytes, tensor->shape[i], &bytes))
            return false;
    for (int i = 0; bytes > 0 && i < tensor->dimensions; i++)
        if (__builtin_mul_overflow(tensor->shape[i] - 1, tensor->strides[i], &reach) ||
            __builtin_add_overflow(last, reach, &last))
            return false;
    return bytes == size && (size == 0 || last < size / tensor->item_size);
}

static bool parse_part(json_t *block, uint64_t size, struct keel_tensor *tensor)
{
    json_int_t mesh;
    json_t *whole, *start;
    if (json_unpack(block, "[Ioo]", &mesh, &whole, &start) < 0 || mesh < 0 ||
        !parse_numbers(whole, tensor->dimensions, tensor->whole))
        return false;
    tensor->mesh = mesh;
    tensor->is_copy = json_is_null(start);
    tensor->whole_size = tensor->item_size;
    bool sound = tensor->is_copy || parse_numbers(start, tensor->dimensions, tensor->start);
    for (int i = 0; sound && i < tensor->dimensions; i++)
        sound = !__builtin_mul_overflow(tensor->whole_size, tensor->whole[i], &tensor->whole_size) &&
                (size == 0 || tensor->start[i] + tensor->shape[i] <= tensor->whole[i]);
    return sound;
}

static void make_whole(struct keel_tensor *tensor, uint64_t size)
{
    memcpy(tensor->whole, tensor->shape, (size_t)tensor->dimensions * sizeof *tensor->shape);
    memset(tensor->start, 0, sizeof tensor->start);
    tensor->whole_size = size;
    tensor->mesh = -1;
    tensor->is_copy = false;
}

bool keel_tensor_parse(const struct keel_contents *shard, json_t *item, struct keel_tensor *tensor)
{
    const char *name;
    json_int_t region;
    json_t *shape, *strides;
    if (json_unpack(item, "[sIsoo]", &name, &region, &tensor->dtype, &shape, &strides) < 0 ||
        (uint64_t)region >= shard->regions.count || json_array_size(shape) > KEEL_MOST_DIMENSIONS)
        return false;
    tensor->region = (size_t)region;
    tensor->dimensions = (int)json_array_size(shape);
    tensor->item_size = 0;
    for (size_t i = 0; i < KEEL_COUNT_OF(dtypes); i++)
        if (strcmp(dtypes[i].name, tensor->dtype) == 0)
            tensor->item_size = dtypes[i].size;
    uint64_t size = shard->regions.items[region].size;
    if (tensor->item_size == 0 || !parse_numbers(shape, tensor->dimensions, tensor->shape) ||
        !parse_numbers(strides, tensor->dimensions, tensor->strides) || !fits(tensor, size))
        return false;
    make_whole(tensor, size);
    json_t *block = json_array_get(item, KEEL_ITEM_BLOCK);
    return !block || parse_part(block, size, tensor);
}

json_t *keel_item_whole_shape(json_t *item)
{
    json_t *block = json_array_get(item, KEEL_ITEM_BLOCK);
    return block ? json_array_get(block, 1) : json_array_get(item, KEEL_ITEM_SHAPE);
}

bool keel_tensor_is_row_major(const struct keel_tensor *tensor)
{
    uint64_t stride = 1;
    for (int i = tensor->dimensions; i-- > 0; stride *= tensor->shape[i])
        if (tensor->shape[i] != 1 && tensor->strides[i] != stride)
            return false;
    return true;
}

void keel_tensor_place(const struct keel_tensor *tensor, const char *data, size_t size, char *whole)
{
    uint64_t index[KEEL_MOST_DIMENSIONS] = {0};
    int last = tensor->dimensions - 1;
    bool by_rows = last >= 0 && tensor->strides[last] == 1;
    size_t run = tensor->item_size * (by_rows ? tensor->shape[last] : 1);
    for (size_t done = 0; done < size; done += run) {
        uint64_t from = 0, to = 0;
        for (int i = 0; i <= last; i++) {
            from += index[i] * tensor->strides[i];
            to = to * tensor->whole[i] + tensor->start[i] + index[i];
        }
        memcpy(whole + to * tensor->item_size, data + from * tensor->item_size, run);
        for (int i = last - by_rows; i >= 0 && ++index[i] == tensor->shape[i]; i--)
            index[i] = 0;
    }
}
