/* What each collective puts in its slot in a round, and what it takes from the others' slots.
 *
 * A slot holds either one piece for all readers, or one cell for each. Every element is reduced in one
 * kernel call over all members in rank order, so no choice made here can change a result. */
#include "coll/internal.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

/* Up to this many bytes, one round in which everyone reduces everything beats two that share the work. */
#define DIRECT_ALLREDUCE (8 * KEEL_KIB)
/* A mid-sized buffer is cut into a few pieces, so that the readers work while the writer still copies. */
#define SMALLEST_PIECE (16 * KEEL_KIB)
/* How many rounds after its inputs a reduced piece goes out. With 2, a rank has work while a peer lags. */
#define RESULT_LAG 2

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

static size_t cell_of(const struct keel_request *request, int rank)
{
    return (size_t)rank * request->piece;
}

static void stage(const struct keel_request *request, char *to, struct span from)
{
    if (from.size > 0)
        keel_stage(&request->group->stager, to, (const char *)request->op.in + from.offset, from.size);
}

static void deliver(const struct keel_request *request, struct span to, const char *from)
{
    if (to.size > 0 && (char *)request->op.out + to.offset != from)
        memcpy((char *)request->op.out + to.offset, from, to.size);
}

static void deliver_own(const struct keel_request *request, struct span to, struct span from)
{
    if (to.size > 0)
        deliver(request, to, (const char *)request->op.in + from.offset);
}

/* Reduce this rank's input at `from` with what each peer has at `cell` of its slot. */
static void reduce_into(const struct keel_request *request, struct span to, struct span from, size_t cell,
                        size_t round)
{
    struct keel_group *group = request->group;
    if (to.size == 0)
        return;
    for (int rank = 0; rank < group->size; rank++)
        group->inputs[rank] = payload_of(request, rank, round) + cell;
    group->inputs[group->rank] = (const char *)request->op.in + from.offset;
    request->kernel((char *)request->op.out + to.offset, group->inputs, group->size,
                    to.size / request->element);
}

static bool is_root(const struct keel_request *request)
{
    return request->op.root == request->group->rank;
}

/* ---- One piece for all readers ---- */

static void share(struct keel_request *request, size_t round, char *payload)
{
    stage(request, payload, own_piece(request, round));
}

static void share_from_root(struct keel_request *request, size_t round, char *payload)
{
    if (is_root(request))
        share(request, round, payload);
}

static void share_with_root(struct keel_request *request, size_t round, char *payload)
{
    if (!is_root(request))
        share(request, round, payload);
}

static void take_root(struct keel_request *request, size_t round)
{
    if (!is_root(request))
        deliver(request, own_piece(request, round), payload_of(request, request->op.root, round));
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
                    payload_of(request, rank, round));
}

static void take_all_at_root(struct keel_request *request, size_t round)
{
    if (is_root(request))
        take_all(request, round);
}

static void reduce_all(struct keel_request *request, size_t round)
{
    struct span piece = own_piece(request, round);
    reduce_into(request, piece, piece, 0, round);
}

static void reduce_all_at_root(struct keel_request *request, size_t round)
{
    if (is_root(request))
        reduce_all(request, round);
}

/* ---- One cell for each reader ---- */

static void deal(struct keel_request *request, size_t round, char *payload)
{
    for (int rank = 0; rank < request->group->size; rank++)
        if (rank != request->group->rank)
            stage(request, payload + cell_of(request, rank),
                  part_piece(request, request->in_offsets, rank, round));
}

static void deal_from_root(struct keel_request *request, size_t round, char *payload)
{
    if (is_root(request))
        deal(request, round, payload);
}

static void take_cells(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    for (int rank = 0; rank < request->group->size; rank++) {
        struct span to = part_piece(request, request->out_offsets, rank, round);
        if (rank == self)
            deliver_own(request, to, part_piece(request, request->in_offsets, self, round));
        else
            deliver(request, to, payload_of(request, rank, round) + cell_of(request, self));
    }
}

static void take_root_cell(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    if (is_root(request))
        deliver_own(request, own_piece(request, round), part_piece(request, NULL, self, round));
    else
        deliver(request, own_piece(request, round),
                payload_of(request, request->op.root, round) + cell_of(request, self));
}

static void reduce_cells(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    reduce_into(request, own_piece(request, round), part_piece(request, request->in_offsets, self, round),
                cell_of(request, self), round);
}

/* ---- A large all-reduce: each rank reduces one stripe of a round, and shares it in its own cell later ----
 */

static struct span stripe_of(const struct keel_request *request, int rank, size_t round)
{
    return own_piece(request, round * (size_t)request->group->size + (size_t)rank);
}

static void deal_stripes(struct keel_request *request, size_t round, char *payload)
{
    int self = request->group->rank;
    for (int rank = 0; rank < request->group->size; rank++)
        if (rank != self)
            stage(request, payload + cell_of(request, rank), stripe_of(request, rank, round));
    if (round >= request->lag) {
        struct span result = stripe_of(request, self, round - request->lag);
        keel_stage(&request->group->stager, payload + cell_of(request, self),
                   (char *)request->op.out + result.offset, result.size);
    }
}

static void reduce_stripes(struct keel_request *request, size_t round)
{
    int self = request->group->rank;
    struct span stripe = stripe_of(request, self, round);
    reduce_into(request, stripe, stripe, cell_of(request, self), round);
    for (int rank = 0; round >= request->lag && rank < request->group->size; rank++)
        if (rank != self)
            deliver(request, stripe_of(request, rank, round - request->lag),
                    payload_of(request, rank, round) + cell_of(request, rank));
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
    size_t piece = keel_round_up(part / KEEL_RING_SLOTS, KEEL_CACHE_LINE);
    return KEEL_LESSER(KEEL_GREATER(piece, SMALLEST_PIECE), room);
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
        request->lag = KEEL_LESSER(request->rounds, RESULT_LAG);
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
