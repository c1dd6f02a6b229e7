/* Keel's C interface: join a job, protect state, loop over steps, communicate.
 *
 * Every function that can fail returns an enum keel_status and, if err is not NULL, describes the
 * failure there. Outputs are set only on success. Functions that return no status need valid handles.
 *
 * Ownership: no pointer is kept after a call, unless its function says so.
 * Threads: collectives, sends, receives and keel_wait may be called from any thread, as long as all
 *   members start a group's collectives in the same order. Call the rest from one thread, unless they say
 *   otherwise.
 * Releases: a compiled program runs with any later libkeel. That may have more functions and more values in
 *   any enum, so take every negative status for a failure. No struct changes. Symbols that begin with
 *   keel_binding_ are no part of this: they serve the Python package of the same release. */
#ifndef KEEL_KEEL_H
#define KEEL_KEEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KEEL_API __attribute__((visibility("default")))

enum keel_status {
    KEEL_OK = 0,
    KEEL_DONE = 1,       /* keel_next_step: the loop is over */
    KEEL_PENDING = 2,    /* keel_wait: the time ran out first */
    KEEL_EINVAL = -1,    /* a bad argument or setting */
    KEEL_ESYS = -2,      /* the operating system refused */
    KEEL_ENOMEM = -3,    /* out of private or shared memory */
    KEEL_EPEER = -4,     /* a rank failed: abandon this step and call keel_next_step */
    KEEL_EMISMATCH = -5, /* ranks disagree about a collective or about replicated state */
    KEEL_EENDED = -6,    /* the job is being ended: exit */
};

struct keel_error {
    int code;        /* an enum keel_status */
    char text[1020]; /* for people, and ended by a NUL; the wording may change */
};

struct keel_job;     /* this process's part in a job */
struct keel_group;   /* ranks that communicate */
struct keel_request; /* an operation in progress */

/* The library's release, as "MAJOR.MINOR.PATCH" in static memory. Any thread may ask, at any time. */
KEEL_API const char *keel_version(void);

/* ---- The job ---- */

/* Join the job that `keel run`, torchrun, srun or mpirun started; without any, make a job of one rank.
 * A process is in one job at a time, and its forked children are not in it.
 * Ownership: keel_leave frees *job.
 * Failure: KEEL_EINVAL for a bad setting, or if the process is in a job already. */
KEEL_API int keel_join(struct keel_job **job, struct keel_error *err);

/* Leave the job, and its loop if that is not over, and free the job with its groups.
 * Wait for your requests first. It does nothing for NULL, or in a forked child. */
KEEL_API void keel_leave(struct keel_job *job);

/* The group of all ranks. It belongs to the job. Any thread may ask. */
KEEL_API struct keel_group *keel_world(struct keel_job *job);

/* Whether this process took over from one that had reached the loop. Any thread may ask. */
KEEL_API bool keel_is_replacement(const struct keel_job *job);

/* ---- Steps ---- */

enum keel_scope {
    KEEL_OWN = 0,        /* differs from rank to rank */
    KEEL_REPLICATED = 1, /* the same bytes on every rank between steps; each rank saves a slice */
};

/* Have data[0..size) saved after each step and put back after a fault. Call it before the loop; all
 * ranks protect their replicated regions in the same order. Inside the loop a region can only move:
 * protect its name again, with the same size and scope.
 * Ownership: data stays yours and must stay valid until the loop is over. name is copied.
 * Failure: KEEL_EINVAL for a new or changed region once the loop has begun. */
KEEL_API int keel_protect(struct keel_job *job, const char *name, void *data, size_t size,
                          enum keel_scope scope, struct keel_error *err);

/* The same, for bytes that only some ranks hold alike, such as a pipeline stage or a shard of an optimizer.
 * holders[0..count) are world ranks in any order, the caller among them. They all protect the same regions
 * among this set, in the same order, and each saves a slice. holders is copied. */
KEEL_API int keel_protect_among(struct keel_job *job, const char *name, void *data, size_t size,
                                const int *holders, int count, struct keel_error *err);

#define KEEL_FOREVER UINT64_MAX

/* Finish the current step, if any, and begin the next of first, first + 1, ... end - 1:
 *
 *     while ((rc = keel_next_step(job, 0, 1000, &step, &err)) == KEEL_OK)
 *         train(step);
 *
 * Returns KEEL_DONE once every rank has finished the last step. After a fault it waits for the
 * recovery, puts the protected regions back, and sets *step to an earlier or the same step.
 * A job has one loop. Operations in progress are completed first; keel_wait still frees their requests.
 * Failure: ends the loop, and is never KEEL_EPEER. Print the error, leave the job and exit. */
KEEL_API int keel_next_step(struct keel_job *job, uint64_t first, uint64_t end, uint64_t *step,
                            struct keel_error *err);

/* Whether some rank had begun the current step before a fault, so that its side effects may exist. */
KEEL_API bool keel_step_repeated(const struct keel_job *job);

/* Make the current step the last, on every rank. One rank's call is enough. Outside a step it does nothing.
 */
KEEL_API void keel_stop(struct keel_job *job);

enum keel_trouble { KEEL_MEMORY_ERROR = 0, KEEL_LINK_ERROR = 1 };

/* Report, inside a step, an error that this process has survived but its protected state may not have. All
 * ranks go back to the snapshot, and none is restarted. Returns KEEL_EPEER, as a collective would: abandon
 * the step. text may be NULL. Keel does this itself for a SIGBUS in a page that lies wholly in protected
 * regions. */
KEEL_API int keel_report_error(struct keel_job *job, enum keel_trouble trouble, const char *text,
                               struct keel_error *err);

/* Declare long work on this rank, such as an evaluation, so that it is not taken for stuck: for timeout_ms,
 * or without limit if that is not positive. The next call ends the section; with name NULL it begins none.
 * name is copied, up to 63 bytes, and shown in messages. */
KEEL_API void keel_section(struct keel_job *job, const char *name, int timeout_ms);

/* ---- Callbacks ---- */

enum keel_occasion {
    KEEL_ON_STOP = 0,     /* at once after a fault: unblock the loop's thread */
    KEEL_ON_CLEAN = 1,    /* the step has been abandoned */
    KEEL_ON_REBUILD = 2,  /* all ranks are back, some as new processes */
    KEEL_ON_REPAIR = 3,   /* the protected regions are back */
    KEEL_ON_ROLLBACK = 4, /* and then, before `step` runs */
    KEEL_ON_SAVE = 5,     /* the job ends, and Keel has saved `step`, or could not: UINT64_MAX */
    KEEL_ON_RENAME = 6,   /* on one rank, if all have saved */
    KEEL_ON_EXIT = 7,     /* last, in a job that is ended early */
};

/* Returns 0, or anything else for a failure, which it may explain in err->text. */
typedef int keel_callback(void *context, uint64_t step, struct keel_error *err);

/* Set the callback for an occasion, before the loop. It replaces an earlier one.
 * Ownership: context stays yours, and must stay valid until keel_leave.
 * Threads: one runs at a time. Clean to rollback run inside keel_next_step, and from rebuild on they may call
 *   collectives. The others, and a clean before a save, may run in a thread of Keel's.
 * Failure: one that fails or outlasts --action-time-limit is a fault of its rank. */
KEEL_API int keel_on(struct keel_job *job, enum keel_occasion occasion, keel_callback *callback,
                     void *context, struct keel_error *err);

/* ---- Groups ---- */

/* Make a group of the given world ranks, which become its ranks 0..size-1. Only the members call this,
 * with the same list, and it does not wait for them. Groups outlive recoveries.
 * Ownership: keel_group_destroy or keel_leave frees *group. ranks is copied.
 * Failure: once the loop has begun, it fails after a fault as a collective does. */
KEEL_API int keel_group_create(struct keel_job *job, const int *ranks, int size, struct keel_group **group,
                               struct keel_error *err);

/* Free a group made by keel_group_create. Wait for its requests first. It does nothing for NULL. */
KEEL_API void keel_group_destroy(struct keel_group *group);

/* The caller's rank in the group, from 0. Any thread may ask. */
KEEL_API int keel_rank(const struct keel_group *group);

/* How many ranks the group has. Any thread may ask. */
KEEL_API int keel_size(const struct keel_group *group);

/* ---- Communication ----
 *
 * Counts are in elements; roots and peers are ranks of the group. Where a buffer holds one part for each
 * rank, the parts lie back to back in rank order. Arguments that only the root uses may be NULL elsewhere.
 *
 * Blocking: with request NULL a call returns when the operation is complete. Otherwise it sets *request,
 *   and the buffers must be left alone until keel_wait has ended it. Count arrays are copied. Operations
 *   advance while any thread of the process is inside one of these calls.
 * In place: in may be the caller's own part of out, or out its own part of in; where counts do not vary,
 *   in may also equal out. Other overlaps are undefined, as is any overlap in keel_alltoallv.
 * Failure: after KEEL_EPEER outputs are undefined, and every call fails until keel_next_step. Ranks that
 *   disagree about an operation get KEEL_EMISMATCH, and the job ends. */

enum keel_type {
    KEEL_FLOAT16 = 0,
    KEEL_BFLOAT16 = 1,
    KEEL_FLOAT32 = 2,
    KEEL_FLOAT64 = 3,
    KEEL_INT8 = 4,
    KEEL_UINT8 = 5,
    KEEL_INT16 = 6,
    KEEL_UINT16 = 7,
    KEEL_INT32 = 8,
    KEEL_UINT32 = 9,
    KEEL_INT64 = 10,
    KEEL_UINT64 = 11,
    KEEL_BOOL = 12, /* one byte; any value but 0 is true */
};

/* Elements are combined along the binary tree over group ranks that splits at powers of two, as in
 * ((0+1)+(2+3))+4, whatever the count or the processor. 16-bit floats are combined in float32 and rounded
 * once. Every NaN result is the type's positive quiet NaN. Integers wrap. On bool, results are 0 or 1. */
enum keel_reduction {
    KEEL_SUM = 0,
    KEEL_AVERAGE = 1, /* the sum divided by the group's size, towards zero for integers; not for bool */
    KEEL_PRODUCT = 2,
    KEEL_MIN = 3, /* NaN wins in MIN and MAX; of equal values, the lowest rank's does */
    KEEL_MAX = 4,
    KEEL_AND = 5, /* AND, OR and XOR are bitwise, for integers and bool */
    KEEL_OR = 6,
    KEEL_XOR = 7,
};

/* Wait up to timeout_ms for a request: 0 only looks, a negative value has no limit.
 * Any result but KEEL_PENDING is the operation's, and frees the request. */
KEEL_API int keel_wait(struct keel_request *request, int timeout_ms, struct keel_error *err);

/* Complete once all members have started it. */
KEEL_API int keel_barrier(struct keel_group *group, struct keel_request **request, struct keel_error *err);

/* Copy the root's data to every other member's. */
KEEL_API int keel_broadcast(struct keel_group *group, void *data, size_t count, enum keel_type type, int root,
                            struct keel_request **request, struct keel_error *err);

/* Combine the members' inputs, element by element, into the root's out. */
KEEL_API int keel_reduce(struct keel_group *group, const void *in, void *out, size_t count,
                         enum keel_type type, enum keel_reduction reduction, int root,
                         struct keel_request **request, struct keel_error *err);

/* The same, into every member's out. All get the same bits. */
KEEL_API int keel_allreduce(struct keel_group *group, const void *in, void *out, size_t count,
                            enum keel_type type, enum keel_reduction reduction, struct keel_request **request,
                            struct keel_error *err);

/* Every member's in, of count elements, becomes its part of everyone's out. */
KEEL_API int keel_allgather(struct keel_group *group, const void *in, void *out, size_t count,
                            enum keel_type type, struct keel_request **request, struct keel_error *err);

/* in has a part of count elements for each member, whose out gets the combination of all its parts. */
KEEL_API int keel_reduce_scatter(struct keel_group *group, const void *in, void *out, size_t count,
                                 enum keel_type type, enum keel_reduction reduction,
                                 struct keel_request **request, struct keel_error *err);

/* Part r of the caller's in becomes the caller's part of rank r's out. A part has count elements. */
KEEL_API int keel_alltoall(struct keel_group *group, const void *in, void *out, size_t count,
                           enum keel_type type, struct keel_request **request, struct keel_error *err);

/* Every member's in, of count elements, becomes its part of the root's out. */
KEEL_API int keel_gather(struct keel_group *group, const void *in, void *out, size_t count,
                         enum keel_type type, int root, struct keel_request **request,
                         struct keel_error *err);

/* Part r of the root's in, of count elements, becomes rank r's out. */
KEEL_API int keel_scatter(struct keel_group *group, const void *in, void *out, size_t count,
                          enum keel_type type, int root, struct keel_request **request,
                          struct keel_error *err);

/* keel_allgather, where rank r's part has counts[r] elements. All members pass the same counts. */
KEEL_API int keel_allgatherv(struct keel_group *group, const void *in, void *out, const size_t *counts,
                             enum keel_type type, struct keel_request **request, struct keel_error *err);

/* keel_reduce_scatter, with counts as in keel_allgatherv. */
KEEL_API int keel_reduce_scatterv(struct keel_group *group, const void *in, void *out, const size_t *counts,
                                  enum keel_type type, enum keel_reduction reduction,
                                  struct keel_request **request, struct keel_error *err);

/* Send in_counts[r] elements to rank r, and receive out_counts[r] from it. */
KEEL_API int keel_alltoallv(struct keel_group *group, const void *in, const size_t *in_counts, void *out,
                            const size_t *out_counts, enum keel_type type, struct keel_request **request,
                            struct keel_error *err);

/* Send data to a peer. Messages with the same group, sender and tag arrive in order; count and type must
 * match exactly. A large send completes only once the peer receives. Receive a message in the step that sent
 * it. */
KEEL_API int keel_send(struct keel_group *group, const void *data, size_t count, enum keel_type type,
                       int peer, int tag, struct keel_request **request, struct keel_error *err);

/* Receive the oldest message of that peer and tag. There are no wildcards. */
KEEL_API int keel_recv(struct keel_group *group, void *data, size_t count, enum keel_type type, int peer,
                       int tag, struct keel_request **request, struct keel_error *err);

#ifdef __cplusplus
}
#endif
#endif
