/* A member's state, shared by the files of control/ that implement cluster.h. */
#pragma once

#include "base/clock.h"
#include "control/bytes.h"
#include "control/cluster.h"
#include "control/scene.h"
#include "control/soundness.h"

/* What is known of a member that does not answer. Only KEEL_REPLACED is proof that it will never again. */
enum keel_absence { KEEL_PRESENT, KEEL_SILENT, KEEL_REFUSING, KEEL_REPLACED };

struct keel_entry {
    struct keel_duty duty;
    struct keel_blob *held; /* what its news or text lies in */
};

struct keel_outbox {
    struct keel_bytes reports;     /* items, oldest first */
    uint64_t last, sent, received; /* numbers of reports; the last two in `term` */
    uint64_t term;
    int waited; /* ticks since the sending */
};

struct keel_campaign {
    uint64_t term;
    struct keel_blob *view; /* the newest that any voter has accepted */
    bool agreed;            /* it is known to be committed */
    struct keel_tally tally, possible,
        conceivable; /* those who voted; who do not refuse; who are not replaced */
    bool recount;
    struct ballot {
        uint64_t voter;
        uint64_t absent; /* the member that `absence` is about */
        enum keel_absence absence;
    } ballots[];
};

struct keel_cluster {
    struct keel_cluster_options options;
    int64_t now_ns, tick_at_ns;
    int64_t held_up_ns; /* when a pause, a vacancy or a partition last kept ranks from a recovery */
    uint64_t ticks;
    int redials; /* since the last tick */
    bool over;   /* it has exited or been expelled */
    struct keel_queue duties, own_packets;
    struct keel_entry current;

    uint64_t job;
    struct keel_blob *roster, *accepted, *committed;
    struct keel_blob *shaped; /* the roster in the committed view's shape */
    uint64_t term, promised_to;
    uint64_t news_seen;
    bool has_baggage;

    struct {
        int64_t unanswered_ns;
        int64_t began_ns, redial_at_ns; /* the latter is KEEL_NEVER unless node 0 has refused a call */
        uint64_t invited_until, addressed_until, roster_spreads_until; /* ticks */
        bool answered, asked;
    } joining;

    struct keel_seat leader;
    struct keel_pulse leader_pulse;
    enum keel_absence leader_absence;
    bool leader_resigned;         /* it answers, but does not lead */
    bool leader_gave_up;          /* it has waited for a majority, on this member's behalf too */
    uint64_t campaign_at;         /* a tick, or 0 while the leader is not in doubt */
    struct keel_packet canvasser; /* the campaign to vote for once the leader has failed to answer */
    int64_t stranded_ns;          /* how long there has been no majority to be part of */
    bool adrift;

    struct keel_neighbour {
        struct keel_seat seat;
        struct keel_pulse pulse;
    } neighbours[2];
    uint64_t heir, greet_heir_at; /* a member; a tick, or 0 */

    struct keel_outbox outbox;

    /* What the agent has been told to do. */
    struct {
        int place;
        uint32_t starts, started, epoch, resumed_epoch, shape, halting;
        bool retired, ending;
    } told;

    /* Each of these grows with the job, and is there only while the member has that role. */
    struct keel_founding *founding;
    struct keel_campaign *campaign;
    struct keel_controller *controller;
};

static inline const struct keel_seat *keel_self(const struct keel_cluster *c)
{
    return &c->options.self.seat;
}

/* With the founding's roster: good for members, but for places only if the view leaves none out. */
static inline struct keel_scene keel_scene_in(const struct keel_cluster *c, const struct keel_blob *view)
{
    return (struct keel_scene){(const struct keel_roster *)c->roster->data, keel_view_in(view)};
}

static inline struct keel_stamp keel_stamp_of(const struct keel_blob *view)
{
    return view ? keel_view_in(view)->stamp : (struct keel_stamp){0};
}

static inline bool keel_accepted_is_committed(const struct keel_cluster *c)
{
    return !keel_stamp_after(keel_stamp_of(c->accepted), keel_stamp_of(c->committed));
}

static inline void keel_blob_keep(struct keel_blob **holder, struct keel_blob *blob)
{
    keel_blob_share(blob);
    keel_blob_drop(*holder);
    *holder = blob;
}

/* duties.c. Packets need only their type, numbers and blob, which stays the caller's. */
void keel_duty_add(struct keel_cluster *c, struct keel_duty duty, struct keel_blob *held);
void keel_post(struct keel_cluster *c, const struct keel_seat *to, struct keel_packet packet);
void keel_reply(struct keel_cluster *c, const struct keel_packet *to, struct keel_packet packet);
void keel_refuse(struct keel_cluster *c, const struct keel_seat *whom, int status, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void keel_refuse_double(struct keel_cluster *c, const struct keel_seat *applicant,
                        const struct keel_seat *holder);
void keel_invite(struct keel_cluster *c, const struct keel_seat *whom);
void keel_exit(struct keel_cluster *c, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void keel_exit_quietly(struct keel_cluster *c, int status);
void keel_rejoin(struct keel_cluster *c);
void keel_entry_drop(struct keel_entry *entry);

/* roles.c */
void keel_follow(struct keel_cluster *c, const struct keel_seat *leader, uint64_t term);
void keel_election_on_resignation(struct keel_cluster *c);
void keel_campaign_drop(struct keel_cluster *c);
void keel_controller_drop(struct keel_cluster *c);
void keel_controller_give_up(struct keel_cluster *c);

/* joining.c */
void keel_joining_begin(struct keel_cluster *c);
void keel_joining_tick(struct keel_cluster *c);
void keel_joining_on_refusal(struct keel_cluster *c);
void keel_joining_redial(struct keel_cluster *c);
void keel_joining_on_packet(struct keel_cluster *c, const struct keel_packet *packet);
void keel_founding_drop(struct keel_cluster *c);

/* following.c */
void keel_on_view(struct keel_cluster *c, const struct keel_packet *packet);

/* outbox.c */
void keel_outbox_add(struct keel_cluster *c, struct keel_item report, const void *text, size_t size);
void keel_outbox_settle(struct keel_cluster *c, uint64_t report);
void keel_outbox_on_commit(struct keel_cluster *c);
void keel_outbox_on_received(struct keel_cluster *c, const struct keel_packet *packet);
void keel_outbox_tick(struct keel_cluster *c);
void keel_outbox_send(struct keel_cluster *c);

/* watching.c */
void keel_watching_on_commit(struct keel_cluster *c);
void keel_watching_hear(struct keel_cluster *c, uint64_t member);
void keel_watching_tick(struct keel_cluster *c);
void keel_ask_leader(struct keel_cluster *c);

/* No majority is within reach for now; or, if `hopeless`, for good. `lost` does not answer. */
void keel_go_adrift(struct keel_cluster *c, int lost, bool hopeless);

/* election.c */
void keel_election_on_campaign(struct keel_cluster *c, const struct keel_packet *packet);
void keel_election_on_vote(struct keel_cluster *c, const struct keel_packet *packet);
void keel_election_on_absence(struct keel_cluster *c, int node, uint64_t member, enum keel_absence absence);
void keel_election_advance(struct keel_cluster *c, bool ticked);

/* controller.c. It begins from the accepted view, which may be known to be `agreed`, or else from the roster.
 */
void keel_controller_begin(struct keel_cluster *c, bool agreed);
void keel_controller_on_packet(struct keel_cluster *c, const struct keel_packet *packet);
void keel_controller_on_absence(struct keel_cluster *c, int node, uint64_t member, enum keel_absence absence);
void keel_controller_on_join(struct keel_cluster *c, const struct keel_seat *applicant);
void keel_controller_tick(struct keel_cluster *c);
void keel_controller_advance(struct keel_cluster *c);
int64_t keel_controller_wake_at(const struct keel_cluster *c);
