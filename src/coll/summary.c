/* Every collective across nodes begins alike, whatever its members believe it to be: summaries go up the tree
 * over group ranks, the two halves' first ranks swap theirs, and the whole comes down again. A summary says
 * whether its subtree's labels agree. It also carries the data of a small collective, which then needs no
 * more. */
#include "coll/spanning.h"

#include <stdlib.h>

/* Two members move no more bytes this way than in rounds. With more, everyone gets everything. */
#define SMALL_FOR_TWO (128 * KEEL_KIB)
#define SMALL (16 * KEEL_KIB)

struct summary {
    struct keel_label label; /* of the subtree's first rank; an all-to-all-v has the sum of the balances */
    uint32_t differs;
    uint32_t size;
    char data[]; /* the subtree's sum, or else its inputs in rank order */
};

struct keel_summit {
    enum { CLIMBING, CROSSING, DESCENDING } stage;
    int level, top;  /* of the child that is awaited, and of the parent */
    size_t capacity; /* of a summary's data */
    bool small;
    struct summary *own, *other, *whole;
    struct keel_parcel incoming, outgoing[32]; /* by level */
    alignas(max_align_t) char memory[];
};

static size_t capacity_for(const struct keel_group *group)
{
    return group->size == 2 ? SMALL_FOR_TWO : SMALL;
}

struct keel_summit *keel_summit_create(const struct keel_group *group)
{
    size_t stride = sizeof(struct summary) + capacity_for(group);
    struct keel_summit *summit = malloc(sizeof *summit + 3 * stride);
    if (!summit)
        return NULL;
    *summit = (struct keel_summit){.top = group->rank ? __builtin_ctz((unsigned)group->rank)
                                                      : keel_tree_levels(group->size) - 1,
                                   .capacity = capacity_for(group),
                                   .own = (struct summary *)summit->memory,
                                   .other = (struct summary *)(summit->memory + stride),
                                   .whole = (struct summary *)(summit->memory + 2 * stride)};
    return summit;
}

void keel_summit_destroy(struct keel_summit *summit, struct keel_post *post)
{
    bool pending = summit && keel_parcel_pending(&summit->incoming);
    for (int level = 0; summit && level <= summit->top; level++)
        pending |= keel_parcel_pending(&summit->outgoing[level]);
    if (pending)
        keel_post_bury(post, summit);
    else
        free(summit);
}

/* ---- The data of a small collective ---- */

static size_t all_parts(const struct keel_shape *shape)
{
    return shape->in_offsets ? shape->in_offsets[shape->size] : shape->bytes * (size_t)shape->size;
}

static size_t input_size(const struct keel_shape *shape)
{
    switch (shape->kind) {
    case KEEL_CALL_BROADCAST:
        return shape->rank == shape->root ? shape->bytes : 0;
    case KEEL_CALL_SCATTER:
        return shape->rank == shape->root ? all_parts(shape) : 0;
    case KEEL_CALL_REDUCE_SCATTER:
    case KEEL_CALL_REDUCE_SCATTERV:
    case KEEL_CALL_ALLTOALL:
        return all_parts(shape);
    default:
        return shape->bytes;
    }
}

static bool is_small(const struct keel_shape *shape, size_t capacity)
{
    switch (shape->kind) {
    case KEEL_CALL_ALLTOALLV:
        return false; /* no member knows */
    case KEEL_CALL_ALLTOALL:
        return all_parts(shape) <= capacity / (size_t)shape->size;
    case KEEL_CALL_BROADCAST:
    case KEEL_CALL_REDUCE:
    case KEEL_CALL_ALLREDUCE:
        return shape->bytes <= capacity / shape->widening;
    default:
        return all_parts(shape) <= capacity / shape->widening;
    }
}

static void deliver(const struct keel_task *task, const char *whole)
{
    const struct keel_shape *shape = &task->shape;
    struct keel_extent part = keel_part_of(shape->in_offsets, shape->bytes, shape->rank);
    switch (shape->kind) {
    case KEEL_CALL_ALLTOALL:
        for (size_t rank = 0; part.size > 0 && rank < (size_t)shape->size; rank++)
            memcpy(task->out + rank * part.size, whole + rank * all_parts(shape) + part.offset, part.size);
        return;
    case KEEL_CALL_BROADCAST:
        part = (struct keel_extent){0, shape->rank == shape->root ? 0 : shape->bytes};
        break;
    case KEEL_CALL_REDUCE:
    case KEEL_CALL_ALLREDUCE:
        part.offset = 0;
        break;
    case KEEL_CALL_GATHER:
    case KEEL_CALL_ALLGATHER:
    case KEEL_CALL_ALLGATHERV:
        part = (struct keel_extent){0, all_parts(shape)};
        break;
    default:
        break;
    }
    bool only_at_root = shape->kind == KEEL_CALL_REDUCE || shape->kind == KEEL_CALL_GATHER;
    if (part.size > 0 && (!only_at_root || shape->rank == shape->root))
        keel_task_convert(task, task->stages.finish, task->out, whole + part.offset * shape->widening,
                          part.size);
}

/* `to` may be `left`. */
static void merge(const struct keel_task *task, struct summary *to, const struct summary *left,
                  const struct summary *right)
{
    struct summary merged = *left;
    merged.differs |=
        right->differs || !keel_labels_match(task->group->lane.engine, &left->label, &right->label);
    if (merged.differs) {
        merged.size = 0;
    } else if (merged.label.call.kind == KEEL_CALL_ALLTOALLV) {
        merged.label.call.count += right->label.call.count;
    } else if (task->stages.combine) {
        keel_task_combine(task, to->data, left->data, right->data, left->size / task->shape.widening);
    } else {
        keel_task_convert(task, NULL, to->data, left->data, left->size);
        memcpy(to->data + left->size, right->data, right->size);
        merged.size += right->size;
    }
    *to = merged;
}

/* ---- Up, across and down ---- */

static int peer_at(const struct keel_group *group, int level)
{
    /* NOLINTNEXTLINE(clang-analyzer-core.UndefinedBinaryOperatorResult): such a group has a level */
    return group->members[group->rank ^ 1 << level];
}

static bool has_child(const struct keel_summit *summit, const struct keel_group *group, int level)
{
    return level < summit->top && group->rank + (1 << level) < group->size;
}

static void send(struct keel_summit *summit, struct keel_group *group, int level,
                 const struct summary *summary)
{
    keel_post_send(group->lane.engine->post, peer_at(group, level), group->name + KEEL_CHANNEL_SUMMARIES,
                   summary, sizeof *summary + summary->size, &summit->outgoing[level]);
}

static bool is_at_the_top(const struct keel_summit *summit, const struct keel_group *group)
{
    return summit->top == keel_tree_levels(group->size) - 1;
}

/* Await the next child, or else tell the parent and await that. */
static void climb(struct keel_summit *summit, struct keel_group *group)
{
    if (!has_child(summit, group, summit->level)) {
        summit->level = summit->top;
        summit->stage = CROSSING;
    }
    bool from_above = summit->stage == CROSSING && !is_at_the_top(summit, group);
    group->lane.awaited = peer_at(group, summit->level);
    keel_post_receive(group->lane.engine->post, group->lane.awaited, group->name + KEEL_CHANNEL_SUMMARIES,
                      from_above ? summit->whole : summit->other, sizeof(struct summary) + summit->capacity,
                      &summit->incoming);
    if (summit->stage == CROSSING)
        send(summit, group, summit->top, summit->own);
}

void keel_summit_begin(struct keel_summit *summit, const struct keel_task *task)
{
    summit->stage = CLIMBING;
    summit->level = 0;
    summit->small = is_small(&task->shape, summit->capacity);
    size_t size = summit->small ? input_size(&task->shape) : 0;
    *summit->own = (struct summary){.label = task->label, .size = (uint32_t)(size * task->shape.widening)};
    if (size > 0)
        keel_task_convert(task, task->stages.widen, summit->own->data, task->in, size);
    task->group->lane.needs_call = true;
    climb(summit, task->group);
}

/* Two members of an all-reduce have none to pass the sum to, and it can go straight to their outputs. */
static bool can_sum_in_output(const struct keel_summit *summit, const struct keel_task *task)
{
    return task->shape.size == 2 && task->shape.kind == KEEL_CALL_ALLREDUCE && task->shape.widening == 1 &&
           summit->own->size > 0 &&
           keel_labels_match(task->group->lane.engine, &summit->own->label, &summit->other->label);
}

static void descend(struct keel_summit *summit, const struct keel_task *task)
{
    struct keel_group *group = task->group;
    struct summary *whole = summit->whole;
    const struct summary *left = group->rank == 0 ? summit->own : summit->other;
    const struct summary *right = group->rank == 0 ? summit->other : summit->own;
    const char *result = whole->data;
    if (can_sum_in_output(summit, task)) {
        keel_task_combine(task, task->out, left->data, right->data, left->size);
        *whole = (struct summary){0};
        result = task->out;
    } else if (is_at_the_top(summit, group)) {
        merge(task, whole, left, right);
    }
    whole->differs |= whole->label.call.kind == KEEL_CALL_ALLTOALLV && whole->label.call.count != 0;
    for (int level = summit->top - 1; level >= 0; level--)
        if (has_child(summit, group, level))
            send(summit, group, level, whole);
    if (summit->small && !whole->differs)
        deliver(task, result);
    summit->stage = DESCENDING;
    group->lane.needs_call = false;
}

int keel_summit_advance(struct keel_summit *summit, const struct keel_task *task, bool *moved)
{
    while (summit->stage != DESCENDING) {
        if (!keel_parcel_arrived(&summit->incoming))
            return KEEL_PENDING;
        *moved = true;
        if (summit->stage == CROSSING) {
            descend(summit, task);
        } else {
            merge(task, summit->own, summit->own, summit->other);
            summit->level++;
            climb(summit, task->group);
        }
    }
    for (int level = 0; level <= summit->top; level++) {
        const struct keel_parcel *parcel = &summit->outgoing[level];
        if (task->parting ? keel_parcel_pending(parcel) : !keel_parcel_arrived(parcel)) {
            task->group->lane.awaited = peer_at(task->group, level);
            return KEEL_PENDING;
        }
    }
    if (summit->whole->differs)
        return KEEL_EMISMATCH;
    return summit->small ? KEEL_DONE : KEEL_OK;
}
