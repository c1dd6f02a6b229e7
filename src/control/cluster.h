/* One agent's part in the job's decisions: events in, actions out, with no clock, socket or thread.
 *
 * One member, the controller, runs the recovery and proposes views. A view holds once a majority has
 * accepted it, and only then does any member act on it. Neighbours on a ring watch each other, and the
 * controller evicts whom it cannot reach. If it is lost itself, a majority elects another. Any packet may be
 * lost, late or doubled. A job of one node takes the same path, and sends nothing.
 *
 * Silence is counted in ticks of this agent's own timer, so neither clock skew nor a pause of its own makes
 * it suspect anybody. */
#pragma once

#include "control/bytes.h"
#include "control/view.h"
#include "watch/pulse.h"

/* The heir to the controller gets its links to all members ahead of time, so that an election needs no
 * handshakes. All at once they would keep it from answering. */
#define KEEL_GREETINGS_PER_TICK 128

struct keel_cluster_options {
    struct keel_application
        self;        /* self.seat.member is random, and not 0. The contact's address may be "". */
    char job_id[48]; /* used if this member founds the job */
    struct keel_policy policy;
    bool dumps;   /* a fault that is not recovered from is worth a checkpoint */
    bool resumes; /* checkpoints of an earlier job are to be looked for */
    bool returns; /* this agent has been a member before */
    int64_t tick_ns;
    int64_t reach_ns;   /* how long a joiner tries to get an answer */
    int64_t join_ns;    /* how long the founder waits for all nodes */
    int64_t replace_ns; /* how long a place may be vacant, or a majority out of reach */
};

enum keel_duty_kind {
    KEEL_DO_SEND, /* packet, to `contact`; an empty contact is the master's, or where packet.to called from */
    KEEL_DO_PACK, /* the same, for KEEL_PACKET_BAGGAGE: the agent supplies the blob */
    KEEL_DO_UNPACK, /* packet.blob is such baggage */
    KEEL_DO_BEGIN,  /* this agent is a member now: the roster is there */
    KEEL_DO_TELL,   /* news */
    KEEL_DO_HOST,   /* take `place`, and drop the last if the job has changed its shape. If course.looped, its
                       snapshots and records are to be fetched first */
    KEEL_DO_VACATE, /* kill the ranks: this node is retired */
    KEEL_DO_KILL,   /* kill the ranks: course.starts has risen */
    KEEL_DO_ENTER,  /* course.epoch is new: end all waits, and replace the ranks that died before */
    KEEL_DO_START,  /* start all ranks, under course.starts */
    KEEL_DO_RESUME, /* course.resume holds for the epoch */
    KEEL_DO_HALT,   /* course.halts or course.released has risen */
    KEEL_DO_END,    /* end the ranks as `ending` says, then report KEEL_ITEM_DONE */
    KEEL_DO_EXIT,   /* with ending.status; text, if any, says why this agent could not go on */
    KEEL_DO_ADRIFT, /* no majority can be reached; `lost` is a node that does not answer. It may come back. */
    KEEL_DO_REJOIN, /* the others have evicted this member: drop everything, and join as a new one */
};

/* Valid until the next call of keel_cluster_next. */
struct keel_duty {
    enum keel_duty_kind kind;
    struct keel_packet packet;
    struct keel_contact contact;
    const struct keel_item *news;
    struct keel_course course;
    struct keel_ending ending;
    int node; /* of `contact` */
    int place, lost;
    const char *text;
};

struct keel_cluster;

struct keel_cluster *keel_cluster_create(const struct keel_cluster_options *options, int64_t now_ns);
void keel_cluster_destroy(struct keel_cluster *cluster);

/* Events. The packet's blob and the report stay the caller's. Packets are checked: they may be anything. */
void keel_cluster_on_timer(struct keel_cluster *cluster, int64_t now_ns);
void keel_cluster_on_packet(struct keel_cluster *cluster, int64_t now_ns, const struct keel_packet *packet);
void keel_cluster_on_report(struct keel_cluster *cluster, int64_t now_ns, struct keel_item report,
                            const void *text, size_t size);

/* The link to a member has closed; or, if `refused`, nothing listens at its contact. Before it has joined,
 * an agent calls node 0 as member 0. */
void keel_cluster_on_hangup(struct keel_cluster *cluster, int64_t now_ns, int node, uint64_t member,
                            bool refused);

/* The founder learns from its first caller at which address it is reached. */
void keel_cluster_set_address(struct keel_cluster *cluster, const char *address);

/* After any event: take the duties, in order, and then set the timer. Events may be fed in between. */
bool keel_cluster_next(struct keel_cluster *cluster, struct keel_duty *duty);
int64_t keel_cluster_wake_at(const struct keel_cluster *cluster);

/* The newest agreed state, until the next event. Both parts are NULL before KEEL_DO_BEGIN. */
struct keel_scene keel_cluster_scene(const struct keel_cluster *cluster);
bool keel_cluster_is_adrift(const struct keel_cluster *cluster); /* the ranks must stand still */
bool keel_cluster_leads(const struct keel_cluster *cluster);

/* This member's reports that a controller has yet to settle, as items, oldest first. */
const struct keel_bytes *keel_cluster_reports(const struct keel_cluster *cluster);
