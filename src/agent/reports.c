/* Acting on what others have found about this node's ranks. */
#include "agent/internal.h"

#include <stdio.h>
#include <string.h>

/* What a rank sent before it exited has arrived after this long. */
#define TIME_TO_ARRIVE KEEL_SECOND

void keel_report_halt(struct keel_agent *agent, const json_t *fault)
{
    const json_t *culprits = json_object_get(fault, "ranks");
    const char *kind = json_string_value(json_object_get(fault, "kind"));
    bool is_link = kind && strcmp(kind, keel_fault_kind_name(KEEL_FAULT_LINK)) == 0;
    bool is_memory = kind && strcmp(kind, keel_fault_kind_name(KEEL_FAULT_MEMORY)) == 0;
    /* Any courier may be the one that is stuck. Another starts in the next epoch. */
    if (is_link) {
        keel_courier_stop(agent);
        agent->courier.died_in = agent->board->epoch;
    }
    for (size_t i = 0; i < (is_link ? 1 : json_array_size(culprits)); i++) {
        int rank = (int)json_integer_value(json_array_get(culprits, i)) - agent->board->first_rank;
        if (rank < 0 || rank >= agent->size)
            continue;
        if (is_link) {
            keel_report_event(agent, rank, (struct keel_event){.type = KEEL_EV_LINK_DOWN}, NULL);
        } else if (is_memory) {
            keel_report_event(agent, rank, (struct keel_event){.type = KEEL_EV_TROUBLE}, NULL);
        } else if (agent->ranks[rank].process) {
            keel_process_retire(agent, agent->ranks[rank].process);
            keel_report_dead(agent, rank, 0, json_object());
        }
    }
}

/* Ranks that were asked to stop in good order cannot, as one is missing. Those on other nodes wait for it
 * too. */
void keel_end_all_waits(struct keel_agent *agent)
{
    keel_board_end(agent->board);
    if (!agent->peers || agent->told_disorder ||
        keel_agent_scene(agent).view->ending.status != KEEL_EXIT_FINISHED)
        return;
    agent->told_disorder = true;
    keel_report_with(agent, (struct keel_item){.kind = KEEL_ITEM_NOTE}, json_pack("{s:b}", "disorder", true));
}

void keel_report_absent(struct keel_agent *agent, int rank, int waiting_world_rank)
{
    char how[96] = "left the others waiting: it exited with status 0";
    if (!agent->board->pages[rank].exited)
        return;
    if (agent->ending) {
        keel_end_all_waits(agent);
        return;
    }
    if (waiting_world_rank >= 0)
        snprintf(how, sizeof how, "left rank %d waiting: it exited with status 0", waiting_world_rank);
    agent->board->pages[rank].exited = false;
    keel_report_failure(agent, rank, 0, "", how);
}

void keel_ask_after(struct keel_agent *agent, int world_rank, int waiting_world_rank)
{
    const struct keel_board *board = agent->board;
    keel_peers_send_to_place(
        agent->peers, keel_node_of(keel_board_first_ranks(board), board->nodes, world_rank),
        (struct keel_packet){.type = KEEL_PACKET_AWAITED,
                             .number = (uint64_t)board->epoch << 32 | (uint32_t)world_rank,
                             .more = (uint64_t)waiting_world_rank});
}

void keel_on_asked_after(struct keel_agent *agent, const struct keel_packet *packet)
{
    int world_rank = (int)(packet->number & INT32_MAX);
    if (!agent->board || packet->number >> 32 != agent->board->epoch ||
        !keel_board_page(agent->board, world_rank))
        return;
    int rank = world_rank - agent->board->first_rank;
    if (keel_now() - agent->ranks[rank].exited_ns >= TIME_TO_ARRIVE)
        keel_report_absent(agent, rank, (int)packet->more);
}
