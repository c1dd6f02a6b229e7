/* MPI's default error handler aborts the job, so no call's result needs a check. */
#include "peer.h"

#include <mpi.h>

void peer_join(int *rank, int *ranks)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

void peer_leave(void)
{
    MPI_Finalize();
}

bool peer_next_step(uint64_t steps, uint64_t *step)
{
    static uint64_t next;
    *step = next++;
    return *step < steps;
}

void peer_barrier(void)
{
    MPI_Barrier(MPI_COMM_WORLD);
}

void peer_sum(const float *in, float *out, size_t count)
{
    MPI_Allreduce(in == out ? MPI_IN_PLACE : in, out, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
