/* Drives the collectives of a group that spans nodes.
 *
 * If the summaries show a disagreement, the members gather all their labels, so that each can say who is to
 * blame. Then they pass a barrier: the first to tell the agent ends the job, and by then all must know why.
 */
#include "coll/spanning.h"

#include <stdlib.h>

#include "base/error.h"

enum phase { IDLE, CALLING, COMPARING, CONFIRMING, STRANDED };

struct keel_spanning {
    enum phase phase;
    bool in_rounds;
    struct keel_task task;
    struct keel_summit *summit;
    struct keel_rounds rounds;
};

int keel_spanning_open(struct keel_group *group, struct keel_error *err)
{
    struct keel_spanning *spanning = calloc(1, sizeof *spanning);
    if (!spanning || !(spanning->summit = keel_summit_create(group))) {
        free(spanning);
        return keel_fail_nomem(err);
    }
    group->spanning = spanning;
    return KEEL_OK;
}

void keel_spanning_close(struct keel_group *group)
{
    struct keel_spanning *spanning = group->spanning;
    if (!spanning)
        return;
    if (spanning->in_rounds)
        keel_engine_cut_off(group->lane.engine);
    keel_summit_destroy(spanning->summit, group->lane.engine->post);
    keel_rounds_free(&spanning->rounds);
    free(spanning);
    free(group->labels);
    group->spanning = NULL;
    group->labels = NULL;
    group->called = 0;
}

static void begin(struct keel_spanning *spanning, enum phase phase, struct keel_task task)
{
    bool announcing = phase == CALLING && task.group->only_announces;
    task.shape.kind = announcing ? KEEL_CALL_BARRIER : task.label.call.kind;
    task.shape.rank = task.group->rank;
    task.shape.size = task.group->size;
    task.shape.widening = task.stages.combine ? task.stages.widening : 1;
    task.shape.in_place = task.in == task.out;
    spanning->phase = phase;
    spanning->task = task;
    keel_summit_begin(spanning->summit, &spanning->task);
}

static void begin_request(struct keel_group *group, const struct keel_request *request)
{
    const struct keel_op *op = &request->op;
    struct keel_task task = {.group = group,
                             .label = request->label,
                             .shape = {.root = op->root,
                                       .bytes = request->bytes,
                                       .in_offsets = request->in_offsets,
                                       .out_offsets = request->out_offsets},
                             .in = op->in,
                             .out = op->out};
    if (keel_call_traits[op->kind].reduces)
        task.stages = keel_stages_find(op->type, op->reduction);
    group->called++;
    begin(group->spanning, CALLING, task);
}

static int begin_comparing(struct keel_group *group)
{
    if (!(group->labels = malloc((size_t)group->size * sizeof *group->labels)))
        return KEEL_ENOMEM;
    begin(group->spanning, COMPARING,
          (struct keel_task){.group = group,
                             .label.call.kind = KEEL_CALL_ALLGATHER,
                             .shape.bytes = sizeof *group->labels,
                             .in = (const char *)&group->lane.head->label,
                             .out = (char *)group->labels});
    return KEEL_OK;
}

/* A member that has left the loop and goes on alone is not the others' counterpart. It gets the error, and
 * they wait on until its end shows what went wrong. */
static void judge(struct keel_group *group)
{
    int outside = 0;
    for (int rank = 0; rank < group->size; rank++) {
        if (group->labels[rank].stamp == KEEL_STAMP_EPILOGUE) {
            group->lane.awaited = group->members[rank];
            outside++;
        }
    }
    if (outside == 0 || outside == group->size)
        begin(group->spanning, CONFIRMING,
              (struct keel_task){.group = group, .label.call.kind = KEEL_CALL_BARRIER, .parting = true});
    else if (group->lane.head->label.stamp == KEEL_STAMP_EPILOGUE)
        keel_group_break(group, group->lane.head);
    else
        group->spanning->phase = STRANDED;
}

/* KEEL_PENDING, KEEL_DONE, KEEL_EMISMATCH or KEEL_ENOMEM. */
static int advance_task(struct keel_spanning *spanning, bool *moved)
{
    if (!spanning->in_rounds) {
        int rc = keel_summit_advance(spanning->summit, &spanning->task, moved);
        if (rc != KEEL_OK)
            return rc;
        keel_rounds_begin(&spanning->rounds, &spanning->task);
    }
    int rc = keel_rounds_advance(&spanning->rounds, &spanning->task, moved);
    spanning->in_rounds = rc != KEEL_DONE;
    return rc;
}

static void succeed(struct keel_group *group)
{
    struct keel_engine *engine = group->lane.engine;
    /* Only the barrier that ends the loop begins in this phase. */
    engine->all_have_left |=
        engine->page->phase == KEEL_PHASE_LEAVING && group->lane.head->label.stamp == KEEL_STAMP_EPILOGUE;
    group->spanning->phase = IDLE;
    keel_request_finish(group->lane.head, KEEL_OK);
}

/* Returns KEEL_OK if there may be more to do at once. */
static int advance_head(struct keel_group *group, bool *moved)
{
    struct keel_spanning *spanning = group->spanning;
    if (spanning->phase == STRANDED)
        return KEEL_PENDING;
    if (spanning->phase == IDLE) {
        begin_request(group, group->lane.head);
        *moved = true;
    }
    int rc = advance_task(spanning, moved);
    if (rc == KEEL_PENDING || rc == KEEL_ENOMEM)
        return rc;
    *moved = true;
    if (spanning->phase == COMPARING)
        judge(group);
    else if (spanning->phase == CONFIRMING)
        keel_group_break(group, group->lane.head);
    else if (rc == KEEL_EMISMATCH)
        return begin_comparing(group);
    else
        succeed(group);
    return KEEL_OK;
}

bool keel_spanning_advance(struct keel_lane *lane)
{
    struct keel_group *group = (struct keel_group *)lane;
    struct keel_error why;
    bool flowing = false, moved = false;
    int rc = lane->head ? keel_post_progress(lane->engine->post, &flowing, &why) : KEEL_PENDING;
    if (rc < 0 && group->spanning->phase == CONFIRMING)
        keel_group_break(group, lane->head);
    while (rc == KEEL_OK && lane->head)
        if ((rc = advance_head(group, &moved)) == KEEL_ENOMEM)
            keel_error_set(&why, rc, "no memory for a collective's buffers");
    if (rc < 0) {
        keel_post_stop(lane->engine->post, &why);
        keel_lane_fail_requests(lane, &why);
    }
    return keel_lane_note(lane, moved || rc < 0) || flowing;
}
