/* The public collectives, sends and receives. */
#include "base/clock.h"
#include "base/error.h"
#include "job/job.h"

int keel_job_result(struct keel_job *job, int rc, struct keel_error *err)
{
    if (rc == KEEL_EPEER && (job->loop.state == KEEL_LOOP_BEFORE || job->loop.state == KEEL_LOOP_AFTER)) {
        keel_job_tell(job, KEEL_MSG_LEFT, NULL);
        rc = keel_job_await_end(job, err);
    }
    if (rc == KEEL_EENDED)
        keel_callbacks_await_last(job);
    return rc;
}

static int start(struct keel_group *group, struct keel_op *op, struct keel_request **request,
                 struct keel_error *err)
{
    if (!group)
        return keel_fail(err, KEEL_EINVAL, "%s: the group is NULL", keel_call_name(op->kind));
    struct keel_job *job = keel_group_owner(group);
    struct keel_record *record = job->record;
    struct keel_error differs;
    int rc = keel_op_check(group, op, err);
    if (rc != KEEL_OK)
        return rc;
    if (record && (rc = keel_record_intercept(record, group, op, &differs)) == KEEL_DONE)
        return request ? keel_request_done(group, request, err) : KEEL_OK;
    if (rc == KEEL_ENOMEM)
        return keel_fail_nomem(err);
    if (rc != KEEL_OK) {
        keel_job_tell(job, KEEL_MSG_DIFFERS, differs.text);
        return keel_job_result(job, keel_job_await_end(job, err), err);
    }
    return keel_job_result(job, keel_op_start(group, op, request, err), err);
}

int keel_wait(struct keel_request *request, int timeout_ms, struct keel_error *err)
{
    if (!request)
        return keel_fail(err, KEEL_EINVAL, "keel_wait: the request is NULL");
    struct keel_job *job = keel_request_owner(request);
    int64_t deadline = timeout_ms < 0 ? KEEL_NEVER : timeout_ms == 0 ? 0 : keel_now() + timeout_ms * KEEL_MS;
    return keel_job_result(job, keel_request_wait(request, deadline, NULL, err), err);
}

/* These build an operation in its place: copies of it would be a fifth of a small collective's work. */
#define OP(KIND, ...)                                                                                        \
    &(struct keel_op)                                                                                        \
    {                                                                                                        \
        .kind = KEEL_CALL_##KIND, __VA_ARGS__                                                                \
    }
#define MOVING(KIND, ...) OP(KIND, .in = in, .out = out, .count = count, .type = type, __VA_ARGS__)
#define VARYING(KIND, ...) OP(KIND, .in = in, .out = out, .type = type, __VA_ARGS__)

int keel_barrier(struct keel_group *group, struct keel_request **request, struct keel_error *err)
{
    return start(group, OP(BARRIER, ), request, err);
}

int keel_broadcast(struct keel_group *group, void *data, size_t count, enum keel_type type, int root,
                   struct keel_request **request, struct keel_error *err)
{
    return start(group, OP(BROADCAST, .in = data, .out = data, .count = count, .type = type, .root = root),
                 request, err);
}

int keel_reduce(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                enum keel_reduction reduction, int root, struct keel_request **request,
                struct keel_error *err)
{
    return start(group, MOVING(REDUCE, .reduction = reduction, .root = root), request, err);
}

int keel_allreduce(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                   enum keel_reduction reduction, struct keel_request **request, struct keel_error *err)
{
    return start(group, MOVING(ALLREDUCE, .reduction = reduction), request, err);
}

int keel_allgather(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                   struct keel_request **request, struct keel_error *err)
{
    return start(group, MOVING(ALLGATHER, ), request, err);
}

int keel_reduce_scatter(struct keel_group *group, const void *in, void *out, size_t count,
                        enum keel_type type, enum keel_reduction reduction, struct keel_request **request,
                        struct keel_error *err)
{
    return start(group, MOVING(REDUCE_SCATTER, .reduction = reduction), request, err);
}

int keel_alltoall(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                  struct keel_request **request, struct keel_error *err)
{
    return start(group, MOVING(ALLTOALL, ), request, err);
}

int keel_gather(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                int root, struct keel_request **request, struct keel_error *err)
{
    return start(group, MOVING(GATHER, .root = root), request, err);
}

int keel_scatter(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                 int root, struct keel_request **request, struct keel_error *err)
{
    return start(group, MOVING(SCATTER, .root = root), request, err);
}

int keel_allgatherv(struct keel_group *group, const void *in, void *out, const size_t *counts,
                    enum keel_type type, struct keel_request **request, struct keel_error *err)
{
    return start(group, VARYING(ALLGATHERV, .in_counts = counts, .out_counts = counts), request, err);
}

int keel_reduce_scatterv(struct keel_group *group, const void *in, void *out, const size_t *counts,
                         enum keel_type type, enum keel_reduction reduction, struct keel_request **request,
                         struct keel_error *err)
{
    return start(group,
                 VARYING(REDUCE_SCATTERV, .in_counts = counts, .out_counts = counts, .reduction = reduction),
                 request, err);
}

int keel_alltoallv(struct keel_group *group, const void *in, const size_t *in_counts, void *out,
                   const size_t *out_counts, enum keel_type type, struct keel_request **request,
                   struct keel_error *err)
{
    return start(group, VARYING(ALLTOALLV, .in_counts = in_counts, .out_counts = out_counts), request, err);
}

int keel_send(struct keel_group *group, const void *data, size_t count, enum keel_type type, int peer,
              int tag, struct keel_request **request, struct keel_error *err)
{
    return start(group, OP(SEND, .in = data, .count = count, .type = type, .root = tag, .peer = peer),
                 request, err);
}

int keel_recv(struct keel_group *group, void *data, size_t count, enum keel_type type, int peer, int tag,
              struct keel_request **request, struct keel_error *err)
{
    return start(group, OP(RECV, .out = data, .count = count, .type = type, .root = tag, .peer = peer),
                 request, err);
}
