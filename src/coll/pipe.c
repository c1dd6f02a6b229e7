/* Sends and receives: one ring for each direction between two ranks of a group, made on first use.
 * Between nodes the post carries them instead: a message's label, and then its data as a whole. */
#include "coll/spanning.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/error.h"
#include "board/bell.h"

/* A message that was in the way of one with a wanted tag. */
struct early_message {
    struct early_message *next;
    struct keel_label label;
    size_t size;
    char data[];
};

struct keel_pipe {
    struct keel_lane lane; /* first, so that a lane is its pipe; lane.awaited is the peer */
    struct keel_segment segment;
    struct keel_stager stager;
    uint64_t round;
    /* The message being received goes to one of these two. */
    struct keel_request *receive;
    struct early_message *arriving;
    size_t moved;                /* bytes of the current message */
    struct early_message *early; /* complete, oldest first */

    /* Between nodes: */
    uint64_t tag;
    enum { RESTING, MOVING_HEAD, MOVING_BODY } stage;
    struct head {
        struct keel_label label;
        char data[256]; /* a message this short has no body */
    } head;
    struct keel_parcel head_parcel, body_parcel;
};

static struct keel_ring *ring_of(const struct keel_pipe *pipe)
{
    return (struct keel_ring *)pipe->segment.memory;
}

static struct keel_slot *next_slot(const struct keel_pipe *pipe)
{
    return keel_ring_slot(ring_of(pipe), KEEL_SLOT_CAPACITY, pipe->round);
}

/* Count a round of a message of `size` bytes. Returns whether that was its last. */
static bool end_round(struct keel_pipe *pipe, size_t piece, size_t size)
{
    pipe->round++;
    keel_bell_fence();
    keel_engine_ring(pipe->lane.engine, pipe->lane.awaited);
    pipe->moved += piece;
    if (pipe->moved < size)
        return false;
    pipe->moved = 0;
    return true;
}

static bool advance_sending(struct keel_lane *lane)
{
    struct keel_pipe *pipe = (struct keel_pipe *)lane;
    uint64_t first = pipe->round;
    while (lane->head && pipe->round < keel_ring_consumed(ring_of(pipe)) + KEEL_RING_SLOTS) {
        struct keel_request *send = lane->head;
        struct keel_slot *slot = next_slot(pipe);
        size_t piece = KEEL_LESSER(send->bytes - pipe->moved, KEEL_SLOT_CAPACITY);
        if (piece > 0)
            keel_stage(&pipe->stager, keel_slot_payload(slot, send->bytes),
                       (const char *)send->op.in + pipe->moved, piece);
        slot->label = send->label;
        keel_slot_publish(slot, pipe->round);
        if (end_round(pipe, piece, send->bytes))
            keel_request_finish(send, KEEL_OK);
    }
    return pipe->round != first;
}

/* The oldest receive with the message's tag, if there is one. */
static struct keel_request *find_receive(const struct keel_pipe *pipe, const struct keel_label *sent)
{
    struct keel_request *receive = pipe->lane.head;
    while (receive && receive->op.root != sent->call.root)
        receive = receive->next;
    return receive;
}

/* Fails the receive unless it asks for exactly what was sent. */
static bool accept_message(struct keel_request *receive, const struct keel_label *sent)
{
    struct keel_label wanted = receive->label;
    wanted.call.kind = KEEL_CALL_SEND;
    if (keel_labels_match(receive->engine, sent, &wanted))
        return true;
    keel_pipe_mismatch(receive, sent);
    keel_request_finish(receive, KEEL_EMISMATCH);
    return false;
}

static bool deliver_early(struct keel_pipe *pipe)
{
    bool moved = false;
    for (struct early_message **link = &pipe->early, *message; (message = *link);) {
        struct keel_request *receive = find_receive(pipe, &message->label);
        if (!receive) {
            link = &message->next;
            continue;
        }
        if (accept_message(receive, &message->label)) {
            if (message->size > 0)
                memcpy(receive->op.out, message->data, message->size);
            keel_request_finish(receive, KEEL_OK);
        }
        *link = message->next;
        free(message);
        moved = true;
    }
    return moved;
}

/* Choose where the message that begins in the next slot goes. On failure, fails a receive. */
static bool begin_message(struct keel_pipe *pipe, const struct keel_label *sent)
{
    struct keel_request *receive = find_receive(pipe, sent);
    if (receive && accept_message(receive, sent)) {
        pipe->receive = receive;
        return true;
    }
    if (receive)
        return false;
    size_t size =
        pipe->lane.head->group->only_announces ? 0 : sent->call.count * keel_type_size(sent->call.type);
    if ((pipe->arriving = malloc(sizeof *pipe->arriving + size))) {
        *pipe->arriving = (struct early_message){.label = *sent, .size = size};
        return true;
    }
    receive = pipe->lane.head;
    keel_request_finish(receive, keel_fail(&receive->error, KEEL_ENOMEM,
                                           "no memory to set aside %zu bytes sent with another tag", size));
    return false;
}

static void end_message(struct keel_pipe *pipe)
{
    if (pipe->receive) {
        keel_request_finish(pipe->receive, KEEL_OK);
        pipe->receive = NULL;
        return;
    }
    struct early_message **link = &pipe->early;
    while (*link)
        link = &(*link)->next;
    *link = pipe->arriving;
    pipe->arriving = NULL;
    deliver_early(pipe);
}

static bool advance_receiving(struct keel_lane *lane)
{
    struct keel_pipe *pipe = (struct keel_pipe *)lane;
    bool moved = deliver_early(pipe);
    while (lane->head && keel_slot_holds(next_slot(pipe), pipe->round)) {
        struct keel_slot *slot = next_slot(pipe);
        moved = true;
        if (pipe->moved == 0 && !begin_message(pipe, &slot->label))
            continue;
        char *data = pipe->receive ? pipe->receive->op.out : pipe->arriving->data;
        size_t size = pipe->receive ? pipe->receive->bytes : pipe->arriving->size;
        size_t piece = KEEL_LESSER(size - pipe->moved, KEEL_SLOT_CAPACITY);
        if (piece > 0)
            memcpy(data + pipe->moved, keel_slot_payload(slot, size), piece);
        keel_ring_consume(ring_of(pipe), pipe->round);
        if (end_round(pipe, piece, size))
            end_message(pipe);
    }
    return moved;
}

static bool has_body(const struct keel_pipe *pipe, size_t size)
{
    return size > sizeof pipe->head.data;
}

/* These two take one step if they can. */
static bool send_across(struct keel_pipe *pipe)
{
    struct keel_lane *lane = &pipe->lane;
    struct keel_request *send = lane->head;
    if (pipe->stage == RESTING) {
        size_t carried = has_body(pipe, send->bytes) ? 0 : send->bytes;
        pipe->head.label = send->label;
        if (carried > 0)
            memcpy(pipe->head.data, send->op.in, carried);
        keel_post_send(lane->engine->post, lane->awaited, pipe->tag, &pipe->head,
                       offsetof(struct head, data) + carried, &pipe->head_parcel);
        if (has_body(pipe, send->bytes))
            keel_post_send(lane->engine->post, lane->awaited, pipe->tag, send->op.in, send->bytes,
                           &pipe->body_parcel);
        pipe->stage = MOVING_BODY;
        lane->needs_call = true;
        return true;
    }
    if (!keel_parcel_arrived(&pipe->head_parcel) || !keel_parcel_arrived(&pipe->body_parcel))
        return false;
    pipe->stage = RESTING;
    keel_request_finish(send, KEEL_OK);
    return true;
}

static void receive_body(struct keel_pipe *pipe)
{
    char *data = pipe->receive ? pipe->receive->op.out : pipe->arriving->data;
    size_t size = pipe->receive ? pipe->receive->bytes : pipe->arriving->size;
    if (has_body(pipe, size))
        keel_post_receive(pipe->lane.engine->post, pipe->lane.awaited, pipe->tag, data, size,
                          &pipe->body_parcel);
    else if (size > 0)
        memcpy(data, pipe->head.data, size);
    pipe->stage = MOVING_BODY;
    pipe->lane.needs_call = false;
}

static bool receive_across(struct keel_pipe *pipe)
{
    struct keel_lane *lane = &pipe->lane;
    if (deliver_early(pipe))
        return true;
    if (pipe->stage == RESTING) {
        keel_post_receive(lane->engine->post, lane->awaited, pipe->tag, &pipe->head, sizeof pipe->head,
                          &pipe->head_parcel);
        pipe->stage = MOVING_HEAD;
        lane->needs_call = true;
    } else if (!keel_parcel_arrived(pipe->stage == MOVING_HEAD ? &pipe->head_parcel : &pipe->body_parcel)) {
        return false;
    } else if (pipe->stage == MOVING_BODY) {
        pipe->stage = RESTING;
        end_message(pipe);
    } else if (begin_message(pipe, &pipe->head.label)) {
        receive_body(pipe);
    }
    return true;
}

static bool advance_across(struct keel_lane *lane)
{
    struct keel_pipe *pipe = (struct keel_pipe *)lane;
    struct keel_error why;
    bool flowing = false, moved = false;
    int rc = keel_post_progress(lane->engine->post, &flowing, &why);
    while (rc == KEEL_OK && lane->head &&
           (lane->head->op.kind == KEEL_CALL_SEND ? send_across(pipe) : receive_across(pipe)))
        moved = true;
    if (rc < 0)
        keel_lane_fail_requests(lane, &why);
    return keel_lane_note(lane, moved || rc < 0) || flowing;
}

static int open_pipe(struct keel_group *group, int peer, bool sending, struct keel_pipe **pipe_out,
                     struct keel_error *err)
{
    struct keel_engine *engine = group->lane.engine;
    uint64_t ends[] = {group->name, sending ? group->rank : peer, sending ? peer : group->rank};
    struct keel_pipe *pipe = calloc(1, sizeof *pipe);
    if (!pipe)
        return keel_fail_nomem(err);
    pipe->lane = (struct keel_lane){.engine = engine,
                                    .awaited = group->members[peer],
                                    .advance = sending ? advance_sending : advance_receiving};
    struct keel_pipe *other_end = group->pipes[sending ? group->size + peer : peer];
    int rc = KEEL_OK;
    if (!keel_board_page(engine->board, group->members[peer])) {
        rc = group->spanning ? KEEL_OK : keel_spanning_open(group, err);
        pipe->tag = group->name + KEEL_CHANNEL_PIPES;
        pipe->lane.advance = advance_across;
        pipe->lane.spans = true;
    } else if (peer == group->rank && other_end) {
        pipe->segment.memory = other_end->segment.memory; /* with size 0: the other end unmaps it */
    } else {
        rc =
            keel_segment_attach(&pipe->segment, engine->client, engine->epoch, XXH3_64bits(ends, sizeof ends),
                                peer == group->rank ? 1 : 2, keel_ring_size(KEEL_SLOT_CAPACITY), err);
    }
    if (rc == KEEL_OK)
        *pipe_out = pipe;
    else
        free(pipe);
    return rc;
}

int keel_pipe_lane(struct keel_group *group, const struct keel_op *op, struct keel_lane **lane,
                   struct keel_error *err)
{
    bool sending = op->kind == KEEL_CALL_SEND;
    if (!group->pipes && !(group->pipes = calloc(2 * (size_t)group->size, sizeof *group->pipes)))
        return keel_fail_nomem(err);
    struct keel_pipe **pipe = &group->pipes[sending ? op->peer : group->size + op->peer];
    int rc = *pipe ? KEEL_OK : open_pipe(group, op->peer, sending, pipe, err);
    if (rc == KEEL_OK)
        *lane = &(*pipe)->lane;
    return rc;
}

bool keel_pipe_is_busy(const struct keel_group *group, int peer, bool sending)
{
    const struct keel_pipe *pipe = group->pipes ? group->pipes[sending ? peer : group->size + peer] : NULL;
    return pipe && pipe->lane.head;
}

void keel_pipe_close(struct keel_pipe *pipe, const struct keel_error *why)
{
    if (!pipe)
        return;
    if (keel_parcel_pending(&pipe->body_parcel))
        keel_engine_cut_off(pipe->lane.engine);
    keel_lane_fail(&pipe->lane, why);
    keel_segment_detach(&pipe->segment, pipe->lane.engine->client);
    for (struct early_message *message; (message = pipe->early); free(message))
        pipe->early = message->next;
    free(pipe->arriving);
    if (keel_parcel_pending(&pipe->head_parcel))
        keel_post_bury(pipe->lane.engine->post, pipe);
    else
        free(pipe);
}
