/* Advancing the lanes, and ending their requests. */
#include "coll/internal.h"

#include <stdlib.h>

#include "base/error.h"
#include "board/bell.h"

void keel_engine_log_root(struct keel_engine *engine, const char *text)
{
    /* A mismatch is found here before the agent shows it, under the next serial. */
    uint32_t serial = engine->board->root_serial | 1;
    if (atomic_exchange(&engine->logged_root, serial) != serial)
        keel_log(KEEL_ERROR, "a fault in the job: %.*s", (int)sizeof engine->board->root, text);
}

int keel_engine_fail_interrupted(struct keel_engine *engine, struct keel_error *err)
{
    if (engine->orphaned)
        return keel_client_fail_lost(engine->client, err);
    if (engine->board->root_serial & 1)
        keel_engine_log_root(engine, engine->board->root);
    return keel_board_fail(engine->board, err);
}

int keel_engine_check(struct keel_engine *engine, struct keel_error *err)
{
    return keel_engine_is_current(engine) ? KEEL_OK : keel_engine_fail_interrupted(engine, err);
}

void keel_engine_ring(struct keel_engine *engine, int world_rank)
{
    keel_bell_ring(&keel_board_page(engine->board, world_rank)->bell);
}

void keel_engine_tell_absent(struct keel_engine *engine, int world_rank)
{
    struct keel_message notice = keel_message_of(KEEL_MSG_ABSENT, engine->epoch);
    notice.header.peer = world_rank;
    keel_client_tell(engine->client, &notice);
}

void keel_engine_cut_off(struct keel_engine *engine)
{
    struct keel_error why;
    keel_error_set(&why, KEEL_EINVAL,
                   "this rank cannot reach other nodes: it gave up an operation that was moving data");
    keel_post_stop(engine->post, &why);
}

static void lane_remove(struct keel_lane *lane, struct keel_request *request)
{
    struct keel_request **link = &lane->head, *before = NULL;
    for (; *link != request; link = &before->next)
        before = *link;
    *link = request->next;
    if (lane->tail == request)
        lane->tail = before;
}

void keel_request_finish(struct keel_request *request, int status)
{
    lane_remove(request->lane, request);
    if (request->in_offsets)
        free(request->in_offsets);
    if (status == KEEL_OK && request->group->in_doubt) {
        request->group->in_doubt = request->op.kind >= KEEL_CALL_SEND; /* A message involves only two. */
        request->group->doubted_at_ns = 0;
    }
    if (status == KEEL_OK && request->op.on_success)
        request->op.on_success(request->op.context, request->op.out);
    keel_page_note_finish(request->engine->page, request->note, status != KEEL_OK, request->brief);
    request->status = status;
}

bool keel_lane_note(struct keel_lane *lane, bool moved)
{
    if (moved) {
        free(lane->inquiry.findings);
        lane->inquiry = (struct keel_inquiry){0};
        if (lane->engine->showing)
            keel_engine_hide_wait(lane->engine);
        /* No peer rings for another thread that sleeps in this lane. */
        if (lane->engine->sleepers > 0)
            keel_engine_ring(lane->engine, lane->engine->rank);
    }
    return moved;
}

void keel_lane_fail_requests(struct keel_lane *lane, const struct keel_error *why)
{
    while (lane->head)
        keel_request_finish(lane->head, keel_error_copy(&lane->head->error, why));
}

void keel_lane_fail(struct keel_lane *lane, const struct keel_error *why)
{
    keel_lane_fail_requests(lane, why);
    keel_lane_note(lane, lane->spans);
    if (!lane->busy)
        return;
    struct keel_lane **link = &lane->engine->busy;
    while (*link != lane)
        link = &(*link)->next_busy;
    *link = lane->next_busy;
    lane->busy = false;
}

bool keel_engine_progress(struct keel_engine *engine)
{
    struct keel_error why;
    bool moved = false, interrupted = keel_engine_check(engine, &why) != KEEL_OK;
    if (interrupted && engine->post)
        keel_post_stop(engine->post, &why); /* which frees the callers' buffers */
    for (struct keel_lane **link = &engine->busy, *lane; (lane = *link);) {
        /* If a mismatch is what ends the job, each rank is to see that, and not just the end. */
        bool advanced = (!interrupted || engine->board->ending) && lane->advance(lane);
        moved |= advanced;
        /* Across nodes any traffic counts as moving, so such a lane says itself when it has got somewhere. */
        if (engine->showing && (interrupted || (advanced && !lane->spans)))
            keel_engine_hide_wait(engine);
        if (interrupted)
            keel_lane_fail_requests(lane, &why);
        if (lane->head) {
            link = &lane->next_busy;
        } else {
            *link = lane->next_busy;
            lane->busy = false;
        }
    }
    return moved;
}
