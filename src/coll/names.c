/* A group's name in the epoch, from which the keys of its segments and the tags of its messages follow.
 *
 * Twins, which are groups with one key, are numbered anew in every epoch, since a replacement has none of
 * those that were made in the loop. It makes a group where the survivors make one too, or else where they use
 * one that they have kept, and no rank can see which. Where that matters, all ranks start again. */
#include "coll/spanning.h"

#include <poll.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"

/* A late rank that hides behind a waiting one of another node costs one needless restart after this. */
#define DOUBT_FOR (10 * KEEL_SECOND)
#define LONGEST_GAP KEEL_SECOND
#define ASK_EVERY_MS 200

/* The groups that have one key. */
struct keel_twins {
    struct keel_twins *next;
    uint64_t key;
    uint64_t named, kept; /* in this epoch, and from earlier ones */
    /* One was destroyed after the step that made it: at any time, and before this epoch. A replacement may
     * make it again, only to destroy it. */
    bool outlived, outlived_before;
};

struct keel_twins *keel_engine_twins(struct keel_engine *engine, uint64_t key)
{
    struct keel_twins *twins = engine->twins;
    while (twins && twins->key != key)
        twins = twins->next;
    if (!twins && (twins = malloc(sizeof *twins))) {
        *twins = (struct keel_twins){.next = engine->twins, .key = key};
        engine->twins = twins;
    }
    return twins;
}

void keel_engine_free_twins(struct keel_engine *engine)
{
    for (struct keel_twins *twins; (twins = engine->twins); free(twins))
        engine->twins = twins->next;
}

void keel_engine_forget_names(struct keel_engine *engine)
{
    for (struct keel_twins *twins = engine->twins; twins; twins = twins->next) {
        twins->named = twins->kept = 0;
        twins->outlived_before = twins->outlived;
    }
    for (struct keel_group *group = engine->groups; group; group = group->next) {
        group->named = group->in_doubt = false;
        group->twins->kept++;
    }
}

static void name(struct keel_group *group)
{
    group->name = (group->key + group->twins->named++) * KEEL_CHANNELS;
    group->named = true;
    group->doubted_at_ns = 0;
}

void keel_group_name_as_new(struct keel_group *group)
{
    group->in_doubt = group->twins->kept > 0 || group->twins->outlived_before;
    name(group);
}

void keel_group_unname(struct keel_group *group)
{
    group->twins->outlived |= group->made_in != group->lane.engine->stamp;
}

/* It is repeated, as a controller may be lost with it. */
static void ask_for_restart(struct keel_engine *engine)
{
    struct keel_message notice = keel_message_of(KEEL_MSG_UNPAIRED, engine->epoch);
    keel_client_tell(engine->client, &notice);
}

int keel_group_name_at_use(struct keel_group *group, struct keel_error *err)
{
    struct keel_engine *engine = group->lane.engine;
    if (group->twins->kept <= 1 && group->twins->named == 0) {
        group->in_doubt = group->twins->outlived_before;
        name(group);
        return KEEL_OK;
    }
    while (keel_engine_is_current(engine)) {
        ask_for_restart(engine);
        poll(NULL, 0, ASK_EVERY_MS);
        if (keel_client_lost(engine->client))
            engine->orphaned = true;
    }
    return keel_engine_fail_interrupted(engine, err);
}

/* A member that is in another twin waits too. One that computes is only late. */
void keel_group_doubt(struct keel_group *group, int awaited)
{
    int64_t now = keel_now(), passed_ns = KEEL_LESSER(now - group->doubted_at_ns, LONGEST_GAP);
    bool counts = group->doubted_at_ns && keel_engine_sees_waiting(group->lane.engine, awaited, now);
    group->doubted_at_ns = now;
    group->doubted_ns = counts ? group->doubted_ns + passed_ns : 0;
    if (group->doubted_ns < DOUBT_FOR)
        return;
    group->doubted_ns = DOUBT_FOR - ASK_EVERY_MS * KEEL_MS;
    ask_for_restart(group->lane.engine);
}
