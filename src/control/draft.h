/* The controller's next view, while it is being written. */
#pragma once

#include "control/bytes.h"

struct keel_draft {
    const struct keel_roster *roster;
    struct keel_view head;
    struct keel_bytes changes, news;
    bool changed; /* since it was last sealed */
};

/* Begin from a view, or with NULL from the founding. */
void keel_draft_open(struct keel_draft *draft, const struct keel_roster *roster,
                     const struct keel_view *view);
void keel_draft_close(struct keel_draft *draft);

/* Both are valid until the next keel_draft_edit. */
const struct keel_seat *keel_draft_seat(const struct keel_draft *draft, int node);
struct keel_seat *keel_draft_edit(struct keel_draft *draft, int node);

void keel_draft_announce(struct keel_draft *draft, struct keel_item item, const char *text, size_t size);

/* Drop the news that every member has seen. */
void keel_draft_trim(struct keel_draft *draft, uint64_t seen);

/* The view, with the next version. */
struct keel_blob *keel_draft_seal(struct keel_draft *draft);

/* The last sealed view is agreed: its members are now those that the next one starts from. */
void keel_draft_agree(struct keel_draft *draft);
