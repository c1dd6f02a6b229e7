/* Uses MPI and Keel in one program, which starts MPI "before" or "after" it joins. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include <keel/keel.h>

int main(int argc, char **argv)
{
    struct keel_job *job;
    struct keel_error err;
    bool before = argc > 1 && strcmp(argv[1], "before") == 0;
    if (before)
        MPI_Init(NULL, NULL);
    if (keel_join(&job, &err) != KEEL_OK) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    if (!before)
        MPI_Init(NULL, NULL);
    int rank, by_mpi = 0, by_keel = 0, own = keel_rank(keel_world(job));
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &by_mpi, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (keel_allreduce(keel_world(job), &own, &by_keel, 1, KEEL_INT32, KEEL_SUM, NULL, &err) != KEEL_OK)
        fprintf(stderr, "%s\n", err.text);
    printf("rank %d is %d, sums %d %d\n", rank, own, by_mpi, by_keel);
    keel_leave(job);
    return MPI_Finalize();
}
