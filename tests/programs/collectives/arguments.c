/* A bad argument gives KEEL_EINVAL and some text, sets no output, and leaves the group usable. */
#include "trial.h"

#define REFUSED(call) expect_refusal(trial, call, #call)

static void expect_refusal(struct trial *trial, int rc, const char *call)
{
    if (rc != KEEL_EINVAL || trial->err.code != KEEL_EINVAL || !trial->err.text[0])
        fail(trial, "%s returned %d with code %d and text \"%s\"", call, rc, trial->err.code,
             trial->err.text);
    trial->err = (struct keel_error){0};
}

static void bad_types(struct trial *trial, struct keel_group *world, struct keel_request **request)
{
    struct keel_error *err = &trial->err;
    float in[MOST_RANKS] = {0}, out[MOST_RANKS];
    REFUSED(keel_broadcast(world, out, 1, (enum keel_type)TYPES, 0, request, err));
    REFUSED(keel_allgather(world, in, out, 1, (enum keel_type) - 1, request, err));
    REFUSED(keel_send(world, in, 1, (enum keel_type)TYPES, 0, 0, request, err));
    REFUSED(keel_allreduce(world, in, out, 1, KEEL_INT32, (enum keel_reduction)REDUCTIONS, request, err));
    REFUSED(keel_allreduce(world, in, out, 1, KEEL_FLOAT32, KEEL_XOR, request, err));
    REFUSED(keel_reduce(world, in, out, 1, KEEL_BOOL, KEEL_AVERAGE, 0, request, err));
    REFUSED(keel_reduce_scatter(world, in, out, 1, KEEL_FLOAT16, KEEL_AND, request, err));
}

static void bad_rank(struct trial *trial, struct keel_group *world, int rank, struct keel_request **request)
{
    struct keel_error *err = &trial->err;
    float in[MOST_RANKS] = {0}, out[MOST_RANKS];
    REFUSED(keel_broadcast(world, out, 1, KEEL_FLOAT32, rank, request, err));
    REFUSED(keel_reduce(world, in, out, 1, KEEL_FLOAT32, KEEL_SUM, rank, request, err));
    REFUSED(keel_gather(world, in, out, 1, KEEL_FLOAT32, rank, request, err));
    REFUSED(keel_scatter(world, in, out, 1, KEEL_FLOAT32, rank, request, err));
    REFUSED(keel_send(world, in, 1, KEEL_FLOAT32, rank, 0, request, err));
    REFUSED(keel_recv(world, out, 1, KEEL_FLOAT32, rank, 0, request, err));
}

static void missing_buffers(struct trial *trial, struct keel_group *world, struct keel_request **request)
{
    struct keel_error *err = &trial->err;
    float data[MOST_RANKS] = {0};
    size_t none[MOST_RANKS] = {0};
    int me = keel_rank(world);
    REFUSED(keel_broadcast(world, NULL, 1, KEEL_FLOAT32, 0, request, err));
    REFUSED(keel_allreduce(world, NULL, data, 1, KEEL_FLOAT32, KEEL_SUM, request, err));
    REFUSED(keel_allreduce(world, data, NULL, 1, KEEL_FLOAT32, KEEL_SUM, request, err));
    REFUSED(keel_gather(world, data, NULL, 1, KEEL_FLOAT32, me, request, err));
    REFUSED(keel_scatter(world, NULL, data, 1, KEEL_FLOAT32, me, request, err));
    REFUSED(keel_recv(world, NULL, 1, KEEL_FLOAT32, me, 0, request, err));
    REFUSED(keel_allgatherv(world, data, data, NULL, KEEL_FLOAT32, request, err));
    REFUSED(keel_reduce_scatterv(world, data, data, NULL, KEEL_FLOAT32, KEEL_SUM, request, err));
    REFUSED(keel_alltoallv(world, data, none, data + 1, NULL, KEEL_FLOAT32, request, err));
}

/* Each of these sizes in bytes would wrap round to 0. */
static void overflowing_counts(struct trial *trial, struct keel_group *world, struct keel_request **request)
{
    struct keel_error *err = &trial->err;
    float in[1] = {0}, out[1];
    size_t half = SIZE_MAX / 2 + 1, halves[MOST_RANKS] = {half, half};
    REFUSED(keel_allreduce(world, in, out, half, KEEL_FLOAT32, KEEL_SUM, request, err));
    REFUSED(keel_send(world, in, half, KEEL_FLOAT32, 0, 0, request, err));
    if (keel_size(world) > 1) {
        REFUSED(keel_allgather(world, in, out, half, KEEL_UINT8, request, err));
        REFUSED(keel_allgatherv(world, in, out, halves, KEEL_UINT8, request, err));
    }
}

static void bad_groups(struct trial *trial, int me, int size)
{
    struct keel_error *err = &trial->err;
    struct keel_group *group = NULL;
    int twice[] = {me, me}, too_low[] = {me, -1}, too_high[] = {me, size}, without_me[] = {me == 0};
    REFUSED(keel_group_create(trial->job, NULL, 1, &group, err));
    REFUSED(keel_group_create(trial->job, twice, 0, &group, err));
    REFUSED(keel_group_create(trial->job, twice, 2, &group, err));
    REFUSED(keel_group_create(trial->job, too_low, 2, &group, err));
    REFUSED(keel_group_create(trial->job, too_high, 2, &group, err));
    REFUSED(keel_group_create(trial->job, without_me, 1, &group, err));
    if (group)
        fail(trial, "a refused call set the group");
}

static void bad_operations(struct trial *trial, struct keel_group *world, struct keel_request **request)
{
    bad_types(trial, world, request);
    bad_rank(trial, world, -1, request);
    bad_rank(trial, world, keel_size(world), request);
    missing_buffers(trial, world, request);
    overflowing_counts(trial, world, request);
    if (keel_broadcast(world, NULL, 1, KEEL_INT8, 0, request, NULL) != KEEL_EINVAL)
        fail(trial, "a bad call with no place for the error was not refused");
    if (request && *request)
        fail(trial, "a refused call set the request");
}

void check_bad_arguments(struct trial *trial)
{
    struct keel_group *world = keel_world(trial->job);
    struct keel_request *request = NULL;
    bad_groups(trial, keel_rank(world), keel_size(world));
    bad_operations(trial, world, NULL);
    /* On one rank alone, which falls out of step with the others if a refused call counts. */
    if (keel_rank(world) == 0)
        bad_operations(trial, world, &request);
    check_each_collective(trial);
    expect_ok(trial, keel_barrier(world, NULL, &trial->err), "a barrier after refused calls");
}
