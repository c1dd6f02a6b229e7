/* Beginning and ending. A process is one rank of one job for all its life, so it joins at the first beginning
 * and leaves when it exits. */
#include "comex/internal.h"

#include <unistd.h>

enum { BAD_SETTING = 2 };

static pid_t joined_pid;
static bool started_mpi;

/* A rank that exits in the middle of its work leaves it to the agent to tell the others. A program that is
 * linked with MPI but knows nothing of it cannot be expected to end it. */
static void leave(int status, void *unused)
{
    (void)unused;
    if (status != 0 || comex_initialized() || joined_pid != getpid())
        return;
    if (started_mpi && !keel_comex_is_broken())
        keel_mpi_end();
    keel_leave(keel_comex.job);
    keel_comex.job = NULL;
}

static int begin(const char *caller, keel_mpi_handle comm)
{
    if (comex_initialized())
        return COMEX_SUCCESS;
    if (!keel_comex.job) {
        int rc = keel_join(&keel_comex.job, &keel_comex.err);
        if (rc != KEEL_OK) {
            keel_comex.failed_start = rc == KEEL_EINVAL ? BAD_SETTING : EXIT_FAILURE;
            return keel_comex_report(caller, rc);
        }
        joined_pid = getpid();
        on_exit(leave, NULL);
    }
    int result = keel_comex_open_world(caller, comm);
    keel_comex.failed_start = result == COMEX_SUCCESS ? 0 : EXIT_FAILURE;
    return result;
}

int comex_init(void)
{
    return begin(__func__, 0);
}

int comex_init_args(int *argc, char ***argv)
{
    started_mpi |= keel_mpi_start(argc, argv);
    return begin(__func__, 0);
}

int comex_init_comm(keel_mpi_handle comm)
{
    if (!keel_mpi_is_running())
        return keel_comex_refuse(__func__, "MPI is not initialised, or is neither Open MPI nor MPICH");
    if (!(comm = keel_mpi_take(comm)))
        return keel_comex_refuse(__func__, "the communicator is MPI_COMM_NULL");
    return begin(__func__, comm);
}

int comex_finalize(void)
{
    if (!comex_initialized())
        return COMEX_SUCCESS;
    if (keel_comex_is_broken() || keel_comex_meet(__func__, keel_comex.groups[COMEX_GROUP_WORLD]) ||
        keel_comex_drop_mutexes(__func__) || keel_comex_free_all(__func__))
        return COMEX_FAILURE;
    keel_comex_close_groups();
    return COMEX_SUCCESS;
}
