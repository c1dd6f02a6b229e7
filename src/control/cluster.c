/* Events come in here, are checked, and go to the role that they concern. */
#include "control/internal.h"

#include <stdlib.h>

/* A dying agent may still accept a connection and then drop it, so a hangup is worth dialling again at once.
 * One that keeps hanging up waits for the tick. */
#define REDIALS_PER_TICK 64

/* `absence` is KEEL_PRESENT for a link that has only closed. */
static void on_absence(struct keel_cluster *c, int node, uint64_t member, enum keel_absence absence)
{
    if (!c->committed && !c->controller) {
        if (node == 0 && absence == KEEL_REFUSING)
            keel_joining_on_refusal(c);
        return;
    }
    if (node < 0 || node >= c->options.self.nodes || (!absence && c->redials++ >= REDIALS_PER_TICK))
        return;
    if (c->controller)
        keel_controller_on_absence(c, node, member, absence);
    else
        keel_election_on_absence(c, node, member, absence);
}

static bool is_member(const struct keel_cluster *c, const struct keel_blob *view,
                      const struct keel_packet *packet)
{
    return view && keel_scene_seat(keel_scene_in(c, view), packet->node)->member == packet->from;
}

/* An agreed view that does not have the sender has dropped it, unless the sender knows of a newer one. It may
 * have accepted its own eviction, and not heard that it was agreed. */
static bool was_evicted(const struct keel_cluster *c, const struct keel_packet *packet)
{
    return c->committed && !is_member(c, c->committed, packet) && !is_member(c, c->accepted, packet) &&
           packet->accepted.term && !keel_stamp_after(packet->accepted, keel_stamp_of(c->committed));
}

static void on_pong(struct keel_cluster *c, const struct keel_packet *packet)
{
    if (packet->number && packet->term >= c->term && is_member(c, c->accepted, packet)) {
        keel_follow(c, keel_scene_seat(keel_scene_in(c, c->accepted), packet->node), packet->term);
    } else if (!packet->number && packet->from == c->leader.member && !c->controller) {
        c->leader_gave_up |= packet->more != 0;
        keel_election_on_resignation(c);
    }
}

static void on_expelled(struct keel_cluster *c, const struct keel_packet *packet)
{
    if (packet->number || c->told.ending)
        keel_exit(c, (int)packet->more,
                  "the job has ended without this node, which it had given up for lost");
    else
        keel_rejoin(c);
}

static void on_packet_of_job(struct keel_cluster *c, const struct keel_packet *packet)
{
    keel_watching_hear(c, packet->from);
    if (c->controller)
        keel_controller_on_packet(c, packet);
    switch (packet->type) {
    case KEEL_PACKET_PROPOSE:
    case KEEL_PACKET_COMMIT:
        keel_on_view(c, packet);
        break;
    case KEEL_PACKET_ROSTER:
    case KEEL_PACKET_BAGGAGE:
        keel_joining_on_packet(c, packet);
        break;
    case KEEL_PACKET_RECEIVED:
        keel_outbox_on_received(c, packet);
        break;
    case KEEL_PACKET_CAMPAIGN:
        keel_election_on_campaign(c, packet);
        break;
    case KEEL_PACKET_VOTE:
        keel_election_on_vote(c, packet);
        break;
    case KEEL_PACKET_PING:
        keel_reply(c, packet,
                   (struct keel_packet){.type = KEEL_PACKET_PONG, .number = c->controller != NULL});
        break;
    case KEEL_PACKET_PONG:
        on_pong(c, packet);
        break;
    default:
        break;
    }
}

static void on_packet(struct keel_cluster *c, const struct keel_packet *packet)
{
    if (packet->to && packet->to != keel_self(c)->member) {
        if (packet->type != KEEL_PACKET_GONE)
            keel_reply(c, packet, (struct keel_packet){.type = KEEL_PACKET_GONE, .number = packet->to});
        return;
    }
    if (packet->type <= KEEL_PACKET_REFUSE) {
        keel_joining_on_packet(c, packet);
        return;
    }
    if (packet->type == KEEL_PACKET_GONE) {
        on_absence(c, packet->node, packet->number, KEEL_REPLACED);
        return;
    }
    if (!packet->to || packet->node < 0 || packet->node >= c->options.self.nodes ||
        (c->job && packet->job && packet->job != c->job))
        return;
    c->job = c->job ? c->job : packet->job;
    c->joining.addressed_until = c->ticks + KEEL_TICKS_TO_LOSS;
    if (packet->type == KEEL_PACKET_EXPELLED) {
        on_expelled(c, packet);
    } else if (was_evicted(c, packet)) {
        const struct keel_ending *ending = &keel_view_in(c->committed)->ending;
        keel_reply(c, packet,
                   (struct keel_packet){.type = KEEL_PACKET_EXPELLED,
                                        .number = ending->begun,
                                        .more = ending->begun ? (uint64_t)ending->status : 1});
    } else {
        on_packet_of_job(c, packet);
    }
}

/* Packets to itself are handled between events like any other, so no role is entered twice. */
static void settle(struct keel_cluster *c)
{
    keel_outbox_send(c);
    do {
        for (struct keel_entry own; keel_queue_take(&c->own_packets, &own, sizeof own); keel_entry_drop(&own))
            if (!c->over)
                on_packet(c, &own.duty.packet);
        if (c->over)
            return;
        if (!c->controller)
            keel_election_advance(c, false);
        if (c->controller)
            keel_controller_advance(c);
        keel_outbox_send(c);
    } while (c->own_packets.bytes.size > 0);
}

struct keel_cluster *keel_cluster_create(const struct keel_cluster_options *options, int64_t now_ns)
{
    struct keel_cluster *c = calloc(1, sizeof *c);
    if (!c)
        return NULL;
    c->options = *options;
    c->now_ns = now_ns;
    c->tick_at_ns = options->self.nodes > 1 ? now_ns + options->tick_ns : KEEL_NEVER;
    c->ticks = 1;
    c->told.place = KEEL_NO_PLACE;
    keel_joining_begin(c);
    settle(c);
    return c;
}

void keel_cluster_destroy(struct keel_cluster *c)
{
    if (!c)
        return;
    do
        keel_entry_drop(&c->current);
    while (keel_queue_take(&c->duties, &c->current, sizeof c->current) ||
           keel_queue_take(&c->own_packets, &c->current, sizeof c->current));
    keel_founding_drop(c);
    keel_campaign_drop(c);
    keel_controller_drop(c);
    keel_bytes_free(&c->outbox.reports);
    keel_blob_drop(c->roster);
    keel_blob_drop(c->shaped);
    keel_blob_drop(c->accepted);
    keel_blob_drop(c->committed);
    free(c);
}

static void tick(struct keel_cluster *c)
{
    c->ticks++;
    c->redials = 0;
    c->tick_at_ns = c->now_ns + c->options.tick_ns;
    if (c->controller)
        keel_controller_tick(c);
    if (c->committed) {
        keel_outbox_tick(c);
        keel_watching_tick(c);
    } else if (!c->controller) {
        keel_joining_tick(c);
    }
    if (!c->controller)
        keel_election_advance(c, true);
}

static void set_time(struct keel_cluster *c, int64_t now_ns)
{
    c->now_ns = now_ns;
    if (now_ns - KEEL_TICKS_TO_LOSS * c->options.tick_ns > c->tick_at_ns)
        c->held_up_ns = now_ns;
}

void keel_cluster_on_timer(struct keel_cluster *c, int64_t now_ns)
{
    set_time(c, now_ns);
    if (!c->over && now_ns >= c->tick_at_ns)
        tick(c);
    if (!c->over && now_ns >= c->joining.redial_at_ns)
        keel_joining_redial(c);
    settle(c);
}

void keel_cluster_on_packet(struct keel_cluster *c, int64_t now_ns, const struct keel_packet *packet)
{
    set_time(c, now_ns);
    if (!c->over && packet->from && packet->from != keel_self(c)->member)
        on_packet(c, packet);
    settle(c);
}

void keel_cluster_on_report(struct keel_cluster *c, int64_t now_ns, struct keel_item report, const void *text,
                            size_t size)
{
    set_time(c, now_ns);
    if (!c->over)
        keel_outbox_add(c, report, text, size);
    settle(c);
}

void keel_cluster_on_hangup(struct keel_cluster *c, int64_t now_ns, int node, uint64_t member, bool refused)
{
    set_time(c, now_ns);
    if (!c->over)
        on_absence(c, node, member, refused ? KEEL_REFUSING : KEEL_PRESENT);
    settle(c);
}

bool keel_cluster_next(struct keel_cluster *c, struct keel_duty *duty)
{
    keel_entry_drop(&c->current);
    if (!keel_queue_take(&c->duties, &c->current, sizeof c->current))
        return false;
    *duty = c->current.duty;
    return true;
}

int64_t keel_cluster_wake_at(const struct keel_cluster *c)
{
    if (c->over)
        return KEEL_NEVER;
    int64_t controller_ns = c->controller ? keel_controller_wake_at(c) : KEEL_NEVER;
    return KEEL_LESSER(KEEL_LESSER(c->tick_at_ns, c->joining.redial_at_ns), controller_ns);
}

bool keel_cluster_is_adrift(const struct keel_cluster *c)
{
    return c->adrift;
}

bool keel_cluster_leads(const struct keel_cluster *c)
{
    return c->controller != NULL;
}

const struct keel_bytes *keel_cluster_reports(const struct keel_cluster *c)
{
    return &c->outbox.reports;
}
