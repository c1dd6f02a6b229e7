#include "stage.h"

#include <stdio.h>
#include <stdlib.h>

struct keel_job *job;
struct keel_group *world;
struct keel_error err;
int rank, size, last;

int check(int rc)
{
    if (rc >= 0)
        return rc;
    printf("rank %d got error %d: %s\n", rank, rc, err.text);
    exit(1);
}

void expect(bool condition, const char *what)
{
    if (!condition) {
        printf("rank %d: not so: %s\n", rank, what);
        exit(1);
    }
}

bool next_step(uint64_t steps)
{
    uint64_t step;
    return check(keel_next_step(job, 0, steps, &step, &err)) == KEEL_OK;
}

struct keel_group *twin_of_world(void)
{
    struct keel_group *group;
    int all[MOST_RANKS];
    for (int i = 0; i < size; i++)
        all[i] = i;
    check(keel_group_create(job, all, size, &group, &err));
    return group;
}
