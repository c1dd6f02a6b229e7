/* ComEx over Keel's public interface. ComEx has no object to pass around, so its state is the process's.
 * A `caller` is the name of the function that the program has called, for messages. */
#pragma once

#include <keel/rma.h>

#define COMEX_NO_MPI
#pragma GCC visibility push(default)
#include <comex.h>
#pragma GCC visibility pop

#include "comex/mpi_bridge.h"

/* MPI_UNDEFINED, in Open MPI and in MPICH. */
enum { KEEL_COMEX_NO_RANK = -32766 };

struct keel_comex_group {
    struct keel_group *keel; /* NULL unless the process is a member */
    keel_mpi_handle comm;    /* or 0 */
    int64_t allocations;     /* how many it has made */
    int holders;             /* its handle and its allocations */
    int size;
    int ranks[]; /* in Keel's job */
};

struct keel_comex {
    struct keel_job *job;             /* from the first comex_init until the process exits */
    struct keel_comex_group **groups; /* by handle; NULL for one that is free */
    int group_count;                  /* 0 unless ComEx is initialised */
    int failed_start;                 /* the exit status, if the last beginning has failed */
    bool may_be_busy;                 /* with non-blocking operations */
    struct keel_error err;
};

extern __attribute__((visibility("hidden"))) struct keel_comex keel_comex;

/* errors.c. Both print, and give COMEX_FAILURE. */
__attribute__((cold, format(printf, 2, 3))) int keel_comex_refuse(const char *caller, const char *format,
                                                                  ...);
__attribute__((cold)) int keel_comex_report(const char *caller, int rc);

/* Whether a fault has been reported. */
bool keel_comex_is_broken(void);

/* Turns the result of a Keel call that was given keel_comex.err into ComEx's. */
static inline int keel_comex_result(const char *caller, int rc)
{
    return rc == KEEL_OK ? COMEX_SUCCESS : keel_comex_report(caller, rc);
}

/* groups.c. Those that find something print why they cannot, and then give NULL or a negative rank. */
struct keel_comex_group *keel_comex_find_group(const char *caller, comex_group_t handle);
struct keel_comex_group *keel_comex_find_own_group(const char *caller, comex_group_t handle);

/* Gives the rank in Keel's job. */
int keel_comex_find_rank(const char *caller, int proc, comex_group_t handle);

/* Makes COMEX_GROUP_WORLD: of the ranks of comm, or with 0 of the whole job. */
int keel_comex_open_world(const char *caller, keel_mpi_handle comm);
void keel_comex_release_group(struct keel_comex_group *group);
void keel_comex_close_groups(void);

/* completion.c. The rank is one of Keel's job, or KEEL_ALL_RANKS. */
int keel_comex_fence(const char *caller, int rank);

/* Comes before a blocking operation. Upstream keeps the order of operations on one target, and programs
 * count on it. */
static inline int keel_comex_keep_order(const char *caller, int rank)
{
    return keel_comex.may_be_busy ? keel_comex_fence(caller, rank) : COMEX_SUCCESS;
}

/* meeting.c. Both complete the caller's operations, and wait for all members. */
int keel_comex_meet(const char *caller, const struct keel_comex_group *group);
int keel_comex_meet_first(const char *caller, const struct keel_comex_group *world);

/* memory.c and atomics.c. All ranks call these together. */
int keel_comex_free_all(const char *caller);
int keel_comex_drop_mutexes(const char *caller);

/* comex.h declares these only beside mpi.h. */
KEEL_API int comex_init_comm(keel_mpi_handle comm);
KEEL_API int comex_group_comm(comex_group_t group, void *comm);
