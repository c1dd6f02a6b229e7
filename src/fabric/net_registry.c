/* What the provider must be told of before its first use: memory, and peers. */
#include "fabric/net_internal.h"

#include <errno.h>
#include <rdma/fi_endpoint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/util.h"
#include "board/bell.h"

/* Random, so that a key of another epoch or job opens nothing. */
static int draw_key(const struct fi_domain_attr *domain, uint64_t *key)
{
    *key = 0;
    if (domain->mr_mode & FI_MR_PROV_KEY)
        return 0;
    if (getrandom(key, sizeof *key, 0) != sizeof *key)
        return -errno; /* libfabric takes these numbers for its own */
    *key >>= 64 - 8 * KEEL_LESSER(KEEL_GREATER(domain->mr_key_size, 1), sizeof *key);
    return 0;
}

int keel_endpoint_register(struct keel_net *net, void *memory, size_t size, uint64_t access,
                           struct fid_mr **region_out)
{
    const struct fi_domain_attr *domain = net->provider.info->domain_attr;
    struct fid_mr *region = NULL;
    uint64_t key;
    int cause = -FI_ENOKEY;
    for (int tries = 0; cause == -FI_ENOKEY && tries < 16; tries++)
        if ((cause = draw_key(domain, &key)) == 0)
            cause = fi_mr_reg(net->end.domain, memory, size, access, 0, key, 0, &region, NULL);
    if (cause != 0)
        return cause;
    if ((domain->mr_mode & FI_MR_ENDPOINT) &&
        ((cause = fi_mr_bind(region, &net->end.ep->fid, 0)) || (cause = fi_mr_enable(region)))) {
        fi_close(&region->fid);
        return cause;
    }
    *region_out = region;
    return 0;
}

void keel_net_starve(struct keel_net *net)
{
    net->end.starved = true;
    keel_bell_fence();
    keel_bell_ring(net->bell);
}

struct keel_peer *keel_endpoint_peer(struct keel_net *net, int index)
{
    struct keel_endpoint *end = &net->end;
    if (index < 0 || index >= end->count || end->addresses[index].size == 0)
        return NULL;
    if (end->peers[index])
        return end->peers[index];
    /* A copy, for its alignment. */
    _Alignas(max_align_t) char name[sizeof end->own.name + 1] = "";
    memcpy(name, end->addresses[index].name, sizeof end->own.name);
    struct keel_peer *peer = calloc(1, sizeof *peer);
    if (!peer) {
        keel_net_starve(net);
        return NULL;
    }
    if (fi_av_insert(end->av, name, 1, &peer->address, 0, NULL) != 1) {
        keel_net_say(net, KEEL_NET_ERROR, "cannot use the address of peer %d; has it another provider?",
                     index);
        free(peer);
        return NULL;
    }
    peer->index = index;
    TAILQ_INIT(&peer->backlog.ops);
    TAILQ_INIT(&peer->receives);
    TAILQ_INIT(&peer->offers);
    TAILQ_INIT(&peer->calls);
    TAILQ_INIT(&peer->early);
    TAILQ_INIT(&peer->unexpected);
    keel_net_say(net, KEEL_NET_DEBUG, "peer %d is in use", index);
    return end->peers[index] = peer;
}
