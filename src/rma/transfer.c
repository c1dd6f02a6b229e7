/* Puts, gets and accumulates: checking all of an operation, then cutting it into runs. */
#include "rma/internal.h"

#include <string.h>

#include "base/clock.h"
#include "base/error.h"

/* A shape seen from the origin, with as few levels as will do. */
struct layout {
    char *local;
    const void *remote;
    size_t size;
    int levels;
    struct level {
        size_t count, local_stride, remote_stride;
    } level[KEEL_RMA_LEVELS];
};

static int refuse(const struct keel_rma_task *task, const char *why)
{
    return keel_fail(task->err, KEEL_EINVAL, "%s: %s", keel_call_name(task->op->kind), why);
}

static bool is_get(const struct keel_rma_task *task)
{
    return task->op->kind == KEEL_CALL_GET;
}

/* `alignment` is the address at the target and its strides, joined by OR. */
static int check_elements(const struct keel_rma_task *task, size_t size, uintptr_t alignment)
{
    enum keel_rma_type type = task->op->type;
    if (task->op->kind != KEEL_CALL_ACCUMULATE)
        return KEEL_OK;
    size_t scalar_size = keel_rma_type_size(keel_rma_scalar(type));
    if (size & (keel_rma_type_size(type) - 1))
        return keel_fail(task->err, KEEL_EINVAL, "accumulate: %zu bytes are no whole number of type %s", size,
                         keel_rma_type_name(type));
    if (alignment & (scalar_size - 1))
        return keel_fail(task->err, KEEL_EINVAL,
                         "accumulate: for type %s, addresses and strides at the target are multiples of %zu",
                         keel_rma_type_name(type), scalar_size);
    return KEEL_OK;
}

/* Sets task->allocation. */
static int locate(struct keel_rma_task *task, const void *local, const void *remote, size_t extent)
{
    if (!local)
        return refuse(task, "the caller's buffer is NULL");
    int rc = keel_rma_find(task->rma, task->op->kind, task->op->rank, remote, extent, task->err);
    task->allocation = task->rma->recent;
    return rc;
}

static uint64_t offset_of(const struct keel_rma_task *task, const void *remote)
{
    return keel_part_offset(&task->allocation->parts[task->op->rank], remote);
}

static int check_piece(struct keel_rma_task *task, const void *from, void *to, size_t size)
{
    const void *remote = is_get(task) ? from : to;
    int rc = check_elements(task, size, (uintptr_t)remote);
    return rc == KEEL_OK ? locate(task, is_get(task) ? to : from, remote, size) : rc;
}

static int run_piece(struct keel_rma_task *task, const void *from, void *to, size_t size)
{
    int rc = check_piece(task, from, to, size);
    if (rc != KEEL_OK)
        return rc;
    struct keel_run run = {
        is_get(task) ? to : (char *)from, offset_of(task, is_get(task) ? from : to), size, 1, size, size};
    return keel_task_run(task, &run);
}

static int each_piece(struct keel_rma_task *task,
                      int (*visit)(struct keel_rma_task *task, const void *from, void *to, size_t size))
{
    int rc = KEEL_OK;
    for (size_t i = 0; i < task->op->size && rc == KEEL_OK; i++) {
        const struct keel_vector *vector = &task->op->vectors[i];
        size_t count = vector->size > 0 ? vector->count : 0;
        if (count > 0 && (!vector->from || !vector->to))
            return refuse(task, "a vector's list of addresses is NULL");
        for (size_t piece = 0; piece < count && rc == KEEL_OK; piece++)
            rc = visit(task, vector->from[piece], vector->to[piece], vector->size);
    }
    return rc;
}

static int run_vectors(struct keel_rma_task *task)
{
    if (!task->op->vectors && task->op->size > 0)
        return refuse(task, "the vectors are NULL");
    int rc = each_piece(task, check_piece);
    return rc == KEEL_OK ? each_piece(task, run_piece) : rc;
}

static void add_level(struct layout *layout, struct level level)
{
    size_t size;
    bool adjoins = layout->levels == 0 && level.local_stride == layout->size &&
                   level.remote_stride == layout->size &&
                   !__builtin_mul_overflow(layout->size, level.count, &size);
    if (level.count == 0)
        layout->size = 0;
    else if (adjoins)
        layout->size = size;
    else if (level.count > 1)
        layout->level[layout->levels++] = level;
}

static void lay_out(const struct keel_rma_task *task, struct layout *layout)
{
    const struct keel_rma_op *op = task->op;
    layout->local = is_get(task) ? op->to : (char *)op->from;
    layout->remote = is_get(task) ? op->from : op->to;
    layout->size = op->shape->size;
    layout->levels = 0;
    for (int i = 0; i < op->shape->levels; i++) {
        size_t from = op->shape->level[i].from_stride, to = op->shape->level[i].to_stride;
        add_level(layout, (struct level){op->shape->level[i].count, is_get(task) ? to : from,
                                         is_get(task) ? from : to});
    }
}

/* Adds a level's span to *extent. Returns whether that has worked. */
static bool extend(size_t *extent, size_t count, size_t stride)
{
    size_t span;
    return !__builtin_mul_overflow(count - 1, stride, &span) &&
           !__builtin_add_overflow(*extent, span, extent);
}

static int check_layout(struct keel_rma_task *task, const struct layout *layout)
{
    size_t local = layout->size, remote = layout->size, bytes = layout->size;
    uintptr_t alignment = (uintptr_t)layout->remote;
    for (const struct level *level = layout->level; level < layout->level + layout->levels; level++) {
        if (!extend(&local, level->count, level->local_stride) ||
            !extend(&remote, level->count, level->remote_stride) || !extend(&bytes, level->count, bytes))
            return refuse(task, "the shape is larger than any memory");
        alignment |= level->remote_stride;
    }
    int rc = check_elements(task, task->op->shape->size, alignment);
    return rc == KEEL_OK ? locate(task, layout->local, layout->remote, remote) : rc;
}

/* The lowest level makes a run, and the others count like an odometer. */
static int run_layout(struct keel_rma_task *task, const struct layout *layout)
{
    struct level first =
        layout->levels > 0 ? layout->level[0] : (struct level){1, layout->size, layout->size};
    struct keel_run run = {layout->local,      offset_of(task, layout->remote),
                           layout->size,       first.count,
                           first.local_stride, first.remote_stride};
    size_t place[KEEL_RMA_LEVELS] = {0};
    for (;;) {
        int i = 1, rc = keel_task_run(task, &run);
        for (; i < layout->levels && ++place[i] == layout->level[i].count; i++) {
            run.local -= (place[i] - 1) * layout->level[i].local_stride;
            run.offset -= (place[i] - 1) * layout->level[i].remote_stride;
            place[i] = 0;
        }
        if (rc != KEEL_OK || i >= layout->levels)
            return rc;
        run.local += layout->level[i].local_stride;
        run.offset += layout->level[i].remote_stride;
    }
}

static int run_strided(struct keel_rma_task *task)
{
    const struct keel_shape *shape = task->op->shape;
    struct layout layout;
    if (!shape)
        return refuse(task, "the shape is NULL");
    if (shape->levels < 0 || shape->levels > KEEL_RMA_LEVELS)
        return keel_fail(task->err, KEEL_EINVAL, "%s: a shape has 0 to %d levels, not %d",
                         keel_call_name(task->op->kind), KEEL_RMA_LEVELS, shape->levels);
    lay_out(task, &layout);
    if (layout.size == 0)
        return KEEL_OK;
    task->single = layout.levels == 0;
    int rc = check_layout(task, &layout);
    return rc == KEEL_OK ? run_layout(task, &layout) : rc;
}

static int run(struct keel_rma_task *task)
{
    const struct keel_rma_op *op = task->op;
    if (op->kind == KEEL_CALL_ACCUMULATE && (unsigned)op->type >= KEEL_RMA_TYPES)
        return keel_fail(task->err, KEEL_EINVAL, "accumulate: there is no type %d", (int)op->type);
    if (op->kind == KEEL_CALL_ACCUMULATE && !op->scale)
        return refuse(task, "the scale is NULL");
    if (op->form != KEEL_RMA_CONTIGUOUS)
        return op->form == KEEL_RMA_STRIDED ? run_strided(task) : run_vectors(task);
    task->single = true;
    return op->size > 0 ? run_piece(task, op->from, op->to, op->size) : KEEL_OK;
}

int keel_rma_start(struct keel_rma *rma, const struct keel_rma_op *op, int *ticket, struct keel_error *err)
{
    struct keel_rma_task task = {.rma = rma, .op = op, .err = err};
    int rc = keel_rma_check_rank(rma, op->kind, op->rank, err);
    keel_rma_keep_order(false);
    if (rc == KEEL_OK)
        rc = keel_task_end(&task, run(&task));
    keel_rma_keep_order(op->kind != KEEL_CALL_GET);
    if (rc == KEEL_OK && ticket)
        *ticket = task.ticket;
    return rc == KEEL_OK && !ticket && task.ticket ? keel_rma_await(rma, task.ticket, KEEL_NEVER, err) : rc;
}
