/* Waits, fences and barriers. A handle is Keel's ticket, and Keel completes at the target, so a fence is no
 * more than a wait. */
#include "comex/internal.h"

/* Programs wait for handles that they have only cleared, or set to -1. */
static int await(const char *caller, const comex_request_t *handle, int timeout_ms, int *pending)
{
    if (!keel_comex_find_group(caller, COMEX_GROUP_WORLD))
        return COMEX_FAILURE;
    if (!handle || !pending)
        return keel_comex_refuse(caller, "an argument is NULL");
    int rc = *handle > 0 ? keel_rma_wait(keel_comex.job, *handle, timeout_ms, &keel_comex.err) : KEEL_OK;
    *pending = rc == KEEL_PENDING;
    return *pending ? COMEX_SUCCESS : keel_comex_result(caller, rc);
}

int comex_wait(comex_request_t *nb_handle)
{
    return await(__func__, nb_handle, -1, &(int){0});
}

int comex_test(comex_request_t *nb_handle, int *status)
{
    return await(__func__, nb_handle, 0, status);
}

int keel_comex_fence(const char *caller, int rank)
{
    keel_comex.may_be_busy &= rank != KEEL_ALL_RANKS;
    return keel_comex_result(caller, keel_rma_fence(keel_comex.job, rank, &keel_comex.err));
}

static int fence_one(const char *caller, int proc, comex_group_t group)
{
    int rank = keel_comex_find_rank(caller, proc, group);
    return rank < 0 ? COMEX_FAILURE : keel_comex_fence(caller, rank);
}

static int fence_all(const char *caller, comex_group_t group)
{
    return keel_comex_find_group(caller, group) ? keel_comex_fence(caller, KEEL_ALL_RANKS) : COMEX_FAILURE;
}

int comex_wait_proc(int proc, comex_group_t group)
{
    return fence_one(__func__, proc, group);
}

int comex_fence_proc(int proc, comex_group_t group)
{
    return fence_one(__func__, proc, group);
}

int comex_wait_all(comex_group_t group)
{
    return fence_all(__func__, group);
}

int comex_fence_all(comex_group_t group)
{
    return fence_all(__func__, group);
}

int comex_barrier(comex_group_t group)
{
    const struct keel_comex_group *found = keel_comex_find_own_group(__func__, group);
    return found ? keel_comex_meet(__func__, found) : COMEX_FAILURE;
}
