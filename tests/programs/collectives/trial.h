/* One numbered case of the property test, as one thread of one rank sees it. */
#pragma once

#include <keel/keel.h>

#include "../../reference.h"

enum { MOST_RANKS = 32, SLOT_BYTES = 128 << 10 };

struct trial {
    struct keel_job *job;
    char name[96];
    struct random shared; /* the same on every rank, so all must draw from it alike, members or not */
    struct random own;
    struct keel_error err;
};

/* A group as all ranks know it. Outside the group, `group` is NULL and `rank` is -1. */
struct team {
    struct keel_group *group;
    int rank, size;
    int world_ranks[MOST_RANKS];
};

/* Print the trial's name and the message, and end the process. */
_Noreturn void fail(const struct trial *trial, const char *format, ...) __attribute__((format(printf, 2, 3)));
void expect_ok(const struct trial *trial, int rc, const char *what);
void *allocate(size_t size);
void shuffle(int *order, int count, struct random *random); /* sets order to a permutation of 0..count-1 */

static inline bool one_in(size_t chances, struct random *random)
{
    return random_below(random, chances) == 0;
}

struct team team_random(struct trial *trial); /* the world, or a new group in any order of ranks */
struct team team_twin(struct trial *trial, const struct team *team);
void team_destroy(struct trial *trial, struct team *team);

void check_each_collective(struct trial *trial);
void check_overlapping_groups(struct trial *trial);
void check_twin_groups(struct trial *trial);
void check_two_threads(struct trial *trial);
void check_barrier_holds(struct trial *trial);
void check_cutting(struct trial *trial);
void check_ring(struct trial *trial);
void check_tags(struct trial *trial);
void check_bad_arguments(struct trial *trial);
void check_huge_count(struct trial *trial);
