/* The controller moves ranks to other nodes: a migration, a downgrade, an upgrade.
 *
 * A migration is a node's loss between two steps, so the spare fetches the snapshots from the buddy. A job
 * that changes its size, or has no buddy, goes through a checkpoint: all ranks end, are saved, and start
 * again. Each step follows from the course alone, so a new controller picks up where the last one was. */
#include "control/controller.h"

static void call_off(struct keel_cluster *c)
{
    struct keel_item news = {.kind = KEEL_ITEM_RESHAPED, .reshaped.errand = keel_course_of(c)->errand};
    keel_draft_announce(&c->controller->draft, news, NULL, 0);
    keel_steering_feed(c, (struct keel_event){.type = KEEL_EV_CALLED_OFF}, NULL);
}

static struct keel_shape without_vacancies(const struct keel_cluster *c)
{
    const struct keel_controller *k = c->controller;
    struct keel_shape shape = {0};
    for (int founder = 0; founder < keel_scene_in(c, NULL).roster->places; founder++) {
        int place = keel_shape_place(&k->draft.head.shape, founder);
        if (place == KEEL_NO_PLACE || k->holders[place] < 0)
            shape.left_out[shape.count++] = founder;
    }
    return shape;
}

/* Places whose own node has come back are the first to return. Spares for vacant places do not count. */
static struct keel_shape with_spares(const struct keel_controller *k)
{
    const struct keel_shape *now = &k->draft.head.shape;
    struct keel_shape shape = {0};
    int strangers = -keel_steering_count_vacant(k);
    for (int node = 0; node < k->draft.roster->nodes; node++)
        strangers += keel_steering_is_spare(k, node) && keel_shape_place(now, node) != KEEL_NO_PLACE;
    for (int i = 0; i < now->count; i++)
        if (!keel_steering_is_spare(k, now->left_out[i]) && strangers-- <= 0)
            shape.left_out[shape.count++] = now->left_out[i];
    return shape;
}

/* Seats that have not changed since the founding get their new places from the roster. */
static void reshape(struct keel_cluster *c, struct keel_shape shape)
{
    struct keel_controller *k = c->controller;
    struct keel_draft *draft = &k->draft;
    struct keel_change *changes = (struct keel_change *)draft->changes.data;
    for (uint32_t i = 0; i < draft->head.changes; i++) {
        int32_t *place = &changes[i].seat.place;
        if (*place != KEEL_NO_PLACE)
            *place = keel_shape_place(&shape, keel_shape_founder(&draft->head.shape, *place));
    }
    shape.changes = draft->head.shape.changes + 1;
    draft->head.shape = shape;
    keel_steering_take_shape(c);
    struct keel_item news = {
        .kind = KEEL_ITEM_RESHAPED,
        .reshaped = {keel_course_of(c)->errand, draft->roster->places, keel_roster_world(draft->roster)}};
    keel_draft_announce(draft, news, NULL, 0);
    keel_steering_feed(c, (struct keel_event){.type = KEEL_EV_RESHAPED, .count = news.reshaped.world}, NULL);
}

/* Nodes may have come and gone since the order. */
static bool is_feasible(const struct keel_cluster *c)
{
    return keel_errands_check(c, keel_course_of(c)->errand, keel_course_of(c)->mover) == KEEL_OBEYED;
}

static void finish(struct keel_cluster *c, bool may)
{
    const struct keel_course *course = keel_course_of(c);
    bool through_disk = course->cleared;
    if (!may || !is_feasible(c)) {
        call_off(c);
        keel_steering_fill_places(c);
        return;
    }
    if (course->errand == KEEL_STRATEGY_MIGRATE)
        keel_steering_lose(c, course->mover, KEEL_LOSS_MOVED, NULL);
    else
        reshape(c, course->errand == KEEL_STRATEGY_DOWNGRADE ? without_vacancies(c)
                                                             : with_spares(c->controller));
    keel_steering_fill_places(c);
    if (through_disk)
        keel_saving_load(c);
}

/* If no snapshot has survived, a downgrade loses no more than waiting for a node would. */
void keel_errands_on_saved(struct keel_cluster *c, enum keel_save_outcome outcome)
{
    bool saved = outcome <= KEEL_SAVE_NEEDLESS ||
                 (outcome == KEEL_SAVE_NOTHING && keel_course_of(c)->errand == KEEL_STRATEGY_DOWNGRADE);
    c->controller->cannot_save = !saved;
    if (keel_course_of(c)->cleared && !c->controller->draft.head.ending.begun)
        finish(c, saved);
}

void keel_errands_advance(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    const struct keel_course *course = keel_course_of(c);
    if (k->draft.head.ending.begun)
        return;
    if (k->draft.head.shape.count && !course->errand && !course->recovering)
        keel_steering_try(c, KEEL_STRATEGY_UPGRADE);
    bool has_buddy = course->errand == KEEL_STRATEGY_MIGRATE && k->draft.roster->places > 1;
    if (course->errand && course->halted && (has_buddy || !is_feasible(c)))
        finish(c, true);
    else if (course->errand && course->halted)
        keel_steering_feed(c, (struct keel_event){.type = KEEL_EV_CLEAR}, NULL);
    if (course->cleared)
        keel_saving_begin(c, KEEL_SAVE_RESIZE);
}
