/* The public collectives, sends and receives. */
#include "base/clock.h"
#include "base/error.h"
#include "job/job.h"

static int start(struct keel_group *group, struct keel_op op, struct keel_request **request,
                 struct keel_error *err)
{
    if (!group)
        return keel_fail(err, KEEL_EINVAL, "%s: the group is NULL", keel_call_name(op.kind));
    struct keel_job *job = keel_group_owner(group);
    struct keel_record *record = job->record;
    struct keel_error differs;
    int rc = keel_op_check(group, &op, err);
    if (rc != KEEL_OK)
        return rc;
    if (record && (rc = keel_record_intercept(record, group, &op, &differs)) == KEEL_DONE)
        return request ? keel_request_done(group, request, err) : KEEL_OK;
    if (rc != KEEL_OK) {
        keel_job_tell(job, KEEL_MSG_DIFFERS, differs.text);
        return keel_job_await_end(job, err);
    }
    return keel_job_result(job, keel_op_start(group, &op, request, err), err);
}

int keel_wait(struct keel_request *request, int timeout_ms, struct keel_error *err)
{
    if (!request)
        return keel_fail(err, KEEL_EINVAL, "keel_wait: the request is NULL");
    struct keel_job *job = keel_request_owner(request);
    int64_t deadline = timeout_ms < 0 ? KEEL_NEVER : timeout_ms == 0 ? 0 : keel_now() + timeout_ms * KEEL_MS;
    return keel_job_result(job, keel_request_wait(request, deadline, NULL, err), err);
}

static struct keel_op moving(enum keel_call_kind kind, const void *in, void *out, size_t count,
                             enum keel_type type, int root)
{
    return (struct keel_op){.kind = kind, .in = in, .out = out, .count = count, .type = type, .root = root};
}

static struct keel_op reducing(struct keel_op op, enum keel_reduction reduction)
{
    op.reduction = reduction;
    return op;
}

static struct keel_op varying(enum keel_call_kind kind, const void *in, const size_t *in_counts, void *out,
                              const size_t *out_counts, enum keel_type type)
{
    return (struct keel_op){
        .kind = kind, .in = in, .in_counts = in_counts, .out = out, .out_counts = out_counts, .type = type};
}

int keel_barrier(struct keel_group *group, struct keel_request **request, struct keel_error *err)
{
    return start(group, (struct keel_op){.kind = KEEL_CALL_BARRIER}, request, err);
}

int keel_broadcast(struct keel_group *group, void *data, size_t count, enum keel_type type, int root,
                   struct keel_request **request, struct keel_error *err)
{
    return start(group, moving(KEEL_CALL_BROADCAST, data, data, count, type, root), request, err);
}

int keel_reduce(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                enum keel_reduction reduction, int root, struct keel_request **request,
                struct keel_error *err)
{
    return start(group, reducing(moving(KEEL_CALL_REDUCE, in, out, count, type, root), reduction), request,
                 err);
}

int keel_allreduce(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                   enum keel_reduction reduction, struct keel_request **request, struct keel_error *err)
{
    return start(group, reducing(moving(KEEL_CALL_ALLREDUCE, in, out, count, type, 0), reduction), request,
                 err);
}

int keel_allgather(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                   struct keel_request **request, struct keel_error *err)
{
    return start(group, moving(KEEL_CALL_ALLGATHER, in, out, count, type, 0), request, err);
}

int keel_reduce_scatter(struct keel_group *group, const void *in, void *out, size_t count,
                        enum keel_type type, enum keel_reduction reduction, struct keel_request **request,
                        struct keel_error *err)
{
    struct keel_op op = moving(KEEL_CALL_REDUCE_SCATTER, in, out, count, type, 0);
    return start(group, reducing(op, reduction), request, err);
}

int keel_alltoall(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                  struct keel_request **request, struct keel_error *err)
{
    return start(group, moving(KEEL_CALL_ALLTOALL, in, out, count, type, 0), request, err);
}

int keel_gather(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                int root, struct keel_request **request, struct keel_error *err)
{
    return start(group, moving(KEEL_CALL_GATHER, in, out, count, type, root), request, err);
}

int keel_scatter(struct keel_group *group, const void *in, void *out, size_t count, enum keel_type type,
                 int root, struct keel_request **request, struct keel_error *err)
{
    return start(group, moving(KEEL_CALL_SCATTER, in, out, count, type, root), request, err);
}

int keel_allgatherv(struct keel_group *group, const void *in, void *out, const size_t *counts,
                    enum keel_type type, struct keel_request **request, struct keel_error *err)
{
    return start(group, varying(KEEL_CALL_ALLGATHERV, in, counts, out, counts, type), request, err);
}

int keel_reduce_scatterv(struct keel_group *group, const void *in, void *out, const size_t *counts,
                         enum keel_type type, enum keel_reduction reduction, struct keel_request **request,
                         struct keel_error *err)
{
    struct keel_op op = varying(KEEL_CALL_REDUCE_SCATTERV, in, counts, out, counts, type);
    return start(group, reducing(op, reduction), request, err);
}

int keel_alltoallv(struct keel_group *group, const void *in, const size_t *in_counts, void *out,
                   const size_t *out_counts, enum keel_type type, struct keel_request **request,
                   struct keel_error *err)
{
    return start(group, varying(KEEL_CALL_ALLTOALLV, in, in_counts, out, out_counts, type), request, err);
}

int keel_send(struct keel_group *group, const void *data, size_t count, enum keel_type type, int peer,
              int tag, struct keel_request **request, struct keel_error *err)
{
    struct keel_op op = moving(KEEL_CALL_SEND, data, NULL, count, type, tag);
    op.peer = peer;
    return start(group, op, request, err);
}

int keel_recv(struct keel_group *group, void *data, size_t count, enum keel_type type, int peer, int tag,
              struct keel_request **request, struct keel_error *err)
{
    struct keel_op op = moving(KEEL_CALL_RECV, NULL, data, count, type, tag);
    op.peer = peer;
    return start(group, op, request, err);
}
