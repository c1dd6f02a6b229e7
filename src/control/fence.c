/* Every subtree is a run of places with its root first, so joining parts in the tree's order puts them in
 * the order of the places.
 *
 * A blob is sent once unasked. Whoever still lacks one asks for it with an empty packet: a parent for a
 * child's PART, a child for the WHOLE. So a long wait for a slow place moves no data. */
#include "control/fence.h"

#include <stdlib.h>
#include <string.h>

#define FAN_OUT 8
#define LONGEST_PAUSE 4 /* ticks */

enum type { PART, WHOLE, ASK };

struct child {
    int place;
    struct keel_blob *part;  /* of its subtree */
    struct keel_blob *early; /* the same, for a fence that this place has yet to enter */
    uint64_t early_id;
    bool due; /* the whole if it is there, or else a question */
};

struct keel_fence {
    int place, parent, children;
    struct child child[FAN_OUT];
    uint64_t id;
    struct keel_blob *own; /* NULL until the first fence */
    struct keel_blob *subtree, *whole;
    bool part_due, question_due; /* to the parent */
    int pause, ticks_left;
};

/* The size of the subtrees below the root of `size` places; the last may be smaller. */
static int branch_size(int size)
{
    return (size - 1 + FAN_OUT - 1) / FAN_OUT;
}

struct keel_fence *keel_fence_create(int place, int places)
{
    struct keel_fence *fence = calloc(1, sizeof *fence);
    if (!fence)
        return NULL;
    fence->place = place;
    fence->parent = KEEL_NO_PLACE;
    int root = 0, end = places;
    while (root != place) {
        int branch = branch_size(end - root);
        fence->parent = root;
        root += 1 + (place - root - 1) / branch * branch;
        end = root + branch < end ? root + branch : end;
    }
    for (int next = place + 1; next < end; next += branch_size(end - place))
        fence->child[fence->children++].place = next;
    return fence;
}

static void replace(struct keel_blob **held, struct keel_blob *blob)
{
    keel_blob_drop(*held);
    *held = blob;
}

void keel_fence_destroy(struct keel_fence *fence)
{
    if (!fence)
        return;
    for (int i = 0; i < fence->children; i++) {
        keel_blob_drop(fence->child[i].part);
        keel_blob_drop(fence->child[i].early);
    }
    keel_blob_drop(fence->own);
    keel_blob_drop(fence->subtree);
    keel_blob_drop(fence->whole);
    free(fence);
}

static void pause_for(struct keel_fence *fence, int ticks)
{
    fence->pause = fence->ticks_left = ticks < LONGEST_PAUSE ? ticks : LONGEST_PAUSE;
}

static void finish(struct keel_fence *fence, struct keel_blob *whole)
{
    fence->whole = whole;
    fence->part_due = fence->question_due = false;
    for (int i = 0; i < fence->children; i++)
        fence->child[i].due = true;
}

static size_t append(struct keel_blob *blob, size_t at, const struct keel_blob *piece)
{
    memcpy(blob->data + at, piece->data, piece->size);
    return at + piece->size;
}

static void join_if_complete(struct keel_fence *fence)
{
    size_t size = fence->own->size;
    for (int i = 0; i < fence->children; i++) {
        if (!fence->child[i].part)
            return;
        size += fence->child[i].part->size;
    }
    fence->subtree = keel_blob_create(size);
    size_t at = append(fence->subtree, 0, fence->own);
    for (int i = 0; i < fence->children; i++) {
        at = append(fence->subtree, at, fence->child[i].part);
        replace(&fence->child[i].part, NULL);
    }
    pause_for(fence, 1);
    if (fence->parent == KEEL_NO_PLACE)
        finish(fence, keel_blob_share(fence->subtree));
    else
        fence->part_due = true;
}

static void ask_for_what_is_missing(struct keel_fence *fence)
{
    fence->question_due = fence->subtree != NULL;
    for (int i = 0; i < fence->children; i++)
        fence->child[i].due = !fence->subtree && !fence->child[i].part;
}

void keel_fence_enter(struct keel_fence *fence, uint64_t id, const void *part, size_t size)
{
    if (fence->own && id <= fence->id)
        return;
    fence->id = id;
    replace(&fence->own, keel_blob_create(size));
    if (size)
        memcpy(fence->own->data, part, size);
    replace(&fence->subtree, NULL);
    replace(&fence->whole, NULL);
    for (int i = 0; i < fence->children; i++) {
        struct child *child = &fence->child[i];
        replace(&child->part, child->early_id == id ? keel_blob_share(child->early) : NULL);
        if (child->early_id <= id)
            replace(&child->early, NULL);
    }
    fence->part_due = false;
    pause_for(fence, 1);
    /* A child may have sent its part while this place had no member. */
    ask_for_what_is_missing(fence);
    join_if_complete(fence);
}

/* A link may deliver an empty blob as none. */
static struct keel_blob *payload(const struct keel_fence_packet *packet)
{
    return packet->blob ? keel_blob_share(packet->blob) : keel_blob_create(0);
}

static void hear_child(struct keel_fence *fence, struct child *child, const struct keel_fence_packet *packet)
{
    if (!fence->own || packet->id > fence->id) {
        if (packet->type == PART && (!child->early || packet->id > child->early_id)) {
            replace(&child->early, payload(packet));
            child->early_id = packet->id;
        }
        return;
    }
    if (packet->id != fence->id)
        return;
    bool lacking = !fence->subtree && !child->part;
    if (packet->type == ASK && (lacking || fence->whole)) {
        child->due = true;
    } else if (packet->type == PART && lacking) {
        child->part = payload(packet);
        child->due = false;
        join_if_complete(fence);
    }
}

static void hear_parent(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    if (packet->id != fence->id || !fence->subtree || fence->whole)
        return;
    if (packet->type == ASK)
        fence->part_due = true;
    else if (packet->type == WHOLE && (packet->blob ? packet->blob->size : 0) >= fence->subtree->size)
        finish(fence, payload(packet));
}

void keel_fence_on_packet(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    if (packet->to != fence->place || packet->from < 0)
        return;
    if (packet->from == fence->parent)
        hear_parent(fence, packet);
    for (int i = 0; i < fence->children; i++)
        if (packet->from == fence->child[i].place)
            hear_child(fence, &fence->child[i], packet);
}

void keel_fence_on_tick(struct keel_fence *fence)
{
    if (!fence->own || fence->whole || --fence->ticks_left > 0)
        return;
    pause_for(fence, 2 * fence->pause);
    ask_for_what_is_missing(fence);
}

static bool take(bool *due)
{
    bool was = *due;
    *due = false;
    return was;
}

bool keel_fence_next(struct keel_fence *fence, struct keel_fence_packet *packet)
{
    *packet =
        (struct keel_fence_packet){.from = fence->place, .to = fence->parent, .id = fence->id, .type = ASK};
    if (take(&fence->part_due)) {
        packet->type = PART;
        packet->blob = fence->subtree;
        return true;
    }
    if (take(&fence->question_due))
        return true;
    for (int i = 0; i < fence->children; i++) {
        if (take(&fence->child[i].due)) {
            packet->to = fence->child[i].place;
            packet->type = fence->whole ? WHOLE : ASK;
            packet->blob = fence->whole;
            return true;
        }
    }
    return false;
}

const struct keel_blob *keel_fence_result(const struct keel_fence *fence, uint64_t id)
{
    return id == fence->id ? fence->whole : NULL;
}
