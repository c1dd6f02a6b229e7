/* Carrying out a run: in shared memory, or by the path that its target and type call for. */
#include "rma/internal.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

#define SCRATCH_SIZE (512 * KEEL_KIB)
/* Smaller pieces are packed rather than sent to the provider's atomics one by one, if they may be. */
#define SMALLEST_NATIVE_PIECE (4 * KEEL_KIB)

static char *window_of(const struct keel_rma_task *task)
{
    return task->allocation->parts[task->op->rank].window;
}

static struct keel_row towards(char *window, const struct keel_run *run)
{
    return (struct keel_row){window + run->offset, run->local,         run->size,
                             run->count,           run->remote_stride, run->local_stride};
}

static struct keel_row reversed(struct keel_row row)
{
    return (struct keel_row){(char *)row.from, row.to, row.size, row.count, row.from_stride, row.to_stride};
}

static int let_go(struct keel_rma_task *task)
{
    struct keel_allocation *guarded = task->guarded;
    task->guarded = NULL;
    task->guarded_bytes = 0;
    return guarded ? keel_guard_release(guarded, task->op->rank, task->op->kind, task->err) : KEEL_OK;
}

/* Hold the guard for `bytes` more. Small runs share a turn. */
static int hold(struct keel_rma_task *task, size_t bytes)
{
    int rc = KEEL_OK;
    if (task->guarded != task->allocation || task->guarded_bytes >= KEEL_BYTES_PER_TURN) {
        if ((rc = let_go(task)) != KEEL_OK ||
            (rc = keel_guard_take(task->allocation, task->op->rank, task->op->kind, task->err)) != KEEL_OK)
            return rc;
        task->guarded = task->allocation;
    }
    task->guarded_bytes += bytes;
    return rc;
}

static int add_under_guard(struct keel_rma_task *task, const struct keel_run *run)
{
    for (size_t done = 0; done < run->size * run->count;) {
        struct keel_run slice = keel_run_slice(run, &done, KEEL_BYTES_PER_TURN);
        struct keel_row row = towards(window_of(task), &slice);
        int rc = hold(task, slice.size * slice.count);
        if (rc != KEEL_OK)
            return rc;
        keel_row_add(&row, task->op->type, task->op->scale);
    }
    return KEEL_OK;
}

/* Get a slice's pieces into the scratch, or put them back. */
static int move_scratch(const struct keel_rma_task *task, enum keel_call_kind kind, struct keel_run slice)
{
    struct keel_rma_op op = {.kind = kind, .rank = task->op->rank};
    struct keel_rma_task move = {.rma = task->rma,
                                 .op = &op,
                                 .allocation = task->allocation,
                                 .single = slice.count == 1,
                                 .err = task->err};
    slice.local = task->rma->scratch;
    slice.local_stride = slice.size;
    int rc = keel_task_end(&move, keel_task_move(&move, &slice));
    return rc == KEEL_OK ? keel_rma_await(task->rma, move.ticket, KEEL_NEVER, task->err) : rc;
}

/* This always blocks: the guard must not stay taken while the origin computes. */
static int add_at_origin(struct keel_rma_task *task, const struct keel_run *run)
{
    struct keel_rma *rma = task->rma;
    if (!rma->scratch && !(rma->scratch = malloc(SCRATCH_SIZE)))
        return keel_fail_nomem(task->err);
    /* Pieces that overlap at the target must each see the sum of those before. */
    size_t most = run->remote_stride < run->size ? KEEL_LESSER(run->size, SCRATCH_SIZE) : SCRATCH_SIZE;
    int rc = KEEL_OK;
    for (size_t done = 0; done < run->size * run->count && rc == KEEL_OK;) {
        struct keel_run slice = keel_run_slice(run, &done, most);
        struct keel_row row = {rma->scratch, slice.local, slice.size,
                               slice.count,  slice.size,  slice.local_stride};
        /* The round trips weigh as much as many bytes. */
        if ((rc = hold(task, slice.size * slice.count + 4 * KEEL_KIB)) != KEEL_OK ||
            (rc = move_scratch(task, KEEL_CALL_GET, slice)) != KEEL_OK)
            return rc;
        keel_row_add(&row, task->op->type, task->op->scale);
        rc = move_scratch(task, KEEL_CALL_PUT, slice);
    }
    return rc;
}

/* Unless the provider is coherent, only its own atomics are atomic with each other, even on this node. */
static int add_natively(struct keel_rma_task *task, const struct keel_run *run)
{
    if (!task->rma->paths.coherent)
        return keel_task_add_natively(task, run);
    if (!window_of(task))
        return task->single || run->size >= SMALLEST_NATIVE_PIECE ? keel_task_add_natively(task, run)
                                                                  : keel_task_pack(task, run);
    struct keel_row row = towards(window_of(task), run);
    keel_row_add_atomically(&row, task->op->type, task->op->scale);
    return KEEL_OK;
}

static int add(struct keel_rma_task *task, const struct keel_run *run)
{
    enum keel_rma_path path = keel_rma_path(task->allocation, task->op->type);
    if (path == KEEL_PATH_NATIVE)
        return add_natively(task, run);
    if (window_of(task))
        return add_under_guard(task, run);
    return path == KEEL_PATH_TARGET ? keel_task_pack(task, run) : add_at_origin(task, run);
}

int keel_task_run(struct keel_rma_task *task, const struct keel_run *run)
{
    if (task->op->kind == KEEL_CALL_ACCUMULATE)
        return add(task, run);
    if (!window_of(task))
        return keel_task_move(task, run);
    struct keel_row row = towards(window_of(task), run);
    if (task->op->kind == KEEL_CALL_GET)
        row = reversed(row);
    keel_row_copy(&row);
    return KEEL_OK;
}

int keel_task_end(struct keel_rma_task *task, int rc)
{
    if (task->packet)
        keel_task_send(task);
    if (rc != KEEL_OK)
        task->err = NULL;
    int released = let_go(task);
    return rc != KEEL_OK ? rc : released;
}
