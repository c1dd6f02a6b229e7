/* The exchange of libfabric addresses in each epoch: collected from this node, through the tree fence, and
 * into a table that the node's processes map. */
#include "agent/internal.h"

#include <string.h>

#include "base/error.h"
#include "base/memfd.h"

/* How a fence's packet says where it belongs, in the bits of keel_packet.more. */
enum { PLACE_BITS = 24, TYPE_SHIFT = 2 * PLACE_BITS, PARTY_SHIFT = 56 };

static int local_count(const struct keel_agent *agent, enum keel_party party)
{
    return party == KEEL_PARTY_RANKS ? agent->size : 1;
}

int keel_meetings_open(struct keel_agent *agent, struct keel_error *err)
{
    for (enum keel_party party = 0; agent->board->nodes > 1 && party < KEEL_PARTIES; party++) {
        struct keel_meeting *meeting = &agent->meetings[party];
        *meeting = (struct keel_meeting){.table = -1};
        if (!(meeting->own = calloc((size_t)local_count(agent, party), sizeof *meeting->own)) ||
            !(meeting->fence = keel_fence_create(agent->board->node, agent->board->nodes)))
            return keel_fail_nomem(err);
    }
    return KEEL_OK;
}

void keel_meetings_close(struct keel_agent *agent)
{
    for (struct keel_meeting *meeting = agent->meetings; meeting < agent->meetings + KEEL_PARTIES;
         meeting++) {
        if (meeting->fence) {
            keel_fence_destroy(meeting->fence);
            keel_close(&meeting->table);
        }
        free(meeting->own);
        *meeting = (struct keel_meeting){0};
    }
}

void keel_meetings_reset(struct keel_agent *agent)
{
    for (enum keel_party party = 0; party < KEEL_PARTIES && agent->meetings[party].fence; party++) {
        struct keel_meeting *meeting = &agent->meetings[party];
        memset(meeting->own, 0, (size_t)local_count(agent, party) * sizeof *meeting->own);
        keel_close(&meeting->table);
        meeting->entered = false;
    }
    keel_meeting_enter_if_all_came(agent, KEEL_PARTY_RANKS);
}

static int write_table(const struct keel_blob *addresses, int *fd, struct keel_error *err)
{
    int rc = keel_memfd_create("keel-addresses", fd, err);
    if (rc == KEEL_OK && (rc = keel_memfd_write(*fd, addresses->data, addresses->size, 0, err)) != KEEL_OK)
        keel_close(fd);
    return rc;
}

static void publish(struct keel_agent *agent, enum keel_party party, const struct keel_blob *addresses)
{
    struct keel_board *board = agent->board;
    struct keel_error err;
    size_t count = (size_t)(party == KEEL_PARTY_RANKS ? board->world : board->nodes);
    if (addresses->size != count * sizeof(struct keel_address)) {
        keel_report_fatal(agent, KEEL_FAULT_LINK, NULL, 0,
                          "the nodes' exchange of addresses gave a wrong size");
    } else if (write_table(addresses, &agent->meetings[party].table, &err) != KEEL_OK) {
        keel_report_fatal(agent, KEEL_FAULT_MEMORY, NULL, 0, err.text);
    } else {
        board->met_in[party] = board->epoch;
        keel_board_ring_all(board);
    }
}

static void go_on(struct keel_agent *agent, enum keel_party party)
{
    struct keel_meeting *meeting = &agent->meetings[party];
    for (struct keel_fence_packet packet; keel_fence_next(meeting->fence, &packet);)
        keel_peers_send_to_place(agent->peers, packet.to,
                                 (struct keel_packet){.type = KEEL_PACKET_FENCE,
                                                      .number = packet.id,
                                                      .more = (uint64_t)party << PARTY_SHIFT |
                                                              (uint64_t)packet.type << TYPE_SHIFT |
                                                              (uint64_t)packet.from << PLACE_BITS |
                                                              (uint64_t)packet.to,
                                                      .blob = packet.blob});
    if (!meeting->entered || meeting->table >= 0 || !agent->board->epoch)
        return;
    const struct keel_blob *addresses = keel_fence_result(meeting->fence, agent->board->epoch);
    if (addresses)
        publish(agent, party, addresses);
    else if (!evtimer_pending(agent->fence_timer, NULL))
        keel_timer_set(agent->fence_timer, agent->config->node_timeout_ns / KEEL_TICKS_TO_LOSS);
}

/* A rank that has exited is not waited for. */
void keel_meeting_enter_if_all_came(struct keel_agent *agent, enum keel_party party)
{
    struct keel_meeting *meeting = &agent->meetings[party];
    int count = local_count(agent, party);
    if (!meeting->fence || meeting->entered || !agent->board->epoch)
        return;
    for (int i = 0; i < count; i++)
        if (!meeting->own[i].size && (party == KEEL_PARTY_COURIERS || !agent->board->pages[i].exited))
            return;
    meeting->entered = true;
    keel_fence_enter(meeting->fence, agent->board->epoch, meeting->own, (size_t)count * sizeof *meeting->own);
    go_on(agent, party);
}

void keel_meeting_on_address(struct keel_agent *agent, int rank, const struct keel_message *notice)
{
    enum keel_party party = rank == KEEL_COURIER ? KEEL_PARTY_COURIERS : KEEL_PARTY_RANKS;
    struct keel_meeting *meeting = &agent->meetings[party];
    if (!meeting->fence || notice->header.epoch != agent->board->epoch ||
        notice->size != sizeof *meeting->own)
        return;
    struct keel_address *address = &meeting->own[rank == KEEL_COURIER ? 0 : rank];
    if (address->size && memcmp(address, notice->payload, sizeof *address) != 0) {
        int world_rank = agent->board->first_rank + rank;
        keel_report_fatal(agent, KEEL_FAULT_LINK, &world_rank, rank != KEEL_COURIER,
                          "a rank has joined the job a second time, which it can do only on one node");
        return;
    }
    memcpy(address, notice->payload, sizeof *address);
    keel_meeting_enter_if_all_came(agent, party);
}

void keel_meetings_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    uint64_t party = packet->more >> PARTY_SHIFT, place_mask = (1 << PLACE_BITS) - 1;
    if (party >= KEEL_PARTIES || !agent->meetings[party].fence)
        return;
    keel_fence_on_packet(agent->meetings[party].fence,
                         &(struct keel_fence_packet){.from = (int)(packet->more >> PLACE_BITS & place_mask),
                                                     .to = (int)(packet->more & place_mask),
                                                     .id = packet->number,
                                                     .type = (uint8_t)(packet->more >> TYPE_SHIFT),
                                                     .blob = packet->blob});
    go_on(agent, (enum keel_party)party);
}

void keel_meetings_on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    for (enum keel_party party = 0; party < KEEL_PARTIES && agent->meetings[party].fence; party++) {
        keel_fence_on_tick(agent->meetings[party].fence);
        go_on(agent, party);
    }
}
