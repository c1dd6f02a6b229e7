/* A fence that collects one part from every place and gives the whole to all: up a tree, then down.
 * Pure, like the rest of control/. Any packet may be lost, late or doubled, and a place may be without a
 * member for a while. A member that takes one over has to enter under a new id or before the last holder
 * did: within one id, a place has one part. */
#pragma once

#include "control/view.h"

struct keel_fence;

struct keel_fence_packet {
    int from, to; /* places */
    uint64_t id;
    uint32_t type;
    struct keel_blob *blob; /* or NULL */
};

struct keel_fence *keel_fence_create(int place, int places);
void keel_fence_destroy(struct keel_fence *fence);

/* Ids rise. Entering drops what is left of earlier ones. The part is copied. */
void keel_fence_enter(struct keel_fence *fence, uint64_t id, const void *part, size_t size);

/* The blob stays the caller's. Packets are checked: they may be anything. */
void keel_fence_on_packet(struct keel_fence *fence, const struct keel_fence_packet *packet);

/* Call at every tick of the cluster: what has had no answer is sent again. */
void keel_fence_on_tick(struct keel_fence *fence);

/* After any of those: take the packets to send. Each is valid until the next call. */
bool keel_fence_next(struct keel_fence *fence, struct keel_fence_packet *packet);

/* All parts end to end in the order of the places, or NULL while the fence with this id is not complete. */
const struct keel_blob *keel_fence_result(const struct keel_fence *fence, uint64_t id);
