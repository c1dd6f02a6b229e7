/* Runs the fences of control/ for the agent: their eras, their shape, their clock and their callers. */
#include "agent/exchange_internal.h"

#include <xxhash.h>

struct caller {
    struct keel_exchange_call call;
    uint32_t era;
    int places;
};

static void go_on(struct keel_exchange *exchange, bool for_epoch)
{
    for (struct keel_fence_packet packet; keel_fences_next_packet(exchange->fences[for_epoch], &packet);) {
        keel_ways_send(exchange,
                       (struct keel_letter){.kind = for_epoch ? KEEL_LETTER_EPOCH_FENCE : KEEL_LETTER_FENCE,
                                            .type = (uint8_t)packet.type,
                                            .step = packet.step,
                                            .from = packet.from,
                                            .to = packet.to,
                                            .id = packet.id},
                       packet.blob);
        keel_blob_drop(packet.blob);
    }
    event_active(exchange->ending, 0, 0);
    keel_exchange_keep_ticking(exchange);
}

static void tell_caller(struct keel_exchange *exchange, bool for_epoch, const struct keel_fence_end *fence)
{
    struct caller *caller = fence->tag;
    struct keel_exchange_end end = {.status = KEEL_EXCHANGE_DROPPED};
    if (caller->era == exchange->eras[for_epoch] && fence->whole) {
        end = (struct keel_exchange_end){.status = KEEL_EXCHANGE_DONE, .data = fence->whole};
        keel_exchange_note(exchange, "%s fence of %d nodes has collected %zu bytes over a %s",
                           for_epoch ? "Keel's" : "a", caller->places, fence->whole->size,
                           fence->shape == KEEL_SHAPE_TREE ? "tree" : "ring");
    } else if (caller->era == exchange->eras[for_epoch] && fence->absent) {
        end.status = KEEL_EXCHANGE_TIMED_OUT;
    }
    caller->call.on_end(caller->call.context, &end);
    free(caller);
}

static void tell_callers(struct keel_exchange *exchange, bool for_epoch)
{
    for (struct keel_fence_end end; keel_fences_next_end(exchange->fences[for_epoch], &end);) {
        tell_caller(exchange, for_epoch, &end);
        keel_blob_drop(end.whole);
        keel_blob_drop(end.absent);
    }
}

static void on_ending(evutil_socket_t fd, short what, void *exchange)
{
    (void)fd, (void)what;
    tell_callers(exchange, false);
    tell_callers(exchange, true);
    keel_questions_work_locally(exchange);
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_exchange *exchange = context;
    keel_questions_tick(exchange);
    for (int for_epoch = 0; for_epoch < 2; for_epoch++) {
        keel_fences_on_tick(exchange->fences[for_epoch]);
        go_on(exchange, for_epoch);
    }
}

static void hear(struct keel_exchange *exchange, const struct keel_letter *letter, struct keel_blob *data)
{
    bool for_epoch = letter->kind == KEEL_LETTER_EPOCH_FENCE;
    if (letter->kind > KEEL_LETTER_EPOCH_FENCE) {
        keel_questions_hear(exchange, letter, data);
        return;
    }
    keel_fences_on_packet(exchange->fences[for_epoch],
                          &(struct keel_fence_packet){letter->from, letter->to, letter->id, letter->type,
                                                      letter->step, data->size ? data : NULL});
    go_on(exchange, for_epoch);
}

static struct keel_exchange *exchange_of(struct keel_agent *agent)
{
    if (agent->exchange)
        return agent->exchange;
    struct keel_exchange *exchange = keel_allocate(1, sizeof *exchange);
    *exchange = (struct keel_exchange){.agent = agent,
                                       .hear = hear,
                                       .ticking = evtimer_new(agent->base, on_tick, exchange),
                                       .ending = evtimer_new(agent->base, on_ending, exchange),
                                       .feeding = evtimer_new(agent->base, keel_parcels_on_timer, exchange),
                                       .fences = {keel_fences_create(), keel_fences_create()}};
    return agent->exchange = exchange;
}

void keel_exchange_advance(struct keel_agent *agent)
{
    struct keel_exchange *exchange = exchange_of(agent);
    uint32_t eras[] = {agent->course.starts + 1, agent->board->epoch};
    for (int for_epoch = 0; for_epoch < 2; for_epoch++) {
        if (eras[for_epoch] <= exchange->eras[for_epoch])
            continue;
        exchange->eras[for_epoch] = eras[for_epoch];
        keel_fences_begin(exchange->fences[for_epoch], eras[for_epoch], agent->board->node);
        tell_callers(exchange, for_epoch);
        if (for_epoch)
            keel_ways_open_early(exchange);
        else
            keel_questions_drop_old(exchange);
    }
}

void keel_exchange_forget(struct keel_agent *agent)
{
    struct keel_exchange *exchange = agent->exchange;
    if (!exchange || !exchange->eras[false])
        return;
    exchange->eras[false] = exchange->eras[true] = 0;
    for (int for_epoch = 0; for_epoch < 2; for_epoch++) {
        keel_fences_begin(exchange->fences[for_epoch], UINT32_MAX, KEEL_NO_PLACE);
        tell_callers(exchange, for_epoch);
        keel_fences_destroy(exchange->fences[for_epoch]);
        exchange->fences[for_epoch] = keel_fences_create();
    }
    keel_questions_drop_old(exchange);
}

void keel_exchange_close(struct keel_agent *agent)
{
    struct keel_exchange *exchange = agent->exchange;
    if (!exchange)
        return;
    keel_exchange_forget(agent);
    keel_ways_close(exchange);
    keel_fences_destroy(exchange->fences[false]);
    keel_fences_destroy(exchange->fences[true]);
    event_free(exchange->ticking);
    event_free(exchange->ending);
    event_free(exchange->feeding);
    free(exchange);
    agent->exchange = NULL;
}

/* Keel's own fence would gain microseconds from a ring, and depend on every link in it. */
static enum keel_fence_shape choose_shape(const struct keel_mpi_options *mpi,
                                          const struct keel_exchange_fence *fence, int count, size_t size)
{
    if (mpi->coll_fence == KEEL_COLL_FENCE_TREE || (fence->barrier && mpi->fence_barrier) ||
        (fence->for_epoch && mpi->coll_fence != KEEL_COLL_FENCE_RING))
        return KEEL_SHAPE_TREE;
    return mpi->coll_fence == KEEL_COLL_FENCE_RING ? KEEL_SHAPE_RING : keel_fence_best_shape(count, size);
}

/* Rising and each once, in `list`. All places are named by no list, however the caller has named them. */
static void name_places(const struct keel_board *board, const struct keel_exchange_fence *fence,
                        struct keel_bytes *list, struct keel_fence_entry *entry)
{
    entry->count = board->nodes;
    if (!fence->places)
        return;
    bool *among = keel_allocate((size_t)board->nodes, sizeof *among);
    among[board->node] = true;
    for (int i = 0; i < fence->place_count; i++)
        if (fence->places[i] >= 0 && fence->places[i] < board->nodes)
            among[fence->places[i]] = true;
    for (int32_t place = 0; place < board->nodes; place++)
        if (among[place])
            keel_bytes_append(list, &place, sizeof place);
    free(among);
    entry->count = (int)(list->size / sizeof(int32_t));
    if (entry->count == board->nodes)
        return;
    entry->places = (const int32_t *)list->data;
    entry->name = XXH3_64bits_withSeed(list->data, list->size, entry->name);
}

void keel_exchange_enter(struct keel_agent *agent, struct keel_exchange_fence fence,
                         struct keel_exchange_call call)
{
    keel_exchange_advance(agent);
    struct keel_exchange *exchange = agent->exchange;
    int64_t timeout_ns = fence.for_epoch ? KEEL_NEVER : keel_exchange_timeout_ns(exchange, &call);
    struct caller *caller = keel_allocate(1, sizeof *caller);
    struct keel_bytes list = {0};
    struct keel_fence_entry entry = {
        .name = XXH3_64bits(fence.name, fence.name_size),
        .part = call.data,
        .size = call.size,
        .patience = timeout_ns == KEEL_NEVER ? 0 : (timeout_ns - 1) / keel_exchange_tick_ns(exchange) + 1,
        .may_have_missed = fence.for_epoch,
        .tag = caller};
    name_places(agent->board, &fence, &list, &entry);
    entry.shape = choose_shape(&agent->config->mpi, &fence, entry.count, call.size);
    *caller = (struct caller){call, exchange->eras[fence.for_epoch], entry.count};
    keel_fences_enter(exchange->fences[fence.for_epoch], &entry);
    keel_bytes_free(&list);
    go_on(exchange, fence.for_epoch);
}

void keel_exchange_ask(struct keel_agent *agent, int place, struct keel_exchange_call call)
{
    keel_exchange_advance(agent);
    keel_questions_ask(agent->exchange, place, call);
}

void keel_exchange_serve(struct keel_agent *agent, keel_exchange_server *server, void *context)
{
    if (!server && !agent->exchange)
        return;
    exchange_of(agent)->server = server;
    agent->exchange->server_context = context;
}

void keel_exchange_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->node >= 0 && packet->node < agent->config->nnodes)
        keel_ways_on_packet(exchange_of(agent), packet);
}
