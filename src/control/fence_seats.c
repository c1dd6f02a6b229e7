/* What a fence of any shape does: find its seats, send to them, and end. */
#include "control/fence_internal.h"

int keel_fence_place_at(const struct keel_fence *fence, int seat)
{
    return fence->places ? ((const int32_t *)fence->places->data)[seat] : seat;
}

int keel_fence_seat_of(const struct keel_fence *fence, int place)
{
    int low = 0, high = fence->count;
    if (!fence->places)
        return place < high ? place : -1;
    while (low < high) {
        int middle = low + (high - low) / 2;
        if (keel_fence_place_at(fence, middle) < place)
            low = middle + 1;
        else
            high = middle;
    }
    return low < fence->count && keel_fence_place_at(fence, low) == place ? low : -1;
}

/* The first tick may come at once, so it does not count. */
void keel_fence_made_progress(struct keel_fence *fence)
{
    fence->pause = 1;
    fence->ticks_to_ask = 2;
}

void keel_fence_post(struct keel_fence *fence, int place, enum keel_fence_type type, int step,
                     struct keel_blob *blob)
{
    struct keel_fence_packet packet = {fence->owner->place,  place, fence->id, type, (uint32_t)step,
                                       keel_blob_share(blob)};
    keel_bytes_append(&fence->owner->packets.bytes, &packet, sizeof packet);
}

void keel_fence_end(struct keel_fence *fence, struct keel_blob *whole, struct keel_blob *absent)
{
    struct keel_fence_end end = {fence->tag, fence->shape, keel_blob_share(whole), keel_blob_share(absent)};
    keel_bytes_append(&fence->owner->ends.bytes, &end, sizeof end);
    fence->whole = keel_blob_share(whole);
    fence->stage = KEEL_FENCE_ENDED;
    fence->ticks = 0;
}
