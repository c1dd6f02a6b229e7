/* What the files of coll/ share. Everything here is used with the engine locked. */
#pragma once

#include <string.h>

#include "coll/engine.h"
#include "fabric/segment.h"
#include "fabric/stage.h"
#include "kernels/kernels.h"

/* A queue of requests that advance in order: a group's collectives, or one direction between two ranks. */
struct keel_lane {
    struct keel_engine *engine;
    struct keel_request *head, *tail;
    struct keel_lane *next_busy;
    bool busy;
    int awaited;                             /* the world rank that the lane last could not go on without */
    bool (*advance)(struct keel_lane *lane); /* does what it can; returns whether anything moved */
};

struct keel_engine {
    pthread_mutex_t lock;
    struct keel_board *board;
    struct keel_page *page;
    int rank; /* in the world */
    struct keel_client *client;
    void *owner;
    _Atomic uint32_t epoch;
    _Atomic bool orphaned; /* the agent is gone, or has disowned this process */
    uint32_t stamp;
    uint32_t open_stamp; /* of a step that was begun and not closed, or KEEL_STAMP_BETWEEN */
    struct keel_group *groups;
    struct keel_lane *busy;
};

struct keel_pipe;

struct keel_group {
    struct keel_lane lane; /* first, so that a lane is its group */
    struct keel_group *next;
    int rank, size;
    uint64_t key;
    size_t capacity;
    struct keel_segment segment; /* one ring for each member */
    struct keel_stager stager;
    uint64_t next_round;      /* the first of the collective at the head of the lane */
    uint64_t free_below;      /* every member is known to have consumed the rounds below this */
    bool broken;              /* by a mismatch: the members' rounds no longer line up */
    const void **inputs;      /* room for a kernel's arguments */
    struct keel_pipe **pipes; /* made on first use: to each member, then from each */
    int members[];            /* world ranks */
};

/* How a collective moves its data. In each round every member fills a slot, then reads the others'. */
struct keel_algorithm {
    void (*produce)(struct keel_request *request, size_t round, char *payload);
    void (*consume)(struct keel_request *request, size_t round);
    bool cells; /* a slot holds one cell for each member, not one piece for all */
};

struct keel_request {
    struct keel_request *next;
    struct keel_lane *lane;
    struct keel_group *group;
    struct keel_engine *engine;
    struct keel_op op;
    struct keel_label label;
    uint64_t note;
    int status;       /* KEEL_PENDING until it ends */
    bool told_absent; /* the agent knows that the rank it waits for has exited */

    const struct keel_algorithm *algorithm;
    keel_kernel *kernel;
    size_t element, bytes;            /* of one element, and of op.count of them */
    size_t piece;                     /* the most that one round moves between two ranks */
    size_t largest;                   /* the most that one round puts in a slot */
    size_t *in_offsets, *out_offsets; /* size + 1 of each, where counts vary; one allocation */
    size_t rounds, produced, consumed;
    size_t lag;  /* round r is produced only after round r - lag is consumed */
    int arrived; /* members below this have published the round to consume next */

    struct keel_error error; /* last, and left uninitialised until a failure */
};

/* engine.c */
void keel_lane_push(struct keel_lane *lane, struct keel_request *request);
void keel_request_finish(struct keel_request *request, int status);
void keel_lane_fail(struct keel_lane *lane, const struct keel_error *why);
bool keel_engine_progress(struct keel_engine *engine);
void keel_engine_ring(struct keel_engine *engine, int world_rank);

static inline uint64_t keel_closing(const struct keel_engine *engine, uint32_t stamp)
{
    return (uint64_t)engine->epoch << 32 | stamp;
}

static inline bool keel_has_closed(const struct keel_engine *engine, int world_rank, uint32_t stamp)
{
    return keel_board_page(engine->board, world_rank)->closed == keel_closing(engine, stamp);
}

/* wait.c. Unlocks the engine while it pauses. Returns whether the request has ended. */
bool keel_request_await(struct keel_request *request, int64_t deadline, const _Atomic bool *give_up);

/* group.c */
int keel_group_map(struct keel_group *group, struct keel_error *err);
void keel_group_unmap(struct keel_group *group, const struct keel_error *why);

static inline struct keel_ring *keel_group_ring(const struct keel_group *group, int rank)
{
    return (struct keel_ring *)(group->segment.memory + (size_t)rank * keel_ring_size(group->capacity));
}

/* A member's slot for a round of the collective in progress. */
static inline struct keel_slot *keel_group_slot(const struct keel_group *group, int rank, size_t round)
{
    return keel_ring_slot(keel_group_ring(group, rank), group->capacity, group->next_round + round);
}

/* algorithms.c: choose the algorithm and its rounds. */
int keel_request_plan(struct keel_request *request, struct keel_error *err);

/* rounds.c */
bool keel_group_advance(struct keel_lane *lane);

/* The counts of an all-to-all-v are balances, which differ by design. */
static inline bool keel_labels_match(const struct keel_label *a, const struct keel_label *b)
{
    size_t size = a->call.kind == KEEL_CALL_ALLTOALLV ? offsetof(struct keel_call, count) : sizeof a->call;
    return a->stamp == b->stamp && memcmp(&a->call, &b->call, size) == 0;
}

/* mismatch.c: the members' first labels differ. Sets the request's error and tells the agent. */
void keel_group_mismatch(struct keel_group *group, struct keel_request *request);

/* The request waits for members that have closed its stamp. Fails it, once it is clear who is to blame. */
void keel_request_unmatched(struct keel_request *request, uint32_t stamp);
void keel_pipe_mismatch(struct keel_request *receive, const struct keel_label *sent);

/* pipe.c */
int keel_pipe_lane(struct keel_group *group, const struct keel_op *op, struct keel_lane **lane,
                   struct keel_error *err);
void keel_pipe_close(struct keel_pipe *pipe, const struct keel_error *why);
