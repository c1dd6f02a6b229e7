/* The engine, and the requests that its callers start and wait for. */
#include "coll/internal.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"

/* They last about a microsecond, which is all that other threads are kept from the engine. */
#define CLOSE_LOOKS 32

struct keel_engine *keel_engine_create(struct keel_board *board, int rank, struct keel_client *client,
                                       uint32_t epoch, struct keel_check_options checks, void *owner)
{
    struct keel_engine *engine = malloc(sizeof *engine);
    if (!engine)
        return NULL;
    *engine = (struct keel_engine){.board = board,
                                   .page = keel_board_page(board, rank),
                                   .rank = rank,
                                   .client = client,
                                   .owner = owner,
                                   .checks = checks,
                                   .epoch = epoch};
    pthread_mutex_init(&engine->lock, NULL);
    return engine;
}

int keel_engine_connect(struct keel_engine *engine, const struct keel_net_options *options,
                        struct keel_error *err)
{
    return keel_post_open(options, engine->board, engine->rank, engine->client, engine->epoch, &engine->post,
                          err);
}

void keel_engine_destroy(struct keel_engine *engine)
{
    if (!engine)
        return;
    while (engine->groups)
        keel_group_destroy(engine->groups);
    keel_post_close(engine->post);
    keel_engine_free_twins(engine);
    pthread_mutex_destroy(&engine->lock);
    free(engine);
}

void keel_engine_enter(struct keel_engine *engine, uint32_t epoch)
{
    struct keel_error why;
    pthread_mutex_lock(&engine->lock);
    if (epoch != engine->epoch) {
        keel_engine_fail_interrupted(engine, &why);
        if (engine->post)
            keel_post_stop(engine->post, &why);
        for (struct keel_group *group = engine->groups; group; group = group->next)
            keel_group_unmap(group, &why);
        keel_engine_forget_names(engine);
        engine->all_have_left = false;
        engine->epoch = epoch;
        if (engine->post)
            keel_post_enter(engine->post, epoch);
    }
    pthread_mutex_unlock(&engine->lock);
}

void keel_engine_stamp(struct keel_engine *engine, uint32_t stamp)
{
    pthread_mutex_lock(&engine->lock);
    engine->stamp = stamp;
    if (stamp != KEEL_STAMP_EPILOGUE)
        engine->open_stamp = stamp;
    pthread_mutex_unlock(&engine->lock);
}

static void lane_push(struct keel_lane *lane, struct keel_request *request)
{
    request->lane = lane;
    *(lane->head ? &lane->tail->next : &lane->head) = request;
    lane->tail = request;
    if (!lane->busy) {
        lane->busy = true;
        lane->next_busy = lane->engine->busy;
        lane->engine->busy = lane;
    }
}

static int find_lane(struct keel_request *request, struct keel_lane **lane, struct keel_error *err)
{
    struct keel_group *group = request->group;
    if (group->broken)
        return keel_fail(err, KEEL_EMISMATCH, "the group is unusable: its ranks disagreed on an operation");
    int rc = group->named ? KEEL_OK : keel_group_name_at_use(group, err);
    if (rc != KEEL_OK)
        return rc;
    if (request->op.kind == KEEL_CALL_SEND || request->op.kind == KEEL_CALL_RECV)
        return keel_pipe_lane(group, &request->op, lane, err);
    *lane = &group->lane;
    rc = keel_group_map(group, err);
    return rc == KEEL_OK ? keel_request_plan(request, err) : rc;
}

static void note_on_page(struct keel_request *request)
{
    struct keel_group *group = request->group;
    struct keel_call_note note = {
        .group = group->key, .call = request->label.call, .epoch = request->engine->epoch};
    if (request->op.kind >= KEEL_CALL_SEND)
        note.peer = group->members[request->op.peer];
    else
        note.number = ++group->noted;
    request->note = keel_page_note_call(request->engine->page, note);
}

static struct keel_op without_data(const struct keel_op *op)
{
    return op->kind >= KEEL_CALL_SEND ? (struct keel_op){.kind = op->kind, .root = op->root, .peer = op->peer}
                                      : (struct keel_op){.kind = KEEL_CALL_BARRIER};
}

static int enqueue(struct keel_request *request, struct keel_group *group, const struct keel_op *op,
                   struct keel_error *err)
{
    struct keel_engine *engine = group->lane.engine;
    struct keel_lane *lane;
    /* In two goes, since for more at once the compiler takes an instruction that is slow to start. */
    memset(request, 0, offsetof(struct keel_request, algorithm));
    memset(&request->algorithm, 0,
           offsetof(struct keel_request, group) - offsetof(struct keel_request, algorithm));
    request->engine = engine;
    request->group = group;
    request->op = group->only_announces ? without_data(op) : *op;
    request->status = KEEL_PENDING;
    request->element = keel_type_size(op->type);
    request->bytes = request->op.count * request->element;
    request->label = (struct keel_label){.call = keel_op_call(group, op), .stamp = engine->stamp};
    int rc = keel_engine_is_current(engine) ? KEEL_OK : keel_engine_fail_interrupted(engine, err);
    if (rc != KEEL_OK || (rc = find_lane(request, &lane, err)) != KEEL_OK)
        return rc;
    note_on_page(request);
    lane_push(lane, request);
    return KEEL_OK;
}

static int result_of(const struct keel_request *request, struct keel_error *err)
{
    return request->status < 0 ? keel_error_copy(err, &request->error) : request->status;
}

/* Whether it takes some microseconds at most, unless it has to wait. */
static bool is_light(const struct keel_request *request)
{
    return !request->lane->spans && !keel_call_traits[request->op.kind].varies &&
           request->bytes <= 64 * KEEL_KIB / (size_t)request->group->size;
}

static int run_blocking(struct keel_group *group, const struct keel_op *op, struct keel_error *err)
{
    struct keel_engine *engine = group->lane.engine;
    struct keel_request request;
    pthread_mutex_lock(&engine->lock);
    bool alone = !engine->busy;
    bool sent = alone && keel_engine_is_current(engine) && keel_group_send_ahead(group, op);
    int rc = enqueue(&request, group, op, err);
    if (rc == KEEL_OK) {
        request.produced = sent;
        request.brief = alone && is_light(&request);
        request.close_looks = request.brief && !engine->board->crowded ? CLOSE_LOOKS : 0;
        keel_request_await(&request, KEEL_NEVER, NULL);
        rc = result_of(&request, err);
    }
    pthread_mutex_unlock(&engine->lock);
    return rc;
}

int keel_op_start(struct keel_group *group, const struct keel_op *op, struct keel_request **request_out,
                  struct keel_error *err)
{
    if (!request_out)
        return run_blocking(group, op, err);
    struct keel_engine *engine = group->lane.engine;
    struct keel_request *request = malloc(sizeof *request);
    if (!request)
        return keel_fail_nomem(err);
    pthread_mutex_lock(&engine->lock);
    int rc = enqueue(request, group, op, err);
    if (rc == KEEL_OK)
        keel_engine_progress(engine);
    pthread_mutex_unlock(&engine->lock);
    if (rc == KEEL_OK)
        *request_out = request;
    else
        free(request);
    return rc;
}

int keel_request_done(struct keel_group *group, struct keel_request **request_out, struct keel_error *err)
{
    struct keel_request *request = calloc(1, sizeof *request);
    if (!request)
        return keel_fail_nomem(err);
    request->engine = group->lane.engine;
    *request_out = request;
    return KEEL_OK;
}

void *keel_request_owner(const struct keel_request *request)
{
    return request->engine->owner;
}

int keel_request_wait(struct keel_request *request, int64_t deadline, const _Atomic bool *give_up,
                      struct keel_error *err)
{
    struct keel_engine *engine = request->engine;
    pthread_mutex_lock(&engine->lock);
    bool ended = keel_request_await(request, deadline, give_up);
    pthread_mutex_unlock(&engine->lock);
    if (!ended)
        return KEEL_PENDING;
    int rc = result_of(request, err);
    free(request);
    return rc;
}
