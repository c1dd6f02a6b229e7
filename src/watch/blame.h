/* Who holds up a job, given what every rank was doing. Pure: no clock, no allocation, no state. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum keel_doing {
    KEEL_DOING_UNSEEN,    /* nothing at all is known of it */
    KEEL_DOING_SILENT,    /* it ran, and reported no wait; it may have been cut short while it waited */
    KEEL_DOING_ELSEWHERE, /* it is known to have failed, or not to have entered what the others wait in */
    KEEL_DOING_WAITING,
    KEEL_DOING_APART, /* it belongs to no group in which anybody waits */
};

/* Apart from `doing`, zero means "not known". */
struct keel_activity {
    enum keel_doing doing;
    uint64_t group;     /* only members of one group are compared */
    uint64_t sequence;  /* the collective's number in its group, counted from 1 */
    uint64_t operation; /* hashes: equal for equal collectives */
    uint64_t arguments;
    int64_t since; /* when the wait began, on a clock that all share */
};

struct keel_wait_edge {
    int32_t from, to; /* indices of activities: `from` waits for `to` */
};

struct keel_wait_graph {
    const struct keel_activity *activities;
    size_t count;
    const struct keel_wait_edge *edges;
    size_t edge_count;
    int64_t timeout; /* in the unit of `since`, or 0 */
};

enum keel_blame {
    KEEL_BLAME_NOBODY,    /* nothing sets any rank apart */
    KEEL_BLAME_ABSENT,    /* the culprits never joined the wait */
    KEEL_BLAME_BEHIND,    /* they wait in an earlier collective than the rest */
    KEEL_BLAME_OPERATION, /* they called another collective; with no majority, nobody is marked */
    KEEL_BLAME_ARGUMENTS, /* likewise, the same collective with other sizes or types */
    KEEL_BLAME_CHAIN_END, /* others wait for them, and they wait for no rank */
    KEEL_BLAME_LATE,      /* they came after the first had given up */
    KEEL_BLAME_CYCLE,     /* they wait for each other */
};

/* The bytes of scratch memory, aligned as by malloc, that keel_blame needs for this scene. */
size_t keel_blame_scratch(const struct keel_wait_graph *scene);

/* Set guilty[i] for every activity, and say on what grounds. Takes O(n log n + edges). */
enum keel_blame keel_blame(const struct keel_wait_graph *scene, void *scratch, bool *guilty);
