/* Which way a letter takes.
 *
 * With PMIxDirectConn the ranks' letters have a link of their own to the agent concerned, and Keel's take the
 * control link to it. Without, no link is opened: a letter takes the control link if there is one, and else
 * goes through the controller, which has one to every member. */
#include "agent/exchange_internal.h"

static void forget(struct keel_way *way)
{
    keel_parcels_drop(way);
    keel_direct_forget(way);
}

static struct keel_way *way_to(struct keel_exchange *exchange, const struct keel_seat *seat)
{
    if (!exchange->way_of_node)
        exchange->way_of_node =
            keel_allocate((size_t)exchange->agent->config->nnodes, sizeof(struct keel_way *));
    struct keel_way *way = exchange->way_of_node[seat->node];
    if (!way) {
        way = exchange->way_of_node[seat->node] = keel_allocate(1, sizeof *way);
        way->next = exchange->ways;
        exchange->ways = way;
    }
    if (way->seat.member != seat->member)
        forget(way);
    /* One that has called before the view has it is not dialled, but answered. */
    if (way->seat.member != seat->member || seat->contact.port)
        way->seat = *seat;
    return way;
}

/* NULL if the place is vacant, or this agent's. */
static struct keel_way *way_to_place(struct keel_exchange *exchange, int place)
{
    struct keel_agent *agent = exchange->agent;
    struct keel_scene scene = keel_agent_scene(agent);
    if (!agent->peers || !scene.roster)
        return NULL;
    const struct keel_seat *seat = keel_scene_holder(scene, place);
    return seat && seat->member && seat->member != agent->member ? way_to(exchange, seat) : NULL;
}

void keel_ways_send(struct keel_exchange *exchange, struct keel_letter letter, struct keel_blob *data)
{
    struct keel_agent *agent = exchange->agent;
    struct keel_way *way = way_to_place(exchange, letter.to);
    if (!way)
        return;
    if (agent->config->mpi.direct_conn && letter.kind != KEEL_LETTER_EPOCH_FENCE) {
        keel_direct_follow_settings(exchange);
        keel_direct_send(exchange, way, letter, data);
        return;
    }
    struct keel_scene scene = keel_agent_scene(agent);
    const struct keel_seat *controller = keel_scene_seat(scene, scene.view->controller);
    letter.to_relay = !agent->config->mpi.direct_conn && !keel_peers_are_linked(agent->peers, &way->seat) &&
                      controller->member != agent->member && controller->member != way->seat.member;
    keel_parcel_send(exchange, letter.to_relay ? way_to(exchange, controller) : way, false, &letter, data);
}

static void greet_neighbours(struct keel_exchange *exchange, enum keel_fence_shape shape)
{
    const struct keel_board *board = exchange->agent->board;
    int places[KEEL_FENCE_MOST_NEIGHBOURS];
    for (int i = keel_fence_neighbours(shape, board->node, board->nodes, places); i--;) {
        struct keel_way *way = way_to_place(exchange, places[i]);
        if (way && !way->greeted)
            keel_direct_greet(exchange, way);
    }
}

void keel_ways_open_early(struct keel_exchange *exchange)
{
    const struct keel_mpi_options *mpi = &exchange->agent->config->mpi;
    if (!mpi->direct_conn || !mpi->direct_conn_early || exchange->agent->board->nodes == 1)
        return;
    keel_direct_follow_settings(exchange);
    if (mpi->coll_fence != KEEL_COLL_FENCE_RING || mpi->fence_barrier)
        greet_neighbours(exchange, KEEL_SHAPE_TREE);
    if (mpi->coll_fence != KEEL_COLL_FENCE_TREE)
        greet_neighbours(exchange, KEEL_SHAPE_RING);
}

/* A UCX port that is no longer wanted must not stay open until the next fence. */
void keel_exchange_reconfigure(struct keel_agent *agent)
{
    struct keel_exchange *exchange = agent->exchange;
    if (exchange && exchange->ucx_settings)
        keel_direct_follow_settings(exchange);
    if (exchange && agent->board)
        keel_ways_open_early(exchange);
}

static void relay(struct keel_exchange *exchange, struct keel_letter letter, struct keel_blob *data)
{
    struct keel_way *way = way_to_place(exchange, letter.to);
    letter.to_relay = false;
    keel_exchange_note(exchange, "relaying %zu bytes from place %d to place %d", data->size, letter.from,
                       letter.to);
    if (way)
        keel_parcel_send(exchange, way, false, &letter, data);
}

static void on_letter(struct keel_exchange *exchange, struct keel_way *way, bool direct,
                      const struct keel_letter *letter, struct keel_blob *data)
{
    if (letter->to_relay) {
        relay(exchange, *letter, data);
    } else if (letter->kind == KEEL_LETTER_GREETING) {
        keel_direct_on_greeting(exchange, way, letter, data);
    } else {
        keel_exchange_note_arrival(exchange, letter, data->size, direct ? "a direct link" : "a control link");
        exchange->hear(exchange, letter, data);
    }
}

void keel_ways_on_packet(struct keel_exchange *exchange, const struct keel_packet *packet)
{
    struct keel_way *way =
        way_to(exchange, &(struct keel_seat){.member = packet->from, .node = packet->node});
    struct keel_blob *whole = keel_parcel_assemble(way, packet);
    struct keel_letter letter;
    if (whole && keel_letter_read(whole->data, whole->size, &letter)) {
        struct keel_blob *data = keel_blob_of(whole->data + KEEL_LETTER_SIZE, whole->size - KEEL_LETTER_SIZE);
        on_letter(exchange, way, packet->number & KEEL_DIRECT, &letter, data);
        keel_blob_drop(data);
    }
    keel_blob_drop(whole);
}

void keel_ways_close(struct keel_exchange *exchange)
{
    keel_direct_close(exchange);
    for (struct keel_way *way; (way = exchange->ways); free(way)) {
        exchange->ways = way->next;
        forget(way);
    }
    free(exchange->way_of_node);
}
