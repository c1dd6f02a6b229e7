/* When ranks start. */
#include "agent/internal.h"

#include "agent/hosting.h"
#include "agent/reconfigure.h"

static void start_rank(struct keel_agent *agent, int rank)
{
    struct keel_error err;
    if (keel_hosting_prepare(agent, &err) != KEEL_OK || keel_ranks_add_process(agent, rank, &err) != KEEL_OK)
        keel_fail_to_start(agent, &err);
    else if (agent->spare.socket >= 0)
        keel_spare_ask(agent);
    else
        keel_process_launch(agent, agent->ranks[rank].process);
}

void keel_ranks_start_due(struct keel_agent *agent)
{
    if (agent->ending || agent->health != KEEL_HEALTHY || agent->courier.refilling ||
        keel_saver_is_loading(agent) || agent->held)
        return;
    if (!keel_reconfigure_is_settled(agent))
        return;
    /* The old ranks may hold ports and devices. */
    if (agent->start_pending && !agent->processes) {
        agent->start_pending = false;
        if (!agent->leaving)
            evtimer_del(agent->kill_timer);
        for (int rank = 0; rank < agent->size; rank++)
            agent->ranks[rank].need = KEEL_RANK_DUE;
    }
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].need == KEEL_RANK_DUE)
            keel_page_reset(&agent->board->pages[rank]);
    for (int rank = 0; rank < agent->size && !agent->ending && !agent->adoption; rank++) {
        if (agent->ranks[rank].need != KEEL_RANK_DUE)
            continue;
        start_rank(agent, rank);
        /* Each start waits for an exec. The rest follow after the heartbeat. */
        if (keel_now() >= keel_cluster_wake_at(agent->cluster))
            return;
    }
}
