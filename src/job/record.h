/* The results of the collectives that a rank calls before the loop.
 *
 * A replacement runs that part of the program alone, and must see the same results as the process that it
 * replaces. So must ranks that all start again: a seed drawn and broadcast anew would change the run. */
#pragma once

#include "coll/engine.h"

struct keel_record;

static inline bool keel_prologue_records(enum keel_prologue mode)
{
    return mode == KEEL_PROLOGUE_RECORD || mode == KEEL_PROLOGUE_INHERIT;
}

/* At most `limit` bytes of results are kept; past it, only small ones, and digests of the others. */
int keel_record_open(struct keel_client *client, int rank, enum keel_prologue mode, size_t limit,
                     struct keel_record **record, struct keel_error *err);
void keel_record_close(struct keel_record *record);

/* The program has shown that it has a loop. Takes NULL. */
void keel_record_expect_loop(struct keel_record *record);

/* Look at an operation that is about to start, and hook it if its result is to be kept or overridden.
 * Returns KEEL_OK to run it, KEEL_DONE if it has been answered, KEEL_EMISMATCH if the program did
 * something else here the first time, or KEEL_ENOMEM. Safe from any thread. */
int keel_record_intercept(struct keel_record *record, const struct keel_group *group, struct keel_op *op,
                          struct keel_error *err);

struct keel_record_verdict {
    bool whole;   /* it can answer every operation */
    bool drifted; /* an operation may have given another result than the first time */
};

/* The prologue is over and none of its operations is in progress: hand a new record to the agent, or check
 * that an old one has been used up (KEEL_EMISMATCH). */
int keel_record_seal(struct keel_record *record, struct keel_record_verdict *verdict, struct keel_error *err);
