/* The program of the checkpoint of version 1, on three ranks. It prints the state that it begins with. */
#include <inttypes.h>
#include <keel/keel.h>
#include <stdio.h>

static unsigned char weights[200], stage[100], seed[1];

static void print(int rank, const char *name, const unsigned char *data, size_t size)
{
    printf("rank %d %s ", rank, name);
    for (size_t i = 0; i < size; i++)
        printf("%02x", data[i]);
    putchar('\n');
}

int main(void)
{
    struct keel_job *job;
    struct keel_error err;
    uint64_t step;
    if (keel_join(&job, &err) != KEEL_OK)
        return 1;
    int rank = keel_rank(keel_world(job)), holders[] = {rank < 2 ? 0 : 2, 1};
    keel_protect(job, "weights", weights, sizeof weights, KEEL_REPLICATED, &err);
    keel_protect(job, "seed", seed, sizeof seed, KEEL_OWN, &err);
    keel_protect_among(job, "stage", stage, sizeof stage, holders, rank < 2 ? 2 : 1, &err);
    int rc;
    while ((rc = keel_next_step(job, 0, KEEL_FOREVER, &step, &err)) == KEEL_OK) {
        printf("rank %d step %" PRIu64 "\n", rank, step);
        print(rank, "weights", weights, sizeof weights);
        print(rank, "stage", stage, sizeof stage);
        print(rank, "seed", seed, sizeof seed);
        keel_stop(job);
    }
    keel_leave(job);
    return rc != KEEL_DONE;
}
