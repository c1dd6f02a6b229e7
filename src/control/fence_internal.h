/* One fence, shared by the files that run it. A seat here is a place's index among the fence's places. */
#pragma once

#include "control/bytes.h"
#include "control/fence.h"

#define KEEL_FENCE_FAN_OUT 8

enum keel_fence_type {
    /* The tree. Any of these makes a tree of the receiver's ring. */
    KEEL_FENCE_PART,  /* blob: the parts of the sender's subtree */
    KEEL_FENCE_WHOLE, /* blob */
    KEEL_FENCE_CALL,  /* to a child: the parent has entered */
    KEEL_FENCE_ASK,   /* after a PART or the WHOLE */
    KEEL_FENCE_SENT,
    KEEL_FENCE_DEMAND,
    /* The ring. */
    KEEL_FENCE_PIECE,    /* blob: the part of the seat that is `step` before the sender's */
    KEEL_FENCE_RING_ASK, /* after the pieces from `step` on */
    KEEL_FENCE_RING_SENT,
    KEEL_FENCE_RING_DEMAND,
    /* The roll call. */
    KEEL_FENCE_OVERDUE, /* to the first place; step: the number of places; blob: their list, if there is one
                         */
    KEEL_FENCE_ROLL,
    KEEL_FENCE_PRESENCE, /* step: whether the sender has entered */
    KEEL_FENCE_VERDICT,  /* blob: the absent places */
};

struct keel_fence_tree {
    int parent; /* or -1 */
    int children, child[KEEL_FENCE_FAN_OUT];
    struct keel_blob *parts[KEEL_FENCE_FAN_OUT], *subtree;
};

struct keel_fence_ring {
    struct keel_blob **parts; /* by how many seats before this one they come from */
    int held;                 /* without a gap */
};

struct keel_fence_roll {
    uint8_t *answers; /* by seat, once the roll is being called here */
    int missing, ticks;
    struct keel_blob *verdict;
};

struct keel_fences {
    uint32_t era;
    int place;
    struct keel_fence *all;
    struct keel_queue packets, ends;
};

struct keel_fence {
    struct keel_fence *next;
    struct keel_fences *owner;
    struct keel_fence_id id;
    enum { KEEL_FENCE_HEARD_OF, KEEL_FENCE_QUEUED, KEEL_FENCE_RUNNING, KEEL_FENCE_ENDED } stage;
    struct keel_bytes early; /* the packets that came before it ran */

    struct keel_blob *places; /* int32_t, or NULL */
    int count, seat;
    enum keel_fence_shape shape;
    bool may_have_missed;
    int64_t patience, ticks; /* since it began to run, or ended */
    int pause, ticks_to_ask;
    void *tag;

    struct keel_blob *own, *whole; /* `own` is NULL again once nobody can need its data */
    struct keel_fence_tree tree;
    struct keel_fence_ring ring;
    struct keel_fence_roll roll;
};

/* fence_seats.c */
int keel_fence_place_at(const struct keel_fence *fence, int seat);
int keel_fence_seat_of(const struct keel_fence *fence, int place); /* or -1 */
void keel_fence_made_progress(struct keel_fence *fence);

/* Both take a share of the blob. */
void keel_fence_post(struct keel_fence *fence, int place, enum keel_fence_type type, int step,
                     struct keel_blob *blob);
void keel_fence_end(struct keel_fence *fence, struct keel_blob *whole, struct keel_blob *absent);

/* fence_course.c */
void keel_fence_run(struct keel_fence *fence);
void keel_fence_hear(struct keel_fence *fence, const struct keel_fence_packet *packet);
void keel_fence_tick(struct keel_fence *fence);
void keel_fence_drop_data(struct keel_fence *fence);

/* A link may deliver an empty blob as none. */
static inline struct keel_blob *keel_fence_payload(const struct keel_fence_packet *packet)
{
    return packet->blob ? keel_blob_share(packet->blob) : keel_blob_create(0);
}

/* fence_tree.c and fence_ring.c */
void keel_tree_lay_out(struct keel_fence_tree *tree, int seat, int count);
void keel_tree_begin(struct keel_fence *fence);
void keel_tree_hear(struct keel_fence *fence, int from, const struct keel_fence_packet *packet);
void keel_tree_ask(struct keel_fence *fence);
void keel_tree_drop(struct keel_fence *fence);
void keel_ring_begin(struct keel_fence *fence);
void keel_ring_hear(struct keel_fence *fence, int from, const struct keel_fence_packet *packet);
void keel_ring_ask(struct keel_fence *fence);
void keel_ring_drop(struct keel_fence *fence);

/* fence_roll.c */
void keel_roll_hear(struct keel_fence *fence, const struct keel_fence_packet *packet);
void keel_roll_tick(struct keel_fence *fence);
bool keel_roll_is_being_called(const struct keel_fence *fence);
