/* Electing a controller.
 *
 * A member votes only once the controller has failed to answer it too, and a candidate takes up its term
 * only when it has won. So one that is cut off disturbs nobody when it comes back. Votes bring the voters'
 * views where they are newer, and the winner goes on from the newest. A term holds its candidate's node, so
 * no two can tie. */
#include "control/internal.h"

#include <stdlib.h>

static enum keel_absence absence_of(const struct keel_cluster *c, int node, uint64_t member)
{
    const struct ballot *ballot = &c->campaign->ballots[node];
    enum keel_absence found = ballot->absent == member ? ballot->absence : KEEL_PRESENT;
    return member == c->leader.member ? KEEL_GREATER(found, c->leader_absence) : found;
}

static void count(struct keel_cluster *c)
{
    struct keel_campaign *campaign = c->campaign;
    campaign->tally = keel_tally_of(keel_scene_in(c, campaign->view), !campaign->agreed);
    campaign->possible = campaign->conceivable = campaign->tally;
    campaign->conceivable.joint = false; /* A voter may yet know that the view is agreed. */
    campaign->recount = false;
    for (int node = 0; node < c->options.self.nodes; node++) {
        uint64_t voter = keel_tally_voter(&campaign->tally, node);
        if (voter && campaign->ballots[node].voter == voter)
            keel_tally_add(&campaign->tally, node);
        if (absence_of(c, node, voter) < KEEL_REFUSING)
            keel_tally_add(&campaign->possible, node);
        if (absence_of(c, node, voter) < KEEL_REPLACED)
            keel_tally_add(&campaign->conceivable, node);
    }
}

static void canvass(struct keel_cluster *c)
{
    const struct keel_campaign *campaign = c->campaign;
    for (int node = 0; node < c->options.self.nodes; node++) {
        struct keel_seat seat = *keel_scene_seat(campaign->tally.scene, node);
        seat.member = keel_tally_voter(&campaign->tally, node);
        if (seat.member && seat.member != campaign->ballots[node].voter)
            keel_post(c, &seat, (struct keel_packet){.type = KEEL_PACKET_CAMPAIGN, .number = campaign->term});
    }
}

static uint64_t term_after(const struct keel_cluster *c, uint64_t term)
{
    return ((term >> 32) + 1) << 32 | (uint32_t)keel_self(c)->node;
}

/* The next on the ring after the controller stands at once. The others wait in case it does, the longer
 * the farther they are. */
static uint64_t delay_of(const struct keel_cluster *c)
{
    int nodes = c->options.self.nodes, distance = (keel_self(c)->node - c->leader.node + nodes) % nodes;
    uint64_t delay = 0;
    if (c->heir != keel_self(c)->member)
        for (; distance > 0; distance /= 2)
            delay += 2;
    return delay;
}

static void stand(struct keel_cluster *c, uint64_t above)
{
    keel_campaign_drop(c);
    c->campaign =
        keel_allocate(1, sizeof *c->campaign + (size_t)c->options.self.nodes * sizeof(struct ballot));
    c->campaign->term = term_after(c, above);
    c->campaign->view = keel_blob_share(c->accepted);
    c->campaign->agreed = keel_accepted_is_committed(c);
    c->campaign->ballots[keel_self(c)->node].voter = keel_self(c)->member;
    count(c);
}

/* Whoever votes for another steps back for a while, or two candidates could outbid each other for ever. */
static void vote(struct keel_cluster *c, const struct keel_packet *campaign)
{
    if (campaign->number > c->term) {
        if (c->campaign && c->campaign->term > campaign->number)
            return;
        c->term = campaign->number;
        c->promised_to = campaign->from;
        keel_campaign_drop(c);
        c->campaign_at = c->ticks + KEEL_TICKS_TO_DOUBT + delay_of(c);
    }
    /* With another term in its header, the answer tells the candidate what it has to beat. */
    bool granted = campaign->number == c->term && campaign->from == c->promised_to;
    bool newer = !keel_stamp_after(campaign->accepted, keel_stamp_of(c->accepted));
    keel_reply(c, campaign,
               (struct keel_packet){.type = KEEL_PACKET_VOTE,
                                    .number = granted ? campaign->number : 0,
                                    .more = keel_accepted_is_committed(c),
                                    .blob = granted && newer ? c->accepted : NULL});
}

static bool is_free_to_vote(const struct keel_cluster *c)
{
    return !c->committed || c->leader_pulse.silence >= KEEL_TICKS_TO_ANSWER;
}

void keel_election_on_campaign(struct keel_cluster *c, const struct keel_packet *packet)
{
    if (c->controller) {
        keel_reply(c, packet, (struct keel_packet){.type = KEEL_PACKET_PONG, .number = true});
        return;
    }
    if (packet->from == c->leader.member && packet->number > c->term)
        keel_election_on_resignation(c);
    if (is_free_to_vote(c)) {
        vote(c, packet);
        return;
    }
    if (!c->canvasser.from || packet->number > c->canvasser.number) {
        c->canvasser = *packet;
        c->canvasser.blob = NULL;
    }
    if (!c->leader_pulse.expected)
        keel_ask_leader(c);
}

static void adopt(struct keel_cluster *c, struct keel_blob *view, bool agreed)
{
    struct keel_campaign *campaign = c->campaign;
    bool newer = keel_stamp_after(keel_stamp_of(view), keel_stamp_of(campaign->view));
    bool same = !newer && !keel_stamp_after(keel_stamp_of(campaign->view), keel_stamp_of(view));
    if (!newer && !(same && agreed && !campaign->agreed))
        return;
    keel_blob_keep(&campaign->view, view);
    campaign->agreed = agreed;
    count(c);
    if (newer)
        canvass(c);
}

void keel_election_on_vote(struct keel_cluster *c, const struct keel_packet *packet)
{
    struct keel_campaign *campaign = c->campaign;
    if (!campaign || (packet->blob && !keel_view_is_sound(campaign->tally.scene.roster, packet->blob)))
        return;
    if (packet->number != campaign->term) {
        if (!packet->number && packet->term >= campaign->term)
            stand(c, packet->term); /* The next tick asks again. */
        return;
    }
    struct ballot *ballot = &campaign->ballots[packet->node];
    if (ballot->voter != packet->from && keel_tally_voter(&campaign->tally, packet->node) == packet->from) {
        ballot->voter = packet->from;
        keel_tally_add(&campaign->tally, packet->node);
    }
    if (packet->blob)
        adopt(c, packet->blob, packet->more);
}

void keel_election_on_absence(struct keel_cluster *c, int node, uint64_t member, enum keel_absence absence)
{
    if (member == c->leader.member && absence == KEEL_PRESENT) {
        keel_ask_leader(c);
    } else if (member == c->leader.member) {
        keel_pulse_expect(&c->leader_pulse, KEEL_TICKS_TO_LOSS);
        c->leader_absence = KEEL_GREATER(c->leader_absence, absence);
    }
    if (c->campaign && absence != KEEL_PRESENT && keel_tally_voter(&c->campaign->tally, node) == member) {
        c->campaign->ballots[node].absent = member;
        c->campaign->ballots[node].absence = absence;
        c->campaign->recount = true;
    }
}

static void take_office(struct keel_cluster *c)
{
    struct keel_campaign *campaign = c->campaign;
    struct keel_seat predecessor = c->leader;
    enum keel_absence absence =
        KEEL_GREATER(c->leader_absence, c->leader_resigned ? KEEL_PRESENT : KEEL_SILENT);
    c->campaign = NULL;
    c->term = campaign->term;
    c->promised_to = keel_self(c)->member;
    keel_blob_keep(&c->accepted, campaign->view);
    keel_controller_begin(c, campaign->agreed);
    for (int node = 0; node < c->options.self.nodes; node++)
        if (campaign->ballots[node].absence && !campaign->ballots[node].voter)
            keel_controller_on_absence(c, node, campaign->ballots[node].absent,
                                       campaign->ballots[node].absence);
    if (campaign->ballots[predecessor.node].voter != predecessor.member)
        keel_controller_on_absence(c, predecessor.node, predecessor.member, absence);
    keel_blob_drop(campaign->view);
    free(campaign);
}

static void pursue(struct keel_cluster *c, bool ticked)
{
    struct keel_campaign *campaign = c->campaign;
    /* A commit that came late may be newer than all that the voters brought. */
    adopt(c, c->accepted, keel_accepted_is_committed(c));
    if (ticked && campaign->recount)
        count(c);
    if (ticked)
        canvass(c);
    bool seated = keel_scene_seat(campaign->tally.scene, keel_self(c)->node)->member == keel_self(c)->member;
    if (!keel_pulse_is_lost(&c->leader_pulse))
        return;
    if (seated && keel_tally_passes(&campaign->tally))
        take_office(c);
    else if (!keel_tally_passes(&campaign->possible))
        keel_go_adrift(c, c->leader.node, !keel_tally_passes(&campaign->conceivable));
}

void keel_election_advance(struct keel_cluster *c, bool ticked)
{
    if (!c->committed)
        return;
    if (c->canvasser.from && is_free_to_vote(c)) {
        struct keel_packet canvasser = c->canvasser;
        c->canvasser.from = 0;
        vote(c, &canvasser);
    }
    if (c->leader_pulse.silence < KEEL_TICKS_TO_DOUBT)
        return;
    if (!c->campaign_at)
        c->campaign_at = c->ticks + delay_of(c);
    bool stands = !c->campaign && c->ticks >= c->campaign_at;
    if (stands)
        stand(c, c->term);
    if (c->campaign)
        pursue(c, ticked || stands);
}
