/* The controller as the keeper of checkpoints. It orders saves and loads through the view, in rounds.
 *
 * A save is a survey, the writing, and the publishing. Each place is written by its holder, or, if that is
 * gone or has nothing yet, by the next place's from the copies that it keeps. The loss of a node that still
 * owes its part begins the survey again, and so does a new controller. Agents do not write a shard twice.
 * Publishing is always let finish: it takes the draft away, and removes all others.
 * If the job's last save fails, it begins once more with the survey, in a new draft.
 *
 * In a load each holder takes the newest checkpoint whose shards it finds sound. If they differ, all try
 * again at or below the oldest. */
#pragma once

#include "control/internal.h"

/* The controller's own part, for the round in the view. */
struct keel_poll {
    struct keel_ballot_box {
        enum { KEEL_UNASKED, KEEL_ASKED, KEEL_ANSWERED } state;
        struct keel_saving_answer answer;
    } * places;
    int waiting;
};

/* It may end at once, or a save for a later reason may take its place. Its end sets the job's status, or goes
 * to on_saved_to_resize. */
void keel_saving_begin(struct keel_cluster *c, enum keel_save_reason why);

/* All ranks are about to start with no snapshot: have the newest checkpoint loaded, if there may be one. */
void keel_saving_load(struct keel_cluster *c);

/* The ending has begun. `why` may be KEEL_SAVE_NONE, which lets a save in progress finish. */
void keel_saving_on_end(struct keel_cluster *c, enum keel_save_reason why);

/* What to save for, on a verdict and on a member's KEEL_ITEM_END. */
enum keel_save_reason keel_saving_reason_for(const struct keel_cluster *c, enum keel_verdict verdict,
                                             const struct keel_event *event);
enum keel_save_reason keel_saving_reason_of(const struct keel_cluster *c, const struct keel_item *end);

void keel_saving_on_report(struct keel_cluster *c, int node, const struct keel_item *report);
void keel_saving_on_loss(struct keel_cluster *c, int place); /* once it has no holder */
void keel_saving_take_over(struct keel_cluster *c);
