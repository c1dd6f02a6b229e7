/* Who has not entered. A place that is out of patience tells the fence's first place, which need not have
 * entered itself. That calls the roll once for all, and its verdict ends the fence wherever it is not whole.
 */
#include "control/fence_internal.h"

#include <stdlib.h>

#include "base/settings.h"

#define TICKS_TO_ANSWER 10
#define TICKS_TO_VERDICT (2 * TICKS_TO_ANSWER)

enum answer { SILENT, ABSENT, PRESENT };

bool keel_roll_is_being_called(const struct keel_fence *fence)
{
    return fence->roll.answers && !fence->roll.verdict;
}

static void call_roll(struct keel_fence *fence)
{
    for (int seat = 0; seat < fence->count; seat++)
        if (fence->roll.answers[seat] == SILENT)
            keel_fence_post(fence, keel_fence_place_at(fence, seat), KEEL_FENCE_ROLL, 0, NULL);
}

static void give_verdict(struct keel_fence *fence)
{
    struct keel_bytes absent = {0};
    for (int seat = 0; seat < fence->count; seat++)
        if (fence->roll.answers[seat] != PRESENT)
            keel_bytes_append(&absent, &(int32_t){keel_fence_place_at(fence, seat)}, sizeof(int32_t));
    fence->roll.verdict = keel_blob_of(absent.data, absent.size);
    keel_bytes_free(&absent);
    for (int seat = 0; seat < fence->count; seat++)
        keel_fence_post(fence, keel_fence_place_at(fence, seat), KEEL_FENCE_VERDICT, 0, fence->roll.verdict);
}

static bool learn_places(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    if (!packet->step || packet->step > KEEL_MAX_NODES ||
        (packet->blob && packet->blob->size != packet->step * sizeof(int32_t)))
        return false;
    fence->count = (int)packet->step;
    fence->places = keel_blob_share(packet->blob);
    if (keel_fence_place_at(fence, 0) == packet->to && keel_fence_seat_of(fence, packet->to) == 0)
        return true;
    keel_blob_drop(fence->places);
    fence->places = NULL;
    fence->count = 0;
    return false;
}

static void on_overdue(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    struct keel_fence_roll *roll = &fence->roll;
    if ((!fence->count && !learn_places(fence, packet)) || keel_fence_seat_of(fence, packet->from) < 0)
        return;
    if (roll->verdict) {
        keel_fence_post(fence, packet->from, KEEL_FENCE_VERDICT, 0, roll->verdict);
    } else if (!roll->answers) {
        roll->answers = keel_allocate((size_t)fence->count, sizeof *roll->answers);
        roll->missing = fence->count;
        call_roll(fence);
    }
}

static void on_presence(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    int seat = keel_fence_seat_of(fence, packet->from);
    if (!keel_roll_is_being_called(fence) || seat < 0 || fence->roll.answers[seat] != SILENT)
        return;
    fence->roll.answers[seat] = packet->step ? PRESENT : ABSENT;
    if (--fence->roll.missing == 0)
        give_verdict(fence);
}

static void on_verdict(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    if ((packet->blob && packet->blob->size % sizeof(int32_t)) ||
        (fence->count && keel_fence_seat_of(fence, packet->from) < 0))
        return;
    if (!fence->roll.verdict)
        fence->roll.verdict = keel_fence_payload(packet);
    if (fence->stage == KEEL_FENCE_RUNNING)
        keel_fence_end(fence, NULL, fence->roll.verdict);
}

void keel_roll_hear(struct keel_fence *fence, const struct keel_fence_packet *packet)
{
    if (packet->type == KEEL_FENCE_OVERDUE)
        on_overdue(fence, packet);
    else if (packet->type == KEEL_FENCE_ROLL)
        keel_fence_post(fence, packet->from, KEEL_FENCE_PRESENCE, fence->stage >= KEEL_FENCE_RUNNING, NULL);
    else if (packet->type == KEEL_FENCE_PRESENCE)
        on_presence(fence, packet);
    else
        on_verdict(fence, packet);
}

/* Without a verdict, all that is known is that the first place is silent. */
static void complain(struct keel_fence *fence, int place)
{
    int32_t first = keel_fence_place_at(fence, 0);
    if (fence->ticks <= fence->patience + TICKS_TO_VERDICT) {
        keel_fence_post(fence, first, KEEL_FENCE_OVERDUE, fence->count, fence->places);
        return;
    }
    struct keel_blob *absent = keel_blob_of(&first, sizeof first);
    keel_fence_post(fence, place, KEEL_FENCE_VERDICT, 0, absent);
    keel_blob_drop(absent);
}

void keel_roll_tick(struct keel_fence *fence)
{
    if (keel_roll_is_being_called(fence) && ++fence->roll.ticks < TICKS_TO_ANSWER)
        call_roll(fence);
    else if (keel_roll_is_being_called(fence))
        give_verdict(fence);
    if (fence->stage == KEEL_FENCE_RUNNING && fence->patience && fence->ticks > fence->patience)
        complain(fence, keel_fence_place_at(fence, fence->seat));
}
