/* Drives a group's collectives through their rounds.
 *
 * Every member publishes every round, even an empty one, and reads every member's first label before it
 * touches any data. So all members see a disagreement, and none gets a result from it. */
#include "coll/internal.h"

#include "board/bell.h"

static void ring_members(struct keel_group *group)
{
    group->owes_ring = false;
    keel_bell_fence();
    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank)
            keel_engine_ring(group->lane.engine, group->members[rank]);
}

static bool slot_is_free(struct keel_group *group, uint64_t round)
{
    if (round < group->free_below + KEEL_RING_SLOTS)
        return true;
    uint64_t least = round;
    for (int rank = 0; rank < group->size; rank++) {
        uint64_t consumed = keel_ring_consumed(keel_group_ring(group, rank));
        if (rank != group->rank && consumed < least) {
            least = consumed;
            group->lane.awaited = group->members[rank];
        }
    }
    group->free_below = KEEL_GREATER(group->free_below, least);
    return round < group->free_below + KEEL_RING_SLOTS;
}

static bool try_produce(struct keel_group *group, struct keel_request *request)
{
    size_t round = request->produced;
    if (round == request->rounds || round >= request->consumed + request->lag ||
        !slot_is_free(group, group->next_round + round))
        return false;
    struct keel_slot *slot = keel_group_slot(group, group->rank, round);
    request->algorithm->produce(request, round);
    if (round == 0)
        slot->label = request->label;
    keel_slot_publish(slot, group->next_round + round);
    request->produced++;
    return true;
}

bool keel_group_send_ahead(struct keel_group *group, const struct keel_op *op)
{
    if (!group->segment.memory || group->broken || group->only_announces ||
        !slot_is_free(group, group->next_round) || !keel_op_produce_tiny(group, op))
        return false;
    struct keel_slot *slot = keel_group_slot(group, group->rank, 0);
    slot->label =
        (struct keel_label){keel_op_call(group, op), .rounds = 1, .stamp = group->lane.engine->stamp};
    keel_slot_publish(slot, group->next_round);
    group->owes_ring = true;
    return true;
}

/* A member that has left the loop and goes on alone is not this rank's counterpart. It gets the error,
 * and this rank waits on until that member's end shows what went wrong. */
static bool has_arrived(struct keel_group *group, const struct keel_request *request, int rank)
{
    const struct keel_slot *slot = keel_group_slot(group, rank, request->consumed);
    return keel_slot_holds(slot, group->next_round + request->consumed) &&
           (request->consumed > 0 || slot->label.stamp != KEEL_STAMP_EPILOGUE ||
            request->label.stamp == KEEL_STAMP_EPILOGUE);
}

static bool all_arrived(struct keel_group *group, struct keel_request *request)
{
    while (request->arrived < group->size) {
        if (request->arrived == group->rank || has_arrived(group, request, request->arrived)) {
            request->arrived++;
        } else if (request->close_looks > 0 && request->produced == request->rounds) {
            request->close_looks--;
            keel_relax();
        } else {
            group->lane.awaited = group->members[request->arrived];
            return false;
        }
    }
    request->arrived = 0;
    return true;
}

static bool labels_agree(struct keel_group *group, struct keel_request *request)
{
    const struct keel_label *own = &request->label;
    bool balanced = own->call.kind == KEEL_CALL_ALLTOALLV;
    uint64_t balance = own->call.count;
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        const struct keel_label *label = &keel_group_slot(group, rank, 0)->label;
        if (!keel_labels_match(request->engine, label, own))
            return false;
        balance += label->call.count;
        request->rounds = KEEL_GREATER(request->rounds, label->rounds);
    }
    return !balanced || balance == 0;
}

static bool try_consume(struct keel_group *group, struct keel_request *request)
{
    size_t round = request->consumed;
    if (round == request->produced || !all_arrived(group, request))
        return false;
    if (round == 0) {
        if (!labels_agree(group, request)) {
            keel_group_break(group, request);
            return true;
        }
        /* Whoever begins a collective is done with all before it. */
        group->free_below = KEEL_GREATER(group->free_below, group->next_round);
    }
    request->algorithm->consume(request, round);
    if (++request->consumed < request->rounds) {
        keel_ring_consume(keel_group_ring(group, group->rank), group->next_round + round);
        group->owes_ring = true;
    } else {
        /* The next collective's first round tells the members of this one. */
        group->next_round += request->rounds;
        keel_request_finish(request, KEEL_OK);
    }
    return true;
}

bool keel_group_advance(struct keel_lane *lane)
{
    struct keel_group *group = (struct keel_group *)lane;
    bool moved = false;
    while (lane->head) {
        bool produced = try_produce(group, lane->head);
        /* A ring waits for the stores before it, so a consumed round shares one with the next to go out. */
        if (produced || group->owes_ring)
            ring_members(group);
        if (!try_consume(group, lane->head) && !produced)
            break;
        moved = true;
    }
    return moved;
}
