/* Links between agents: what packets cost, and how they go astray. */
#include "sim.h"

#define LONGEST_LAG (3 * TICK / 2)
#define STORM_LOSS 500

static size_t link_bit(const struct sim *sim, int from, int to)
{
    return (size_t)from * (size_t)sim->plan.nodes + (size_t)to;
}

static bool has_link(const struct sim *sim, int from, int to)
{
    return sim->links[link_bit(sim, from, to) / 8] >> link_bit(sim, from, to) % 8 & 1;
}

static void set_link(struct sim *sim, int from, int to, bool open)
{
    if (has_link(sim, from, to) != open)
        sim->links[link_bit(sim, from, to) / 8] ^= (uint8_t)(1 << link_bit(sim, from, to) % 8);
}

bool network_carries(const struct sim *sim, int from, int to)
{
    return sim->now >= sim->cuts_until || sim->now >= sim->machines[from].cut_until[to];
}

static int64_t flight_time(struct sim *sim)
{
    const struct costs *costs = &sim->plan.costs;
    int64_t lag = sim_chance(sim, sim->plan.lag) ? (int64_t)random_below(&sim->random, LONGEST_LAG) : 0;
    return costs->latency_ns + (int64_t)random_below(&sim->random, (size_t)costs->jitter_ns) + lag;
}

static void charge(const struct sim *sim, struct machine *machine, int64_t ns)
{
    machine->busy_until = KEEL_GREATER(machine->busy_until, sim->now) + ns;
}

static int64_t cost_of(const struct sim *sim, const struct keel_packet *packet)
{
    size_t size = sizeof *packet + (packet->blob ? packet->blob->size : 0);
    return sim->plan.costs.message_ns + (int64_t)size * sim->plan.costs.kib_ns / 1024;
}

static void hang_up(struct sim *sim, const struct machine *machine, int node, uint64_t member, bool refused)
{
    set_link(sim, machine->node, node, false);
    if (machine->agent.cluster && network_carries(sim, node, machine->node))
        sim_schedule(sim, sim->now + flight_time(sim),
                     (struct event){.kind = EVENT_HANGUP,
                                    .node = machine->node,
                                    .member = machine->agent.member,
                                    .packet = {.node = node, .from = member},
                                    .refused = refused});
}

void network_drop_links(struct sim *sim, struct machine *machine, bool noticed)
{
    for (int node = 0; sim->links && node < sim->plan.nodes; node++) {
        if (!has_link(sim, machine->node, node))
            continue;
        set_link(sim, machine->node, node, false);
        if (noticed)
            hang_up(sim, &sim->machines[node], machine->node, machine->agent.member, false);
    }
}

void network_reset_links(struct sim *sim, struct machine *machine)
{
    for (int node = 0; node < sim->plan.nodes; node++) {
        struct machine *peer = &sim->machines[node];
        if (!has_link(sim, machine->node, node) || !peer->agent.cluster)
            continue;
        hang_up(sim, peer, machine->node, machine->agent.member, false);
        hang_up(sim, machine, node, peer->agent.member, false);
    }
}

/* Returns for how long a first packet is held up. */
static int64_t dial(struct sim *sim, struct machine *from, int to)
{
    const struct costs *costs = &sim->plan.costs;
    if (has_link(sim, from->node, to))
        return 0;
    set_link(sim, from->node, to, true);
    if (!costs->handshake_ns)
        return 0;
    charge(sim, from, costs->handshake_ns);
    sim_schedule(sim, from->busy_until + 3 * costs->latency_ns,
                 (struct event){.kind = EVENT_HANDSHAKE, .node = to});
    return 4 * costs->latency_ns + costs->handshake_ns;
}

void network_send(struct sim *sim, struct machine *from, struct event event)
{
    event.kind = EVENT_PACKET;
    event.packet.node = from->node;
    sim->packets++;
    int64_t wait = dial(sim, from, event.node);
    charge(sim, from, cost_of(sim, &event.packet));
    int64_t leaves_at = from->busy_until + wait;
    if (!network_carries(sim, from->node, event.node)) {
        /* TCP keeps trying, so some of what was sent into a partition comes out when it heals. */
        if (!sim_chance(sim, 200))
            return;
        leaves_at = KEEL_GREATER(leaves_at, from->cut_until[event.node]);
    }
    if (sim_chance(sim, sim->now < sim->storm_until ? STORM_LOSS : sim->plan.loss))
        return;
    for (int copies = 1 + sim_chance(sim, sim->plan.doubling); copies; copies--)
        sim_schedule(sim, leaves_at + flight_time(sim), event);
}

/* Whether the event reaches an agent. */
bool network_receive(struct sim *sim, struct machine *machine, const struct event *event)
{
    const struct keel_packet *packet = &event->packet;
    if (event->kind == EVENT_HANDSHAKE) {
        charge(sim, machine, machine->agent.cluster ? sim->plan.costs.handshake_ns : 0);
        return false;
    }
    if (event->kind != EVENT_PACKET)
        return machine->agent.cluster && machine->agent.member == event->member;
    struct machine *sender = &sim->machines[packet->node];
    if (!machine->agent.cluster) {
        if (!machine->off && sender->agent.member == packet->from)
            hang_up(sim, sender, machine->node, packet->to, true);
        return false;
    }
    set_link(sim, machine->node, packet->node, true);
    charge(sim, machine, cost_of(sim, packet));
    return true;
}
