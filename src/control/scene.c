#include "control/scene.h"

#include <string.h>

#include "control/bytes.h"

size_t keel_roster_size(int nodes, int places)
{
    return sizeof(struct keel_roster) + (size_t)nodes * sizeof(struct keel_seat) +
           ((size_t)places + 1) * sizeof(int32_t);
}

const int32_t *keel_roster_first_ranks(const struct keel_roster *roster)
{
    return (const int32_t *)(roster->seats + roster->nodes);
}

int keel_roster_world(const struct keel_roster *roster)
{
    return keel_roster_first_ranks(roster)[roster->places];
}

struct keel_rank_span keel_ranks_of_place(const int32_t *first_ranks, int place)
{
    return place == KEEL_NO_PLACE
               ? (struct keel_rank_span){0}
               : (struct keel_rank_span){first_ranks[place], first_ranks[place + 1] - first_ranks[place]};
}

struct keel_rank_span keel_roster_ranks(const struct keel_roster *roster, int place)
{
    return keel_ranks_of_place(keel_roster_first_ranks(roster), place);
}

int keel_shape_founder(const struct keel_shape *shape, int place)
{
    for (int i = 0; i < shape->count && shape->left_out[i] <= place; i++)
        place++;
    return place;
}

int keel_shape_place(const struct keel_shape *shape, int founder)
{
    int before = 0;
    while (before < shape->count && shape->left_out[before] < founder)
        before++;
    return before < shape->count && shape->left_out[before] == founder ? KEEL_NO_PLACE : founder - before;
}

struct keel_blob *keel_roster_in_shape(struct keel_blob *founding, const struct keel_shape *shape)
{
    const struct keel_roster *whole = (const struct keel_roster *)founding->data;
    if (shape->count == 0)
        return keel_blob_share(founding);
    struct keel_blob *blob = keel_blob_create(keel_roster_size(whole->nodes, whole->places - shape->count));
    struct keel_roster *roster = (struct keel_roster *)blob->data;
    int32_t *first_ranks =
        mempcpy(roster, whole, sizeof *whole + (size_t)whole->nodes * sizeof *whole->seats);
    roster->places -= shape->count;
    for (int node = 0; node < whole->places; node++) {
        int place = roster->seats[node].place = keel_shape_place(shape, node);
        if (place != KEEL_NO_PLACE)
            first_ranks[place + 1] = first_ranks[place] + keel_roster_ranks(whole, node).count;
    }
    return blob;
}

size_t keel_changes_find(const struct keel_change *changes, size_t count, int node)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (changes[middle].seat.node < node)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static const struct keel_change *change_of(const struct keel_view *view, int node)
{
    const struct keel_change *changes = keel_view_changes(view);
    size_t at = keel_changes_find(changes, view->changes, node);
    return at < view->changes && changes[at].seat.node == node ? &changes[at] : NULL;
}

const struct keel_seat *keel_scene_seat(struct keel_scene scene, int node)
{
    const struct keel_change *change = change_of(scene.view, node);
    return change ? &change->seat : &scene.roster->seats[node];
}

uint64_t keel_scene_member_before(struct keel_scene scene, int node)
{
    const struct keel_change *change = change_of(scene.view, node);
    return change ? change->member_before : scene.roster->seats[node].member;
}

const struct keel_seat *keel_scene_holder(struct keel_scene scene, int place)
{
    if (place < 0 || place >= scene.roster->places)
        return NULL;
    const struct keel_seat *seat = keel_scene_seat(scene, keel_shape_founder(&scene.view->shape, place));
    for (uint32_t i = 0; seat->place != place && i < scene.view->changes; i++)
        seat = &keel_view_changes(scene.view)[i].seat;
    return seat->place == place ? seat : NULL;
}

const struct keel_seat *keel_scene_neighbour(struct keel_scene scene, int node, int step)
{
    int nodes = scene.roster->nodes, other = node;
    do
        other = (other + nodes + step) % nodes;
    while (other != node && !keel_scene_seat(scene, other)->member);
    return keel_scene_seat(scene, other);
}

static void count_member(struct keel_count *count, int node)
{
    if (count->members++ == 0)
        count->lowest = node;
}

struct keel_tally keel_tally_of(struct keel_scene scene, bool joint)
{
    struct keel_tally tally = {.scene = scene, .joint = joint};
    for (int node = 0; node < scene.roster->nodes; node++) {
        if (keel_scene_seat(scene, node)->member)
            count_member(&tally.now, node);
        if (keel_scene_member_before(scene, node))
            count_member(&tally.before, node);
    }
    return tally;
}

static void count_vote(struct keel_count *count, int node)
{
    count->votes++;
    count->has_lowest |= node == count->lowest;
}

/* No view both empties a seat and fills it, so a node stands for one member here. */
void keel_tally_add(struct keel_tally *tally, int node)
{
    if (keel_scene_seat(tally->scene, node)->member)
        count_vote(&tally->now, node);
    if (keel_scene_member_before(tally->scene, node))
        count_vote(&tally->before, node);
}

static bool is_majority(const struct keel_count *count)
{
    return 2 * count->votes + count->has_lowest > count->members;
}

bool keel_tally_passes(const struct keel_tally *tally)
{
    return is_majority(&tally->now) && (!tally->joint || is_majority(&tally->before));
}

uint64_t keel_tally_voter(const struct keel_tally *tally, int node)
{
    uint64_t member = keel_scene_seat(tally->scene, node)->member;
    return member || !tally->joint ? member : keel_scene_member_before(tally->scene, node);
}
