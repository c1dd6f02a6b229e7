/* The target's side of a request. It runs in whichever thread moves the net, so it never waits for long, and
 * it checks all of a request before it changes anything. */
#include "rma/internal.h"

struct service {
    const struct keel_rma *rma;
    const struct keel_rma_part *part;
    const struct keel_rma_request *request;
    size_t size;
    struct keel_rma_answer *answer;
    size_t answer_size;
};

static const struct keel_rma_part *part_at(const struct keel_rma *rma, uint64_t base)
{
    for (const struct keel_allocation *it = TAILQ_FIRST(&rma->allocations); it; it = TAILQ_NEXT(it, link)) {
        const struct keel_rma_part *part = &it->parts[rma->host.rank];
        if (it->epoch == rma->epoch && part->window && part->base == base)
            return part;
    }
    return NULL;
}

static bool has_runs(const struct keel_rma_request *request)
{
    return request->kind == KEEL_CALL_PUT || request->kind == KEEL_CALL_GET ||
           request->kind == KEEL_CALL_ACCUMULATE;
}

static const struct keel_packed_run *run_at(const struct service *service, size_t at)
{
    return (const void *)((const char *)service->request + at);
}

static size_t packed_size(const struct service *service, const struct keel_packed_run *run)
{
    bool carries = service->request->kind != KEEL_CALL_GET;
    return sizeof *run + (carries ? keel_round_up((size_t)run->size * run->count, 8) : 0);
}

static bool is_sound_run(const struct service *service, const struct keel_packed_run *run)
{
    enum keel_rma_type type = service->request->type;
    if (run->count == 0 || run->size == 0 ||
        !keel_run_fits(run->offset, run->size, run->count, run->stride, service->part->size))
        return false;
    uint64_t alignment = run->offset | (run->count > 1 ? run->stride : 0);
    return service->request->kind != KEEL_CALL_ACCUMULATE ||
           (type < KEEL_RMA_TYPES && (run->size & (keel_rma_type_size(type) - 1)) == 0 &&
            (alignment & (keel_rma_type_size(keel_rma_scalar(type)) - 1)) == 0);
}

static bool are_sound_runs(const struct service *service)
{
    size_t room = service->rma->packet_size - sizeof *service->answer;
    for (size_t at = sizeof *service->request; at < service->size;) {
        const struct keel_packed_run *run = run_at(service, at);
        if (service->size - at < sizeof *run || !is_sound_run(service, run))
            return false;
        size_t bytes = (size_t)run->size * run->count;
        if (bytes > room || packed_size(service, run) > service->size - at)
            return false;
        room -= bytes;
        at += packed_size(service, run);
    }
    return true;
}

/* The guard itself may be changed, but not under the guard. */
static bool is_sound_change(const struct service *service)
{
    const struct keel_change *change = &service->request->word.change;
    uint64_t offset = service->request->word.offset;
    return change->kind < KEEL_CHANGE_KINDS && (change->size == 4 || change->size == 8) &&
           offset % change->size == 0 &&
           (offset == 0 ? !service->request->guarded
                        : keel_run_fits(offset, change->size, 1, 0, service->part->size));
}

static void carry_out_run(struct service *service, const struct keel_packed_run *run)
{
    const struct keel_rma_request *request = service->request;
    char *place = service->part->window + run->offset;
    struct keel_row row = {place, (const char *)(run + 1), run->size, run->count, run->stride, run->size};
    if (request->kind == KEEL_CALL_GET) {
        char *end = (char *)service->answer + service->answer_size;
        row = (struct keel_row){end, place, run->size, run->count, run->size, run->stride};
        service->answer_size += row.size * row.count;
    }
    if (request->kind != KEEL_CALL_ACCUMULATE)
        keel_row_copy(&row);
    else if (request->guarded)
        keel_row_add(&row, request->type, request->scale);
    else
        keel_row_add_atomically(&row, request->type, request->scale);
}

static void carry_out(struct service *service)
{
    const struct keel_rma_request *request = service->request;
    service->answer->outcome = KEEL_ANSWER_DONE;
    if (!has_runs(request)) {
        service->answer->before =
            keel_change_apply(&request->word.change, service->part->window + request->word.offset);
        return;
    }
    for (size_t at = sizeof *request; at < service->size; at += packed_size(service, run_at(service, at)))
        carry_out_run(service, run_at(service, at));
}

static void carry_out_under_guard(struct service *service)
{
    int self = service->rma->host.rank;
    if ((service->answer->holder = keel_guard_seize(service->part->window, self)) >= 0) {
        service->answer->outcome = KEEL_ANSWER_BUSY;
        return;
    }
    carry_out(service);
    keel_guard_drop(service->part->window, self);
}

size_t keel_rma_serve(void *context, const void *request, size_t size, void *answer)
{
    struct keel_rma *rma = context;
    struct service service = {rma, NULL, request, size, answer, sizeof *service.answer};
    *service.answer = (struct keel_rma_answer){.outcome = KEEL_ANSWER_REFUSED};
    pthread_mutex_lock(&rma->lock);
    bool sound = size >= sizeof *service.request && (service.part = part_at(rma, service.request->base)) &&
                 (has_runs(request) ? are_sound_runs(&service) : is_sound_change(&service));
    if (sound && service.request->guarded)
        carry_out_under_guard(&service);
    else if (sound)
        carry_out(&service);
    pthread_mutex_unlock(&rma->lock);
    keel_rma_keep_order(false); /* ahead of the answer, and of the next request */
    return service.answer_size;
}
