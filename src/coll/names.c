/* A group's name in the epoch, from which the keys of its segments and the tags of its messages follow.
 *
 * Twins, which are groups with one key, are numbered anew in every epoch: a replacement has none of those
 * that were made in the loop, and the survivors may have some that they will never use again. */
#include "coll/spanning.h"

#include <stdlib.h>

#include "base/error.h"

/* How often groups with one key have been named in the epoch. */
struct keel_namesake {
    struct keel_namesake *next;
    uint64_t key, count;
};

static struct keel_namesake *namesake_of(struct keel_engine *engine, uint64_t key)
{
    struct keel_namesake *namesake = engine->namesakes;
    while (namesake && namesake->key != key)
        namesake = namesake->next;
    if (!namesake && (namesake = malloc(sizeof *namesake))) {
        *namesake = (struct keel_namesake){engine->namesakes, key, 0};
        engine->namesakes = namesake;
    }
    return namesake;
}

/* The engine lists its groups from the newest to the oldest. */
static struct keel_group *unnamed_elder(const struct keel_group *group)
{
    struct keel_group *elder = group->next;
    while (elder && (elder->named || elder->key != group->key))
        elder = elder->next;
    return elder;
}

int keel_group_name(struct keel_group *group, bool after_elders, struct keel_error *err)
{
    if (group->named)
        return KEEL_OK;
    struct keel_namesake *namesake = namesake_of(group->lane.engine, group->key);
    if (!namesake)
        return keel_fail_nomem(err);
    for (const struct keel_group *twin = group; twin; twin = after_elders ? unnamed_elder(twin) : NULL)
        namesake->count++;
    uint64_t number = namesake->count;
    for (struct keel_group *twin = group; twin; twin = after_elders ? unnamed_elder(twin) : NULL) {
        twin->name = (twin->key + --number) * KEEL_CHANNELS;
        twin->named = true;
    }
    return KEEL_OK;
}

void keel_engine_forget_names(struct keel_engine *engine)
{
    for (struct keel_group *group = engine->groups; group; group = group->next)
        group->named = false;
    for (struct keel_namesake *namesake; (namesake = engine->namesakes); free(namesake))
        engine->namesakes = namesake->next;
}
