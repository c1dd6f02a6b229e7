/* One fence from its entry to its end, and how its places come to agree on a shape.
 *
 * A place that runs a tree never puts its part on the ring, so then the ring is whole nowhere. Its packets
 * turn its neighbours in the tree, and theirs turn the rest. */
#include "control/fence_internal.h"

#include <stdlib.h>

#define LONGEST_PAUSE 4 /* ticks */

static struct keel_fence_packet *early_packets(const struct keel_fence *fence, size_t *count)
{
    *count = fence->early.size / sizeof(struct keel_fence_packet);
    return (struct keel_fence_packet *)fence->early.data;
}

static void drop_early(struct keel_fence *fence)
{
    size_t count;
    struct keel_fence_packet *packets = early_packets(fence, &count);
    while (count--)
        keel_blob_drop(packets[count].blob);
    keel_bytes_free(&fence->early);
}

/* Questions are repeated for as long as this place stays away. On entering it sends all that it has anyway.
 */
static void keep_early(struct keel_fence *fence, struct keel_fence_packet packet)
{
    size_t count;
    const struct keel_fence_packet *kept = early_packets(fence, &count);
    if (packet.type > KEEL_FENCE_PIECE)
        return;
    if (packet.type > KEEL_FENCE_CALL && packet.type < KEEL_FENCE_PIECE)
        packet.type = KEEL_FENCE_CALL;
    while (packet.type == KEEL_FENCE_CALL && count--)
        if (kept[count].type == KEEL_FENCE_CALL)
            return;
    keel_blob_share(packet.blob);
    keel_bytes_append(&fence->early, &packet, sizeof packet);
}

void keel_fence_drop_data(struct keel_fence *fence)
{
    drop_early(fence);
    keel_tree_drop(fence);
    keel_ring_drop(fence);
    keel_blob_drop(fence->own);
    keel_blob_drop(fence->whole);
    fence->own = fence->whole = NULL;
}

static void ask(struct keel_fence *fence)
{
    if (fence->shape == KEEL_SHAPE_TREE)
        keel_tree_ask(fence);
    else
        keel_ring_ask(fence);
}

static void begin(struct keel_fence *fence)
{
    keel_fence_made_progress(fence);
    if (fence->shape == KEEL_SHAPE_TREE)
        keel_tree_begin(fence);
    else
        keel_ring_begin(fence);
}

void keel_fence_run(struct keel_fence *fence)
{
    size_t count;
    const struct keel_fence_packet *early = early_packets(fence, &count);
    if (fence->roll.verdict) {
        keel_fence_end(fence, NULL, fence->roll.verdict);
        return;
    }
    fence->stage = KEEL_FENCE_RUNNING;
    begin(fence);
    for (size_t i = 0; i < count; i++)
        if (keel_fence_seat_of(fence, early[i].to) == fence->seat)
            keel_fence_hear(fence, &early[i]);
    drop_early(fence);
    if (fence->may_have_missed && fence->stage == KEEL_FENCE_RUNNING)
        ask(fence);
}

void keel_fence_hear(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    if (fence->stage < KEEL_FENCE_RUNNING) {
        keep_early(fence, *packet);
        return;
    }
    int from = keel_fence_seat_of(fence, packet->from);
    bool of_tree = packet->type < KEEL_FENCE_PIECE;
    if (from < 0 || from == fence->seat || (fence->stage == KEEL_FENCE_ENDED && !fence->whole))
        return;
    if (of_tree && fence->shape == KEEL_SHAPE_RING && !fence->whole) {
        keel_ring_drop(fence);
        fence->shape = KEEL_SHAPE_TREE;
        begin(fence);
    }
    if (of_tree && fence->shape == KEEL_SHAPE_TREE)
        keel_tree_hear(fence, from, packet);
    else if (!of_tree && fence->shape == KEEL_SHAPE_RING)
        keel_ring_hear(fence, from, packet);
}

/* Every place had entered when the fence ended here, so one patience later none of them still waits. */
void keel_fence_tick(struct keel_fence *fence)
{
    if (fence->stage < KEEL_FENCE_RUNNING)
        return;
    fence->ticks++;
    if (fence->stage == KEEL_FENCE_ENDED) {
        if (fence->patience && fence->ticks > fence->patience)
            keel_fence_drop_data(fence);
    } else if (--fence->ticks_to_ask == 0) {
        fence->ticks_to_ask = fence->pause = KEEL_LESSER(2 * fence->pause, LONGEST_PAUSE);
        ask(fence);
    }
}

/* Where the simulated times cross: see `keel-sim --fences`. */
enum keel_fence_shape keel_fence_best_shape(int count, size_t size)
{
    size_t least_for_ring = count <= 3 ? 0 : count <= 1024 ? 8 * KEEL_KIB : 4 * KEEL_KIB;
    return size >= least_for_ring ? KEEL_SHAPE_RING : KEEL_SHAPE_TREE;
}

int keel_fence_neighbours(enum keel_fence_shape shape, int place, int count, int *neighbours)
{
    struct keel_fence_tree tree;
    int found = 0;
    if (shape == KEEL_SHAPE_RING) {
        if (count > 1)
            neighbours[found++] = (place + 1) % count;
        if (count > 2)
            neighbours[found++] = (place + count - 1) % count;
        return found;
    }
    keel_tree_lay_out(&tree, place, count);
    if (tree.parent >= 0)
        neighbours[found++] = tree.parent;
    for (int i = 0; i < tree.children; i++)
        neighbours[found++] = tree.child[i];
    return found;
}
