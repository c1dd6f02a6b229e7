/* Waiting for all members of a group. */
#include "comex/internal.h"

#include <stdio.h>

#include "base/clock.h"

/* Programs take this barrier for MPI's, in which their messages keep moving: a member may need one of them
 * before it can come. */
static int meet_beside_mpi(const struct keel_comex_group *group, keel_mpi_handle comm, const char *hint)
{
    int64_t time_to_hint = keel_now() + 10 * KEEL_SECOND;
    struct keel_request *request;
    int rc = keel_rma_fence(keel_comex.job, KEEL_ALL_RANKS, &keel_comex.err);
    if (rc != KEEL_OK || (rc = keel_barrier(group->keel, &request, &keel_comex.err)) != KEEL_OK)
        return rc;
    while ((rc = keel_wait(request, 1, &keel_comex.err)) == KEEL_PENDING) {
        keel_mpi_advance(comm);
        if (hint && keel_now() > time_to_hint) {
            fprintf(stderr, "keel: warning: %s\n", hint);
            hint = NULL;
        }
    }
    return rc;
}

int keel_comex_meet(const char *caller, const struct keel_comex_group *group)
{
    keel_mpi_handle comm = keel_comex.groups[COMEX_GROUP_WORLD]->comm;
    keel_comex.may_be_busy = false;
    return keel_comex_result(caller, comm && keel_mpi_is_running()
                                         ? meet_beside_mpi(group, comm, NULL)
                                         : keel_rma_barrier(group->keel, &keel_comex.err));
}

/* Nodes reach each other only once all ranks have joined, and one that is busy in MPI does not look absent.
 */
int keel_comex_meet_first(const char *caller, const struct keel_comex_group *world)
{
    static const char hint[] =
        "comex_init_comm is still waiting; on several nodes, every rank of the job must call "
        "it, if only with MPI_COMM_SELF";
    bool explains =
        world->comm && world->size < keel_size(keel_world(keel_comex.job)) && keel_rank(world->keel) == 0;
    return explains ? keel_comex_result(caller, meet_beside_mpi(world, world->comm, hint))
                    : keel_comex_meet(caller, world);
}
