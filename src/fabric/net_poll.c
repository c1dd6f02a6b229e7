/* Completions, and where each goes. */
#include "fabric/net_internal.h"

#include <stdlib.h>
#include <string.h>

#include "board/bell.h"

static void complete(struct keel_net *net, struct keel_net_op *op, size_t size, int cause)
{
    net->completions++;
    if (!op) /* an error of the provider's own */
        return;
    /* There is room again. */
    net->end.receives.retry_at = 0;
    bool is_buffer = op->kind == KEEL_NET_PACKET_IN;
    if (!is_buffer && cause == 0)
        op->peer->backlog.retry_at = 0;
    if (is_buffer && cause == 0)
        keel_packet_take(net, &op->packet, size);
    keel_net_op_finish(net, op, cause);
    if (is_buffer)
        keel_net_op_submit(net, op);
}

bool keel_net_poll(struct keel_net *net)
{
    if (!net->end.peers)
        return false;
    ssize_t count = fi_cq_read(net->end.cq, net->entries, net->batch);
    for (ssize_t i = 0; i < count; i++)
        complete(net, net->entries[i].op_context, net->entries[i].len, 0);
    struct fi_cq_err_entry failure;
    if (count == -FI_EAVAIL) {
        memset(&failure, 0, sizeof failure);
        if ((count = fi_cq_readerr(net->end.cq, &failure, 0)) == 1)
            complete(net, failure.op_context, 0, failure.err ? abs(failure.err) : FI_EOTHER);
    }
    if (!LIST_EMPTY(&net->end.stalled))
        keel_net_retry_due(net);
    return count > 0;
}

void keel_net_announce(struct keel_net *net, uint64_t endings_before)
{
    if (net->endings == endings_before)
        return;
    keel_bell_fence();
    keel_bell_ring(net->bell);
}
