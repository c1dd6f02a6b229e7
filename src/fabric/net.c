#include "fabric/net_internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "base/util.h"

/* Hardware moves registered memory faster than a processor copies it. */
#define EAGER_SIZE_IN_HARDWARE (8 * KEEL_KIB)
/* Packets queue behind a piece, and a piece may have to be pinned. */
#define LARGEST_PIECE (16 * KEEL_MIB)

_Static_assert(sizeof(struct keel_errand) <= sizeof((struct keel_transfer){0}.inner), "an errand must fit");

static int adopt_limits(struct keel_net *net, struct keel_error *err)
{
    const struct fi_info *info = net->provider.info;
    size_t largest = info->ep_attr->max_msg_size;
    uint64_t format = info->ep_attr->mem_tag_format; /* its leading zeros are bits that a tag lacks */
    if (largest <= sizeof(struct keel_packet))
        return keel_fail(err, KEEL_EINVAL, "libfabric's provider %s carries only %zu bytes in a message",
                         info->fabric_attr->prov_name, largest);
    size_t eager_size = net->provider.over_tcp ? KEEL_NET_EAGER_SIZE : EAGER_SIZE_IN_HARDWARE;
    net->eager_size = KEEL_LESSER(eager_size, largest - sizeof(struct keel_packet));
    net->piece_size = KEEL_LESSER(largest, LARGEST_PIECE);
    net->tag_mask = format ? UINT64_MAX >> __builtin_clzll(format) : UINT32_MAX;
    net->registers = info->domain_attr->mr_mode & FI_MR_LOCAL;
    net->copies = net->registers || info->tx_attr->iov_limit < 2;
    return KEEL_OK;
}

int keel_net_open(const struct keel_net_options *options, const char *host_address, _Atomic uint32_t *bell,
                  struct keel_net **net_out, struct keel_error *err)
{
    size_t batch = (size_t)KEEL_GREATER(options->cq_entries, 1);
    struct keel_net *net = calloc(1, sizeof *net + batch * sizeof net->entries[0]);
    if (!net)
        return keel_fail_nomem(err);
    int rc = keel_provider_open(&net->provider, options, host_address, err);
    if (rc != KEEL_OK) {
        free(net);
        return rc;
    }
    net->batch = batch;
    net->bell = bell;
    net->log_level = (int)options->log_level;
    net->thread.kick_fd = -1;
    pthread_mutex_init(&net->lock, NULL);
    if ((rc = adopt_limits(net, err)) != KEEL_OK ||
        (options->progress_thread && (rc = keel_net_start_thread(net, err)) != KEEL_OK)) {
        keel_net_close(net);
        return rc;
    }
    keel_net_say(net, KEEL_NET_INFO, "provider %s on %s, %zu completions at a time, %s progress thread",
                 net->provider.info->fabric_attr->prov_name, net->provider.info->domain_attr->name, batch,
                 options->progress_thread ? "a" : "no");
    *net_out = net;
    return KEEL_OK;
}

void keel_net_close(struct keel_net *net)
{
    if (!net)
        return;
    keel_net_thread_stop(net);
    keel_net_leave(net);
    keel_provider_close(&net->provider);
    pthread_mutex_destroy(&net->lock);
    free(net);
}

int keel_net_enter(struct keel_net *net, uint32_t epoch, struct keel_address *own, struct keel_error *err)
{
    keel_net_leave(net);
    pthread_mutex_lock(&net->lock);
    int rc = keel_endpoint_open(net, epoch, err);
    if (rc == KEEL_OK) {
        *own = net->end.own;
        keel_net_say(net, KEEL_NET_DEBUG, "entered epoch %u", epoch);
    }
    pthread_mutex_unlock(&net->lock);
    return rc;
}

void keel_net_leave(struct keel_net *net)
{
    pthread_mutex_lock(&net->lock);
    if (net->end.ep) {
        keel_endpoint_close(net);
        keel_net_thread_kick(net);
    }
    pthread_mutex_unlock(&net->lock);
}

void keel_net_set_peers(struct keel_net *net, const struct keel_address *peers, int count)
{
    struct keel_endpoint *end = &net->end;
    pthread_mutex_lock(&net->lock);
    int self = 0;
    while (self < count && memcmp(&peers[self], &end->own, sizeof end->own) != 0)
        self++;
    if (!end->ep || end->peers || self == count) {
        keel_net_say(net, KEEL_NET_ERROR, "cannot take the table of addresses in epoch %u", end->epoch);
    } else if (!(end->peers = calloc((size_t)count, sizeof *end->peers))) {
        keel_net_starve(net);
    } else {
        end->addresses = peers;
        end->count = count;
        end->self = self;
        keel_net_thread_kick(net);
    }
    pthread_mutex_unlock(&net->lock);
}

/* Takes the lock. Returns NULL if the transfer has failed already. */
static struct keel_errand *begin(struct keel_net *net, int peer, uint64_t tag, const void *data, size_t size,
                                 struct keel_transfer *transfer)
{
    struct keel_errand *errand = (void *)transfer->inner;
    pthread_mutex_lock(&net->lock);
    *errand = (struct keel_errand){.transfer = transfer,
                                   .peer = keel_endpoint_peer(net, peer),
                                   .data = (char *)data,
                                   .size = size,
                                   .tag = tag,
                                   .outcome = KEEL_OK};
    atomic_store_explicit(&transfer->status, KEEL_PENDING, memory_order_relaxed);
    transfer->size = 0;
    LIST_INSERT_HEAD(&net->end.pending, errand, pending);
    if (errand->peer)
        return errand;
    keel_errand_end(net, errand, KEEL_EPEER);
    return NULL;
}

static void unlock(struct keel_net *net)
{
    keel_net_thread_remind(net);
    pthread_mutex_unlock(&net->lock);
}

void keel_net_send(struct keel_net *net, int peer, uint64_t tag, const void *data, size_t size,
                   struct keel_transfer *transfer)
{
    struct keel_errand *errand = begin(net, peer, tag, data, size, transfer);
    if (errand)
        keel_errand_send(net, errand);
    unlock(net);
}

void keel_net_receive(struct keel_net *net, int peer, uint64_t tag, void *data, size_t capacity,
                      struct keel_transfer *transfer)
{
    struct keel_errand *errand = begin(net, peer, tag, data, capacity, transfer);
    if (errand)
        keel_errand_receive(net, errand);
    unlock(net);
}

void keel_net_serve(struct keel_net *net, keel_net_server *server, void *context)
{
    pthread_mutex_lock(&net->lock);
    net->server = server;
    net->server_context = context;
    pthread_mutex_unlock(&net->lock);
}

const char *keel_net_fragile_provider(const struct keel_net *net)
{
    const char *name = net->provider.info->fabric_attr->prov_name;
    return strstr(name, "ofi_rxd") ? name : NULL;
}

size_t keel_net_call_size(const struct keel_net *net)
{
    return net->eager_size;
}

void keel_net_call(struct keel_net *net, int peer, struct keel_net_request request, void *answer,
                   size_t capacity, struct keel_transfer *transfer)
{
    struct keel_errand *errand = begin(net, peer, 0, answer, capacity, transfer);
    if (errand)
        keel_errand_call(net, errand, request);
    unlock(net);
}

int keel_net_find_sender(struct keel_net *net, uint64_t tag)
{
    const struct keel_endpoint *end = &net->end;
    int sender = -1;
    pthread_mutex_lock(&net->lock);
    for (int peer = 0; end->unexpected > 0 && sender < 0 && peer < end->count; peer++)
        if (end->peers[peer] && keel_peer_find_unexpected(end->peers[peer], tag))
            sender = peer;
    pthread_mutex_unlock(&net->lock);
    return sender;
}

static void reach(struct keel_net *net, struct keel_errand *errand, struct keel_net_op *model,
                  struct keel_window_key key, size_t offset)
{
    if (key.epoch != net->end.epoch || offset > key.size || errand->size > key.size - offset) {
        keel_net_say(net, KEEL_NET_WARNING, "refused to reach outside the windows of epoch %u",
                     net->end.epoch);
        keel_errand_end(net, errand, KEEL_EPEER);
    } else if (errand->size == 0) {
        keel_errand_end(net, errand, KEEL_OK);
    } else {
        model->key = key.key;
        model->address = key.base + offset;
        keel_errand_split(net, errand, model);
    }
}

void keel_net_put(struct keel_net *net, int peer, struct keel_window_key key, size_t offset, const void *data,
                  size_t size, struct keel_transfer *transfer)
{
    struct keel_errand *errand = begin(net, peer, 0, data, size, transfer);
    if (errand)
        reach(net, errand, &(struct keel_net_op){.kind = KEEL_NET_PUT}, key, offset);
    unlock(net);
}

void keel_net_get(struct keel_net *net, int peer, struct keel_window_key key, size_t offset, void *data,
                  size_t size, struct keel_transfer *transfer)
{
    struct keel_errand *errand = begin(net, peer, 0, data, size, transfer);
    if (errand)
        reach(net, errand, &(struct keel_net_op){.kind = KEEL_NET_GET}, key, offset);
    unlock(net);
}

void keel_net_atomic(struct keel_net *net, int peer, struct keel_window_key key, size_t offset,
                     struct keel_net_atomic atomic, struct keel_transfer *transfer)
{
    struct keel_net_op model = {
        .kind = KEEL_NET_ATOMIC, .atomic_kind = atomic.kind, .atomic_type = atomic.type};
    struct keel_errand *errand = begin(net, peer, 0, atomic.data, atomic.size, transfer);
    if (errand)
        reach(net, errand, &model, key, offset);
    unlock(net);
}

int keel_net_expose(struct keel_net *net, void *memory, size_t size, struct keel_window **window_out,
                    struct keel_window_key *key, struct keel_error *err)
{
    char amount[32];
    struct keel_window *window = malloc(sizeof *window);
    if (!window)
        return keel_fail_nomem(err);
    pthread_mutex_lock(&net->lock);
    int cause = net->end.ep ? keel_endpoint_register(net, memory, size, FI_REMOTE_READ | FI_REMOTE_WRITE,
                                                     &window->region)
                            : -FI_EOPBADSTATE;
    if (cause == 0) {
        bool by_address = net->provider.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
        *key = (struct keel_window_key){fi_mr_key(window->region), by_address ? (uintptr_t)memory : 0, size,
                                        net->end.epoch};
        LIST_INSERT_HEAD(&net->end.windows, window, link);
        *window_out = window;
    }
    pthread_mutex_unlock(&net->lock);
    if (cause == 0)
        return KEEL_OK;
    free(window);
    return keel_fail(err, KEEL_ESYS, "cannot register %s with libfabric: %s%s",
                     keel_format_size(amount, size), net->provider.describe(-cause),
                     cause == -FI_ENOMEM ? "; raise `ulimit -l`" : "");
}

void keel_net_conceal(struct keel_net *net, struct keel_window *window)
{
    pthread_mutex_lock(&net->lock);
    if (net->end.ep) { /* else it has gone with the epoch */
        fi_close(&window->region->fid);
        LIST_REMOVE(window, link);
        free(window);
    }
    pthread_mutex_unlock(&net->lock);
}

bool keel_net_progress(struct keel_net *net)
{
    atomic_store_explicit(&net->thread.polled, true, memory_order_relaxed);
    atomic_store_explicit(&net->thread.relieved, false, memory_order_relaxed);
    pthread_mutex_lock(&net->lock);
    uint64_t endings = net->endings;
    keel_net_poll(net);
    keel_net_announce(net, endings);
    bool ended = net->endings != net->endings_told;
    net->endings_told = net->endings;
    unlock(net);
    return ended;
}
