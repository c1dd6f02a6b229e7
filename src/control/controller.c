/* The controller as the keeper of the membership: it proposes one view at a time, sees that every member
 * gets it, evicts those who do not answer, and admits applicants. */
#include "control/controller.h"

#include <stdlib.h>

#define TICKS_TO_RESEND 2

static int node_count(const struct keel_cluster *c)
{
    return c->options.self.nodes;
}

void keel_controller_begin(struct keel_cluster *c, bool agreed)
{
    const struct keel_roster *roster = keel_scene_in(c, NULL).roster;
    const struct keel_view *view = keel_view_in(c->accepted);
    struct keel_controller *k = c->controller =
        keel_allocate(1, sizeof *k + (size_t)roster->nodes * sizeof *k->peers);
    keel_draft_open(&k->draft, roster, view);
    k->draft.head.stamp.term = c->term;
    k->draft.head.controller = keel_self(c)->node;
    k->inherited = !agreed;
    k->heard_at = c->ticks;
    k->on_saved_to_resize = keel_errands_on_saved;
    if (agreed)
        keel_draft_agree(&k->draft);
    for (int node = 0; node < roster->nodes; node++) {
        k->peers[node].member = keel_draft_seat(&k->draft, node)->member;
        if (!agreed && !k->peers[node].member)
            k->peers[node].member = keel_scene_member_before(keel_scene_in(c, c->accepted), node);
    }
    keel_follow(c, keel_draft_seat(&k->draft, keel_self(c)->node), c->term);
    c->stranded_ns = 0;
    keel_steering_begin(c, !view);
}

static void send_to(struct keel_cluster *c, int node, enum keel_packet_type type, struct keel_blob *blob)
{
    struct keel_seat seat = *keel_draft_seat(&c->controller->draft, node);
    seat.member = c->controller->peers[node].member;
    keel_post(c, &seat,
              (struct keel_packet){
                  .type = type, .number = type == KEEL_PACKET_BAGGAGE ? c->news_seen : 0, .blob = blob});
}

static void broadcast(struct keel_cluster *c, enum keel_packet_type type, struct keel_blob *view)
{
    struct keel_controller *k = c->controller;
    for (int node = 0; node < node_count(c); node++)
        if (k->peers[node].member)
            send_to(c, node, type, view);
    k->sent_at = c->ticks;
    k->watchful = true;
}

static bool lacks_commit(const struct keel_controller *k, const struct keel_peer *peer)
{
    return peer->committed < keel_stamp_of(k->agreed).version;
}

static bool lacks_proposal(const struct keel_controller *k, const struct keel_peer *peer)
{
    return peer->accepted < keel_stamp_of(k->proposal).version;
}

static void bring_up_to_date(struct keel_cluster *c, int node)
{
    struct keel_controller *k = c->controller;
    const struct keel_peer *peer = &k->peers[node];
    /* A newcomer has no part in the view before its own. */
    if (lacks_commit(k, peer) && keel_scene_seat(keel_scene_in(c, k->agreed), node)->member == peer->member)
        send_to(c, node, KEEL_PACKET_COMMIT, k->agreed);
    if (lacks_proposal(k, peer))
        send_to(c, node, KEEL_PACKET_PROPOSE, k->proposal);
}

static void probe(struct keel_cluster *c, int node, int silence)
{
    keel_pulse_expect(&c->controller->peers[node].pulse, silence);
    c->controller->watchful = true;
    send_to(c, node, KEEL_PACKET_PING, NULL);
}

void keel_controller_on_absence(struct keel_cluster *c, int node, uint64_t member, enum keel_absence absence)
{
    struct keel_controller *k = c->controller;
    struct keel_peer *peer = &k->peers[node];
    if (!member || peer->member != member || node == keel_self(c)->node)
        return;
    if (absence == KEEL_PRESENT) {
        if (!peer->absence)
            probe(c, node, 0);
        return;
    }
    k->reseat |= absence > peer->absence;
    k->watchful = true;
    peer->absence = KEEL_GREATER(peer->absence, absence);
    keel_pulse_expect(&peer->pulse, KEEL_TICKS_TO_LOSS);
}

/* The holder of a seat is a double of the applicant only if it still answers well after the first call. */
static void on_rival(struct keel_cluster *c, const struct keel_seat *applicant,
                     const struct keel_seat *holder)
{
    struct keel_peer *peer = &c->controller->peers[applicant->node];
    if (peer->rival != applicant->member) {
        peer->rival = applicant->member;
        peer->rival_since = c->ticks;
    }
    if (applicant->node == keel_self(c)->node || peer->heard_at >= peer->rival_since + KEEL_TICKS_TO_ANSWER) {
        keel_refuse_double(c, applicant, holder);
        return;
    }
    probe(c, applicant->node, 0);
}

void keel_controller_on_join(struct keel_cluster *c, const struct keel_seat *applicant)
{
    struct keel_controller *k = c->controller;
    struct keel_peer *peer = &k->peers[applicant->node];
    const struct keel_seat *holder = keel_draft_seat(&k->draft, applicant->node);
    if (holder->member == applicant->member)
        return;
    if (k->draft.head.ending.begun) {
        keel_refuse(c, applicant, k->draft.head.ending.status, "job %s has ended without this node",
                    k->draft.roster->job_id);
    } else if (holder->member) {
        on_rival(c, applicant, holder);
    } else {
        if (!peer->applicant)
            peer->applicant = keel_allocate(1, sizeof *peer->applicant);
        *peer->applicant = *applicant;
        k->reseat = true;
    }
}

static void agree(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    keel_blob_drop(k->agreed);
    k->agreed = k->proposal;
    k->proposal = NULL;
    k->inherited = false;
    keel_draft_agree(&k->draft);
    for (int node = 0; node < node_count(c); node++)
        if (!keel_draft_seat(&k->draft, node)->member)
            k->peers[node] = (struct keel_peer){.applicant = k->peers[node].applicant};
    broadcast(c, KEEL_PACKET_COMMIT, k->agreed);
}

static void on_accepted(struct keel_cluster *c, struct keel_peer *peer, const struct keel_packet *packet)
{
    struct keel_controller *k = c->controller;
    bool lacked = lacks_proposal(k, peer);
    peer->committed = KEEL_GREATER(peer->committed, packet->number);
    peer->news_seen = KEEL_GREATER(peer->news_seen, packet->more);
    if (packet->accepted.term == c->term)
        peer->accepted = KEEL_GREATER(peer->accepted, packet->accepted.version);
    if (!lacked || lacks_proposal(k, peer))
        return;
    keel_tally_add(&k->tally, packet->node);
    if (keel_tally_passes(&k->tally))
        agree(c);
}

static void on_reports(struct keel_cluster *c, struct keel_peer *peer, const struct keel_packet *packet)
{
    const struct keel_blob *blob = packet->blob;
    size_t offset = 0;
    if (!blob || packet->term != c->term || !keel_draft_seat(&c->controller->draft, packet->node)->member)
        return;
    for (const struct keel_item *report; (report = keel_items_next(blob->data, blob->size, &offset));) {
        if (report->report > peer->reports_seen &&
            keel_item_is_sound(keel_scene_in(c, NULL).roster, report)) {
            peer->reports_seen = report->report;
            keel_steering_on_report(c, packet->node, report);
            keel_errands_advance(c);
        }
    }
    keel_reply(c, packet, (struct keel_packet){.type = KEEL_PACKET_RECEIVED, .number = peer->reports_seen});
}

static void on_ask(struct keel_cluster *c, const struct keel_packet *packet)
{
    bool is_in_roster = keel_scene_in(c, NULL).roster->seats[packet->node].member == packet->from;
    if (!packet->number && is_in_roster && c->ticks < c->joining.roster_spreads_until)
        return;
    if (!packet->number)
        send_to(c, packet->node, KEEL_PACKET_ROSTER, c->roster);
    send_to(c, packet->node, KEEL_PACKET_BAGGAGE, NULL);
    bring_up_to_date(c, packet->node);
}

/* A member has voted for another. If that one has not won, an election is the way back to a common term. */
static void step_down(struct keel_cluster *c, uint64_t term)
{
    if (!c->committed)
        keel_rejoin(c); /* The others have gone on without their founder. */
    keel_controller_drop(c);
    c->term = term;
    c->promised_to = 0;
    keel_election_on_resignation(c);
}

void keel_controller_on_packet(struct keel_cluster *c, const struct keel_packet *packet)
{
    struct keel_controller *k = c->controller;
    struct keel_peer *peer = &k->peers[packet->node];
    if (peer->member != packet->from)
        return;
    if (packet->term > c->term) {
        step_down(c, packet->term);
        return;
    }
    k->reseat |= peer->absence != KEEL_PRESENT;
    peer->absence = KEEL_PRESENT;
    peer->heard_at = c->ticks;
    if (packet->node != keel_self(c)->node)
        k->heard_at = c->ticks;
    keel_pulse_hear(&peer->pulse);
    if (packet->type == KEEL_PACKET_ACCEPTED) {
        on_accepted(c, peer, packet);
    } else if (packet->type == KEEL_PACKET_REPORTS) {
        on_reports(c, peer, packet);
    } else if (packet->type == KEEL_PACKET_ASK) {
        on_ask(c, packet);
    } else if (packet->type == KEEL_PACKET_PING && packet->number && packet->more < (uint64_t)node_count(c) &&
               k->peers[packet->more].member == packet->number && packet->number != keel_self(c)->member) {
        probe(c, (int)packet->more, KEEL_TICKS_TO_DOUBT);
    }
}

static void watch_peers(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    k->watchful = false;
    for (int node = 0; node < node_count(c); node++) {
        struct keel_peer *peer = &k->peers[node];
        bool behind = lacks_commit(k, peer) || lacks_proposal(k, peer);
        if (!peer->member || node == keel_self(c)->node || !(behind || peer->pulse.expected))
            continue;
        k->watchful = true;
        keel_pulse_expect(&peer->pulse, 0);
        keel_pulse_tick(&peer->pulse);
        if (keel_pulse_is_lost(&peer->pulse))
            keel_controller_on_absence(c, node, peer->member, KEEL_SILENT);
        if (behind && !peer->absence &&
            (c->ticks >= k->sent_at + TICKS_TO_RESEND || peer->pulse.silence > TICKS_TO_RESEND))
            bring_up_to_date(c, node);
        else if (peer->pulse.silence > 1)
            send_to(c, node, KEEL_PACKET_PING, NULL);
    }
}

/* An agent that is started again knows only the master's address, where node 0 may be no more. */
static void invite(struct keel_cluster *c)
{
    const struct keel_draft *draft = &c->controller->draft;
    const struct keel_change *changes = (const struct keel_change *)draft->changes.data;
    for (uint32_t i = 0; i < draft->head.changes; i++) {
        struct keel_seat seat = changes[i].seat;
        if (seat.node == 0)
            seat.contact = (struct keel_contact){0};
        if (!seat.member)
            keel_invite(c, &seat);
    }
}

/* Whether those members who are less absent than `absence` could pass the proposal, or else the next. */
static bool could_agree(const struct keel_cluster *c, enum keel_absence absence)
{
    const struct keel_controller *k = c->controller;
    struct keel_tally tally =
        keel_tally_of(keel_scene_in(c, k->proposal ? k->proposal : c->accepted), k->proposal);
    for (int node = 0; node < node_count(c); node++)
        if (k->peers[node].absence < absence)
            keel_tally_add(&tally, node);
    return keel_tally_passes(&tally);
}

static bool is_over(const struct keel_controller *k)
{
    return k->agreed && keel_view_in(k->agreed)->ending.over;
}

static void strand(struct keel_cluster *c)
{
    int lost = 0;
    while (!c->controller->peers[lost].absence)
        lost++;
    keel_go_adrift(c, lost, !could_agree(c, KEEL_REPLACED));
}

/* Silence says nothing of a peer while the controller hears nobody, or gets no view agreed. Once that is
 * over, all get time to answer again. Of two members, neither can tell which is at fault. */
static void doubt_itself(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    bool deaf = c->ticks > k->heard_at + TICKS_TO_RESEND && k->tally.now.members > 2;
    k->reseat |= c->ticks == k->wary_until;
    if (deaf || c->stranded_ns || (k->proposal && c->ticks > k->sent_at + TICKS_TO_RESEND)) {
        k->wary_until = c->ticks + KEEL_TICKS_TO_ANSWER;
        c->held_up_ns = c->now_ns;
    }
    if (deaf && c->ticks > k->heard_at + KEEL_TICKS_TO_LOSS)
        for (int node = 0; node < node_count(c); node++)
            if (k->peers[node].member && !k->peers[node].pulse.expected && node != keel_self(c)->node)
                probe(c, node, KEEL_TICKS_TO_DOUBT);
}

void keel_controller_tick(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    doubt_itself(c);
    if (k->watchful)
        watch_peers(c);
    /* Those who know the end leave, and the rest have yet to be told. */
    if (k->watchful && !is_over(k) && !could_agree(c, KEEL_SILENT)) {
        c->stranded_ns += c->options.tick_ns;
        strand(c);
        return;
    }
    c->stranded_ns = 0;
    c->adrift = false;
    if (!k->draft.head.ending.begun)
        invite(c);
    keel_errands_advance(c);
    keel_steering_tick(c);
}

/* Evictions wait while those who remain are no majority: it may be the controller that is cut off. */
static void reseat(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    k->reseat = false;
    if (k->draft.head.ending.over || !could_agree(c, KEEL_SILENT))
        return;
    for (int node = 0; node < node_count(c); node++) {
        struct keel_peer *peer = &k->peers[node];
        struct keel_seat *applicant = peer->applicant;
        if (peer->absence == KEEL_SILENT && c->ticks < k->wary_until)
            continue;
        if (peer->absence) {
            keel_draft_edit(&k->draft, node)->member = 0;
            keel_steering_on_eviction(c, node,
                                      peer->absence == KEEL_SILENT ? KEEL_LOSS_SILENT : KEEL_LOSS_CLOSED);
        } else if (applicant && !peer->member && !k->draft.head.ending.begun) {
            applicant->place = KEEL_NO_PLACE;
            *keel_draft_edit(&k->draft, node) = *applicant;
            *peer = (struct keel_peer){.member = applicant->member};
            free(applicant);
            keel_steering_on_admission(c, node);
        }
    }
    keel_steering_fill_places(c);
}

static void propose(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    uint64_t seen = UINT64_MAX;
    for (int node = 0; node < node_count(c); node++)
        if (k->peers[node].member)
            seen = KEEL_LESSER(seen, k->peers[node].news_seen);
    keel_draft_trim(&k->draft, seen);
    k->draft.head.course = keel_recovery_sum_up(k->recovery, c->now_ns);
    k->proposal = keel_draft_seal(&k->draft);
    k->tally = keel_tally_of(keel_scene_in(c, k->proposal), true);
    broadcast(c, KEEL_PACKET_PROPOSE, k->proposal);
}

static bool all_know_the_end(const struct keel_cluster *c)
{
    const struct keel_controller *k = c->controller;
    for (int node = node_count(c) - 1; node >= 0; node--)
        if (k->peers[node].member && !k->peers[node].absence && lacks_commit(k, &k->peers[node]))
            return false;
    return true;
}

void keel_controller_advance(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    if (!k->inherited)
        keel_steering_on_time(c);
    if (k->proposal)
        return;
    if (is_over(k)) {
        if (all_know_the_end(c))
            keel_exit_quietly(c, k->draft.head.ending.status);
        return;
    }
    if (k->reseat && !k->inherited && c->accepted)
        reseat(c);
    if (k->draft.changed)
        propose(c);
}

int64_t keel_controller_wake_at(const struct keel_cluster *c)
{
    return c->controller->inherited ? KEEL_NEVER : c->controller->recovery_wake_ns;
}
