/* One-sided communication: put, get, accumulate, atomics and mutexes, on memory that ranks allocate together.
 *
 * Results, ownership and the promise about releases are as in keel.h. Sizes and strides are in bytes.
 *
 * Targets: `rank` is always a rank of the world, and may be the caller. An address at the target is its
 *   keel_rma_base plus an offset. The other buffer may be any memory of the caller. A target takes no part:
 *   it may compute, or block in another library.
 * Completion: with ticket NULL a call returns when the operation is complete, at the target too. Otherwise it
 *   sets *ticket, and the caller's buffer must be left alone until a wait or a fence has ended the operation.
 *   Shapes, vectors and scales are copied. Operations that are in progress together have no order.
 * Atomicity: accumulates, fetch-and-adds and swaps of one type are atomic with respect to each other, number
 *   by number, wherever they come from. Puts, gets and the target's own loads and stores are not.
 * Failure: after KEEL_EINVAL nothing has moved. After KEEL_EPEER or KEEL_EENDED, which name the rank that
 *   failed, all operations have ended, and what they were to write is undefined.
 * Threads: one thread at a time may call the functions of this header. */
#ifndef KEEL_RMA_H
#define KEEL_RMA_H

#include <keel/keel.h>

#ifdef __cplusplus
extern "C" {
#endif

struct keel_allocation; /* memory of which each member of a group has a part */
struct keel_mutexes;    /* mutexes of which each member of a group is home to some */

/* ---- Memory ---- */

/* All members of the group call this together. Each gets a zeroed part of its own `size`, which may be 0,
 * aligned to 64 bytes. If one lacks the memory, all get KEEL_ENOMEM and the job goes on.
 * Ownership: the group must outlive the allocation. keel_leave frees the allocations that are left.
 * Recovery: a job that allocates before the loop recovers by starting all ranks again; keel_protect your part
 *   to have its contents put back. An allocation from the loop is lost at a fault, and can only be freed. */
KEEL_API int keel_rma_allocate(struct keel_group *group, size_t size, struct keel_allocation **allocation,
                               struct keel_error *err);

/* All members call this together, and it completes their operations first. It frees even if it fails. */
KEEL_API int keel_rma_free(struct keel_allocation *allocation, struct keel_error *err);

/* Where a rank's part begins, in that rank's address space: only the caller's own is a usable pointer.
 * NULL if the part is empty or the rank is no member. */
KEEL_API void *keel_rma_base(const struct keel_allocation *allocation, int rank);

/* ---- Transfers ---- */

/* Integers wrap. A complex number is its real part followed by its imaginary part. */
enum keel_rma_type {
    KEEL_RMA_INT32 = 0,
    KEEL_RMA_INT64 = 1,
    KEEL_RMA_FLOAT = 2,
    KEEL_RMA_DOUBLE = 3,
    KEEL_RMA_FLOAT_COMPLEX = 4,
    KEEL_RMA_DOUBLE_COMPLEX = 5,
};

/* Copy from the caller's memory to the target's. */
KEEL_API int keel_put(struct keel_job *job, int rank, const void *from, void *to, size_t size, int *ticket,
                      struct keel_error *err);

/* Copy from the target's memory to the caller's. */
KEEL_API int keel_get(struct keel_job *job, int rank, const void *from, void *to, size_t size, int *ticket,
                      struct keel_error *err);

/* to[i] += *scale * from[i], with the product rounded before the sum. *scale has the elements' type. Pieces
 * hold whole elements, and are aligned at the target as the type requires. */
KEEL_API int keel_accumulate(struct keel_job *job, int rank, enum keel_rma_type type, const void *scale,
                             const void *from, void *to, size_t size, int *ticket, struct keel_error *err);

#define KEEL_RMA_LEVELS 8

/* Pieces of `size` bytes. Level 0 repeats the piece, and every further level repeats the one below it.
 * At the target, all pieces lie in one allocation. */
struct keel_shape {
    size_t size;
    int levels; /* 0 to KEEL_RMA_LEVELS */
    struct {
        size_t count, from_stride, to_stride;
    } level[KEEL_RMA_LEVELS];
};

/* keel_put for each piece of the shape. */
KEEL_API int keel_put_strided(struct keel_job *job, int rank, const void *from, void *to,
                              const struct keel_shape *shape, int *ticket, struct keel_error *err);

/* keel_get for each piece of the shape. */
KEEL_API int keel_get_strided(struct keel_job *job, int rank, const void *from, void *to,
                              const struct keel_shape *shape, int *ticket, struct keel_error *err);

/* keel_accumulate for each piece of the shape. */
KEEL_API int keel_accumulate_strided(struct keel_job *job, int rank, enum keel_rma_type type,
                                     const void *scale, const void *from, void *to,
                                     const struct keel_shape *shape, int *ticket, struct keel_error *err);

/* `count` pieces of `size` bytes, from from[i] to to[i]. Each may lie in another allocation. */
struct keel_vector {
    void *const *from, *const *to;
    size_t count, size;
};

/* keel_put for each piece of vectors[0..count). */
KEEL_API int keel_put_vector(struct keel_job *job, int rank, const struct keel_vector *vectors, size_t count,
                             int *ticket, struct keel_error *err);

/* keel_get for each piece of vectors[0..count). */
KEEL_API int keel_get_vector(struct keel_job *job, int rank, const struct keel_vector *vectors, size_t count,
                             int *ticket, struct keel_error *err);

/* keel_accumulate for each piece of vectors[0..count). */
KEEL_API int keel_accumulate_vector(struct keel_job *job, int rank, enum keel_rma_type type,
                                    const void *scale, const struct keel_vector *vectors, size_t count,
                                    int *ticket, struct keel_error *err);

/* ---- Completion ---- */

/* Wait up to timeout_ms for an operation: 0 only looks, a negative value has no limit. Gives KEEL_PENDING if
 * the time runs out. A ticket holds no resource, so it may be waited for again or never. Tickets are not
 * negative, and 0 stands for an operation that is complete. Any other ticket also stands for the caller's
 * earlier operations on the same rank. */
KEEL_API int keel_rma_wait(struct keel_job *job, int ticket, int timeout_ms, struct keel_error *err);

#define KEEL_ALL_RANKS (-1)

/* Complete all of the caller's operations on a rank, or on KEEL_ALL_RANKS. */
KEEL_API int keel_rma_fence(struct keel_job *job, int rank, struct keel_error *err);

/* A fence on all ranks, then keel_barrier. After it, members see in their parts what members wrote before. */
KEEL_API int keel_rma_barrier(struct keel_group *group, struct keel_error *err);

/* ---- Atomics ---- */

/* Add to the KEEL_RMA_INT32 or KEEL_RMA_INT64 at an address of the target, and wait for that.
 * *before, unless it is NULL, gets the value that was there. */
KEEL_API int keel_fetch_add(struct keel_job *job, int rank, enum keel_rma_type type, void *address,
                            int64_t amount, int64_t *before, struct keel_error *err);

/* The same, but store `value` there. */
KEEL_API int keel_swap(struct keel_job *job, int rank, enum keel_rma_type type, void *address, int64_t value,
                       int64_t *before, struct keel_error *err);

/* ---- Mutexes ---- */

/* All members call this together, and each becomes the home of its own `count` mutexes, which may be 0.
 * Ownership and recovery are as for an allocation. Who holds them is never saved. */
KEEL_API int keel_mutexes_create(struct keel_group *group, size_t count, struct keel_mutexes **mutexes,
                                 struct keel_error *err);

/* Free the mutexes, as keel_rma_free does an allocation. */
KEEL_API int keel_mutexes_destroy(struct keel_mutexes *mutexes, struct keel_error *err);

/* Take mutex `index` of those at `rank`. Ranks get it in the order of their asking. Taking it twice is
 * KEEL_EINVAL. */
KEEL_API int keel_lock(struct keel_mutexes *mutexes, int rank, size_t index, struct keel_error *err);

/* Complete the caller's operations, and give the mutex up. Without holding it, that is KEEL_EINVAL. */
KEEL_API int keel_unlock(struct keel_mutexes *mutexes, int rank, size_t index, struct keel_error *err);

#ifdef __cplusplus
}
#endif
#endif
