#include "control/soundness.h"

#include <string.h>

#include "base/clock.h"
#include "control/bytes.h"
#include "control/scene.h"

bool keel_seat_is_sound(const struct keel_seat *seat)
{
    return seat->node >= 0 && memchr(seat->host, '\0', sizeof seat->host) &&
           memchr(seat->contact.address, '\0', sizeof seat->contact.address);
}

static bool fits(const struct keel_roster *roster, int places, const struct keel_seat *seat)
{
    return keel_seat_is_sound(seat) && seat->node < roster->nodes && seat->place >= KEEL_NO_PLACE &&
           seat->place < places;
}

bool keel_roster_is_sound(const struct keel_blob *blob)
{
    const struct keel_roster *roster = blob ? (const struct keel_roster *)blob->data : NULL;
    if (!blob || blob->size < sizeof *roster || roster->places < 1 || roster->nodes < roster->places ||
        blob->size != keel_roster_size(roster->nodes, roster->places) ||
        !memchr(roster->job_id, '\0', sizeof roster->job_id))
        return false;
    const int32_t *first_ranks = keel_roster_first_ranks(roster);
    for (int node = 0; node < roster->nodes; node++)
        if (roster->seats[node].node != node || !fits(roster, roster->places, &roster->seats[node]) ||
            (node < roster->places && first_ranks[node] >= first_ranks[node + 1]))
            return false;
    return first_ranks[0] == 0;
}

static bool shape_fits(const struct keel_roster *roster, const struct keel_shape *shape)
{
    if (shape->count < 0 || shape->count > KEEL_MOST_LEFT_OUT || shape->count >= roster->places)
        return false;
    for (int i = 0; i < shape->count; i++)
        if (shape->left_out[i] <= (i ? shape->left_out[i - 1] : -1) || shape->left_out[i] >= roster->places)
            return false;
    return true;
}

/* For bools that lie side by side. To read one that is neither 0 nor 1 is undefined. */
static bool are_flags(const bool *first, const bool *last)
{
    for (const unsigned char *byte = (const void *)first; byte <= (const unsigned char *)last; byte++)
        if (*byte > 1)
            return false;
    return true;
}

/* It can be added to a time, or taken from one. */
static bool is_lapse(int64_t ns)
{
    return ns > -KEEL_NEVER / 4 && ns < KEEL_NEVER / 4;
}

static bool span_fits(const struct keel_roster *roster, struct keel_rank_span ranks)
{
    return ranks.first >= 0 && ranks.count >= 0 && ranks.first <= keel_roster_world(roster) - ranks.count;
}

static bool event_is_sound(const struct keel_event *event)
{
    return are_flags(&event->from_outside, &event->drifted) &&
           are_flags(&event->ready.replaceable, &event->ready.replaceable) && is_lapse(event->stepping_ns);
}

bool keel_item_is_sound(const struct keel_roster *roster, const struct keel_item *item)
{
    switch (item->kind) {
    case KEEL_ITEM_EVENT:
        return event_is_sound(&item->event);
    case KEEL_ITEM_LOST:
    case KEEL_ITEM_SEATED:
        return span_fits(roster, item->loss.ranks);
    case KEEL_ITEM_VERDICT:
        return span_fits(roster, item->verdict.lost);
    case KEEL_ITEM_RECOVERED:
        return are_flags(&item->recovered.restarted, &item->recovered.exact);
    default:
        return true;
    }
}

static bool news_is_sound(const struct keel_roster *roster, const struct keel_view *view)
{
    size_t offset = 0;
    for (const struct keel_item *item;
         (item = keel_items_next(keel_view_news(view), view->news_size, &offset));)
        if (!keel_item_is_sound(roster, item))
            return false;
    return offset == view->news_size;
}

static bool course_is_sound(const struct keel_roster *roster, const struct keel_course *course)
{
    return are_flags(&course->managed, &course->restarted) &&
           are_flags(&course->custody.kept, &course->custody.shrunk) &&
           course->undecided < keel_roster_world(roster) && is_lapse(course->recovering_for_ns) &&
           (unsigned)course->strategy < KEEL_STRATEGIES && (unsigned)course->errand < KEEL_STRATEGIES;
}

bool keel_view_is_sound(const struct keel_roster *roster, const struct keel_blob *blob)
{
    const struct keel_view *view = keel_view_in(blob);
    if (!view || blob->size < sizeof *view ||
        blob->size != sizeof *view + view->changes * sizeof(struct keel_change) + view->news_size ||
        view->controller < 0 || view->controller >= roster->nodes ||
        !course_is_sound(roster, &view->course) || !shape_fits(roster, &view->shape))
        return false;
    const struct keel_change *changes = keel_view_changes(view);
    for (uint32_t i = 0; i < view->changes; i++)
        if (!fits(roster, roster->places - view->shape.count, &changes[i].seat) ||
            (i > 0 && changes[i - 1].seat.node >= changes[i].seat.node))
            return false;
    return news_is_sound(roster, view);
}
