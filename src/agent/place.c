/* The place that this node holds: its memory, and the epochs that its ranks go through. */
#include "agent/internal.h"

#include <signal.h>
#include <stdio.h>

#include "agent/hosting.h"
#include "base/error.h"

/* The warm spare inherits the variables, and so the size of the world. */
void keel_place_prepare_starts(struct keel_agent *agent)
{
    struct keel_error err;
    if (agent->adoption)
        return;
    if (keel_environment_set_up(agent, &err) != KEEL_OK || keel_hosting_set_up(agent, &err) != KEEL_OK) {
        keel_agent_give_up(agent, "%s", err.text);
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
        return;
    }
    agent->world = keel_roster_world(keel_agent_scene(agent).roster);
    keel_spare_stop(agent);
    keel_spare_start(agent);
}

static int set_up(struct keel_agent *agent, int place, struct keel_error *err)
{
    struct keel_scene scene = keel_agent_scene(agent);
    struct keel_layout layout = {place, scene.roster->places, keel_roster_first_ranks(scene.roster)};
    int size = layout.first_ranks[place + 1] - layout.first_ranks[place];
    if (agent->adoption && size != agent->config->nproc)
        return keel_fail(err, KEEL_EINVAL,
                         "this node's launcher has started %d of its ranks, but the job has %d in its place",
                         (int)agent->config->nproc, size);
    if (!(agent->ranks = calloc((size_t)size, sizeof *agent->ranks)))
        return keel_fail_nomem(err);
    for (int rank = 0; rank < size; rank++)
        agent->ranks[rank].finished = KEEL_NO_PIPES;
    int rc = keel_memory_create(layout, agent->config->memory_limit, &agent->memory, err);
    if (rc != KEEL_OK)
        return rc;
    agent->board = keel_memory_board(agent->memory);
    agent->size = size;
    if (agent->world != agent->board->world)
        keel_place_prepare_starts(agent);
    snprintf(agent->board->address, sizeof agent->board->address, "%s",
             keel_scene_seat(scene, (int)agent->config->node_rank)->contact.address);
    agent->courier = (struct keel_courier){.refilling = agent->course.looped && layout.nodes > 1};
    return keel_meetings_open(agent, err);
}

void keel_place_take(struct keel_agent *agent, int place)
{
    struct keel_error err;
    if (set_up(agent, place, &err) == KEEL_OK)
        return;
    keel_agent_give_up(agent, "%s", err.text);
    keel_agent_end(agent, KEEL_EXIT_FAILED, SIGKILL);
}

/* Ranks that had finished start again too, and must not be taken for gone meanwhile. */
void keel_place_restart(struct keel_agent *agent)
{
    keel_ranks_retire(agent);
    keel_board_clear_root(agent->board);
    for (int rank = 0; rank < agent->size; rank++)
        agent->board->pages[rank].exited = false;
}

void keel_place_enter(struct keel_agent *agent)
{
    agent->board->strategy = agent->course.strategy;
    keel_board_set_epoch(agent->board, agent->course.epoch);
    for (int rank = 0; rank < agent->size && keel_course_wants_ranks(&agent->course); rank++)
        if (agent->ranks[rank].need == KEEL_RANK_DEAD)
            agent->ranks[rank].need = KEEL_RANK_DUE;
    keel_meetings_reset(agent);
    keel_ranks_start_due(agent);
    keel_memory_drop_segments(agent->memory);
    agent->told_busy_ns = 0;
    keel_place_report_busy(agent);
}

void keel_place_halt(struct keel_agent *agent)
{
    agent->board->released = agent->course.released;
    agent->board->halts = agent->course.halts;
    keel_board_ring_all(agent->board);
}

void keel_place_resume(struct keel_agent *agent)
{
    struct keel_resume from = agent->course.resume;
    if (from.generation == KEEL_NO_STEP && from.frontier > 0)
        keel_agent_say(agent, KEEL_ERROR,
                       "no snapshot has survived: the loop begins again at its first step");
    for (struct keel_page *page = agent->board->pages; page < agent->board->pages + agent->size; page++)
        for (int slot = 0; slot < 2; slot++)
            if (!keel_resume_keeps(from, page->held[slot], page->written_in[slot]))
                page->held[slot] = KEEL_NO_STEP;
    keel_board_resume(agent->board, from);
}

/* Declared work matters only to a recovery that waits for the ranks. */
void keel_place_report_busy(struct keel_agent *agent)
{
    if (!agent->board || !agent->course.together || agent->course.resumed_epoch == agent->course.epoch)
        return;
    int64_t until_ns = keel_board_busy_until(agent->board);
    if (until_ns == agent->told_busy_ns)
        return;
    agent->told_busy_ns = until_ns;
    keel_report(agent, (struct keel_item){.kind = KEEL_ITEM_BUSY, .busy_ns = until_ns - keel_now()}, NULL, 0);
}

/* Where spares are the majority, the others have all the ranks, and nothing else would keep those from
 * training on beside their successors. */
void keel_place_hold_if_adrift(struct keel_agent *agent)
{
    bool hold =
        agent->cluster && keel_cluster_is_adrift(agent->cluster) && !agent->ending && !agent->dumps_alone;
    if (hold != agent->held)
        keel_ranks_signal(agent, hold ? SIGSTOP : SIGCONT);
    agent->held = hold;
}

void keel_place_vacate(struct keel_agent *agent)
{
    keel_ranks_retire(agent);
    keel_courier_stop(agent);
    if (agent->board)
        keel_board_end(agent->board);
}

/* The job's shape has changed, and the last place's processes are gone. */
void keel_place_move(struct keel_agent *agent)
{
    int place = keel_scene_seat(keel_agent_scene(agent), (int)agent->config->node_rank)->place;
    agent->moving = false;
    keel_place_drop(agent);
    if (place == KEEL_NO_PLACE)
        return;
    keel_place_take(agent, place);
    if (agent->ending)
        return;
    keel_place_halt(agent);
    keel_place_enter(agent);
}

void keel_place_drop(struct keel_agent *agent)
{
    keel_meetings_close(agent);
    for (int rank = 0; rank < agent->size; rank++)
        keel_pipes_close(&agent->ranks[rank].finished);
    keel_memory_destroy(agent->memory);
    free(agent->ranks);
    agent->memory = NULL;
    agent->board = NULL;
    agent->ranks = NULL;
    agent->size = 0;
    agent->culprit = -1;
}
