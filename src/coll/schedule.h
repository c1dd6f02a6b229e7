/* What one member of a group that spans nodes does in each round of a large collective. Rank arithmetic only:
 * nothing here knows of memory or transport. */
#pragma once

#include "board/call.h"

#include <stddef.h>

/* A collective as one member sees it. Sizes are in bytes of the operation's own type. */
struct keel_shape {
    enum keel_call_kind kind;
    int rank, size, root;
    size_t bytes;                           /* of this member's part */
    const size_t *in_offsets, *out_offsets; /* size + 1 of each, where counts vary */
    size_t widening;                        /* as in struct keel_stages */
    bool in_place;                          /* in equals out */
};

struct keel_extent {
    size_t offset, size;
};

/* A member's part, in a buffer that holds all the parts. */
static inline struct keel_extent keel_part_of(const size_t *offsets, size_t bytes, int rank)
{
    return offsets ? (struct keel_extent){offsets[rank], offsets[rank + 1] - offsets[rank]}
                   : (struct keel_extent){(size_t)rank * bytes, bytes};
}

/* The tree over group ranks has this many levels. At level k, subtrees of 2^k ranks meet their siblings. */
static inline int keel_tree_levels(int size)
{
    return size > 1 ? 32 - __builtin_clz((unsigned)size - 1) : 0;
}

struct keel_place {
    enum { KEEL_IN, KEEL_OUT, KEEL_SCRATCH } buffer;
    size_t offset;
};

/* A round posts all its receives at once, and then takes its steps in order. */
enum keel_step_kind {
    KEEL_STEP_SEND,    /* from; does not wait */
    KEEL_STEP_RECEIVE, /* to; waits for it */
    KEEL_STEP_DRAIN,   /* waits for the sends so far */
    KEEL_STEP_COPY,
    KEEL_STEP_WIDEN,   /* `size` is that of the narrow elements in this and the next two */
    KEEL_STEP_COMBINE, /* to = from op right */
    KEEL_STEP_FINISH,
};

struct keel_step {
    enum keel_step_kind kind;
    int peer;
    size_t size;
    struct keel_place to, from, right;
};

/* Zero-initialised, it is empty. Its memory is reused from round to round. */
struct keel_schedule {
    struct keel_step *steps;
    size_t count, room;
    size_t scratch; /* bytes */
    bool failed;    /* for lack of memory */
};

size_t keel_schedule_rounds(const struct keel_shape *shape);

/* Rounds touch different bytes of the buffers, so any number may run at once. Within a round, the n-th send
 * to a peer is that peer's n-th receive. Returns false for lack of memory. */
bool keel_schedule_round(struct keel_schedule *schedule, const struct keel_shape *shape, size_t round);
