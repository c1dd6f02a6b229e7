#include "control/bytes.h"

#include <stdlib.h>
#include <string.h>

void *keel_bytes_insert(struct keel_bytes *bytes, size_t offset, size_t size)
{
    if (!bytes->data || bytes->size + size > bytes->capacity) {
        bytes->capacity = 2 * bytes->size + size + 1;
        bytes->data = keel_reallocate(bytes->data, bytes->capacity);
    }
    memmove(bytes->data + offset + size, bytes->data + offset, bytes->size - offset);
    bytes->size += size;
    return memset(bytes->data + offset, 0, size);
}

void keel_bytes_append(struct keel_bytes *bytes, const void *data, size_t size)
{
    if (size > 0)
        memcpy(keel_bytes_insert(bytes, bytes->size, size), data, size);
}

void keel_bytes_remove(struct keel_bytes *bytes, size_t offset, size_t size)
{
    bytes->size -= size;
    if (bytes->size == 0)
        keel_bytes_free(bytes);
    else if (size > 0)
        memmove(bytes->data + offset, bytes->data + offset + size, bytes->size - offset);
}

void keel_bytes_free(struct keel_bytes *bytes)
{
    free(bytes->data);
    *bytes = (struct keel_bytes){0};
}

bool keel_queue_take(struct keel_queue *queue, void *entry, size_t size)
{
    if (queue->taken == queue->bytes.size) {
        keel_bytes_free(&queue->bytes);
        queue->taken = 0;
        return false;
    }
    memcpy(entry, queue->bytes.data + queue->taken, size);
    queue->taken += size;
    return true;
}

struct keel_blob *keel_blob_of(const void *data, size_t size)
{
    struct keel_blob *blob = keel_blob_create(size);
    if (size > 0)
        memcpy(blob->data, data, size);
    return blob;
}

void keel_items_append(struct keel_bytes *items, struct keel_item item, const void *text, size_t size)
{
    item.size = (uint32_t)size;
    struct keel_item *added = keel_bytes_insert(items, items->size, keel_item_span(&item));
    *added = item;
    if (size > 0)
        memcpy(added + 1, text, size);
}

const struct keel_item *keel_items_next(const char *items, size_t size, size_t *offset)
{
    if (size - *offset < sizeof(struct keel_item))
        return NULL;
    const struct keel_item *item = (const struct keel_item *)(items + *offset);
    if (keel_item_span(item) > size - *offset || keel_item_text(item)[item->size])
        return NULL;
    *offset += keel_item_span(item);
    return item;
}
