/* What all ranks agree on about an operation. The rest, inputs included, follows from its seed. */
#pragma once

#include "trial.h"

enum kind {
    BARRIER,
    BROADCAST,
    REDUCE,
    ALLREDUCE,
    ALLGATHER,
    ALLGATHERV,
    REDUCE_SCATTER,
    REDUCE_SCATTERV,
    ALLTOALL,
    ALLTOALLV,
    GATHER,
    SCATTER,
    SEND,
    RECV,
};
enum { COLLECTIVES = SEND };

struct plan {
    const struct team *team;
    enum kind kind;
    enum keel_type type;
    enum keel_reduction reduction;
    size_t count;
    int root;          /* or a message's sender */
    int receiver, tag; /* for messages */
    uint64_t seed;
};

struct plan plan_random(const struct team *team, enum kind kind, struct random *shared);

/* The elements in the part that goes from one rank to another, and where it starts in the sender's input
 * and in the receiver's output if these hold a part for each rank. The group's size gives their ends. */
size_t plan_part(const struct plan *plan, int from, int to);
size_t plan_in_offset(const struct plan *plan, int from, int to);
size_t plan_out_offset(const struct plan *plan, int from, int to);

void plan_describe(const struct plan *plan, char *text, size_t size);
