/* libfabric's objects of one epoch. */
#include "fabric/net_internal.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

/* TCP leaves in the socket what finds no buffer; hardware has to send it again. */
#define BUFFERS_OVER_TCP 16
#define BUFFERS 128

/* The provider `net` of libfabric 1.17 never clears the descriptor of a queue, but only that of a wait set.
 * Version 2 has deprecated those, and marks their inline functions so. */
static void open_wait_set(struct keel_net *net, struct fi_cq_attr *queue)
{
    struct fid_fabric *fabric = net->provider.fabric;
    if (strcmp(net->provider.info->fabric_attr->prov_name, "net") != 0 ||
        fabric->ops->wait_open(fabric, &(struct fi_wait_attr){.wait_obj = FI_WAIT_FD}, &net->end.wait_set) !=
            0)
        return;
    queue->wait_obj = FI_WAIT_SET;
    queue->wait_set = net->end.wait_set;
}

static int open_queue(struct keel_net *net)
{
    struct keel_endpoint *end = &net->end;
    const struct fi_info *info = net->provider.info;
    struct fi_cq_attr plain = {.format = FI_CQ_FORMAT_MSG, .size = info->tx_attr->size + info->rx_attr->size};
    struct fi_cq_attr waitable = plain;
    waitable.wait_obj = FI_WAIT_FD;
    if (net->thread.kick_fd >= 0)
        open_wait_set(net, &waitable);
    if (net->thread.kick_fd < 0 || fi_cq_open(end->domain, &waitable, &end->cq, NULL) != 0)
        return fi_cq_open(end->domain, &plain, &end->cq, NULL);
    if (fi_control(end->wait_set ? &end->wait_set->fid : &end->cq->fid, FI_GETWAIT, &end->wait_fd) != 0)
        end->wait_fd = -1;
    return 0;
}

bool keel_endpoint_may_sleep(struct keel_net *net)
{
    struct keel_endpoint *end = &net->end;
    if (!end->wait_set)
        return fi_trywait(net->provider.fabric, &(struct fid *){&end->cq->fid}, 1) == 0;
    /* This clears the descriptor whether or not the queue is empty. */
    end->wait_set->ops->wait(end->wait_set, 0);
    return !keel_net_poll(net);
}

/* Returns the call that failed, or NULL. */
static const char *open_objects(struct keel_net *net, int *cause)
{
    struct keel_endpoint *end = &net->end;
    struct fi_info *info = net->provider.info;
    struct fi_av_attr av = {.type = info->domain_attr->av_type ? info->domain_attr->av_type : FI_AV_TABLE};
    size_t size = sizeof end->own.name;
    if ((*cause = fi_domain(net->provider.fabric, info, &end->domain, NULL)))
        return "fi_domain";
    if ((*cause = fi_av_open(end->domain, &av, &end->av, NULL)))
        return "fi_av_open";
    if ((*cause = open_queue(net)))
        return "fi_cq_open";
    if ((*cause = fi_endpoint(end->domain, info, &end->ep, NULL)))
        return "fi_endpoint";
    if ((*cause = fi_ep_bind(end->ep, &end->av->fid, 0)) ||
        (*cause = fi_ep_bind(end->ep, &end->cq->fid, FI_TRANSMIT | FI_RECV)))
        return "fi_ep_bind";
    if ((*cause = fi_enable(end->ep)))
        return "fi_enable";
    if ((*cause = fi_getname(&end->ep->fid, end->own.name, &size)))
        return "fi_getname";
    end->own.size = (uint8_t)size;
    return NULL;
}

static bool post_buffers(struct keel_net *net)
{
    size_t wanted = net->provider.over_tcp ? BUFFERS_OVER_TCP : BUFFERS;
    for (size_t i = KEEL_LESSER(wanted, keel_divide_up(net->provider.info->rx_attr->size, 2)); i > 0; i--) {
        struct keel_net_op *op = keel_net_op_new(net, KEEL_NET_PACKET_IN, NULL);
        if (!op)
            return false;
        keel_net_op_submit(net, op);
    }
    return true;
}

int keel_endpoint_open(struct keel_net *net, uint32_t epoch, struct keel_error *err)
{
    struct keel_endpoint *end = &net->end;
    const struct fi_info *info = net->provider.info;
    *end = (struct keel_endpoint){.epoch = epoch, .wait_fd = -1};
    TAILQ_INIT(&end->receives.ops);
    TAILQ_INIT(&end->unused[false]);
    TAILQ_INIT(&end->unused[true]);
    int cause;
    const char *call = open_objects(net, &cause);
    if (!call && post_buffers(net))
        return KEEL_OK;
    keel_endpoint_close(net);
    if (!call)
        return keel_fail(err, KEEL_ENOMEM, "no memory for libfabric's buffers; check `ulimit -l`");
    return keel_fail(err, KEEL_ESYS, "cannot open an endpoint of libfabric's provider %s on %s: %s: %s",
                     info->fabric_attr->prov_name, info->domain_attr->name, call,
                     net->provider.describe(-cause));
}

#define CLOSE(object) ((object) && fi_close(&(object)->fid) == 0 ? (void)((object) = NULL) : (void)0)

static void close_regions(struct keel_endpoint *end)
{
    for (struct keel_net_op *op = LIST_FIRST(&end->ops); op; op = LIST_NEXT(op, all)) {
        CLOSE(op->data_region);
        CLOSE(op->packet_region);
    }
    for (struct keel_window *window = LIST_FIRST(&end->windows); window; window = LIST_NEXT(window, link))
        CLOSE(window->region);
}

static void free_arrivals(struct keel_arrival *arrival)
{
    for (struct keel_arrival *next; arrival; arrival = next) {
        next = TAILQ_NEXT(arrival, link);
        free(arrival);
    }
}

static void free_memory(struct keel_endpoint *end)
{
    for (struct keel_net_op *next, *op = LIST_FIRST(&end->ops); op; op = next) {
        next = LIST_NEXT(op, all);
        free(op);
    }
    for (struct keel_window *next, *window = LIST_FIRST(&end->windows); window; window = next) {
        next = LIST_NEXT(window, link);
        free(window);
    }
    for (int i = 0; i < end->count; i++) {
        if (!end->peers[i])
            continue;
        free_arrivals(TAILQ_FIRST(&end->peers[i]->early));
        free_arrivals(TAILQ_FIRST(&end->peers[i]->unexpected));
        free(end->peers[i]);
    }
    free(end->peers);
}

void keel_endpoint_close(struct keel_net *net)
{
    struct keel_endpoint *end = &net->end;
    /* Regions that are bound to an endpoint keep it open. Others may be in use until it is closed. */
    if (net->provider.info->domain_attr->mr_mode & FI_MR_ENDPOINT)
        close_regions(end);
    CLOSE(end->ep);
    close_regions(end);
    CLOSE(end->cq);
    CLOSE(end->wait_set);
    CLOSE(end->av);
    CLOSE(end->domain);
    if (end->domain)
        keel_net_say(net, KEEL_NET_WARNING, "the provider has not closed all of epoch %u", end->epoch);
    while (!LIST_EMPTY(&end->pending))
        keel_errand_end(net, LIST_FIRST(&end->pending), KEEL_EPEER);
    free_memory(end);
    *end = (struct keel_endpoint){.wait_fd = -1};
}
