/* Messages: packets in their order, matching by tag, the offers and grants of long ones, and calls. */
#include "fabric/net_internal.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* What one peer's short messages may occupy until they are received. Beyond it they are offered like long
 * ones. Every packet carries the refunds, so that nothing is ever sent to a peer that does not wait for it.
 */
#define ALLOWANCE (4 * KEEL_MIB)

void keel_errand_send(struct keel_net *net, struct keel_errand *errand)
{
    struct keel_peer *peer = errand->peer;
    struct keel_packet packet = {.kind = KEEL_PACKET_MESSAGE, .tag = errand->tag, .size = errand->size};
    if (peer->broken) {
        keel_errand_end(net, errand, KEEL_EPEER);
    } else if (errand->size <= net->eager_size && peer->spent - peer->refunded < ALLOWANCE) {
        peer->spent += keel_packet_size(&packet);
        keel_packet_send(net, peer, packet, errand->data, errand);
    } else {
        packet.kind = KEEL_PACKET_OFFER;
        errand->offer = peer->packets_out;
        TAILQ_INSERT_TAIL(&peer->offers, errand, waiting);
        keel_packet_send(net, peer, packet, NULL, NULL);
    }
}

static void take_grant(struct keel_net *net, struct keel_peer *peer, const struct keel_packet *packet)
{
    struct keel_errand *errand = TAILQ_FIRST(&peer->offers);
    while (errand && errand->offer != packet->grant.offer)
        errand = TAILQ_NEXT(errand, waiting);
    uint64_t offset = packet->grant.offset, wanted = packet->grant.wanted;
    if (!errand || wanted > errand->size || offset != errand->granted || offset > wanted ||
        packet->size > wanted - offset || (packet->size == 0 && wanted > 0)) {
        keel_net_say(net, KEEL_NET_WARNING, "peer %d has granted what was not offered", peer->index);
        return;
    }
    errand->size = wanted;
    if ((errand->granted += packet->size) == wanted)
        TAILQ_REMOVE(&peer->offers, errand, waiting);
    struct keel_net_op *op = wanted > 0 ? keel_net_op_new(net, KEEL_NET_PIECE_OUT, peer) : NULL;
    if (!op) {
        keel_errand_advance(net, errand, packet->size, wanted > 0);
        return;
    }
    op->errand = errand;
    op->data = errand->data + offset;
    op->size = packet->size;
    op->tag = packet->tag;
    keel_net_op_submit(net, op);
}

static void send_in_two_parts(struct keel_net *net, struct keel_peer *peer, struct keel_packet packet,
                              struct keel_net_request request)
{
    struct keel_net_op *op = keel_net_op_new_filled(net, peer);
    if (!op) {
        peer->broken = true;
        return;
    }
    char *end = mempcpy(op + 1, request.head, request.head_size);
    if (net->copies)
        memcpy(end, request.tail, request.tail_size);
    else
        op->filled = request.head_size;
    op->data = (char *)request.tail;
    keel_packet_submit(net, op, packet);
}

/* The answer shows that the request has left, so its packet needs no errand. */
void keel_errand_call(struct keel_net *net, struct keel_errand *errand, struct keel_net_request request)
{
    struct keel_peer *peer = errand->peer;
    struct keel_packet packet = {.kind = KEEL_PACKET_CALL, .size = request.head_size + request.tail_size};
    errand->tag = peer->packets_out;
    TAILQ_INSERT_TAIL(&peer->calls, errand, waiting);
    if (request.tail_size > 0)
        send_in_two_parts(net, peer, packet, request);
    else
        keel_packet_send(net, peer, packet, request.head, NULL);
}

static void take_call(struct keel_net *net, struct keel_peer *peer, const struct keel_packet *call)
{
    struct keel_net_op *op = keel_net_op_new_filled(net, peer);
    if (!op) {
        peer->broken = true;
        net->end.failed = true;
        return;
    }
    size_t size = net->server ? net->server(net->server_context, call + 1, call->size, op + 1) : 0;
    keel_net_say(net, KEEL_NET_TRACE, "served a call of %zu bytes from peer %d", (size_t)call->size,
                 peer->index);
    keel_packet_submit(net, op,
                       (struct keel_packet){.kind = KEEL_PACKET_ANSWER, .tag = call->number, .size = size});
}

/* Calls are answered in their order. */
static void take_answer(struct keel_net *net, struct keel_peer *peer, const struct keel_packet *answer)
{
    struct keel_errand *errand = TAILQ_FIRST(&peer->calls);
    if (!errand || errand->tag != answer->tag) {
        keel_net_say(net, KEEL_NET_WARNING, "peer %d has answered what was not asked", peer->index);
        return;
    }
    TAILQ_REMOVE(&peer->calls, errand, waiting);
    errand->transfer->size = answer->size;
    memcpy(errand->data, answer + 1, KEEL_LESSER(answer->size, errand->size));
    keel_errand_end(net, errand, answer->size > errand->size ? KEEL_EMISMATCH : KEEL_OK);
}

static void match(struct keel_net *net, struct keel_errand *errand, const struct keel_packet *packet)
{
    errand->transfer->size = packet->size;
    errand->outcome = packet->size > errand->size ? KEEL_EMISMATCH : KEEL_OK;
    errand->size = KEEL_LESSER(errand->size, packet->size);
    errand->offer = packet->number;
    if (packet->kind == KEEL_PACKET_MESSAGE) {
        errand->peer->consumed += keel_packet_size(packet);
        if (errand->size > 0)
            memcpy(errand->data, packet + 1, errand->size);
    } else if (errand->size > 0) {
        keel_errand_split(net, errand, &(struct keel_net_op){.kind = KEEL_NET_PIECE_IN});
        return;
    } else {
        keel_piece_grant(net, &(struct keel_net_op){.peer = errand->peer, .errand = errand});
    }
    keel_errand_end(net, errand, errand->outcome);
}

struct keel_arrival *keel_peer_find_unexpected(const struct keel_peer *peer, uint64_t tag)
{
    struct keel_arrival *arrival = TAILQ_FIRST(&peer->unexpected);
    while (arrival && arrival->packet.tag != tag)
        arrival = TAILQ_NEXT(arrival, link);
    return arrival;
}

void keel_errand_receive(struct keel_net *net, struct keel_errand *errand)
{
    struct keel_peer *peer = errand->peer;
    struct keel_arrival *arrival = keel_peer_find_unexpected(peer, errand->tag);
    if (!arrival) {
        TAILQ_INSERT_TAIL(&peer->receives, errand, waiting);
        return;
    }
    TAILQ_REMOVE(&peer->unexpected, arrival, link);
    net->end.unexpected--;
    match(net, errand, &arrival->packet);
    free(arrival);
}

static struct keel_arrival *keep(struct keel_net *net, const struct keel_packet *packet)
{
    struct keel_arrival *arrival = malloc(offsetof(struct keel_arrival, packet) + keel_packet_size(packet));
    if (arrival)
        memcpy((char *)arrival + offsetof(struct keel_arrival, packet), packet, keel_packet_size(packet));
    else
        keel_net_starve(net);
    return arrival;
}

/* A packet that cannot be kept is not counted, so that no later one passes for it. */
static void take_in_turn(struct keel_net *net, struct keel_peer *peer, const struct keel_packet *packet)
{
    struct keel_errand *errand = TAILQ_FIRST(&peer->receives);
    while (errand && errand->tag != packet->tag)
        errand = TAILQ_NEXT(errand, waiting);
    peer->refunded = packet->consumed;
    if (packet->kind == KEEL_PACKET_GRANT) {
        take_grant(net, peer, packet);
    } else if (packet->kind == KEEL_PACKET_CALL) {
        take_call(net, peer, packet);
    } else if (packet->kind == KEEL_PACKET_ANSWER) {
        take_answer(net, peer, packet);
    } else if (errand) {
        TAILQ_REMOVE(&peer->receives, errand, waiting);
        match(net, errand, packet);
    } else {
        struct keel_arrival *arrival = keep(net, packet);
        if (!arrival)
            return;
        TAILQ_INSERT_TAIL(&peer->unexpected, arrival, link);
        net->end.unexpected++;
    }
    peer->packets_in++;
}

/* The list is sorted. */
static void keep_early(struct keel_net *net, struct keel_peer *peer, const struct keel_packet *packet)
{
    struct keel_arrival *arrival = keep(net, packet), *later = TAILQ_FIRST(&peer->early);
    while (later && later->packet.number - peer->packets_in < packet->number - peer->packets_in)
        later = TAILQ_NEXT(later, link);
    if (arrival && later)
        TAILQ_INSERT_BEFORE(later, arrival, link);
    else if (arrival)
        TAILQ_INSERT_TAIL(&peer->early, arrival, link);
}

static void take_early(struct keel_net *net, struct keel_peer *peer)
{
    struct keel_arrival *next, *arrival = TAILQ_FIRST(&peer->early);
    for (; arrival && arrival->packet.number == peer->packets_in; arrival = next) {
        next = TAILQ_NEXT(arrival, link);
        TAILQ_REMOVE(&peer->early, arrival, link);
        take_in_turn(net, peer, &arrival->packet);
        free(arrival);
    }
}

void keel_packet_take(struct keel_net *net, const struct keel_packet *packet, size_t size)
{
    bool valid = size >= sizeof *packet && packet->epoch == net->end.epoch &&
                 packet->kind <= KEEL_PACKET_ANSWER && size == keel_packet_size(packet);
    struct keel_peer *peer = valid ? keel_endpoint_peer(net, packet->from) : NULL;
    if (!peer) {
        keel_net_say(net, KEEL_NET_WARNING, "refused a packet that is not of epoch %u", net->end.epoch);
    } else if (packet->number != peer->packets_in) {
        keep_early(net, peer, packet);
    } else {
        peer->backlog.retry_at = 0; /* it is connected now */
        take_in_turn(net, peer, packet);
        take_early(net, peer);
    }
}
