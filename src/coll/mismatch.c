/* Says how ranks disagree, and whose fault that is. */
#include "coll/internal.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/majority.h"

void keel_label_describe(const struct keel_label *label, bool with_place, char *text, size_t size)
{
    char call[160], place[32] = "";
    keel_call_describe(label->call, call, sizeof call);
    if (with_place && label->stamp == KEEL_STAMP_PROLOGUE)
        snprintf(place, sizeof place, " before the loop");
    else if (with_place && label->stamp == KEEL_STAMP_EPILOGUE)
        snprintf(place, sizeof place, " after the loop");
    else if (with_place && label->stamp == KEEL_STAMP_BETWEEN)
        snprintf(place, sizeof place, " between steps");
    else if (with_place)
        snprintf(place, sizeof place, " in step %u", label->stamp - 1);
    snprintf(text, size, "%s%s", call, place);
}

static void explain(struct keel_request *request, int rank_a, const struct keel_label *a, int rank_b,
                    const struct keel_label *b)
{
    char text_a[200], text_b[200];
    keel_label_describe(a, a->stamp != b->stamp, text_a, sizeof text_a);
    keel_label_describe(b, a->stamp != b->stamp, text_b, sizeof text_b);
    keel_error_set(&request->error, KEEL_EMISMATCH,
                   "ranks disagree: rank %d called %s, but rank %d called %s", rank_a, text_a, rank_b,
                   text_b);
}

void keel_mismatch_report(const struct keel_request *request, const int *culprits, int count)
{
    keel_engine_log_root(request->engine, request->error.text);
    keel_client_fatal(request->engine->client, request->engine->epoch, KEEL_FAULT_MISMATCH, culprits, count,
                      request->error.text);
}

static const struct keel_label *label_of(const struct keel_group *group, int rank)
{
    return group->labels ? &group->labels[rank] : &keel_group_slot(group, rank, 0)->label;
}

static bool same_label(const void *context, int a, int b)
{
    const struct keel_group *group = context;
    return keel_labels_match(group->lane.engine, label_of(group, a), label_of(group, b));
}

static void blame_minority(struct keel_group *group, struct keel_request *request)
{
    struct keel_majority majority = keel_find_majority(group->size, same_label, group);
    int odd = -1, count = 0;
    int *culprits = malloc((size_t)group->size * sizeof *culprits);
    for (int rank = group->size - 1; rank >= 0; rank--)
        if (!same_label(group, rank, majority.item))
            odd = rank;
    for (int rank = 0; culprits && rank < group->size; rank++)
        if (majority.tied || odd < 0 || !same_label(group, rank, majority.item))
            culprits[count++] = group->members[rank];
    if (odd >= 0)
        explain(request, group->members[odd], label_of(group, odd), group->members[majority.item],
                label_of(group, majority.item));
    else
        keel_error_set(
            &request->error, KEEL_EMISMATCH,
            "ranks disagree: in an all-to-all-v, a rank expects another count than its peer sends");
    keel_mismatch_report(request, culprits ? culprits : group->members, count);
    free(culprits);
}

static void explain_mismatch(struct keel_group *group, struct keel_request *request)
{
    /* The others are still in the loop. They wait for this rank's end, which a recovery can follow. */
    for (int rank = 0; request->label.stamp == KEEL_STAMP_EPILOGUE && rank < group->size; rank++) {
        if (label_of(group, rank)->stamp != KEEL_STAMP_EPILOGUE) {
            explain(request, group->members[group->rank], &request->label, group->members[rank],
                    label_of(group, rank));
            return;
        }
    }
    blame_minority(group, request);
}

void keel_group_break(struct keel_group *group, struct keel_request *request)
{
    explain_mismatch(group, request);
    group->broken = true;
    keel_request_finish(request, KEEL_EMISMATCH);
    keel_lane_fail_requests(&group->lane, &request->error);
}

void keel_pipe_mismatch(struct keel_request *receive, const struct keel_label *sent)
{
    const struct keel_group *group = receive->group;
    int pair[] = {group->members[receive->op.peer], group->members[group->rank]};
    explain(receive, pair[0], sent, pair[1], &receive->label);
    keel_mismatch_report(receive, pair, pair[0] == pair[1] ? 1 : 2);
}
