/* Replicas that have agreed before differ now: some rank's memory or arithmetic has failed without a word.
 *
 * If the last snapshot was compared whole, going back to it undoes all harm. Otherwise it may have the bad
 * bytes in the odd rank's slice, so the majority's state is saved instead, and all ranks load that. */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "job/comparing.h"

struct inquiry {
    struct keel_odd odd;
    const char *own_region; /* the first in which this rank is odd, or NULL */
    bool overwrites;
};

/* `region` is NULL if this rank does not hold it. */
static int inquire(struct keel_job *job, const struct keel_region *region, struct inquiry *in,
                   struct keel_error *err)
{
    uint64_t digest = region ? keel_region_digest(region) : 0;
    int rc = keel_job_find_odd(job, region ? &digest : NULL, &in->odd, err);
    if (rc != KEEL_OK || in->odd.count == 0)
        return rc;
    for (int i = 0; region && i < in->odd.count; i++)
        if (in->odd.ranks[i] == job->rank && !in->own_region)
            in->own_region = region->name;
    if (in->overwrites && in->odd.good < 0)
        return keel_job_compare_regions(job, err);
    if (!in->overwrites || !region)
        return KEEL_OK;
    struct keel_holders holders =
        keel_regions_holders(&job->regions, region->scope, job->rank, job->board->world);
    return keel_job_share(job, holders.ranks, holders.count, in->odd.good, region->data, region->size, err);
}

static int save_mended(struct keel_job *job, struct keel_error *err)
{
    struct keel_loop *loop = &job->loop;
    int rc =
        keel_snapshot_write(&job->snapshots, &job->regions, loop->next, job->epoch, loop->generation, err);
    loop->drifted = true;
    return rc;
}

int keel_job_mend(struct keel_job *job, struct keel_error *err)
{
    struct inquiry in = {.odd.ranks = malloc((size_t)job->board->world * sizeof(int)),
                         .overwrites = job->loop.verified != job->loop.generation};
    int rc = in.odd.ranks ? KEEL_OK : keel_fail_nomem(err);
    for (struct keel_walk walk = {0}; rc == KEEL_OK && (rc = keel_job_walk(job, &walk, err)) == KEEL_OK;)
        rc = inquire(job, walk.region, &in, err);
    free(in.odd.ranks);
    rc = rc == KEEL_DONE ? KEEL_OK : rc;
    if (rc == KEEL_OK && in.overwrites)
        rc = save_mended(job, err);
    /* Also a barrier: the epoch must outlast every rank's snapshot. */
    uint8_t anyone = in.own_region != NULL;
    struct keel_op op = {.kind = KEEL_CALL_ALLREDUCE,
                         .type = KEEL_UINT8,
                         .reduction = KEEL_MAX,
                         .in = &anyone,
                         .out = &anyone,
                         .count = 1};
    if (rc != KEEL_OK)
        return rc;
    rc = keel_op_start(job->loop.vote, &op, NULL, err);
    /* Another odd rank's report may have ended the epoch already, and must not get all the blame. */
    if (in.own_region && (rc == KEEL_OK || rc == KEEL_EPEER)) {
        char text[400];
        snprintf(text, sizeof text, "its replicated state \"%.300s\" differs from that of the other ranks",
                 in.own_region);
        keel_job_trouble(job, KEEL_FAULT_MEMORY, text);
    }
    if (rc != KEEL_OK)
        return rc;
    return anyone ? keel_job_await_next_epoch(job, err) : keel_job_compare_regions(job, err);
}
