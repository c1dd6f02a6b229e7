#include "coll/internal.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/error.h"

/* A slot is cut into one cell for each member, and smaller cells would spend their time on flags. */
#define RANKS_PER_CAPACITY 16

/* Returns the caller's place in the list, or an error. */
static int check_members(const struct keel_engine *engine, const int *ranks, int size, struct keel_error *err)
{
    int world = engine->board->world, self = engine->rank, place = -1, highest = -1;
    if (!ranks || size < 1 || size > world)
        return keel_fail(err, KEEL_EINVAL, "a group needs a list of 1 to %d ranks, not %d", world,
                         ranks ? size : 0);
    for (int i = 0; i < size; i++) {
        if (ranks[i] < 0 || ranks[i] >= world)
            return keel_fail(err, KEEL_EINVAL, "a group cannot hold rank %d: the job has ranks 0 to %d",
                             ranks[i], world - 1);
        for (int j = 0; ranks[i] <= highest && j < i; j++)
            if (ranks[j] == ranks[i])
                return keel_fail(err, KEEL_EINVAL, "a group cannot hold rank %d twice", ranks[i]);
        highest = KEEL_GREATER(highest, ranks[i]);
        if (ranks[i] == self)
            place = i;
    }
    return place >= 0 ? place
                      : keel_fail(err, KEEL_EINVAL, "rank %d is not in the group that it makes", self);
}

static void free_group(struct keel_group *group)
{
    free(group->inputs);
    free(group);
}

int keel_group_open(struct keel_engine *engine, const int *ranks, int size, uint64_t ordinal, size_t capacity,
                    struct keel_group **group_out, struct keel_error *err)
{
    int rank = check_members(engine, ranks, size, err);
    if (rank < 0)
        return rank;
    size_t list_size = (size_t)size * sizeof *ranks;
    struct keel_group *group = calloc(1, sizeof *group + list_size);
    if (!group || !(group->inputs = calloc((size_t)size, sizeof *group->inputs))) {
        free(group);
        return keel_fail_nomem(err);
    }
    group->lane = (struct keel_lane){.engine = engine, .advance = keel_group_advance, .awaited = ranks[rank]};
    for (int i = 0; i < size; i++)
        group->lane.spans |= !keel_board_page(engine->board, ranks[i]);
    if (group->lane.spans)
        group->lane.advance = keel_spanning_advance;
    group->rank = rank;
    group->size = size;
    /* XXH3 only adds its seed to the input, so with small seeds other lists of ranks would get the same key.
     */
    group->key = XXH3_64bits_withSeed(ranks, list_size, XXH3_64bits(&ordinal, sizeof ordinal));
    group->mark = XXH3_64bits_withSeed(ranks, list_size, ordinal);
    group->capacity = capacity * keel_divide_up((size_t)size, RANKS_PER_CAPACITY);
    memcpy(group->members, ranks, list_size);
    pthread_mutex_lock(&engine->lock);
    if ((group->twins = keel_engine_twins(engine, group->key))) {
        group->made_in = engine->stamp;
        group->next = engine->groups;
        engine->groups = group;
    }
    pthread_mutex_unlock(&engine->lock);
    if (!group->twins) {
        free_group(group);
        return keel_fail_nomem(err);
    }
    *group_out = group;
    return KEEL_OK;
}

int keel_group_map(struct keel_group *group, struct keel_error *err)
{
    struct keel_engine *engine = group->lane.engine;
    if (group->segment.memory || group->spanning)
        return KEEL_OK;
    if (group->lane.spans)
        return keel_spanning_open(group, err);
    return keel_segment_attach(&group->segment, engine->client, engine->epoch, group->name, group->size,
                               (size_t)group->size * keel_ring_size(group->capacity), err);
}

int keel_group_attach(struct keel_group *group, struct keel_error *err)
{
    pthread_mutex_lock(&group->lane.engine->lock);
    keel_group_name_as_new(group);
    int rc = keel_group_map(group, err);
    pthread_mutex_unlock(&group->lane.engine->lock);
    return rc;
}

void keel_group_unmap(struct keel_group *group, const struct keel_error *why)
{
    for (int i = 0; group->pipes && i < 2 * group->size; i++)
        keel_pipe_close(group->pipes[i], why);
    free(group->pipes);
    group->pipes = NULL;
    keel_spanning_close(group);
    keel_lane_fail(&group->lane, why);
    keel_segment_detach(&group->segment, group->lane.engine->client);
    group->next_round = group->free_below = 0;
    group->noted = 0;
    group->broken = false;
}

void keel_group_destroy(struct keel_group *group)
{
    if (!group)
        return;
    struct keel_engine *engine = group->lane.engine;
    struct keel_error why;
    keel_error_set(&why, KEEL_EINVAL, "the group was destroyed before the operation ended");
    pthread_mutex_lock(&engine->lock);
    keel_group_unmap(group, &why);
    keel_group_unname(group);
    struct keel_group **link = &engine->groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    pthread_mutex_unlock(&engine->lock);
    free_group(group);
}

void keel_group_only_announce(struct keel_group *group)
{
    group->only_announces = true;
}

int keel_rank(const struct keel_group *group)
{
    return group->rank;
}

int keel_size(const struct keel_group *group)
{
    return group->size;
}

void *keel_group_owner(const struct keel_group *group)
{
    return group->lane.engine->owner;
}

uint64_t keel_group_mark(const struct keel_group *group)
{
    return group->mark;
}

const int *keel_group_members(const struct keel_group *group)
{
    return group->members;
}
