/* Which fence an entry or a packet belongs to, and how long an ended one is kept for those who still ask. */
#include "control/fence_internal.h"

#include <stdlib.h>

static void drop_fence(struct keel_fence **at)
{
    struct keel_fence *fence = *at;
    *at = fence->next;
    if (fence->stage == KEEL_FENCE_QUEUED || fence->stage == KEEL_FENCE_RUNNING)
        keel_fence_end(fence, NULL, NULL);
    keel_fence_drop_data(fence);
    keel_blob_drop(fence->places);
    keel_blob_drop(fence->roll.verdict);
    free(fence->roll.answers);
    free(fence);
}

struct keel_fences *keel_fences_create(void)
{
    struct keel_fences *fences = keel_allocate(1, sizeof *fences);
    fences->place = KEEL_NO_PLACE;
    return fences;
}

void keel_fences_destroy(struct keel_fences *fences)
{
    if (!fences)
        return;
    while (fences->all)
        drop_fence(&fences->all);
    for (struct keel_fence_packet packet; keel_queue_take(&fences->packets, &packet, sizeof packet);)
        keel_blob_drop(packet.blob);
    for (struct keel_fence_end end; keel_fences_next_end(fences, &end); keel_blob_drop(end.absent))
        keel_blob_drop(end.whole);
    free(fences);
}

void keel_fences_begin(struct keel_fences *fences, uint32_t era, int place)
{
    if (era <= fences->era)
        return;
    fences->era = era;
    fences->place = place;
    for (struct keel_fence **at = &fences->all; *at;)
        if ((*at)->id.era < era)
            drop_fence(at);
        else
            at = &(*at)->next;
}

static bool is_of_series(const struct keel_fence *fence, struct keel_fence_id id)
{
    return fence->id.name == id.name && fence->id.era == id.era;
}

static struct keel_fence *find(const struct keel_fences *fences, struct keel_fence_id id)
{
    struct keel_fence *fence = fences->all;
    while (fence && !(is_of_series(fence, id) && fence->id.round == id.round))
        fence = fence->next;
    return fence;
}

static uint32_t last_round_entered(const struct keel_fences *fences, struct keel_fence_id id)
{
    uint32_t last = 0;
    for (const struct keel_fence *fence = fences->all; fence; fence = fence->next)
        if (is_of_series(fence, id) && fence->stage != KEEL_FENCE_HEARD_OF)
            last = KEEL_GREATER(last, fence->id.round);
    return last;
}

static struct keel_fence *add(struct keel_fences *fences, struct keel_fence_id id)
{
    struct keel_fence *fence = keel_allocate(1, sizeof *fence);
    *fence = (struct keel_fence){.next = fences->all, .owner = fences, .id = id};
    return fences->all = fence;
}

/* A whole round proves that every place has left the rounds before it. */
static void drop_rounds_before(struct keel_fences *fences, struct keel_fence_id id)
{
    for (struct keel_fence **at = &fences->all; *at;)
        if (is_of_series(*at, id) && (*at)->id.round < id.round)
            drop_fence(at);
        else
            at = &(*at)->next;
}

static void run_next_rounds(struct keel_fences *fences, struct keel_fence *fence)
{
    while (fence->stage == KEEL_FENCE_ENDED) {
        struct keel_fence_id id = fence->id;
        if (fence->whole)
            drop_rounds_before(fences, id);
        if (fence->count == 1)
            keel_fence_drop_data(fence);
        id.round++;
        if (!(fence = find(fences, id)) || fence->stage != KEEL_FENCE_QUEUED)
            return;
        keel_fence_run(fence);
    }
}

void keel_fences_enter(struct keel_fences *fences, const struct keel_fence_entry *entry)
{
    struct keel_fence_id id = {entry->name, fences->era, 0};
    id.round = last_round_entered(fences, id);
    const struct keel_fence *before = find(fences, id);
    id.round++;
    struct keel_fence *fence = find(fences, id);
    if (!fence)
        fence = add(fences, id);
    if (!fence->count) { /* Or else a roll call has told. */
        fence->count = entry->count;
        if (entry->places)
            fence->places = keel_blob_of(entry->places, (size_t)entry->count * sizeof *entry->places);
    }
    fence->stage = KEEL_FENCE_QUEUED;
    fence->seat = keel_fence_seat_of(fence, fences->place);
    fence->shape = entry->shape;
    fence->may_have_missed = entry->may_have_missed;
    fence->patience = entry->patience;
    fence->tag = entry->tag;
    fence->own = keel_blob_of(entry->part, entry->size);
    if (!before || before->stage == KEEL_FENCE_ENDED)
        keel_fence_run(fence);
    run_next_rounds(fences, fence);
}

void keel_fences_on_packet(struct keel_fences *fences, const struct keel_fence_packet *packet)
{
    bool current = packet->id.era == fences->era;
    if (packet->id.era < fences->era || packet->from < 0 || !packet->id.round ||
        packet->type > KEEL_FENCE_VERDICT || (current && packet->to != fences->place))
        return;
    struct keel_fence *fence = find(fences, packet->id);
    if (!fence && packet->id.round <= last_round_entered(fences, packet->id))
        return;
    if (!fence)
        fence = add(fences, packet->id);
    if (packet->type < KEEL_FENCE_OVERDUE)
        keel_fence_hear(fence, packet);
    else if (current)
        keel_roll_hear(fence, packet);
    run_next_rounds(fences, fence);
}

void keel_fences_on_tick(struct keel_fences *fences)
{
    for (struct keel_fence *fence = fences->all; fence; fence = fence->next) {
        keel_fence_tick(fence);
        keel_roll_tick(fence);
    }
}

/* An ended fence counts down to when its data may go. */
bool keel_fences_need_ticks(const struct keel_fences *fences)
{
    for (const struct keel_fence *fence = fences->all; fence; fence = fence->next)
        if (fence->stage == KEEL_FENCE_RUNNING || (fence->own && fence->patience) ||
            keel_roll_is_being_called(fence))
            return true;
    return false;
}

bool keel_fences_next_packet(struct keel_fences *fences, struct keel_fence_packet *packet)
{
    while (keel_queue_take(&fences->packets, packet, sizeof *packet)) {
        if (packet->to != packet->from)
            return true;
        keel_fences_on_packet(fences, packet);
        keel_blob_drop(packet->blob);
    }
    return false;
}

bool keel_fences_next_end(struct keel_fences *fences, struct keel_fence_end *end)
{
    return keel_queue_take(&fences->ends, end, sizeof *end);
}
