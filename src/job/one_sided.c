/* The public one-sided operations. */
#include <keel/rma.h>

#include "base/clock.h"
#include "base/error.h"
#include "job/job.h"
#include "rma/rma.h"

static int await(void *context, struct keel_awaiting *awaiting, struct keel_error *err)
{
    const struct keel_job *job = context;
    return keel_engine_await_rank(job->engine, awaiting, err);
}

/* Past the record of the prologue: addresses and keys differ from one start to the next. */
static int gather(struct keel_group *group, const void *own, void *all, size_t size, struct keel_error *err)
{
    struct keel_op op = {
        .kind = KEEL_CALL_ALLGATHER, .type = KEEL_UINT8, .in = own, .out = all, .count = size};
    return keel_op_start(group, size > 0 ? &op : &(struct keel_op){.kind = KEEL_CALL_BARRIER}, NULL, err);
}

static int open_rma(struct keel_job *job, struct keel_error *err)
{
    if (!job)
        return keel_fail(err, KEEL_EINVAL, "a one-sided operation needs a job, not NULL");
    struct keel_rma_host host = {.board = job->board,
                                 .rank = job->rank,
                                 .client = job->client,
                                 .net = keel_engine_net(job->engine),
                                 .options = &job->config.net,
                                 .context = job,
                                 .await = await,
                                 .gather = gather};
    return (job->rma = keel_rma_create(&host, job->epoch)) ? KEEL_OK : keel_fail_nomem(err);
}

static int prepare(struct keel_job *job, struct keel_error *err)
{
    return job && job->rma ? KEEL_OK : open_rma(job, err);
}

static int result(struct keel_job *job, int rc, struct keel_error *err)
{
    return rc < 0 ? keel_job_result(job, rc, err) : rc;
}

static int allocate(struct keel_group *group, size_t size, bool mutexes, struct keel_allocation **allocation,
                    struct keel_error *err)
{
    if (!group || !allocation)
        return keel_fail(err, KEEL_EINVAL, "cannot allocate: the group or the place for the result is NULL");
    struct keel_job *job = keel_group_owner(group);
    struct keel_rma_order order = {.group = group,
                                   .members = keel_group_members(group),
                                   .count = keel_size(group),
                                   .size = size,
                                   .lasts = job->loop.state == KEEL_LOOP_BEFORE,
                                   .mutexes = mutexes};
    /* A lone replacement would find nobody to allocate with. */
    job->foreign |= order.lasts;
    int rc = prepare(job, err);
    return rc == KEEL_OK ? result(job, keel_allocation_create(job->rma, &order, allocation, err), err) : rc;
}

int keel_rma_allocate(struct keel_group *group, size_t size, struct keel_allocation **allocation,
                      struct keel_error *err)
{
    return allocate(group, size, false, allocation, err);
}

int keel_rma_free(struct keel_allocation *allocation, struct keel_error *err)
{
    if (!allocation)
        return KEEL_OK;
    struct keel_job *job = keel_allocation_context(allocation);
    return result(job, keel_allocation_destroy(allocation, err), err);
}

void *keel_rma_base(const struct keel_allocation *allocation, int rank)
{
    return allocation ? keel_allocation_base(allocation, rank) : NULL;
}

static int start(struct keel_job *job, const struct keel_rma_op *op, int *ticket, struct keel_error *err)
{
    int rc = prepare(job, err);
    return rc == KEEL_OK ? result(job, keel_rma_start(job->rma, op, ticket, err), err) : rc;
}

static struct keel_rma_op contiguous(enum keel_call_kind kind, int rank, const void *from, void *to,
                                     size_t size)
{
    return (struct keel_rma_op){.kind = kind, .rank = rank, .from = from, .to = to, .size = size};
}

static struct keel_rma_op strided(enum keel_call_kind kind, int rank, const void *from, void *to,
                                  const struct keel_shape *shape)
{
    return (struct keel_rma_op){
        .kind = kind, .rank = rank, .form = KEEL_RMA_STRIDED, .from = from, .to = to, .shape = shape};
}

static struct keel_rma_op listed(enum keel_call_kind kind, int rank, const struct keel_vector *vectors,
                                 size_t count)
{
    return (struct keel_rma_op){
        .kind = kind, .rank = rank, .form = KEEL_RMA_VECTORS, .vectors = vectors, .size = count};
}

static int accumulate(struct keel_job *job, struct keel_rma_op *op, enum keel_rma_type type,
                      const void *scale, int *ticket, struct keel_error *err)
{
    op->type = type;
    op->scale = scale;
    return start(job, op, ticket, err);
}

static int done_at_once(int *ticket)
{
    if (ticket)
        *ticket = 0;
    return KEEL_OK;
}

static int copy(struct keel_job *job, enum keel_call_kind kind, int rank, const void *from, void *to,
                size_t size, int *ticket, struct keel_error *err)
{
    if (job && keel_rma_copy_nearby(job->rma, kind == KEEL_CALL_GET, rank, from, to, size))
        return done_at_once(ticket);
    struct keel_rma_op op = contiguous(kind, rank, from, to, size);
    return start(job, &op, ticket, err);
}

int keel_put(struct keel_job *job, int rank, const void *from, void *to, size_t size, int *ticket,
             struct keel_error *err)
{
    return copy(job, KEEL_CALL_PUT, rank, from, to, size, ticket, err);
}

int keel_get(struct keel_job *job, int rank, const void *from, void *to, size_t size, int *ticket,
             struct keel_error *err)
{
    return copy(job, KEEL_CALL_GET, rank, from, to, size, ticket, err);
}

int keel_accumulate(struct keel_job *job, int rank, enum keel_rma_type type, const void *scale,
                    const void *from, void *to, size_t size, int *ticket, struct keel_error *err)
{
    if (job && keel_rma_add_nearby(job->rma, rank, type, scale, from, to, size))
        return done_at_once(ticket);
    struct keel_rma_op op = contiguous(KEEL_CALL_ACCUMULATE, rank, from, to, size);
    return accumulate(job, &op, type, scale, ticket, err);
}

int keel_put_strided(struct keel_job *job, int rank, const void *from, void *to,
                     const struct keel_shape *shape, int *ticket, struct keel_error *err)
{
    struct keel_rma_op op = strided(KEEL_CALL_PUT, rank, from, to, shape);
    return start(job, &op, ticket, err);
}

int keel_get_strided(struct keel_job *job, int rank, const void *from, void *to,
                     const struct keel_shape *shape, int *ticket, struct keel_error *err)
{
    struct keel_rma_op op = strided(KEEL_CALL_GET, rank, from, to, shape);
    return start(job, &op, ticket, err);
}

int keel_accumulate_strided(struct keel_job *job, int rank, enum keel_rma_type type, const void *scale,
                            const void *from, void *to, const struct keel_shape *shape, int *ticket,
                            struct keel_error *err)
{
    struct keel_rma_op op = strided(KEEL_CALL_ACCUMULATE, rank, from, to, shape);
    return accumulate(job, &op, type, scale, ticket, err);
}

int keel_put_vector(struct keel_job *job, int rank, const struct keel_vector *vectors, size_t count,
                    int *ticket, struct keel_error *err)
{
    struct keel_rma_op op = listed(KEEL_CALL_PUT, rank, vectors, count);
    return start(job, &op, ticket, err);
}

int keel_get_vector(struct keel_job *job, int rank, const struct keel_vector *vectors, size_t count,
                    int *ticket, struct keel_error *err)
{
    struct keel_rma_op op = listed(KEEL_CALL_GET, rank, vectors, count);
    return start(job, &op, ticket, err);
}

int keel_accumulate_vector(struct keel_job *job, int rank, enum keel_rma_type type, const void *scale,
                           const struct keel_vector *vectors, size_t count, int *ticket,
                           struct keel_error *err)
{
    struct keel_rma_op op = listed(KEEL_CALL_ACCUMULATE, rank, vectors, count);
    return accumulate(job, &op, type, scale, ticket, err);
}

int keel_rma_wait(struct keel_job *job, int ticket, int timeout_ms, struct keel_error *err)
{
    int64_t deadline = timeout_ms < 0 ? KEEL_NEVER : timeout_ms == 0 ? 0 : keel_now() + timeout_ms * KEEL_MS;
    int rc = prepare(job, err);
    return rc == KEEL_OK ? result(job, keel_rma_await(job->rma, ticket, deadline, err), err) : rc;
}

int keel_rma_fence(struct keel_job *job, int rank, struct keel_error *err)
{
    int rc = prepare(job, err);
    return rc == KEEL_OK ? result(job, keel_rma_complete(job->rma, rank, err), err) : rc;
}

int keel_rma_barrier(struct keel_group *group, struct keel_error *err)
{
    int rc = group ? keel_rma_fence(keel_group_owner(group), KEEL_ALL_RANKS, err) : KEEL_OK;
    return rc == KEEL_OK ? keel_barrier(group, NULL, err) : rc;
}

static int exchange(struct keel_job *job, enum keel_call_kind kind, int rank, enum keel_rma_type type,
                    void *address, int64_t value, int64_t *before, struct keel_error *err)
{
    int rc = prepare(job, err);
    if (rc == KEEL_OK)
        rc = result(job, keel_rma_exchange(job->rma, kind, rank, type, address, &value, err), err);
    if (rc == KEEL_OK && before)
        *before = value;
    return rc;
}

int keel_fetch_add(struct keel_job *job, int rank, enum keel_rma_type type, void *address, int64_t amount,
                   int64_t *before, struct keel_error *err)
{
    return exchange(job, KEEL_CALL_FETCH_ADD, rank, type, address, amount, before, err);
}

int keel_swap(struct keel_job *job, int rank, enum keel_rma_type type, void *address, int64_t value,
              int64_t *before, struct keel_error *err)
{
    return exchange(job, KEEL_CALL_SWAP, rank, type, address, value, before, err);
}

/* A struct keel_mutexes is an allocation under another name. */
int keel_mutexes_create(struct keel_group *group, size_t count, struct keel_mutexes **mutexes,
                        struct keel_error *err)
{
    struct keel_allocation *allocation = NULL;
    size_t size = KEEL_LESSER(count, SIZE_MAX / KEEL_MUTEX_SIZE) * KEEL_MUTEX_SIZE;
    int rc = allocate(group, size, true, mutexes ? &allocation : NULL, err);
    if (allocation)
        *mutexes = (struct keel_mutexes *)allocation;
    return rc;
}

int keel_mutexes_destroy(struct keel_mutexes *mutexes, struct keel_error *err)
{
    return keel_rma_free((struct keel_allocation *)mutexes, err);
}

static int use_mutex(__typeof__(keel_mutex_lock) *use, struct keel_mutexes *mutexes, int rank, size_t index,
                     struct keel_error *err)
{
    struct keel_allocation *allocation = (struct keel_allocation *)mutexes;
    if (!allocation)
        return keel_fail(err, KEEL_EINVAL, "cannot lock or unlock: the mutexes are NULL");
    return result(keel_allocation_context(allocation), use(allocation, rank, index, err), err);
}

int keel_lock(struct keel_mutexes *mutexes, int rank, size_t index, struct keel_error *err)
{
    return use_mutex(keel_mutex_lock, mutexes, rank, index, err);
}

int keel_unlock(struct keel_mutexes *mutexes, int rank, size_t index, struct keel_error *err)
{
    return use_mutex(keel_mutex_unlock, mutexes, rank, index, err);
}
