/* A call for which other ranks have ended their step without a counterpart. */
#include "coll/notices.h"

#include <stdlib.h>

#include "base/error.h"

/* Blame those that called the collective, or those that did not, whichever are fewer; on a tie, all.
 * Returns how many, or 0 while some member may still do either. */
static int find_unmatched_culprits(const struct keel_group *group, uint32_t stamp, int *culprits)
{
    int calling = 0, count = 0;
    for (int rank = 0; rank < group->size; rank++) {
        /* Across nodes, the inquiry has found every member to have done the one or the other. */
        bool closed = group->lane.spans || keel_has_closed(group->lane.engine, group->members[rank], stamp);
        culprits[rank] = group->lane.spans
                             ? group->lane.inquiry.findings[rank] == CALLING
                             : keel_slot_holds(keel_group_slot(group, rank, 0), group->next_round);
        if (!culprits[rank] && !closed)
            return 0;
        calling += culprits[rank];
    }
    for (int rank = 0; rank < group->size; rank++)
        if (2 * calling == group->size || culprits[rank] == (2 * calling < group->size))
            culprits[count++] = group->members[rank];
    return count;
}

void keel_request_unmatched(struct keel_request *request, uint32_t stamp)
{
    struct keel_group *group = request->group;
    bool in_loop = request->label.stamp != KEEL_STAMP_EPILOGUE;
    int pair[] = {group->members[group->rank], request->lane->awaited}, count = 2;
    int *culprits =
        in_loop && request->lane == &group->lane ? malloc((size_t)group->size * sizeof *culprits) : NULL;
    if (culprits && !(count = find_unmatched_culprits(group, stamp, culprits))) {
        free(culprits);
        return;
    }
    char call[200];
    keel_label_describe(&request->lane->head->label, true, call, sizeof call);
    keel_error_set(&request->error, KEEL_EMISMATCH, "ranks disagree: rank %d called %s, but rank %d %s",
                   group->members[group->rank], call, request->lane->awaited,
                   stamp == KEEL_STAMP_PROLOGUE ? "reached the loop without it"
                                                : "ended its step without it");
    if (in_loop)
        keel_mismatch_report(request, culprits ? culprits : pair, count);
    free(culprits);
    keel_group_unmap(group, &request->error);
    group->broken = true;
}
