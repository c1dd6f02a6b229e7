/* Growing arrays, queues, and runs of items in them. */
#pragma once

#include "base/allocate.h"
#include "control/view.h"

/* Zero-initialised, it is empty. */
struct keel_bytes {
    char *data;
    size_t size, capacity;
};

/* Open a zeroed gap at `offset`, and return it. */
void *keel_bytes_insert(struct keel_bytes *bytes, size_t offset, size_t size);
void keel_bytes_append(struct keel_bytes *bytes, const void *data, size_t size);
void keel_bytes_remove(struct keel_bytes *bytes, size_t offset, size_t size);
void keel_bytes_free(struct keel_bytes *bytes);

/* Entries of one size, appended to `bytes`. It holds no memory once a take has found it empty. */
struct keel_queue {
    struct keel_bytes bytes;
    size_t taken;
};

bool keel_queue_take(struct keel_queue *queue, void *entry, size_t size);

struct keel_blob *keel_blob_of(const void *data, size_t size);

static inline size_t keel_item_span(const struct keel_item *item)
{
    return sizeof *item + keel_round_up((size_t)item->size + 1, 8);
}

void keel_items_append(struct keel_bytes *items, struct keel_item item, const void *text, size_t size);

/* The item at *offset, which then moves past it; NULL at the end. */
const struct keel_item *keel_items_next(const char *items, size_t size, size_t *offset);
