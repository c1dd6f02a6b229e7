/* Reading rosters and views, and counting votes in them. */
#pragma once

#include "control/view.h"

static inline const struct keel_view *keel_view_in(const struct keel_blob *blob)
{
    return blob ? (const struct keel_view *)blob->data : NULL;
}

static inline const struct keel_change *keel_view_changes(const struct keel_view *view)
{
    return (const struct keel_change *)(view + 1);
}

static inline const char *keel_view_news(const struct keel_view *view)
{
    return (const char *)(keel_view_changes(view) + view->changes);
}

static inline bool keel_stamp_after(struct keel_stamp a, struct keel_stamp b)
{
    return a.term != b.term ? a.term > b.term : a.version > b.version;
}

size_t keel_roster_size(int nodes, int places);

/* The place's number at the founding; and the reverse, which is KEEL_NO_PLACE for one that is left out. */
int keel_shape_founder(const struct keel_shape *shape, int place);
int keel_shape_place(const struct keel_shape *shape, int founder);

/* The founding's roster without the places that are left out. The caller drops it. */
struct keel_blob *keel_roster_in_shape(struct keel_blob *founding, const struct keel_shape *shape);

/* Where the node's change is, or would be. */
size_t keel_changes_find(const struct keel_change *changes, size_t count, int node);

uint64_t keel_scene_member_before(struct keel_scene scene, int node);

/* Votes among a view's members and, if `joint`, among those before it too.
 *
 * Exactly half is a majority if it has the lowest node. Any two majorities still share a member, and a job
 * of two nodes survives the loss of the second. */
struct keel_tally {
    struct keel_scene scene;
    bool joint;
    struct keel_count {
        int members, lowest, votes;
        bool has_lowest;
    } now, before;
};

struct keel_tally keel_tally_of(struct keel_scene scene, bool joint);

/* Each node at most once. */
void keel_tally_add(struct keel_tally *tally, int node);
bool keel_tally_passes(const struct keel_tally *tally);

/* The node's member in the view, or else the one that the view evicts. 0 if it has no vote. */
uint64_t keel_tally_voter(const struct keel_tally *tally, int node);
