/* The links to other agents: one is dialled when a packet needs it, and any that a member has called on
 * will do. A packet that finds no way is dropped; the decisions send again.
 *
 * A direct link carries only the exchange's packets, and its end says nothing about the member. */
#include "agent/internal.h"

#include <stdio.h>
#include <string.h>

#include "agent/listening.h"
#include "base/error.h"
#include "control/bytes.h"
#include "link/link.h"

#define TIME_TO_FLUSH KEEL_SECOND
/* Sending again what has not even left yet would only add to it. */
#define LARGEST_BACKLOG (64 * KEEL_MIB)

struct route {
    struct route *next;
    struct keel_link *link;
    int node;
    uint64_t member; /* or 0, until it has spoken */
    bool dialled, direct;
    struct keel_contact contact; /* if dialled; empty for the master */
};

struct keel_peers {
    struct keel_agent *agent;
    struct keel_links *links;
    struct keel_contact own;
    bool knows_address;
    struct route *calling; /* whose packet is being handled */
    char master_trouble[600];
    struct {
        struct route *routes; /* newest first */
        bool refused;
        bool closed; /* a link has, and nothing has been heard since */
    } nodes[];       /* and one more, for callers with a number that the job does not have */
};

static int index_of(const struct keel_peers *peers, int node)
{
    int nodes = (int)peers->agent->config->nnodes;
    return node >= 0 && node < nodes ? node : nodes;
}

static struct route *route_of(struct keel_link *link)
{
    void *route;
    memcpy(&route, keel_link_tag(link), sizeof route);
    return route;
}

static struct route *add_route(struct keel_peers *peers, struct keel_link *link, int node, uint64_t member)
{
    struct route *route = keel_allocate(1, sizeof *route),
                 **list = &peers->nodes[index_of(peers, node)].routes;
    *route = (struct route){.next = *list, .link = link, .node = index_of(peers, node), .member = member};
    *keel_link_tag(link) = (uintptr_t)route;
    return *list = route;
}

static void drop_route(struct keel_peers *peers, struct route *route)
{
    struct route **at = &peers->nodes[route->node].routes;
    while (*at != route)
        at = &(*at)->next;
    *at = route->next;
    if (peers->calling == route)
        peers->calling = NULL;
    free(route);
}

/* Close the links to members that the node has had, but not the one whose packet is being handled. */
void keel_peers_forget(struct keel_peers *peers, int node)
{
    uint64_t member =
        keel_scene_seat(keel_agent_scene(peers->agent), index_of(peers, node) == node ? node : 0)->member;
    for (struct route *route = peers->nodes[index_of(peers, node)].routes, *next; route; route = next) {
        next = route->next;
        if (route->member != member && route != peers->calling) {
            keel_link_close(route->link);
            drop_route(peers, route);
        }
    }
}

static bool is_direct(const struct keel_packet *packet)
{
    return packet->type == KEEL_PACKET_FENCE && packet->number & KEEL_DIRECT;
}

/* The oldest, so that packets keep their order when both ends have dialled. */
static struct route *find_direct_route(const struct keel_peers *peers, int node, uint64_t member)
{
    struct route *oldest = NULL;
    for (struct route *route = peers->nodes[index_of(peers, node)].routes; route; route = route->next)
        if (route->direct && route->member == member)
            oldest = route;
    return oldest;
}

static struct route *find_route(const struct keel_peers *peers, int node, uint64_t member,
                                const struct keel_contact *contact)
{
    if (member && peers->calling && !peers->calling->direct && peers->calling->member == member)
        return peers->calling;
    struct route *route = peers->nodes[index_of(peers, node)].routes;
    for (; route; route = route->next)
        if (member ? route->member == member && !route->direct
                   : route->dialled && route->contact.port == contact->port &&
                         strcmp(route->contact.address, contact->address) == 0)
            break;
    return route;
}

static struct route *dial(struct keel_peers *peers, int node, uint64_t member,
                          const struct keel_contact *contact)
{
    const struct keel_config *config = peers->agent->config;
    struct keel_link *link = NULL;
    if (*contact->address)
        link = keel_link_dial(peers->links, contact->address, contact->port);
    else if (!member)
        link = keel_link_dial(peers->links, config->master_addr, (int)config->control_port);
    if (!link)
        return NULL;
    struct route *route = add_route(peers, link, node, member);
    route->dialled = true;
    route->contact = *contact;
    return route;
}

void keel_peers_send(struct keel_peers *peers, int node, const struct keel_contact *contact,
                     const struct keel_packet *packet)
{
    bool direct = is_direct(packet);
    struct route *route =
        direct ? find_direct_route(peers, node, packet->to) : find_route(peers, node, packet->to, contact);
    if ((!route && !(route = dial(peers, node, packet->to, contact))) ||
        keel_link_backlog(route->link) > LARGEST_BACKLOG)
        return;
    route->direct = direct;
    struct keel_packet head = *packet;
    head.blob = NULL;
    struct iovec parts[] = {
        {&head, sizeof head},
        {packet->blob ? packet->blob->data : NULL, packet->blob ? packet->blob->size : 0}};
    keel_link_send(route->link, parts, packet->blob ? 2 : 1);
}

void keel_peers_send_to(struct keel_peers *peers, const struct keel_seat *seat, struct keel_packet packet)
{
    packet.node = (int32_t)peers->agent->config->node_rank;
    packet.from = peers->agent->member;
    packet.to = seat->member;
    keel_peers_send(peers, seat->node, &seat->contact, &packet);
}

void keel_peers_send_to_place(struct keel_peers *peers, int place, struct keel_packet packet)
{
    const struct keel_seat *holder = keel_scene_holder(keel_agent_scene(peers->agent), place);
    if (holder)
        keel_peers_send_to(peers, holder, packet);
}

bool keel_peers_are_linked(const struct keel_peers *peers, const struct keel_seat *seat)
{
    return find_route(peers, seat->node, seat->member, &seat->contact);
}

size_t keel_peers_backlog(const struct keel_peers *peers, const struct keel_seat *seat, bool direct)
{
    const struct route *route = direct ? find_direct_route(peers, seat->node, seat->member)
                                       : find_route(peers, seat->node, seat->member, &seat->contact);
    return route ? keel_link_backlog(route->link) : 0;
}

/* Few machines know by which of their addresses the others reach them, so each is told by its first link. */
static void learn_addresses(struct keel_peers *peers, struct keel_link *link, struct keel_blob *blob)
{
    struct keel_contact *contact = &((struct keel_application *)blob->data)->seat.contact;
    const char *own = keel_link_local_address(link);
    if (!*contact->address)
        snprintf(contact->address, sizeof contact->address, "%s", keel_link_peer_address(link));
    if (!*peers->own.address && (!peers->knows_address || !keel_address_is_loopback(own)))
        keel_cluster_set_address(peers->agent->cluster, own);
    peers->knows_address = true;
}

static void on_frame(void *owner, struct keel_link *link, const void *frame, size_t size)
{
    struct keel_peers *peers = owner;
    struct keel_packet packet;
    if (size < sizeof packet || !peers->agent->cluster)
        return;
    memcpy(&packet, frame, sizeof packet);
    packet.blob =
        size > sizeof packet ? keel_blob_of((const char *)frame + sizeof packet, size - sizeof packet) : NULL;
    struct route *route = route_of(link) ? route_of(link) : add_route(peers, link, packet.node, packet.from);
    if (packet.type == KEEL_PACKET_GONE)
        packet.node = route->node; /* Its sender may have another number than the one who was meant. */
    else
        route->member = packet.from;
    route->direct |= is_direct(&packet);
    peers->nodes[route->node].refused = peers->nodes[route->node].closed = false;
    *peers->master_trouble = '\0';
    if (packet.type == KEEL_PACKET_JOIN && size == sizeof packet + sizeof(struct keel_application))
        learn_addresses(peers, link, packet.blob);
    peers->calling = route;
    peers->agent->inputs->on_packet(peers->agent, &packet);
    peers->calling = NULL;
    keel_blob_drop(packet.blob);
}

static void on_master_failed(struct keel_peers *peers, enum keel_link_end end, const char *why)
{
    struct keel_agent *agent = peers->agent;
    bool first = !*peers->master_trouble;
    snprintf(peers->master_trouble, sizeof peers->master_trouble, " (%s, port %d: %s)",
             agent->config->master_addr, (int)agent->config->control_port, why);
    if (end == KEEL_LINK_REJECTED && !agent->begun) {
        agent->inputs->on_rejection(agent, peers->master_trouble);
        return;
    }
    if (first && !agent->begun)
        keel_log(KEEL_INFO, "waiting for node 0%s", peers->master_trouble);
    if (end == KEEL_LINK_REFUSED && !agent->begun && agent->cluster)
        agent->inputs->on_hangup(agent, 0, 0, true);
}

static void on_end(void *owner, struct keel_link *link, enum keel_link_end end, const char *why)
{
    struct keel_peers *peers = owner;
    struct keel_agent *agent = peers->agent;
    if (!route_of(link))
        return;
    struct route route = *route_of(link);
    drop_route(peers, route_of(link));
    keel_log(KEEL_DEBUG, "a link to node %d has ended: %s", route.node, why);
    if (route.dialled && !*route.contact.address)
        on_master_failed(peers, end, why);
    else if (end == KEEL_LINK_REJECTED && route.member)
        keel_log(KEEL_WARNING, "no link to node %d: %s", route.node, why);
    if (!route.member || route.direct || !agent->cluster)
        return;
    /* A dying agent's listener outlives its links for a moment. So the call that follows their end may be
     * taken and then dropped, and only one more gets the refusal. */
    bool may_be_dying = end == KEEL_LINK_SILENT && peers->nodes[route.node].closed;
    peers->nodes[route.node].closed = end == KEEL_LINK_CLOSED;
    if (end != KEEL_LINK_CLOSED && end != KEEL_LINK_REFUSED && !may_be_dying)
        return;
    peers->nodes[route.node].refused = end == KEEL_LINK_REFUSED;
    agent->inputs->on_hangup(agent, route.node, route.member, end == KEEL_LINK_REFUSED);
}

static void on_warning(void *owner, const char *text)
{
    keel_agent_say(((struct keel_peers *)owner)->agent, KEEL_WARNING, "%s", text);
}

int keel_peers_open(struct keel_agent *agent, struct keel_error *err)
{
    const struct keel_config *config = agent->config;
    struct keel_peers *peers = calloc(1, sizeof *peers + ((size_t)config->nnodes + 1) * sizeof *peers->nodes);
    char *binding = NULL;
    /* Not the master's address: node 0 may know that by another name than the others. */
    if (!peers || asprintf(&binding, "%s:%d", config->rdzv_id, (int)config->control_port) < 0) {
        free(peers);
        return keel_fail_nomem(err);
    }
    peers->agent = agent;
    int rc = keel_links_create(
        agent->base, &config->tls, binding, KEEL_GREATER(config->node_timeout_ns, 2 * KEEL_SECOND),
        (struct keel_link_handlers){on_frame, on_end, on_warning, peers}, &peers->links, err);
    free(binding);
    if (rc == KEEL_OK && (rc = keel_listen_for_peers(peers->links, config, &peers->own, err)) == KEEL_OK)
        agent->peers = peers;
    else
        keel_peers_close(peers);
    return rc;
}

void keel_peers_close(struct keel_peers *peers)
{
    if (!peers)
        return;
    if (peers->links)
        keel_links_destroy(peers->links, TIME_TO_FLUSH);
    for (int node = 0; node <= peers->agent->config->nnodes; node++)
        for (struct route *route; (route = peers->nodes[node].routes); free(route))
            peers->nodes[node].routes = route->next;
    free(peers);
}

struct keel_contact keel_peers_contact(const struct keel_peers *peers)
{
    return peers->own;
}

bool keel_peers_was_refused(const struct keel_peers *peers, int node)
{
    return peers->nodes[node].refused;
}

const char *keel_peers_master_trouble(const struct keel_peers *peers)
{
    return peers->master_trouble;
}
