/* What the files of coll/ share. Everything here is used with the engine locked. */
#pragma once

#include <string.h>

#include "coll/engine.h"
#include "fabric/post.h"
#include "fabric/segment.h"
#include "fabric/stage.h"
#include "kernels/kernels.h"

/* What a lane across nodes has found out since it last moved. */
struct keel_inquiry {
    uint64_t serial;
    int64_t looked_at, quiet, told; /* when; for how long by then; for how long when the agent was told */
    uint8_t *findings;              /* by member; NULL until one is asked */
    uint8_t last_finding;           /* of the awaited */
    bool saw_exit;
};

/* A queue of requests that advance in order: a group's collectives, or one direction between two ranks. */
struct keel_lane {
    struct keel_engine *engine;
    struct keel_request *head, *tail;
    struct keel_lane *next_busy;
    bool busy;
    int awaited;                             /* the world rank that the lane last could not go on without */
    bool (*advance)(struct keel_lane *lane); /* does what it can; returns whether anything moved */
    bool spans;                              /* it uses the post */
    bool needs_call; /* then: the awaited rank is not known to have called its counterpart */
    struct keel_inquiry inquiry;
};

struct keel_engine {
    pthread_mutex_t lock;
    struct keel_board *board;
    struct keel_page *page;
    int rank; /* in the world */
    struct keel_client *client;
    void *owner;
    struct keel_check_options checks;
    _Atomic uint32_t logged_root; /* the board's serial of the last */
    _Atomic uint32_t epoch;
    _Atomic bool orphaned; /* the agent is gone, or has disowned this process */
    uint32_t stamp;
    uint32_t open_stamp; /* of a step that was begun and not closed, or KEEL_STAMP_BETWEEN */
    struct keel_group *groups;
    struct keel_twins *twins;
    struct keel_lane *busy;
    bool showing; /* a wait, on the page */
    struct {
        int peer;
        int64_t due_ns; /* KEEL_NEVER while one is unanswered */
    } ping;
    struct {
        uint64_t note;
        int rank;
        int64_t tell_at;
    } awaited; /* by the last one-sided wait that was shown */
    int64_t agent_look_due_ns;
    /* In a job of several nodes only: */
    struct keel_post *post;
    uint64_t inquiries;
    int sleepers;         /* threads that have armed the bell in a wait */
    int tallied_sleepers; /* threads asleep in any kind of wait */
    bool all_have_left;   /* the loop, by its barrier */
};

struct keel_pipe;

struct keel_group {
    struct keel_lane lane; /* first, so that a lane is its group */
    struct keel_group *next;
    int rank, size;
    uint64_t key, mark;
    uint64_t name; /* once it is `named` in the epoch: the same on all members, and no other group's */
    bool named;
    struct keel_twins *twins;
    uint32_t made_in; /* the engine's stamp */
    bool in_doubt;    /* it has or had a twin from an earlier epoch, and no collective has ended in it */
    /* Since an operation last ended in it: when a wait last found nothing, or 0, and for how long it has. */
    int64_t doubted_at_ns, doubted_ns;
    size_t capacity;
    struct keel_segment segment; /* one ring for each member */
    struct keel_stager stager;
    uint64_t next_round;      /* the first of the collective at the head of the lane */
    uint64_t free_below;      /* every member is known to have consumed the rounds below this */
    uint32_t noted;           /* collectives called in the epoch */
    bool owes_ring;           /* for a round that it has consumed */
    bool broken;              /* by a mismatch: the members' rounds no longer line up */
    bool only_announces;      /* its requests have their calls' labels, and no data */
    const void **inputs;      /* room for a kernel's arguments */
    struct keel_pipe **pipes; /* made on first use: to each member, then from each */
    /* If it spans nodes, in place of the segment: */
    struct keel_spanning *spanning; /* NULL until its first use in the epoch */
    uint64_t called;                /* collectives begun in the epoch */
    struct keel_label *labels;      /* every member's, after a mismatch */
    int members[];                  /* world ranks */
};

/* How a collective moves its data. In each round every member fills a slot, then reads the others'. */
struct keel_algorithm {
    void (*produce)(struct keel_request *request, size_t round);
    void (*consume)(struct keel_request *request, size_t round);
    bool cells; /* a slot holds one cell for each member, not one piece for all */
};

struct keel_request {
    struct keel_request *next;
    bool told_absent;                        /* the agent knows that the rank it waits for has exited */
    bool brief;                              /* it is small, blocks, and has at most spun */
    bool streams;                            /* its result is written past the caches */
    int close_looks;                         /* at a peer's flag and nothing else, that it may still take */
    int64_t slow_since_ns, intervals_logged; /* for the task monitor */
    size_t *in_offsets, *out_offsets;        /* size + 1 of each, where counts vary; one allocation */

    const struct keel_algorithm *algorithm;
    keel_kernel *kernel;
    size_t piece;   /* the most that one round moves between two ranks */
    size_t largest; /* the most that one round puts in a slot */
    size_t rounds, produced, consumed;
    int lag;     /* round r is produced only after round r - lag is consumed */
    int arrived; /* members below this have published the round to consume next */

    /* The fields above begin as zeros. */
    struct keel_group *group;
    struct keel_engine *engine;
    struct keel_lane *lane;
    struct keel_op op;
    struct keel_label label;
    uint64_t note;
    size_t element, bytes;   /* of one element, and of op.count of them */
    int status;              /* KEEL_PENDING until it ends */
    struct keel_error error; /* left uninitialised until a failure */
};

static inline void keel_relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static inline bool keel_engine_is_current(const struct keel_engine *engine)
{
    return engine->board->epoch == engine->epoch && engine->epoch != 0 && !engine->orphaned;
}

/* lanes.c */
int keel_engine_fail_interrupted(struct keel_engine *engine, struct keel_error *err);
void keel_request_finish(struct keel_request *request, int status);
void keel_lane_fail_requests(struct keel_lane *lane, const struct keel_error *why); /* while it advances */
void keel_lane_fail(struct keel_lane *lane, const struct keel_error *why);
bool keel_engine_progress(struct keel_engine *engine);
void keel_engine_ring(struct keel_engine *engine, int world_rank);
void keel_engine_tell_absent(struct keel_engine *engine, int world_rank);
void keel_engine_log_root(struct keel_engine *engine, const char *text); /* once for each fault */

/* A lane that spans nodes says whether it has moved. Returns that. */
bool keel_lane_note(struct keel_lane *lane, bool moved);

/* A transfer cannot be called back. To free a caller's buffer in mid-epoch, the post must stop. */
void keel_engine_cut_off(struct keel_engine *engine);

static inline uint64_t keel_closing(const struct keel_engine *engine, uint32_t stamp)
{
    return (uint64_t)engine->epoch << 32 | stamp;
}

static inline bool keel_has_closed(const struct keel_engine *engine, int world_rank, uint32_t stamp)
{
    return keel_board_page(engine->board, world_rank)->closed == keel_closing(engine, stamp);
}

/* A rank that has left the loop in mid-step waits in vain too, once its peer has ended that step. */
static inline uint32_t keel_watched_stamp(const struct keel_request *request)
{
    return request->label.stamp == KEEL_STAMP_EPILOGUE ? request->engine->open_stamp : request->label.stamp;
}

/* showing.c. A wait has found nothing; `request` is NULL unless it waits for a peer. */
void keel_engine_show_wait(struct keel_engine *engine, enum keel_wait kind,
                           const struct keel_request *request);
void keel_engine_show_rank(struct keel_engine *engine, int peer);
void keel_engine_hide_wait(struct keel_engine *engine);
/* Whether `peer` waits too, and whom that waits for, and so on up to the first rank of another node. */
bool keel_engine_sees_waiting(const struct keel_engine *engine, int peer, int64_t now);
void keel_engine_on_pong(struct keel_engine *engine, int sender);

/* monitor.c. A wait is about to sleep, and the monitor is on. */
void keel_request_monitor(struct keel_request *request);

/* wait.c. Unlocks the engine while it pauses. Returns whether the request has ended. */
bool keel_request_await(struct keel_request *request, int64_t deadline, const _Atomic bool *give_up);

/* one_sided.c. Looking gives KEEL_PENDING unless the wait is over, and shows it then if it has lasted. */
int keel_awaiting_look(struct keel_engine *engine, struct keel_awaiting *awaiting, bool has_lasted,
                       struct keel_error *err);
void keel_awaiting_end(struct keel_engine *engine, int rc);

/* names.c */
struct keel_twins *keel_engine_twins(struct keel_engine *engine, uint64_t key); /* NULL without memory */
void keel_engine_free_twins(struct keel_engine *engine);
void keel_engine_forget_names(struct keel_engine *engine);
void keel_group_name_as_new(struct keel_group *group);
void keel_group_unname(struct keel_group *group); /* as it is destroyed */
/* For a group that has a twin, this asks that all ranks start again, and fails once the epoch is over. */
int keel_group_name_at_use(struct keel_group *group, struct keel_error *err);
/* A wait in a group that is `in_doubt` has found nothing. */
void keel_group_doubt(struct keel_group *group, int awaited);

/* group.c. A group is mapped once it has its name. */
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

/* If the plan would be one round of one tiny piece: fill the group's next slot, which must be free, as that
 * round would. Returns whether it has. */
bool keel_op_produce_tiny(const struct keel_group *group, const struct keel_op *op);

/* rounds.c */
bool keel_group_advance(struct keel_lane *lane);

/* In an idle engine: publish a tiny collective's one round, so that it travels while its request is built.
 * Returns false, having done nothing, for any other. */
bool keel_group_send_ahead(struct keel_group *group, const struct keel_op *op);

/* spanning.c */
int keel_spanning_open(struct keel_group *group, struct keel_error *err);
void keel_spanning_close(struct keel_group *group);
bool keel_spanning_advance(struct keel_lane *lane);

/* inquiry.c. Attending answers the peers' questions. Inquiring asks them, after a look that found nothing. */
void keel_engine_attend(struct keel_engine *engine);
void keel_engine_inquire(struct keel_engine *engine, const struct keel_lane *waited_in);

/* op.c: whether the calls send the same messages, whatever their types and reductions make of the bytes. */
bool keel_calls_move_alike(struct keel_call a, struct keel_call b);

/* The counts of an all-to-all-v are balances, which differ by design. */
static inline bool keel_labels_match(const struct keel_engine *engine, const struct keel_label *a,
                                     const struct keel_label *b)
{
    bool same = memcmp(&a->call, &b->call, offsetof(struct keel_call, count)) == 0 &&
                (a->call.count == b->call.count || a->call.kind == KEEL_CALL_ALLTOALLV);
    return a->stamp == b->stamp &&
           (same || (engine->checks.mismatch == KEEL_CHECK_OFF && keel_calls_move_alike(a->call, b->call)));
}

/* mismatch.c: the members' first labels differ. Tells the agent, and fails the group's collectives. */
void keel_group_break(struct keel_group *group, struct keel_request *request);

void keel_mismatch_report(const struct keel_request *request, const int *culprits, int count);
void keel_label_describe(const struct keel_label *label, bool with_place, char *text, size_t size);
void keel_pipe_mismatch(struct keel_request *receive, const struct keel_label *sent);

/* unmatched.c */
/* The request waits for members that have closed its stamp. Fails it, once it is clear who is to blame. */
void keel_request_unmatched(struct keel_request *request, uint32_t stamp);

/* pipe.c */
int keel_pipe_lane(struct keel_group *group, const struct keel_op *op, struct keel_lane **lane,
                   struct keel_error *err);
void keel_pipe_close(struct keel_pipe *pipe, const struct keel_error *why);
bool keel_pipe_is_busy(const struct keel_group *group, int peer, bool sending);
