#include "batch.h"

#include <sched.h>

struct counts {
    size_t in[MOST_RANKS], out[MOST_RANKS];
};

static int call(const struct plan *plan, const struct buffers *buffers, const struct counts *counts,
                struct keel_request **request, struct keel_error *err)
{
    struct keel_group *group = plan->team->group;
    const void *in = buffers->in;
    void *out = buffers->out;
    size_t count = plan->count;
    enum keel_type type = plan->type;
    switch (plan->kind) {
    case BARRIER:
        return keel_barrier(group, request, err);
    case BROADCAST:
        return keel_broadcast(group, out, count, type, plan->root, request, err);
    case REDUCE:
        return keel_reduce(group, in, out, count, type, plan->reduction, plan->root, request, err);
    case ALLREDUCE:
        return keel_allreduce(group, in, out, count, type, plan->reduction, request, err);
    case ALLGATHER:
        return keel_allgather(group, in, out, count, type, request, err);
    case ALLGATHERV:
        return keel_allgatherv(group, in, out, counts->out, type, request, err);
    case REDUCE_SCATTER:
        return keel_reduce_scatter(group, in, out, count, type, plan->reduction, request, err);
    case REDUCE_SCATTERV:
        return keel_reduce_scatterv(group, in, out, counts->in, type, plan->reduction, request, err);
    case ALLTOALL:
        return keel_alltoall(group, in, out, count, type, request, err);
    case ALLTOALLV:
        return keel_alltoallv(group, in, counts->in, out, counts->out, type, request, err);
    case GATHER:
        return keel_gather(group, in, out, count, type, plan->root, request, err);
    case SCATTER:
        return keel_scatter(group, in, out, count, type, plan->root, request, err);
    case SEND:
        return keel_send(group, in, count, type, plan->receiver, plan->tag, request, err);
    default:
        return keel_recv(group, out, count, type, plan->root, plan->tag, request, err);
    }
}

static bool takes_part(const struct plan *plan)
{
    if (plan->kind == SEND || plan->kind == RECV)
        return plan->team->rank == (plan->kind == SEND ? plan->root : plan->receiver);
    return plan->team->rank >= 0;
}

void batch_start(struct batch *batch, const struct plan *plan, enum manner manner)
{
    struct trial *trial = batch->trial;
    if (!takes_part(plan))
        return;
    if (batch->outstanding == MOST_OUTSTANDING)
        fail(trial, "the test has more than %d operations outstanding", MOST_OUTSTANDING);
    struct operation operation = {.buffers = buffers_create(plan, &trial->own)};
    plan_describe(plan, operation.what, sizeof operation.what);
    struct counts counts = {0};
    for (int peer = 0; peer < plan->team->size; peer++) {
        counts.in[peer] = plan_part(plan, plan->team->rank, peer);
        counts.out[peer] = plan_part(plan, peer, plan->team->rank);
    }

    bool blocking = manner == EITHER ? one_in(3, &trial->own) : manner == BLOCKING;
    expect_ok(trial,
              call(plan, &operation.buffers, &counts, blocking ? NULL : &operation.request, &trial->err),
              operation.what);
    explicit_bzero(&counts, sizeof counts); /* Keel must have copied them. */
    if (blocking)
        buffers_verify_and_destroy(&operation.buffers, trial, operation.what);
    else
        batch->operations[batch->outstanding++] = operation;
}

void batch_finish(struct batch *batch)
{
    struct trial *trial = batch->trial;
    int timeout_ms = (int)random_below(&trial->own, 3) - 1;
    while (batch->outstanding > 0) {
        struct operation *operation = &batch->operations[random_below(&trial->own, batch->outstanding)];
        int rc = keel_wait(operation->request, timeout_ms, &trial->err);
        if (rc == KEEL_PENDING && timeout_ms >= 0) {
            sched_yield();
            continue;
        }
        expect_ok(trial, rc, operation->what);
        buffers_verify_and_destroy(&operation->buffers, trial, operation->what);
        *operation = batch->operations[--batch->outstanding];
    }
}
