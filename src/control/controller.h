/* The controller's state, shared by controller.c (members and views) and the files that it steers with. */
#pragma once

#include "control/draft.h"
#include "control/saving.h"

/* What the controller knows of the member in a seat. */
struct keel_peer {
    uint64_t member;
    uint64_t accepted, committed; /* versions; the first in this term */
    uint64_t news_seen, reports_seen;
    struct keel_pulse pulse;
    enum keel_absence absence;
    uint64_t heard_at; /* a tick */

    struct keel_seat *applicant; /* for the empty seat */
    uint64_t rival, rival_since; /* an applicant for the taken seat, and the tick of its first call */

    int failures;
    int64_t failed_ns, busy_until_ns;
    bool done;
};

struct keel_controller {
    struct keel_draft draft;
    struct keel_blob *proposal; /* until it is agreed */
    struct keel_blob *agreed;   /* in this term */
    struct keel_tally tally;    /* of the proposal */
    uint64_t sent_at;           /* the tick of the last view's first sending */
    uint64_t heard_at;          /* the tick of the last packet from another member */
    uint64_t wary_until;        /* a tick: so long, it may be the controller that is out of touch */
    bool inherited;             /* the draft is another controller's view, not known to be agreed */
    bool reseat;                /* members are to be evicted or admitted */
    bool watchful;              /* some peer owes an answer */

    struct keel_blob *roster; /* the draft's, in its shape */
    bool cannot_save;         /* so no upgrade is tried unasked */
    struct keel_recovery *recovery;
    int64_t recovery_wake_ns, vacant_ns;
    int *holders; /* the node of each place, or -1 */
    int undone;   /* members whose ranks are not yet gone, once the ending has begun */
    struct keel_poll poll;
    void (*on_saved_to_resize)(struct keel_cluster *c, enum keel_save_outcome outcome);
    struct keel_peer peers[];
};

static inline const struct keel_course *keel_course_of(const struct keel_cluster *c)
{
    return keel_recovery_course(c->controller->recovery);
}

/* steering.c */
void keel_steering_begin(struct keel_cluster *c, bool founding);
void keel_steering_on_report(struct keel_cluster *c, int node, const struct keel_item *report);
void keel_steering_on_eviction(struct keel_cluster *c, int node, enum keel_loss cause);
void keel_steering_on_admission(struct keel_cluster *c, int node);
void keel_steering_fill_places(struct keel_cluster *c);
void keel_steering_tick(struct keel_cluster *c);
void keel_steering_on_time(struct keel_cluster *c);
void keel_steering_feed(struct keel_cluster *c, struct keel_event event, const struct keel_item *report);
void keel_steering_lose(struct keel_cluster *c, int node, enum keel_loss cause,
                        const struct keel_item *report);
void keel_steering_take_shape(struct keel_cluster *c); /* after a change of the draft's */

/* Begin a downgrade or an upgrade unasked, if the job is elastic and that is possible. */
bool keel_steering_try(struct keel_cluster *c, enum keel_strategy strategy);

/* feasibility.c */
bool keel_steering_is_spare(const struct keel_controller *k, int node);
int keel_steering_find_spare(const struct keel_controller *k); /* a node, or -1 */
int keel_steering_count_vacant(const struct keel_controller *k);

/* Whether the nodes at hand allow an order. The recovery may still refuse it. */
enum keel_answer keel_errands_check(const struct keel_cluster *c, enum keel_strategy strategy, int node);

/* The course's offer, with what the nodes allow besides. */
uint32_t keel_errands_offer(const struct keel_cluster *c);

/* errands.c. Take the errand's next step, if that is due. */
void keel_errands_advance(struct keel_cluster *c);
void keel_errands_on_saved(struct keel_cluster *c, enum keel_save_outcome outcome);
