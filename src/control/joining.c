/* Becoming a member: node 0 founds the job once all nodes have applied, unless a living job invites it.
 * A later applicant is sent on to the controller. */
#include "control/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "base/text.h"

/* How long the founding waits for spare nodes once all others are there. They can join later. */
#define TICKS_FOR_SPARES 40
#define ROSTER_FAN_OUT 4
/* Calls to a node 0 that does not listen yet: all nodes together make at most 10,000 a second. */
#define LEAST_TIME_TO_REDIAL (5 * KEEL_MS)
#define TIME_TO_REDIAL_PER_NODE (100 * KEEL_US)

struct keel_founding {
    int64_t waited_ns;
    int workers, spares, ticks_complete;
    struct applicant {
        struct keel_seat seat;
        uint64_t displaced; /* the member that applied for this node before */
        int ranks;
    } nodes[];
};

static int places_of(const struct keel_cluster *c)
{
    return c->options.self.nodes - c->options.self.spares;
}

void keel_founding_drop(struct keel_cluster *c)
{
    free(c->founding);
    c->founding = NULL;
}

void keel_cluster_set_address(struct keel_cluster *c, const char *address)
{
    struct keel_contact *contact = c->founding ? &c->founding->nodes[0].seat.contact : NULL;
    if (contact)
        snprintf(contact->address, sizeof contact->address, "%s", address);
}

/* The roster grows with the job, so it goes down a tree. Whom that misses gets it from the controller. */
static void pass_roster_on(struct keel_cluster *c)
{
    const struct keel_roster *roster = keel_scene_in(c, NULL).roster;
    int first = keel_self(c)->node * ROSTER_FAN_OUT + 1;
    for (int node = first; node < first + ROSTER_FAN_OUT && node < roster->nodes; node++)
        if (roster->seats[node].member)
            keel_post(c, &roster->seats[node],
                      (struct keel_packet){.type = KEEL_PACKET_ROSTER, .number = true, .blob = c->roster});
}

static void found(struct keel_cluster *c)
{
    int nodes = c->options.self.nodes, places = places_of(c);
    keel_blob_drop(c->roster);
    c->roster = keel_blob_create(keel_roster_size(nodes, places));
    struct keel_roster *roster = (struct keel_roster *)c->roster->data;
    memcpy(roster->job_id, c->options.job_id, sizeof roster->job_id);
    roster->nodes = nodes;
    roster->places = places;
    int32_t *first_ranks = (int32_t *)(roster->seats + nodes);
    for (int node = 0; node < nodes; node++) {
        roster->seats[node] = c->founding->nodes[node].seat;
        roster->seats[node].node = node;
        roster->seats[node].place = node < places ? node : KEEL_NO_PLACE;
        if (node < places)
            first_ranks[node + 1] = first_ranks[node] + c->founding->nodes[node].ranks;
    }
    keel_founding_drop(c);
    c->job = c->promised_to = keel_self(c)->member;
    c->term = UINT64_C(1) << 32;
    c->has_baggage = true;
    c->joining.roster_spreads_until = c->ticks + KEEL_TICKS_TO_ANSWER;
    pass_roster_on(c);
    keel_controller_begin(c, true);
}

static bool is_invited(const struct keel_cluster *c)
{
    return c->ticks < c->joining.invited_until;
}

static void found_if_complete(struct keel_cluster *c)
{
    const struct keel_founding *founding = c->founding;
    if (founding->workers == places_of(c) && !is_invited(c) && !c->job &&
        (founding->spares == c->options.self.spares || founding->ticks_complete >= TICKS_FOR_SPARES))
        found(c);
}

/* A second applicant for a node is taken for the first one's successor, unless that one applies again. */
static void enrol(struct keel_cluster *c, const struct keel_application *application)
{
    const struct keel_seat *seat = &application->seat;
    struct applicant *entry = &c->founding->nodes[seat->node];
    if (entry->seat.member && (seat->node == 0 || seat->member == entry->displaced)) {
        keel_refuse_double(c, seat, &entry->seat);
        return;
    }
    if (!entry->seat.member)
        ++*(seat->node < places_of(c) ? &c->founding->workers : &c->founding->spares);
    if (entry->seat.member != seat->member)
        *entry = (struct applicant){*seat, entry->seat.member, application->ranks};
    if (seat->node != 0)
        keel_post(c, seat, (struct keel_packet){.type = KEEL_PACKET_WAIT});
    found_if_complete(c);
}

static void apply_to(struct keel_cluster *c, const struct keel_seat *whom)
{
    struct keel_blob *blob = keel_blob_of(&c->options.self, sizeof c->options.self);
    keel_post(c, whom, (struct keel_packet){.type = KEEL_PACKET_JOIN, .blob = blob});
    keel_blob_drop(blob);
}

void keel_joining_begin(struct keel_cluster *c)
{
    c->joining.began_ns = c->now_ns;
    c->joining.redial_at_ns = KEEL_NEVER;
    if (keel_self(c)->node != 0) {
        apply_to(c, &(struct keel_seat){0});
        return;
    }
    c->founding =
        keel_allocate(1, sizeof *c->founding + (size_t)c->options.self.nodes * sizeof(struct applicant));
    enrol(c, &c->options.self);
}

/* The pause adds a sixteenth to the wait for node 0, until the ticks come sooner. */
void keel_joining_on_refusal(struct keel_cluster *c)
{
    int64_t pause_ns = LEAST_TIME_TO_REDIAL + c->options.self.nodes * TIME_TO_REDIAL_PER_NODE +
                       (c->now_ns - c->joining.began_ns) / 16;
    if (!c->founding && c->now_ns + pause_ns < c->tick_at_ns)
        c->joining.redial_at_ns = c->now_ns + pause_ns;
}

void keel_joining_redial(struct keel_cluster *c)
{
    c->joining.redial_at_ns = KEEL_NEVER;
    if (!c->job)
        apply_to(c, &(struct keel_seat){0});
}

static void give_up_founding(struct keel_cluster *c)
{
    char missing[200] = "", waited[32], why[400];
    int count = 0;
    for (int node = 0; node < places_of(c); node++)
        if (!c->founding->nodes[node].seat.member && count++ < 16)
            keel_append(missing, sizeof missing, "%s%d", *missing ? ", " : "", node);
    snprintf(why, sizeof why, "node%s %s%s of %d did not join within the --join-timeout of %s",
             count == 1 ? "" : "s", missing, count > 16 ? " and more" : "", c->options.self.nodes,
             keel_format_duration(waited, c->options.join_ns));
    for (int node = 1; node < c->options.self.nodes; node++)
        if (c->founding->nodes[node].seat.member)
            keel_refuse(c, &c->founding->nodes[node].seat, KEEL_EXIT_FAILED, "%s", why);
    keel_exit(c, KEEL_EXIT_FAILED, "%s", why);
}

static void founding_tick(struct keel_cluster *c)
{
    struct keel_founding *founding = c->founding;
    bool late = (founding->waited_ns += c->options.tick_ns) >= c->options.join_ns;
    bool is_alone = founding->workers + founding->spares == 1 && !is_invited(c);
    char waited[32];
    if (founding->workers == places_of(c)) {
        founding->ticks_complete = late ? TICKS_FOR_SPARES : founding->ticks_complete + 1;
        found_if_complete(c);
    } else if (c->options.returns && is_alone && founding->waited_ns > c->options.reach_ns) {
        keel_exit(c, KEEL_EXIT_FAILED, "no answer from the job within %s",
                  keel_format_duration(waited, c->options.reach_ns));
    } else if (late) {
        give_up_founding(c);
    }
}

void keel_joining_tick(struct keel_cluster *c)
{
    char waited[32];
    if (c->ticks < c->joining.addressed_until) {
        c->joining.unanswered_ns = 0;
        return;
    }
    if (is_invited(c))
        apply_to(c, &(struct keel_seat){.node = c->leader.node, .contact = c->leader.contact});
    if (c->founding && c->job)
        keel_rejoin(c); /* The job that had begun to admit it has gone quiet. */
    else if (c->founding)
        founding_tick(c);
    else if ((c->joining.unanswered_ns += c->options.tick_ns) > c->options.reach_ns)
        keel_exit(c, KEEL_EXIT_FAILED,
                  c->joining.answered ? "lost contact with the job for %s before it had joined"
                                      : "no answer from node 0 within %s",
                  keel_format_duration(waited, c->options.reach_ns));
    else
        apply_to(c, &(struct keel_seat){0});
}

static void on_join(struct keel_cluster *c, const struct keel_packet *packet)
{
    const struct keel_application *own = &c->options.self, *other = (const void *)packet->blob->data;
    const struct keel_seat *seat = &other->seat;
    if (packet->blob->size != sizeof *other || !keel_seat_is_sound(seat) || seat->member != packet->from ||
        seat->node >= other->nodes || other->ranks < 1 || other->ranks > KEEL_MAX_LOCAL_RANKS)
        return;
    if (other->nodes != own->nodes || other->spares != own->spares) {
        keel_refuse(c, seat, KEEL_EXIT_USAGE,
                    "this node has --nnodes %d and --spare-nodes %d, but node %d on %s has %d and %d",
                    other->nodes, other->spares, own->seat.node, own->seat.host, own->nodes, own->spares);
    } else if (other->unchecked != own->unchecked) {
        keel_refuse(c, seat, KEEL_EXIT_USAGE,
                    "this node has --mismatch-check (inconsistent_check) %s, but node %d on %s has it %s",
                    other->unchecked ? "off" : "on", own->seat.node, own->seat.host,
                    own->unchecked ? "off" : "on");
    } else if (c->controller) {
        keel_controller_on_join(c, seat);
    } else if (c->committed || (c->founding && is_invited(c))) {
        /* Only node 0 passes an invitation on: two applicants would keep each other's alive for ever. */
        keel_invite(c, seat);
    } else if (c->founding && packet->job) {
        keel_post(c, seat,
                  (struct keel_packet){.type = KEEL_PACKET_WAIT}); /* It will come as a new member. */
    } else if (c->founding) {
        enrol(c, other);
    }
}

static void on_invite(struct keel_cluster *c, const struct keel_packet *packet)
{
    const struct keel_seat *leader = (const void *)packet->blob->data;
    if (packet->blob->size != sizeof *leader || !keel_seat_is_sound(leader))
        return;
    bool fresh = !is_invited(c) || leader->member != c->leader.member;
    c->leader = *leader;
    c->joining.invited_until = c->ticks + KEEL_TICKS_TO_LOSS;
    if (fresh)
        apply_to(c, &(struct keel_seat){.node = leader->node, .contact = leader->contact});
}

static bool is_roster_of_job(const struct keel_cluster *c, const struct keel_blob *blob)
{
    return keel_roster_is_sound(blob) &&
           ((const struct keel_roster *)blob->data)->nodes == c->options.self.nodes;
}

static void on_roster(struct keel_cluster *c, const struct keel_packet *packet)
{
    c->roster = keel_blob_share(packet->blob);
    /* One who was there at the founding gets all news, however late: baggage would stand in for the first. */
    if (keel_scene_in(c, NULL).roster->seats[keel_self(c)->node].member == keel_self(c)->member)
        c->has_baggage = true;
    if (!packet->number)
        return;
    pass_roster_on(c);
    if (c->joining.asked)
        keel_post(c, keel_scene_in(c, NULL).roster->seats,
                  (struct keel_packet){.type = KEEL_PACKET_ASK, .number = true});
}

void keel_joining_on_packet(struct keel_cluster *c, const struct keel_packet *packet)
{
    if (packet->type == KEEL_PACKET_JOIN) {
        if (packet->blob)
            on_join(c, packet);
        return;
    }
    if (c->committed || c->controller)
        return;
    c->joining.answered = true;
    c->joining.unanswered_ns = 0;
    if (packet->type == KEEL_PACKET_WAIT && c->job && c->job != packet->from) {
        keel_rejoin(c); /* It has voted in a founding that came to nothing. */
    } else if (packet->type == KEEL_PACKET_INVITE && packet->blob) {
        on_invite(c, packet);
    } else if (packet->type == KEEL_PACKET_REFUSE && packet->blob) {
        keel_exit(c, (int)packet->number, "%.*s", (int)packet->blob->size, packet->blob->data);
    } else if (packet->type == KEEL_PACKET_ROSTER && !c->roster && is_roster_of_job(c, packet->blob)) {
        on_roster(c, packet);
    } else if (packet->type == KEEL_PACKET_BAGGAGE && !c->has_baggage) {
        c->has_baggage = true;
        c->news_seen = packet->number;
        keel_duty_add(c, (struct keel_duty){.kind = KEEL_DO_UNPACK, .packet = *packet}, NULL);
    }
}
