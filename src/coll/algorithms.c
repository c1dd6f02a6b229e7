/* What each collective puts in its slot in a round, and what it takes from the others' slots.
 *
 * A slot holds either one piece for all readers, or one cell for each. Every element is reduced in one
 * kernel call over all members in rank order, so no choice made here can change a result.
 *
 * Data for a single reader changes sides at every lap of the ring: a rank writes where it last read. A
 * processor that reads a line which another has just written usually gets it for itself, so the line then
 * crosses between the caches once for each use, and not twice. That more than halves the time. */
#include "coll/internal.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/streaming.h"

/* Up to this many bytes, one round in which everyone reduces everything beats two that share the work. */
#define DIRECT_ALLREDUCE (8 * KEEL_KIB)
/* Data that goes one way is cut into a few pieces, so that the readers work while the writer still copies. */
#define SMALLEST_PIECE (16 * KEEL_KIB)
/* A ring of larger ones would not stay in a core's own cache. */
#define LARGEST_PIECE (64 * KEEL_KIB)
/* How many rounds after its inputs a reduced piece goes out. With 2, a rank has work while a peer lags. */
#define RESULT_LAG 2
/* A result of this size would not stay in the caches, so it is written past them. */
#define STREAMED_RESULT (16 * KEEL_MIB)

struct span {
    size_t offset, size;
};

static struct span piece_of(const struct keel_request *request, struct span whole, size_t round)
{
    size_t skipped = KEEL_LESSER(round * request->piece, whole.size);
    return (struct span){whole.offset + skipped, KEEL_LESSER(request->piece, whole.size - skipped)};
}

/* A round's piece of a rank's part, in a buffer that holds all the parts. */
static struct span part_piece(const struct keel_request *request, const size_t *offsets, int rank,
                              size_t round)
{
    struct span part = offsets ? (struct span){offsets[rank], offsets[rank + 1] - offsets[rank]}
                               : (struct span){(size_t)rank * request->bytes, request->bytes};
    return piece_of(request, part, round);
}

/* A round's piece of a buffer that holds just this rank's part. */
static struct span own_piece(const struct keel_request *request, size_t round)
{
    return piece_of(request, (struct span){0, request->bytes}, round);
}

static char *payload_of(const struct keel_request *request, int rank, size_t round)
{
    return keel_slot_payload(keel_group_slot(request->group, rank, round), request->largest);
}

/* A tiny payload stays in its writer's line, beside the flag. */
static bool has_changed_sides(const struct keel_request *request, size_t round)
{
    return (request->group->next_round + round) / KEEL_RING_SLOTS % 2 && request->largest > KEEL_SLOT_TINY;
}

/* Where a writer puts a round's data for one reader, or with `reader` itself, for all. */
static char *place_of(const struct keel_request *request, int writer, int reader, size_t round)
{
    bool changed = has_changed_sides(request, round);
    if (!request->algorithm->cells)
        return payload_of(request, changed && request->group->size == 2 ? !writer : writer, round);
    return payload_of(request, changed ? reader : writer, round) +
           (size_t)(changed ? writer : reader) * request->piece;
}

static char *place_for(const struct keel_request *request, int reader, size_t round)
{
    return place_of(request, request->group->rank, reader, round);
}

static char *place_from(const struct keel_request *request, int writer, size_t round)
{
    return place_of(request, writer, request->group->rank, round);
}

static void stage(const struct keel_request *request, char *to, struct span from)
{
    if (from.size > 0)
        keel_stage(&request->group->stager, to, (const char *)request->op.in + from.offset, from.size);
}

static void deliver(const struct keel_request *request, struct span to, const char *from)
{
    if (to.size == 0 || (char *)request->op.out + to.offset == from)
        return;
    if (request->streams)
        keel_copy_streaming((char *)request->op.out + to.offset, from, to.size);
    else
        memcpy((char *)request->op.out + to.offset, from, to.size);
}

static void deliver_own(const struct keel_request *request, struct span to, struct span from)
{
    if (to.size > 0)
        deliver(request, to, (const char *)request->op.in + from.offset);
}

/* Reduce this rank's input at `from` with what each peer has for it. */
static void reduce_into(const struct keel_request *request, struct span to, struct span from, size_t round)
{
    struct keel_group *group = request->group;
    if (to.size == 0)
        return;
    for (int rank = 0; rank < group->size; rank++)
        group->inputs[rank] = place_from(request, rank, round);
    group->inputs[group->rank] = (const char *)request->op.in + from.offset;
    request->kernel((char *)request->op.out + to.offset, group->inputs, group->size,
                    to.size / request->element);
}

static bool is_root(const struct keel_request *request)
{
    return request->op.root == request->group->rank;
}

/* ---- One piece for all readers ---- */

static void share(struct keel_request *request, size_t round)
{
    stage(request, place_for(request, request->group->rank, round), own_piece(request, round));
}

static void share_from_root(struct keel_request *request, size_t round)
{
    if (is_root(request))
        share(request, round);
}

static void share_with_root(struct keel_request *request, size_t round)
{
    if (!is_root(request))
        share(request, round);
}

static void take_root(struct keel_request *request, size_t round)
{
    if (!is_root(request))
        deliver(request, own_piece(request, round), place_from(request, request->op.root, round));
}

static void take_all(struct keel_request *request, size_t round)
{
    struct keel_group *group = request->group;
    /* First its own piece: where in equals out, rank 0's is about to land on it. */
    deliver_own(request, part_piece(request, request->out_offsets, group->rank, round),
                own_piece(request, round));
    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank)
            deliver(request, part_piece(request, request->out_offsets, rank, round),
                    place_from(request, rank, round));
}

static void take_all_at_root(struct keel_request *request, size_t round)
{
    if (is_root(request))
        take_all(request, round);
}

static void reduce_all(struct keel_request *request, size_t round)
{
    struct span piece = own_piece(request, round);
    reduce_into(request, piece, piece, round);
}

static void reduce_all_at_root(struct keel_request *request, size_t round)
{
    if (is_root(request))
        reduce_all(request, round);
}

/* ---- One cell for each reader ---- */

static void deal(struct keel_request *request, size_t round)
{
    for (int rank = 0; rank < request->group->size; rank++)
        if (rank != request->group->rank)
            stage(request, place_for(request, rank, round),
                  part_piece(request, request->in_offsets, rank, round));
}

static void deal_from_root(struct keel_request *request, size_t round)
{
    if (is_root(request))
        deal(request, round);
}

static void take_cells(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    for (int rank = 0; rank < request->group->size; rank++) {
        struct span to = part_piece(request, request->out_offsets, rank, round);
        if (rank == self)
            deliver_own(request, to, part_piece(request, request->in_offsets, self, round));
        else
            deliver(request, to, place_from(request, rank, round));
    }
}

static void take_root_cell(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    if (is_root(request))
        deliver_own(request, own_piece(request, round), part_piece(request, NULL, self, round));
    else
        deliver(request, own_piece(request, round), place_from(request, request->op.root, round));
}

static void reduce_cells(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    reduce_into(request, own_piece(request, round), part_piece(request, request->in_offsets, self, round),
                round);
}

/* ---- A large all-reduce: each rank reduces one stripe of a round, and shares it in its own cell later ----
 */

static struct span stripe_of(const struct keel_request *request, int rank, size_t round)
{
    return own_piece(request, round * (size_t)request->group->size + (size_t)rank);
}

static void deal_stripes(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    for (int rank = 0; rank < request->group->size; rank++)
        if (rank != self)
            stage(request, place_for(request, rank, round), stripe_of(request, rank, round));
    if (round >= (size_t)request->lag) {
        struct span result = stripe_of(request, self, round - request->lag);
        keel_stage(&request->group->stager, place_for(request, self, round),
                   (char *)request->op.out + result.offset, result.size);
    }
}

static void reduce_stripes(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    struct span stripe = stripe_of(request, self, round);
    reduce_into(request, stripe, stripe, round);
    for (int rank = 0; round >= (size_t)request->lag && rank < request->group->size; rank++)
        if (rank != self)
            deliver(request, stripe_of(request, rank, round - request->lag),
                    place_of(request, rank, rank, round));
}

/* ---- The choice ---- */

static const struct keel_algorithm striped = {deal_stripes, reduce_stripes, .cells = true};

static const struct keel_algorithm algorithms[KEEL_CALL_KINDS] = {
    [KEEL_CALL_BARRIER] = {share_from_root, take_root, .cells = false},
    [KEEL_CALL_BROADCAST] = {share_from_root, take_root, .cells = false},
    [KEEL_CALL_REDUCE] = {share_with_root, reduce_all_at_root, .cells = false},
    [KEEL_CALL_ALLREDUCE] = {share, reduce_all, .cells = false},
    [KEEL_CALL_ALLGATHER] = {share, take_all, .cells = false},
    [KEEL_CALL_ALLGATHERV] = {share, take_all, .cells = false},
    [KEEL_CALL_GATHER] = {share_with_root, take_all_at_root, .cells = false},
    [KEEL_CALL_REDUCE_SCATTER] = {deal, reduce_cells, .cells = true},
    [KEEL_CALL_REDUCE_SCATTERV] = {deal, reduce_cells, .cells = true},
    [KEEL_CALL_ALLTOALL] = {deal, take_cells, .cells = true},
    [KEEL_CALL_ALLTOALLV] = {deal, take_cells, .cells = true},
    [KEEL_CALL_SCATTER] = {deal_from_root, take_root_cell, .cells = true},
};

/* Turns counts into byte offsets, and returns the largest part. */
static size_t accumulate(const struct keel_request *request, const size_t *counts, size_t *offsets)
{
    size_t largest = 0;
    offsets[0] = 0;
    for (int rank = 0; rank < request->group->size; rank++) {
        size_t part = counts[rank] * request->element;
        offsets[rank + 1] = offsets[rank] + part;
        largest = KEEL_GREATER(largest, part);
    }
    return largest;
}

/* Members may know different counts, so the layout must not depend on them. */
static int plan_varying(struct keel_request *request, size_t room, struct keel_error *err)
{
    struct keel_group *group = request->group;
    size_t entries = (size_t)group->size + 1;
    if (!(request->in_offsets = malloc(2 * entries * sizeof(size_t))))
        return keel_fail_nomem(err);
    request->out_offsets = request->in_offsets + entries;
    size_t in = accumulate(request, request->op.in_counts, request->in_offsets);
    size_t out = accumulate(request, request->op.out_counts, request->out_offsets);
    request->bytes = request->op.in_counts[group->rank] * request->element;
    request->piece = room;
    request->largest = group->capacity;
    request->rounds = keel_divide_up(KEEL_GREATER(in, out), room);
    return KEEL_OK;
}

static size_t choose_piece(const struct keel_request *request, size_t part, size_t room)
{
    /* Where ranks share processors, every round costs a switch between them: take the fewest. */
    if (part <= SMALLEST_PIECE || request->engine->board->crowded)
        return KEEL_LESSER(part, room);
    size_t piece = part;
    if (keel_call_traits[request->op.kind].rooted)
        piece = KEEL_GREATER(keel_round_up(part / KEEL_RING_SLOTS, KEEL_CACHE_LINE), SMALLEST_PIECE);
    return KEEL_LESSER(KEEL_LESSER(piece, LARGEST_PIECE), room);
}

/* A sum is written where its input has just been read, or is small beside it. */
static bool streams_result(const struct keel_request *request)
{
    const struct keel_group *group = request->group;
    return !request->kernel && request->bytes * (size_t)group->size >= STREAMED_RESULT &&
           keel_op_result_size(group, &request->op) >= STREAMED_RESULT;
}

static void plan_uniform(struct keel_request *request, size_t room)
{
    size_t members = (size_t)request->group->size, part = request->bytes;
    if (request->algorithm == &striped)
        part = keel_round_up(keel_divide_up(part, members), KEEL_CACHE_LINE);
    request->piece = choose_piece(request, part, room);
    request->largest = request->algorithm->cells ? request->piece * members : request->piece;
    request->rounds = part <= request->piece ? 1 : keel_divide_up(part, request->piece);
    if (request->algorithm == &striped) {
        request->lag = (int)KEEL_LESSER(request->rounds, RESULT_LAG);
        request->rounds += request->lag;
    }
}

int keel_request_plan(struct keel_request *request, struct keel_error *err)
{
    const struct keel_group *group = request->group;
    const struct keel_op *op = &request->op;
    bool stripes = op->kind == KEEL_CALL_ALLREDUCE && group->size > 2 && request->bytes > DIRECT_ALLREDUCE;
    request->algorithm = stripes ? &striped : &algorithms[op->kind];
    request->lag = KEEL_RING_SLOTS;
    if (keel_call_traits[op->kind].reduces)
        request->kernel = keel_kernel_find(op->type, op->reduction);
    request->streams = streams_result(request);
    size_t room = group->capacity;
    if (request->algorithm->cells)
        room = room / (size_t)group->size / KEEL_CACHE_LINE * KEEL_CACHE_LINE;
    int rc = KEEL_OK;
    if (op->in_counts)
        rc = plan_varying(request, room, err);
    else
        plan_uniform(request, room);
    request->rounds = KEEL_GREATER(request->rounds, 1);
    request->label.rounds = (uint32_t)request->rounds;
    return rc;
}

static_assert(KEEL_SLOT_TINY <= KEEL_LESSER(DIRECT_ALLREDUCE, SMALLEST_PIECE), "what is tiny is not cut up");

bool keel_op_produce_tiny(const struct keel_group *group, const struct keel_op *op)
{
    const struct keel_algorithm *algorithm = &algorithms[op->kind];
    size_t bytes = op->count * keel_type_size(op->type);
    bool all_share = algorithm->produce == share;
    if ((!all_share && algorithm->produce != share_from_root) || op->in_counts || bytes > KEEL_SLOT_TINY)
        return false;
    if (bytes > 0 && (all_share || op->root == group->rank))
        memcpy(keel_slot_payload(keel_group_slot(group, group->rank, 0), bytes), op->in, bytes);
    return true;
}
