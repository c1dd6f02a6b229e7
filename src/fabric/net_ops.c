/* Operations: posting them, and holding them back while the provider has no room. */
#include "fabric/net_internal.h"

#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/util.h"

/* A dead peer refuses for ever, and every try is a new attempt to connect. */
#define LONGEST_PAUSE (20 * KEEL_MS)

static const char *const kind_names[] = {
    "receiving a packet", "sending a packet", "receiving a piece", "sending a piece", "a put", "a get",
    "an atomic operation"};

static struct keel_net_op *allocate(struct keel_net *net, size_t room)
{
    struct keel_net_op *op = malloc(sizeof *op + room);
    if (op)
        *op = (struct keel_net_op){0};
    if (!op || (net->registers && keel_endpoint_register(net, &op->packet, sizeof op->packet + room,
                                                         FI_SEND | FI_RECV, &op->packet_region) != 0)) {
        keel_net_starve(net);
        free(op);
        return NULL;
    }
    LIST_INSERT_HEAD(&net->end.ops, op, all);
    return op;
}

static struct keel_net_op *take_op(struct keel_net *net, enum keel_net_op_kind kind, struct keel_peer *peer,
                                   bool roomy)
{
    struct keel_net_op *op = TAILQ_FIRST(&net->end.unused[roomy]);
    if (op)
        TAILQ_REMOVE(&net->end.unused[roomy], op, queued);
    else if (!(op = allocate(net, roomy ? net->eager_size : 0)))
        return NULL;
    op->kind = kind;
    op->peer = peer;
    op->errand = NULL;
    op->size = 0;
    op->roomy = roomy;
    op->filled = 0;
    return op;
}

struct keel_net_op *keel_net_op_new(struct keel_net *net, enum keel_net_op_kind kind, struct keel_peer *peer)
{
    return take_op(net, kind, peer, kind == KEEL_NET_PACKET_IN);
}

struct keel_net_op *keel_net_op_new_filled(struct keel_net *net, struct keel_peer *peer)
{
    struct keel_net_op *op = take_op(net, KEEL_NET_PACKET_OUT, peer, true);
    if (op)
        op->filled = SIZE_MAX;
    return op;
}

void keel_errand_end(struct keel_net *net, struct keel_errand *errand, int status)
{
    keel_net_say(net, KEEL_NET_TRACE, "a transfer of %zu bytes with peer %d has %s", errand->size,
                 errand->peer ? errand->peer->index : -1, status == KEEL_OK ? "ended" : "failed");
    LIST_REMOVE(errand, pending);
    net->endings++;
    atomic_store_explicit(&errand->transfer->status, status, memory_order_release);
}

void keel_errand_advance(struct keel_net *net, struct keel_errand *errand, size_t size, bool failed)
{
    if (failed)
        errand->outcome = KEEL_EPEER;
    if ((errand->moved += size) == errand->size)
        keel_errand_end(net, errand, errand->outcome);
}

void keel_net_op_finish(struct keel_net *net, struct keel_net_op *op, int cause)
{
    if (cause != 0)
        keel_net_say(net, KEEL_NET_WARNING, "%s has failed with peer %d: %s", kind_names[op->kind],
                     op->peer ? op->peer->index : -1, net->provider.describe(cause));
    if (cause != 0)
        net->end.failed = true;
    if (op->kind == KEEL_NET_PACKET_IN)
        return;
    if (cause != 0 && op->kind == KEEL_NET_PACKET_OUT)
        op->peer->broken = true;
    if (op->data_region)
        fi_close(&op->data_region->fid);
    op->data_region = NULL;
    TAILQ_INSERT_HEAD(&net->end.unused[op->roomy], op, queued);
    if (op->errand)
        keel_errand_advance(net, op->errand, op->size, cause != 0);
}

/* TCP's kernel goes on sending after the process has gone, and any stronger promise costs an answer. */
static uint64_t send_flags(const struct keel_net *net)
{
    return FI_COMPLETION | (net->provider.over_tcp ? FI_INJECT_COMPLETE : FI_TRANSMIT_COMPLETE);
}

static ssize_t post_packet(struct keel_net *net, struct keel_net_op *op)
{
    void *descriptors[2] = {op->packet_region ? fi_mr_desc(op->packet_region) : NULL};
    size_t filled = KEEL_LESSER(op->filled, op->size);
    struct iovec parts[] = {{&op->packet, sizeof op->packet + filled}, {op->data, op->size - filled}};
    if (op->kind == KEEL_NET_PACKET_IN)
        return fi_recv(net->end.ep, &op->packet, sizeof op->packet + net->eager_size, descriptors[0],
                       FI_ADDR_UNSPEC, op);
    struct fi_msg message = {parts, descriptors, filled == op->size ? 1 : 2, op->peer->address, op, 0};
    return op->peer->broken ? -FI_ENOTCONN : fi_sendmsg(net->end.ep, &message, send_flags(net));
}

static ssize_t post_data(struct keel_net *net, struct keel_net_op *op)
{
    static const uint64_t access[] = {[KEEL_NET_PIECE_IN] = FI_RECV,
                                      [KEEL_NET_PIECE_OUT] = FI_SEND,
                                      [KEEL_NET_PUT] = FI_WRITE,
                                      [KEEL_NET_GET] = FI_READ,
                                      [KEEL_NET_ATOMIC] = FI_READ | FI_WRITE};
    bool fetches = op->kind == KEEL_NET_ATOMIC && op->atomic_kind != KEEL_NET_SUM;
    if (net->registers && !op->data_region) {
        size_t size = fetches ? sizeof(struct keel_net_operands) : op->size;
        int cause = keel_endpoint_register(net, op->data, size, access[op->kind], &op->data_region);
        if (cause != 0) {
            keel_net_say(net, KEEL_NET_ERROR, "cannot register %zu bytes; check `ulimit -l`", op->size);
            return cause;
        }
    }
    struct fid_ep *ep = net->end.ep;
    void *descriptor = op->data_region ? fi_mr_desc(op->data_region) : NULL;
    struct iovec local = {op->data, op->size};
    struct fi_rma_iov remote = {op->address, op->size, op->key};
    struct fi_msg_tagged piece = {&local, &descriptor, 1, op->peer->address, op->tag, 0, op, 0};
    struct fi_msg_rma rma = {&local, &descriptor, 1, op->peer->address, &remote, 1, op, 0};
    switch (op->kind) {
    case KEEL_NET_PIECE_IN:
        return fi_trecv(ep, op->data, op->size, descriptor, FI_ADDR_UNSPEC, op->tag, 0, op);
    case KEEL_NET_PIECE_OUT:
        return fi_tsendmsg(ep, &piece, send_flags(net));
    case KEEL_NET_PUT:
        return fi_writemsg(ep, &rma, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    case KEEL_NET_ATOMIC:
        return keel_net_post_atomic(net, op, descriptor);
    default:
        return fi_readmsg(ep, &rma, FI_COMPLETION);
    }
}

/* Returns false if the provider has no room. */
static bool try_post(struct keel_net *net, struct keel_net_op *op)
{
    bool is_packet = op->kind == KEEL_NET_PACKET_IN || op->kind == KEEL_NET_PACKET_OUT;
    ssize_t rc = is_packet ? post_packet(net, op) : post_data(net, op);
    if (rc == -FI_EAGAIN)
        return false;
    if (rc != 0)
        keel_net_op_finish(net, op, (int)-rc);
    else if (op->kind == KEEL_NET_PIECE_IN)
        keel_piece_grant(net, op);
    return true;
}

void keel_net_op_submit(struct keel_net *net, struct keel_net_op *op)
{
    /* Receives queue apart: one that waits for room must not hold up the sends that the peer waits for. */
    bool is_buffer = op->kind == KEEL_NET_PACKET_IN;
    struct keel_backlog *backlog =
        is_buffer || op->kind == KEEL_NET_PIECE_IN ? &net->end.receives : &op->peer->backlog;
    bool first = TAILQ_EMPTY(&backlog->ops);
    if ((first || is_buffer) && try_post(net, op))
        return;
    if (first) {
        backlog->since = backlog->retry_at = keel_now();
        LIST_INSERT_HEAD(&net->end.stalled, backlog, stalled);
    }
    if (is_buffer)
        TAILQ_INSERT_HEAD(&backlog->ops, op, queued);
    else
        TAILQ_INSERT_TAIL(&backlog->ops, op, queued);
}

void keel_packet_submit(struct keel_net *net, struct keel_net_op *op, struct keel_packet packet)
{
    packet.epoch = net->end.epoch;
    packet.from = net->end.self;
    packet.number = op->peer->packets_out++;
    packet.consumed = op->peer->consumed;
    op->packet = packet;
    op->size = keel_packet_size(&packet) - sizeof packet;
    keel_net_op_submit(net, op);
}

void keel_packet_send(struct keel_net *net, struct keel_peer *peer, struct keel_packet packet,
                      const void *bytes, struct keel_errand *errand)
{
    bool copies = net->copies && bytes && packet.size > 0;
    struct keel_net_op *op =
        copies ? keel_net_op_new_filled(net, peer) : keel_net_op_new(net, KEEL_NET_PACKET_OUT, peer);
    if (!op) {
        peer->broken = true;
        if (errand)
            keel_errand_end(net, errand, KEEL_EPEER);
        return;
    }
    op->errand = errand;
    op->data = (char *)bytes;
    if (copies)
        memcpy(op + 1, bytes, packet.size);
    keel_packet_submit(net, op, packet);
}

void keel_piece_grant(struct keel_net *net, const struct keel_net_op *piece)
{
    const struct keel_errand *errand = piece->errand;
    struct keel_packet packet = {.kind = KEEL_PACKET_GRANT,
                                 .tag = piece->tag,
                                 .size = piece->size,
                                 .grant = {errand->offer, piece->address, errand->size}};
    keel_packet_send(net, piece->peer, packet, NULL, NULL);
}

void keel_errand_split(struct keel_net *net, struct keel_errand *errand, const struct keel_net_op *model)
{
    /* The last piece may end the transfer, and the errand is then its owner's again. */
    for (size_t offset = 0, size = errand->size; offset < size; offset += net->piece_size) {
        struct keel_net_op *op = keel_net_op_new(net, model->kind, errand->peer);
        if (!op) {
            keel_errand_advance(net, errand, size - offset, true);
            return;
        }
        op->errand = errand;
        op->data = errand->data + offset;
        op->size = KEEL_LESSER(size - offset, net->piece_size);
        op->tag = net->end.pieces++ & net->tag_mask;
        op->key = model->key;
        op->atomic_kind = model->atomic_kind;
        op->atomic_type = model->atomic_type;
        op->address = model->address + offset;
        keel_net_op_submit(net, op);
    }
}

static void retry(struct keel_net *net, struct keel_backlog *backlog, int64_t now)
{
    for (struct keel_net_op *op; (op = TAILQ_FIRST(&backlog->ops)); backlog->since = now) {
        TAILQ_REMOVE(&backlog->ops, op, queued);
        if (!try_post(net, op)) {
            TAILQ_INSERT_HEAD(&backlog->ops, op, queued);
            backlog->retry_at = now + KEEL_LESSER((now - backlog->since) / 4, LONGEST_PAUSE);
            return;
        }
    }
    LIST_REMOVE(backlog, stalled);
}

void keel_net_retry_due(struct keel_net *net)
{
    int64_t now = keel_now();
    for (struct keel_backlog *next, *backlog = LIST_FIRST(&net->end.stalled); backlog; backlog = next) {
        next = LIST_NEXT(backlog, stalled);
        if (now >= backlog->retry_at)
            retry(net, backlog, now);
    }
}

int64_t keel_net_next_retry(const struct keel_net *net)
{
    int64_t first = KEEL_NEVER;
    for (struct keel_backlog *it = LIST_FIRST(&net->end.stalled); it; it = LIST_NEXT(it, stalled))
        first = KEEL_LESSER(first, it->retry_at);
    return first;
}

bool keel_net_has_failed(const struct keel_net *net)
{
    return net->end.failed;
}

bool keel_net_has_starved(const struct keel_net *net)
{
    return net->end.starved;
}
