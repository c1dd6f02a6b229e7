/* What an operation's arguments mean: whether they are valid, how much they cover, what peers compare. */
#include "coll/internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/error.h"

/* Far beyond any memory, and low enough that no product or round number overflows. */
#define LARGEST_BUFFER ((size_t)1 << 44)

/* How many parts of `count` elements a buffer holds. */
enum extent { NONE, ONE, ALL, ONE_AT_ROOT, ALL_AT_ROOT };

static const struct {
    enum extent in, out;
} extents[KEEL_CALL_KINDS] = {
    [KEEL_CALL_BARRIER] = {NONE, NONE},      [KEEL_CALL_BROADCAST] = {ONE, ONE},
    [KEEL_CALL_REDUCE] = {ONE, ONE_AT_ROOT}, [KEEL_CALL_ALLREDUCE] = {ONE, ONE},
    [KEEL_CALL_ALLGATHER] = {ONE, ALL},      [KEEL_CALL_ALLGATHERV] = {ONE, ALL},
    [KEEL_CALL_REDUCE_SCATTER] = {ALL, ONE}, [KEEL_CALL_REDUCE_SCATTERV] = {ALL, ONE},
    [KEEL_CALL_ALLTOALL] = {ALL, ALL},       [KEEL_CALL_ALLTOALLV] = {ALL, ALL},
    [KEEL_CALL_GATHER] = {ONE, ALL_AT_ROOT}, [KEEL_CALL_SCATTER] = {ALL_AT_ROOT, ONE},
    [KEEL_CALL_SEND] = {ONE, NONE},          [KEEL_CALL_RECV] = {NONE, ONE},
};

/* Gives more than LARGEST_BUFFER for anything too large. */
static size_t buffer_size(const struct keel_group *group, const struct keel_op *op, enum extent extent,
                          const size_t *counts)
{
    if (extent == NONE || (extent >= ONE_AT_ROOT && op->root != group->rank))
        return 0;
    size_t elements = 0;
    if (extent == ONE || extent == ONE_AT_ROOT)
        elements = counts ? counts[group->rank] : op->count;
    else
        for (int rank = 0; rank < group->size; rank++)
            elements += KEEL_LESSER(counts ? counts[rank] : op->count, LARGEST_BUFFER + 1);
    return KEEL_LESSER(elements, LARGEST_BUFFER + 1) * keel_type_size(op->type);
}

size_t keel_op_result_size(const struct keel_group *group, const struct keel_op *op)
{
    return group->only_announces ? 0 : buffer_size(group, op, extents[op->kind].out, op->out_counts);
}

/* True of nearly every call, and quicker to see than how large each buffer is. */
static bool has_plain_buffers(const struct keel_group *group, const struct keel_op *op)
{
    return op->in && op->out && !keel_call_traits[op->kind].varies && op->count <= UINT32_MAX &&
           op->count * (size_t)group->size <= LARGEST_BUFFER / sizeof(uint64_t);
}

static int check_buffers(const struct keel_group *group, const struct keel_op *op, struct keel_error *err)
{
    const char *name = keel_call_traits[op->kind].name;
    if (keel_call_traits[op->kind].varies && (!op->in_counts || !op->out_counts))
        return keel_fail(err, KEEL_EINVAL, "%s: the counts are NULL", name);
    size_t in = buffer_size(group, op, extents[op->kind].in, op->in_counts);
    size_t out = keel_op_result_size(group, op);
    if (in > LARGEST_BUFFER || out > LARGEST_BUFFER)
        return keel_fail(err, KEEL_EINVAL, "%s: the count is too large for any buffer", name);
    if ((in > 0 && !op->in) || (out > 0 && !op->out))
        return keel_fail(err, KEEL_EINVAL, "%s: the %s buffer is NULL", name,
                         in > 0 && !op->in ? "input" : "output");
    return KEEL_OK;
}

int keel_op_check(const struct keel_group *group, const struct keel_op *op, struct keel_error *err)
{
    const struct keel_call_traits *traits = &keel_call_traits[op->kind];
    int other = traits->rooted ? op->root : op->peer;
    if ((unsigned)op->type >= KEEL_TYPE_COUNT)
        return keel_fail(err, KEEL_EINVAL, "%s: %d is no enum keel_type", traits->name, (int)op->type);
    if ((unsigned)op->reduction >= KEEL_REDUCTION_COUNT)
        return keel_fail(err, KEEL_EINVAL, "%s: %d is no enum keel_reduction", traits->name,
                         (int)op->reduction);
    if (traits->reduces && !keel_kernel_find(op->type, op->reduction))
        return keel_fail(err, KEEL_EINVAL, "%s: %s is not defined for %s", traits->name,
                         keel_reduction_name(op->reduction), keel_type_name(op->type));
    if (other < 0 || other >= group->size)
        return keel_fail(err, KEEL_EINVAL, "%s: %s %d is not in the group, which has ranks 0 to %d",
                         traits->name, traits->rooted ? "root" : "peer", other, group->size - 1);
    return has_plain_buffers(group, op) ? KEEL_OK : check_buffers(group, op, err);
}

static uint64_t transfer_digest(int from, int to, size_t count)
{
    uint64_t transfer[] = {(uint64_t)from, (uint64_t)to, count};
    return XXH3_64bits(transfer, sizeof transfer);
}

/* No rank knows all counts of an all-to-all-v. Each adds what it sends and takes away what it expects,
 * so the members' balances sum to zero if they agree. */
static uint64_t balance_of(const struct keel_group *group, const struct keel_op *op)
{
    uint64_t balance = 0;
    for (int peer = 0; peer < group->size; peer++)
        balance += transfer_digest(group->rank, peer, op->in_counts[peer]) -
                   transfer_digest(peer, group->rank, op->out_counts[peer]);
    return balance;
}

static uint64_t count_to_compare(const struct keel_group *group, const struct keel_op *op)
{
    if (op->kind == KEEL_CALL_ALLTOALLV)
        return balance_of(group, op);
    return op->in_counts ? XXH3_64bits(op->in_counts, (size_t)group->size * sizeof *op->in_counts)
                         : op->count;
}

struct keel_call keel_op_call(const struct keel_group *group, const struct keel_op *op)
{
    uint64_t count = count_to_compare(group, op);
    return (struct keel_call){(uint8_t)op->kind, (uint8_t)op->type, (uint16_t)op->reduction, op->root, count};
}

static size_t widening_of(struct keel_call call)
{
    return keel_call_traits[call.kind].reduces ? keel_stages_find(call.type, call.reduction).widening : 1;
}

bool keel_calls_move_alike(struct keel_call a, struct keel_call b)
{
    return a.kind == b.kind && a.root == b.root && (a.count == b.count || a.kind == KEEL_CALL_ALLTOALLV) &&
           keel_type_size(a.type) == keel_type_size(b.type) && widening_of(a) == widening_of(b);
}

void keel_call_describe(struct keel_call call, char *text, size_t size)
{
    if (call.kind == KEEL_CALL_BARRIER || call.kind >= KEEL_CALL_KINDS || call.type >= KEEL_TYPE_COUNT ||
        call.reduction >= KEEL_REDUCTION_COUNT) {
        snprintf(text, size, "%s", keel_call_name(call.kind));
        return;
    }
    const struct keel_call_traits *traits = &keel_call_traits[call.kind];
    char reduction[24] = "", count[32] = "", rest[48] = "";
    if (traits->reduces)
        snprintf(reduction, sizeof reduction, " (%s)", keel_reduction_name(call.reduction));
    if (!traits->varies)
        snprintf(count, sizeof count, "%" PRIu64 " ", call.count);
    if (traits->rooted)
        snprintf(rest, sizeof rest, " with root %d", call.root);
    else if (traits->varies && call.kind != KEEL_CALL_ALLTOALLV)
        snprintf(rest, sizeof rest, " with counts of digest %08x", (unsigned)call.count);
    snprintf(text, size, "%s%s of %s%s%s", traits->name, reduction, count, keel_type_name(call.type), rest);
}
