/* What the files of rma/ share.
 *
 * A rank's part of an allocation lies in a window, behind a guard: a lock in one word, which whoever adds to
 * the part must hold. The parts of one node are in one segment, which all its members map. */
#pragma once

#include <sys/queue.h>

#include "board/bell.h"
#include "fabric/segment.h"
#include "rma/numbers.h"
#include "rma/rma.h"

/* A page of its own, out of reach of a store that runs over the part before. */
#define KEEL_GUARD_SPACE ((size_t)4096)

/* Others get their turn at a guard after this much has been added. */
#define KEEL_BYTES_PER_TURN (64 * KEEL_KIB)

/* Who does the arithmetic on a type. Ranks of the target's node add in its memory, in the same manner. */
enum keel_rma_path {
    KEEL_PATH_TARGET, /* the target's server, under the guard */
    KEEL_PATH_ORIGIN, /* the origin takes the guard, gets, adds and puts */
    KEEL_PATH_NATIVE, /* the provider's atomics, without the guard */
};

/* All ranks must have the same. No padding, as they are compared as bytes. */
struct keel_rma_paths {
    uint8_t of[KEEL_RMA_SCALARS];
    bool native_locks; /* for mutexes, and for guards on the origin's path */
    bool packs_all;    /* the provider is trusted with messages only */
    bool coherent;     /* the provider's atomics are atomic with the processors' */
};

struct keel_rma_part {
    uint64_t base, size; /* in the owner's address space */
    char *window;        /* NULL on another node */
    struct keel_window_key key;
};

struct keel_allocation {
    TAILQ_ENTRY(keel_allocation) link;
    struct keel_rma *rma;
    struct keel_group *group;
    int *members, count;
    bool lasts, mutexes;
    bool spans;     /* nodes */
    uint32_t epoch; /* in which it can be reached */
    struct keel_segment segment;
    struct keel_window *window;
    struct keel_rma_part parts[]; /* by world rank */
};

/* Pieces of an operation in one part. The offset counts from the start of the window. */
struct keel_run {
    char *local;
    uint64_t offset;
    size_t size, count, local_stride, remote_stride;
};

/* A request to a target's server. In a put, get or accumulate, runs follow it, and in all but a get each run
 * is followed by its pieces, padded to 8 bytes. */
struct keel_rma_request {
    uint32_t kind; /* an enum keel_call_kind; any other than those three changes one integer */
    uint16_t type;
    uint16_t guarded; /* else it is to be done with the processor's atomics */
    uint64_t base;    /* of the part */
    union {
        char scale[KEEL_LARGEST_ELEMENT];
        struct {
            uint64_t offset;
            struct keel_change change;
        } word;
    };
};

struct keel_packed_run {
    uint64_t offset, stride;
    uint32_t size, count;
};

/* The pieces of a get follow it. Unless it is done, nothing has changed. */
struct keel_rma_answer {
    enum { KEEL_ANSWER_DONE, KEEL_ANSWER_BUSY, KEEL_ANSWER_REFUSED } outcome;
    int32_t holder; /* of the guard, if busy */
    uint64_t before;
};

/* One transfer on the net. A call has a request, and a get also the places for its answer's pieces. */
struct keel_flight {
    TAILQ_ENTRY(keel_flight) link;
    struct keel_transfer transfer;
    struct keel_call call;
    int ticket, rank;
    int holder; /* of the guard that has kept the server from it, or -1 */
    bool is_call;
    size_t load; /* the bytes that it keeps in its buffers */
    size_t request_size, answer_size, places_count;
    struct keel_rma_request *request;
    const char *tail; /* the request's last bytes, if they are still in the caller's buffer */
    size_t tail_size;
    struct keel_rma_answer *answer;
    struct keel_row *places;
};

struct keel_rma {
    struct keel_rma_host host;
    uint32_t epoch;
    struct keel_allocation *recent; /* the last that held an address, if it can be reached */
    bool polls;                     /* no thread moves the net */
    bool traces;                    /* every operation is printed */
    unsigned calls;
    struct keel_rma_paths paths;
    size_t native_limits[KEEL_RMA_SCALARS]; /* the bytes of one sum */
    pthread_mutex_t lock;                   /* between the server and changes to the allocations */
    TAILQ_HEAD(, keel_allocation) allocations;
    uint32_t attempts; /* to allocate */
    size_t packet_size;
    TAILQ_HEAD(, keel_flight) flying, grounded;
    size_t flights, load; /* of those flying */
    int last_ticket;
    struct keel_error refusal;  /* by a server, until a wait has passed it on */
    struct keel_flight *errand; /* for the one change to an integer that may be in progress */
    char *scratch;              /* for the origin's path, once that is used */
};

/* An operation while its runs are carried out or sent off. */
struct keel_rma_task {
    struct keel_rma *rma;
    const struct keel_rma_op *op;
    struct keel_allocation *allocation; /* of the run at hand */
    bool single;                        /* it has one piece */
    int ticket;                         /* 0 until it has a flight */
    struct keel_flight *packet;         /* being filled */
    struct keel_allocation *guarded;    /* whose guard it holds */
    size_t guarded_bytes;
    struct keel_error *err;
};

static inline enum keel_rma_path keel_rma_path(const struct keel_allocation *allocation,
                                               enum keel_rma_type type)
{
    return allocation->spans ? allocation->rma->paths.of[keel_rma_scalar(type)] : KEEL_PATH_TARGET;
}

/* Whether `count` pieces, at least one, lie in a part of `room` bytes. */
static inline bool keel_run_fits(uint64_t offset, uint64_t size, uint64_t count, uint64_t stride,
                                 uint64_t room)
{
    uint64_t end;
    return offset >= KEEL_GUARD_SPACE && !__builtin_mul_overflow(count - 1, stride, &end) &&
           !__builtin_add_overflow(end, size, &end) &&
           !__builtin_add_overflow(end, offset - KEEL_GUARD_SPACE, &end) && end <= room;
}

/* Keeps an operation in shared memory in its place among the caller's others, and its own loads and stores.
 * Only the costly fence holds a store ahead of a load; the other is no instruction on x86. */
static inline void keel_rma_keep_order(bool has_stored)
{
    if (has_stored)
        atomic_thread_fence(memory_order_seq_cst);
    else
        atomic_thread_fence(memory_order_acq_rel);
}

/* The same after an atomic change. Only on x86 is that a full fence by itself. */
static inline void keel_rma_keep_order_after_atomic(void)
{
#ifdef __x86_64__
    keel_rma_keep_order(false);
#else
    keel_rma_keep_order(true);
#endif
}

/* Take from a run's front what has at most `most` bytes: whole pieces, or else some elements of one. `done`
 * counts the bytes taken so far. */
static inline struct keel_run keel_run_slice(const struct keel_run *run, size_t *done, size_t most)
{
    struct keel_run slice = *run;
    if (*done > 0 || run->size * run->count > most) {
        size_t piece = *done / run->size, within = *done % run->size;
        bool whole = within == 0 && run->size <= most;
        slice.local += piece * run->local_stride + within;
        slice.offset += piece * run->remote_stride + within;
        slice.count = whole ? KEEL_LESSER(run->count - piece, most / run->size) : 1;
        if (!whole)
            slice.size = KEEL_LESSER(run->size - within, most / KEEL_LARGEST_ELEMENT * KEEL_LARGEST_ELEMENT);
    }
    *done += slice.size * slice.count;
    return slice;
}

/* rma.c. The levels are those of COMEX_OFI_LOG_LEVEL. */
enum keel_rma_level { KEEL_RMA_INFO = 2, KEEL_RMA_DEBUG, KEEL_RMA_TRACE };
__attribute__((format(printf, 3, 4))) void keel_rma_say(const struct keel_rma *rma, enum keel_rma_level level,
                                                        const char *format, ...);
int keel_rma_refuse_rank(const struct keel_rma *rma, enum keel_call_kind kind, int rank,
                         struct keel_error *err);

/* flights.c */
int keel_rma_interrupt(struct keel_rma *rma, struct keel_error *err);
int keel_rma_wait_for(struct keel_rma *rma, struct keel_awaiting *awaiting, struct keel_error *err);

/* Begins every call. A rank that only polls memory of its own node must not keep others from changing it. */
static inline int keel_rma_check(struct keel_rma *rma, struct keel_error *err)
{
    if (rma->polls && ++rma->calls % 16 == 0)
        keel_net_progress(rma->host.net);
    return rma->host.board->epoch == rma->epoch && rma->epoch != 0 ? KEEL_OK : keel_rma_interrupt(rma, err);
}

static inline int keel_rma_check_rank(struct keel_rma *rma, enum keel_call_kind kind, int rank,
                                      struct keel_error *err)
{
    if (rma->traces && kind != KEEL_CALL_FENCE)
        keel_rma_say(rma, KEEL_RMA_TRACE, "%s at rank %d", keel_call_name(kind), rank);
    return rank >= 0 && rank < rma->host.board->world ? keel_rma_check(rma, err)
                                                      : keel_rma_refuse_rank(rma, kind, rank, err);
}

/* paths.c */
void keel_rma_choose_paths(struct keel_rma *rma);
int keel_rma_ensure_progress(struct keel_rma *rma, struct keel_error *err);
enum keel_type keel_rma_native_type(enum keel_rma_type type);

/* allocation.c */
void keel_allocation_drop(struct keel_allocation *allocation);

/* addresses.c. Sets rma->recent to the allocation that holds these bytes of a rank's. */
int keel_rma_search(struct keel_rma *rma, enum keel_call_kind kind, int rank, const void *address,
                    size_t size, struct keel_error *err);

static inline bool keel_part_holds(const struct keel_rma_part *part, const void *address, size_t size)
{
    uint64_t offset = (uintptr_t)address - part->base;
    return offset < part->size && size <= part->size - offset;
}

static inline int keel_rma_find(struct keel_rma *rma, enum keel_call_kind kind, int rank, const void *address,
                                size_t size, struct keel_error *err)
{
    return rma->recent && keel_part_holds(&rma->recent->parts[rank], address, size)
               ? KEEL_OK
               : keel_rma_search(rma, kind, rank, address, size, err);
}

static inline uint64_t keel_part_offset(const struct keel_rma_part *part, const void *address)
{
    return (uintptr_t)address - part->base + KEEL_GUARD_SPACE;
}

/* runs.c */
int keel_task_run(struct keel_rma_task *task, const struct keel_run *run);
/* Send what is left, and let go of the guard. `rc` is the result so far. */
int keel_task_end(struct keel_rma_task *task, int rc);

/* remote.c */
int keel_task_move(struct keel_rma_task *task, const struct keel_run *run); /* a put or a get */
int keel_task_pack(struct keel_rma_task *task, const struct keel_run *run);
int keel_task_add_natively(struct keel_rma_task *task, const struct keel_run *run);
void keel_task_send(struct keel_rma_task *task);

/* flights.c */
struct keel_flight *keel_flight_create(size_t packet_size);
void keel_flight_reset(struct keel_flight *flight, struct keel_call call, int rank);
int keel_flight_awaited(const struct keel_rma *rma, const struct keel_flight *flight);
/* Sets *flight to one that counts as flying, so post it before any wait. */
int keel_flight_take(struct keel_rma_task *task, struct keel_flight **flight);
void keel_flight_call(struct keel_rma *rma, struct keel_flight *flight);
/* Whether it has ended well, or been refused. One that has found the guard taken is sent again. */
bool keel_flight_has_landed(struct keel_rma *rma, struct keel_flight *flight);
int keel_rma_pass_refusal(struct keel_rma *rma, struct keel_error *err);
void keel_rma_ground_all(struct keel_rma *rma);

/* words.c: changing one integer in a window, wherever that is. */
struct keel_word {
    struct keel_allocation *allocation;
    int rank;
    uint64_t offset;
    struct keel_call call; /* that it is for */
    bool native;           /* it is one that the provider's atomics change */
    bool guarded;          /* the server must hold the guard */
    struct keel_change change;
    /* If set, the change is repeated until this gives -1 in place of a rank that is in the way. */
    int (*obstacle)(const struct keel_word *word);
    uint64_t before;
};

int keel_word_change(struct keel_word *word, struct keel_error *err);

/* mutex.c: the word is a mutex. */
int keel_word_lock(struct keel_word word, struct keel_error *err);
int keel_word_unlock(struct keel_word word, struct keel_error *err);

/* guards.c */
int keel_guard_take(struct keel_allocation *allocation, int rank, enum keel_call_kind kind,
                    struct keel_error *err);
int keel_guard_release(struct keel_allocation *allocation, int rank, enum keel_call_kind kind,
                       struct keel_error *err);

/* Only for a guard of this node on the target's path. */
bool keel_guard_try(void *window, int self);
/* For the server, which may not wait for long. Returns -1, or the rank that keeps the guard. */
int keel_guard_seize(void *window, int self);
void keel_guard_drop(void *window, int self);

/* server.c: a keel_net_server, for the struct keel_rma. */
size_t keel_rma_serve(void *context, const void *request, size_t size, void *answer);
