/* Making a checkpoint out of this node's snapshots. Only what takes the agent is for its thread alone. */
#pragma once

#include "agent/saver.h"

/* The shards that one node writes of a generation. */
struct keel_batch {
    struct keel_making making;
    struct keel_piece *pieces;
    int count;
    bool copies;         /* they are written from a copy, so that the ranks can go on */
    _Atomic bool copied; /* the slots are no longer needed */
    int *copy_fds;
    int places[KEEL_SIDES]; /* that it has, or KEEL_NO_PLACE */
};

/* Clear the batch also after a failure. */
int keel_batch_gather(struct keel_agent *agent, struct keel_batch *batch, struct keel_generation generation,
                      const bool sides[KEEL_SIDES], struct keel_error *err);
uint64_t keel_batch_size(const struct keel_batch *batch);
int keel_batch_write(struct keel_batch *batch, struct keel_chore *chore, struct keel_error *err);
void keel_batch_clear(struct keel_batch *batch);

/* Succeeds too if another agent has published it. KEEL_EINVAL means that some place has yet to be written. */
int keel_making_publish(struct keel_making *making, struct keel_progress *progress, char path_out[PATH_MAX],
                        struct keel_error *err);

/* Whether the newest checkpoint is this job's, with at least the making's step. */
bool keel_making_is_outdone(const struct keel_making *making, uint64_t *step_out, char path_out[PATH_MAX]);
