/* Finding the job that torchrun, srun, mpirun or variables set by hand have put this process in. */
#pragma once

#include <sys/types.h>

#include <keel/keel.h>

struct keel_placement {
    int rank, world;
    int local_rank, local_size;
    int node, nodes;
    pid_t launcher;  /* or 0 */
    pid_t restarter; /* who could start this rank again: this very process if nobody can, 0 if anybody may */
    bool counts_restarts; /* the launcher has a limit of its own */
    bool in_slurm;        /* the settings find the address, the port and the name of the job in the step */
    char master[256];     /* node 0's host, or "" for what the settings say */
    int port;             /* likewise, or 0 */
    char run[256];        /* the job's name on all nodes, or "" */
    char identity[768];   /* alike for this node's ranks, also for those started again, and for no others */
};

/* Whether anything but `keel run` has made this process part of a job that needs an agent. */
bool keel_launcher_is_present(void);

int keel_launcher_place(struct keel_placement *placement, struct keel_error *err);

/* pmix.c. Fill in `node`, `nodes` and `master` from the launcher's PMIx server. KEEL_EMISMATCH if some node's
 * ranks are not consecutive. */
int keel_pmix_place(struct keel_placement *placement, struct keel_error *err);
