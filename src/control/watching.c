/* Heartbeats between neighbours on the ring, and what a member does when it is left without a majority. */
#include "control/internal.h"

#include "base/settings.h"
#include "base/text.h"

static const struct keel_seat *heir_of(const struct keel_cluster *c)
{
    struct keel_scene scene = keel_scene_in(c, c->committed);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only a member watches */
    return keel_scene_neighbour(scene, scene.view->controller, 1);
}

void keel_watching_on_commit(struct keel_cluster *c)
{
    struct keel_scene scene = keel_scene_in(c, c->committed);
    for (int side = 0; side < 2; side++) {
        const struct keel_seat *seat = keel_scene_neighbour(scene, keel_self(c)->node, side ? 1 : -1);
        if (seat->member != c->neighbours[side].seat.member)
            c->neighbours[side] = (struct keel_neighbour){.seat = *seat};
    }
    if (heir_of(c)->member != c->heir)
        c->greet_heir_at = c->ticks + 1 + (uint64_t)(keel_self(c)->node / KEEL_GREETINGS_PER_TICK);
    c->heir = heir_of(c)->member;
}

void keel_watching_hear(struct keel_cluster *c, uint64_t member)
{
    for (int side = 0; side < 2; side++)
        if (c->neighbours[side].seat.member == member)
            keel_pulse_hear(&c->neighbours[side].pulse);
}

void keel_ask_leader(struct keel_cluster *c)
{
    if (c->controller || c->leader.member == keel_self(c)->member)
        return;
    keel_pulse_expect(&c->leader_pulse, 0);
    keel_post(c, &c->leader, (struct keel_packet){.type = KEEL_PACKET_PING});
}

static void watch(struct keel_cluster *c, struct keel_neighbour *neighbour)
{
    const struct keel_seat *seat = &neighbour->seat;
    keel_post(c, seat, (struct keel_packet){.type = KEEL_PACKET_BEAT});
    keel_pulse_expect(&neighbour->pulse, 0);
    keel_pulse_tick(&neighbour->pulse);
    if (neighbour->pulse.silence < KEEL_TICKS_TO_DOUBT)
        return;
    bool is_leader = seat->member == c->leader.member;
    if (!c->controller)
        keel_pulse_expect(&c->leader_pulse, is_leader ? neighbour->pulse.silence : 0);
    /* The controller's invitations have ended too, and a node 0 that is back would found another job. */
    if (is_leader && keel_self(c)->node != 0)
        keel_invite(c, &(struct keel_seat){0});
    if (!is_leader)
        keel_post(c, &c->leader,
                  (struct keel_packet){
                      .type = KEEL_PACKET_PING, .number = seat->member, .more = (uint64_t)seat->node});
}

static bool could_recover(const struct keel_cluster *c)
{
    const struct keel_policy *policy = &c->options.policy;
    bool protects = c->committed && keel_view_in(c->committed)->course.protects;
    return policy->recover && (policy->max_restarts == KEEL_AUTO ? protects : policy->max_restarts > 0);
}

static void give_up(struct keel_cluster *c, const char *why, const char *detail)
{
    if (c->controller && c->committed)
        keel_controller_give_up(c);
    keel_exit(c, KEEL_EXIT_FAILED, "%s%s", why, detail);
}

void keel_go_adrift(struct keel_cluster *c, int lost, bool hopeless)
{
    const struct keel_ending *ending = &keel_view_in(c->accepted)->ending;
    char waited[32];
    if (ending->over || c->told.ending) {
        keel_exit_quietly(c, ending->status);
        return;
    }
    if (!c->adrift && c->committed)
        keel_duty_add(c, (struct keel_duty){.kind = KEEL_DO_ADRIFT, .lost = lost}, NULL);
    c->adrift = true;
    if (hopeless && !c->committed)
        keel_rejoin(c); /* The founding begins again. */
    else if (hopeless)
        give_up(c, "giving up: too many of the job's nodes are gone for a majority", "");
    else if (c->stranded_ns >= c->options.replace_ns)
        give_up(c, "giving up: no majority of the job's nodes was in reach for the --replace-timeout of ",
                keel_format_duration(waited, c->options.replace_ns));
    else if (!could_recover(c) &&
             (c->leader_gave_up || c->stranded_ns >= KEEL_TICKS_TO_LOSS * c->options.tick_ns))
        give_up(c, "the job ends: a node is lost, and the job cannot recover", "");
    else if (c->leader_gave_up)
        give_up(c, "giving up: no majority of the job's nodes was in reach of the controller either", "");
}

void keel_watching_tick(struct keel_cluster *c)
{
    keel_pulse_tick(&c->leader_pulse);
    if (c->ticks == c->greet_heir_at && c->heir != keel_self(c)->member)
        keel_post(c, heir_of(c), (struct keel_packet){.type = KEEL_PACKET_BEAT});
    for (int side = 0; side < 2; side++) {
        uint64_t member = c->neighbours[side].seat.member;
        if (member != keel_self(c)->member && (side == 0 || member != c->neighbours[0].seat.member))
            watch(c, &c->neighbours[side]);
    }
    if (c->leader_pulse.expected)
        keel_ask_leader(c);
    /* The job may yet go on, so a node 0 that is started again must not found another. */
    if (c->adrift && keel_self(c)->node != 0)
        keel_invite(c, &(struct keel_seat){0});
    /* An election gets as long again as it took to lose the controller. */
    if (!c->controller && keel_pulse_is_lost(&c->leader_pulse) &&
        (c->stranded_ns += c->options.tick_ns) >= KEEL_TICKS_TO_LOSS * c->options.tick_ns)
        keel_go_adrift(c, c->leader.node, false);
}
