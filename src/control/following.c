/* Accepting views, and turning each agreed one into duties. A member may miss any number of views: its
 * duties come from the difference between the newest and what it has been told so far. */
#include "control/internal.h"

static void tell(struct keel_cluster *c, enum keel_duty_kind kind)
{
    const struct keel_view *view = keel_view_in(c->committed);
    keel_duty_add(c,
                  (struct keel_duty){
                      .kind = kind, .course = view->course, .ending = view->ending, .place = c->told.place},
                  NULL);
}

static void tell_news(struct keel_cluster *c)
{
    const struct keel_view *view = keel_view_in(c->committed);
    size_t offset = 0;
    for (const struct keel_item *item;
         (item = keel_items_next(keel_view_news(view), view->news_size, &offset));) {
        if (item->number <= c->news_seen)
            continue;
        c->news_seen = item->number;
        if (item->origin == keel_self(c)->member)
            keel_outbox_settle(c, item->report);
        if (item->kind != KEEL_ITEM_MOOT)
            keel_duty_add(c, (struct keel_duty){.kind = KEEL_DO_TELL, .news = item, .course = view->course},
                          c->committed);
    }
}

/* Returns whether that is a change. */
static bool update(uint32_t *told, uint32_t value)
{
    bool changed = *told != value;
    *told = value;
    return changed;
}

static void keep_place(struct keel_cluster *c, const struct keel_view *view, int place)
{
    const struct keel_course *course = &view->course;
    if (update(&c->told.shape, view->shape.changes) || c->told.place != place) {
        c->told.place = place;
        c->told.starts = course->starts;
        c->told.halting = 0;
        tell(c, KEEL_DO_HOST);
    }
    if (update(&c->told.starts, course->starts))
        tell(c, KEEL_DO_KILL);
    if (update(&c->told.epoch, course->epoch))
        tell(c, KEEL_DO_ENTER);
    if (update(&c->told.halting, course->halts + course->released))
        tell(c, KEEL_DO_HALT);
    /* Ranks that all start together need to know where rank 0 is, and would time out on a missing node. */
    if ((view->vacancies == 0 || course->together) && !course->cleared &&
        update(&c->told.started, course->starts))
        tell(c, KEEL_DO_START);
    if (course->resumed_epoch == course->epoch && update(&c->told.resumed_epoch, course->epoch))
        tell(c, KEEL_DO_RESUME);
}

/* News can be gone from the view if an admission of this member fell through after it got its baggage. */
static bool misses_news(const struct keel_cluster *c, const struct keel_view *view)
{
    size_t offset = 0;
    const struct keel_item *oldest = keel_items_next(keel_view_news(view), view->news_size, &offset);
    return (oldest ? oldest->number - 1 : view->news_count) > c->news_seen;
}

/* An application that comes late can seat a member again that was evicted meanwhile, unknown to itself. */
static bool was_out(const struct keel_cluster *c, const struct keel_view *view)
{
    size_t offset = 0;
    for (const struct keel_item *item;
         (item = keel_items_next(keel_view_news(view), view->news_size, &offset));)
        if (item->number > c->news_seen && item->kind == KEEL_ITEM_LOST &&
            item->loss.cause <= KEEL_LOSS_SILENT && item->loss.node == keel_self(c)->node)
            return true;
    return misses_news(c, view);
}

static void commit(struct keel_cluster *c, struct keel_blob *blob)
{
    const struct keel_view *view = keel_view_in(blob);
    const struct keel_seat *seat = keel_scene_seat(keel_scene_in(c, blob), keel_self(c)->node);
    bool first = !c->committed;
    if (seat->member != keel_self(c)->member || (!first && was_out(c, view))) {
        if (view->ending.begun)
            keel_exit_quietly(c, view->ending.status);
        keel_rejoin(c);
        return;
    }
    if (first || view->shape.changes != keel_view_in(c->committed)->shape.changes) {
        keel_blob_drop(c->shaped);
        c->shaped = keel_roster_in_shape(c->roster, &view->shape);
    }
    keel_blob_keep(&c->committed, blob);
    seat = keel_scene_seat(keel_cluster_scene(c), seat->node);
    keel_founding_drop(c);
    if (first)
        tell(c, KEEL_DO_BEGIN);
    tell_news(c);
    if (view->ending.begun && !c->told.ending) {
        c->told.ending = true;
        tell(c, KEEL_DO_END);
    } else if (!view->ending.begun && seat->retired && !c->told.retired) {
        c->told.retired = true;
        tell(c, KEEL_DO_VACATE);
    } else if (!view->ending.begun && seat->place != KEEL_NO_PLACE) {
        keep_place(c, view, seat->place);
    }
    keel_watching_on_commit(c);
    keel_outbox_on_commit(c);
}

void keel_on_view(struct keel_cluster *c, const struct keel_packet *packet)
{
    const struct keel_view *view = keel_view_in(packet->blob);
    if (c->roster && !keel_view_is_sound(keel_scene_in(c, NULL).roster, packet->blob))
        return;
    if (c->roster && !c->committed && misses_news(c, view))
        c->has_baggage = false;
    if (!c->roster || !c->has_baggage) {
        c->joining.asked = true;
        keel_reply(c, packet, (struct keel_packet){.type = KEEL_PACKET_ASK, .number = c->roster != NULL});
        return;
    }
    bool current = view->stamp.term >= c->term, agreed = packet->type == KEEL_PACKET_COMMIT;
    if (current)
        keel_follow(c, keel_scene_seat(keel_scene_in(c, packet->blob), view->controller), view->stamp.term);
    if ((current || agreed) && keel_stamp_after(view->stamp, keel_stamp_of(c->accepted)))
        keel_blob_keep(&c->accepted, packet->blob);
    if (agreed && keel_stamp_after(view->stamp, keel_stamp_of(c->committed)))
        commit(c, packet->blob);
    keel_reply(c, packet,
               (struct keel_packet){.type = KEEL_PACKET_ACCEPTED,
                                    .number = keel_stamp_of(c->committed).version,
                                    .more = c->news_seen});
    /* The controller stays until the others know. */
    if (agreed && view->ending.over && packet->from != keel_self(c)->member)
        keel_exit_quietly(c, view->ending.status);
}
