/* A rank's state of one-sided operations, and what it does when an epoch ends. */
#include "rma/internal.h"

#include <stdlib.h>

struct keel_rma *keel_rma_create(const struct keel_rma_host *host, uint32_t epoch)
{
    struct keel_rma *rma = calloc(1, sizeof *rma);
    if (!rma || (host->net && !(rma->errand = keel_flight_create(sizeof(struct keel_rma_request))))) {
        free(rma);
        return NULL;
    }
    rma->host = *host;
    rma->epoch = epoch;
    rma->traces = host->options->log_level >= KEEL_RMA_TRACE;
    pthread_mutex_init(&rma->lock, NULL);
    TAILQ_INIT(&rma->allocations);
    TAILQ_INIT(&rma->flying);
    TAILQ_INIT(&rma->grounded);
    if (host->net) {
        rma->polls = !host->options->progress_thread;
        rma->packet_size = keel_net_call_size(host->net) / 8 * 8;
        keel_rma_choose_paths(rma);
        keel_net_serve(host->net, keel_rma_serve, rma);
    } else {
        keel_rma_say(rma, KEEL_RMA_INFO,
                     "the job has one node, so it uses shared memory and no libfabric provider");
    }
    return rma;
}

void keel_rma_destroy(struct keel_rma *rma)
{
    if (!rma)
        return;
    keel_rma_enter(rma, 0);
    while (!TAILQ_EMPTY(&rma->allocations))
        keel_allocation_drop(TAILQ_FIRST(&rma->allocations));
    for (struct keel_flight *next, *flight = TAILQ_FIRST(&rma->grounded); flight; flight = next) {
        next = TAILQ_NEXT(flight, link);
        free(flight);
    }
    pthread_mutex_destroy(&rma->lock);
    free(rma->errand);
    free(rma->scratch);
    free(rma);
}

void keel_rma_enter(struct keel_rma *rma, uint32_t epoch)
{
    if (!rma || epoch == rma->epoch)
        return;
    keel_rma_ground_all(rma);
    pthread_mutex_lock(&rma->lock);
    rma->epoch = epoch;
    rma->recent = NULL;
    for (struct keel_allocation *it = TAILQ_FIRST(&rma->allocations); it; it = TAILQ_NEXT(it, link))
        it->window = NULL;
    pthread_mutex_unlock(&rma->lock);
}
