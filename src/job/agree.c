/* The vote at the end of each step: may the old snapshot go, does the loop go on, do replicas agree? */
#include <xxhash.h>

#include "job/comparing.h"

enum { PLAN, LAYOUT, CONTENT, DIGESTS };

static uint64_t term(struct keel_digest digest, uint64_t key, int place)
{
    uint64_t words[] = {digest.layout, digest.content, key, (uint64_t)place};
    return XXH3_64bits(words, sizeof words);
}

void keel_job_digest(const struct keel_job *job, bool whole, struct keel_ballot *ballot)
{
    const struct keel_regions *regions = &job->regions;
    ballot->state = keel_regions_digest(regions, KEEL_REPLICATED, whole, job->loop.next);
    for (uint32_t i = 0; i < regions->list_count; i++) {
        const struct keel_holders *holders = &regions->lists[i];
        struct keel_digest digest =
            keel_regions_digest(regions, KEEL_FIRST_LISTED_SCOPE + i, whole, job->loop.next);
        /* Each holder takes away what the next one adds, if their digests are the same. */
        if (digest.layout)
            ballot->listed += term(digest, holders->key, holders->place) -
                              term(digest, holders->key, (holders->place + 1) % holders->count);
    }
}

int keel_job_agree(struct keel_job *job, struct keel_ballot ballot, uint64_t *wish, struct keel_error *err)
{
    uint64_t own[DIGESTS] = {ballot.plan, ballot.state.layout, ballot.state.content};
    /* The maxima of a value and of its complement give its range in one reduction. */
    struct {
        uint64_t wish, any_listed, drifted, highest[DIGESTS], lowest_inverted[DIGESTS];
    } vote = {.wish = ballot.wish, .any_listed = ballot.listed, .drifted = job->loop.drifted};
    for (int i = 0; i < DIGESTS; i++) {
        vote.highest[i] = own[i];
        vote.lowest_inverted[i] = ~own[i];
    }
    int rc = keel_job_reduce(job, KEEL_MAX, &vote, sizeof vote, err);
    if (rc != KEEL_OK)
        return rc;
    *wish = vote.wish;
    job->loop.drifted = vote.drifted; /* The first rank to report the step speaks for all. */
    if (vote.highest[PLAN] != ~vote.lowest_inverted[PLAN])
        return keel_job_compare(job, &own[PLAN], "has another first or last step than the other ranks", err);
    if (vote.highest[LAYOUT] != ~vote.lowest_inverted[LAYOUT])
        return keel_job_compare(job, &own[LAYOUT], KEEL_OTHER_LAYOUT, err);
    if (vote.any_listed &&
        (rc = keel_job_reduce(job, KEEL_SUM, &ballot.listed, sizeof ballot.listed, err)) != KEEL_OK)
        return rc;
    return vote.highest[CONTENT] == ~vote.lowest_inverted[CONTENT] && !ballot.listed ? KEEL_OK
                                                                                     : KEEL_REPLICAS_DIFFER;
}
