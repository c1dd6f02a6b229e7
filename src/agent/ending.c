/* Ending the job: ranks get a moment to fail by themselves, then a signal, then SIGKILL. The last snapshot is
 * saved meanwhile, and needs no rank. */
#include "agent/adoption.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "agent/callbacks.h"
#include "base/text.h"

#define TIME_TO_FAIL (3 * KEEL_SECOND)

static void kill_ranks(struct keel_agent *agent)
{
    agent->ending = KEEL_KILLED;
    keel_ranks_retire(agent);
}

/* A stopped rank could not act on the signal. */
static void signal_ranks(struct keel_agent *agent, int signal)
{
    agent->ending = KEEL_SIGNALLED;
    keel_ranks_signal(agent, signal);
    keel_ranks_signal(agent, SIGCONT);
    keel_timer_set(agent->kill_timer, agent->config->shutdown_timeout_ns);
}

void keel_end_ranks(struct keel_agent *agent, int status, int signal)
{
    if (agent->adoption && !agent->ending && status != KEEL_EXIT_FINISHED && signal == SIGTERM) {
        keel_adoption_fail_ranks(agent);
        signal = 0;
    }
    if (!agent->ending) {
        keel_reserve_release(); /* for the last save */
        agent->ending = KEEL_LINGERING;
        agent->exit_status = status;
        keel_spare_hear(agent);
        keel_spare_stop(agent);
        for (struct keel_process *process = agent->processes; process; process = process->next)
            if (process->pid == 0 || process->bystander)
                keel_process_retire(agent, process);
    }
    if (signal != SIGKILL && keel_callbacks_hold_ending(agent))
        return;
    if (signal == SIGKILL)
        kill_ranks(agent);
    else if (signal)
        signal_ranks(agent, signal);
    else
        keel_timer_set(agent->kill_timer, TIME_TO_FAIL);
    /* Ranks that were only asked to stop may need their collectives to do so in good order. */
    if (signal && status != KEEL_EXIT_FINISHED && agent->board)
        keel_board_end(agent->board);
}

void keel_ending_go_on(struct keel_agent *agent)
{
    if (agent->ending == KEEL_LINGERING)
        keel_end_ranks(agent, agent->exit_status, 0);
}

/* The ranks here do not wait for the job to agree: it may be out of reach. */
void keel_end_job(struct keel_agent *agent, int status, int signal, enum keel_save_reason save,
                  const char *cause)
{
    char why[sizeof agent->verdict + 200];
    bool first = !agent->ending;
    keel_end_ranks(agent, status, signal);
    if (!first)
        return;
    keel_saver_owe(agent, save);
    snprintf(why, sizeof why, "the job ends, as node %d on %s %s", (int)agent->config->node_rank, agent->host,
             cause);
    keel_report_with(agent, (struct keel_item){.kind = KEEL_ITEM_END, .end = {status, signal, save}},
                     json_pack("{s:o}", "say", keel_json_text(why)));
}

void keel_agent_fail(struct keel_agent *agent, int status, int signal, enum keel_save_reason why)
{
    char cause[sizeof agent->verdict + 20];
    snprintf(cause, sizeof cause, "cannot go on: %s", agent->verdict);
    keel_end_job(agent, status, signal, keel_agent_reason_to_save(agent, why), cause);
}

void keel_agent_end(struct keel_agent *agent, int status, int signal)
{
    keel_agent_fail(agent, status, signal, status == KEEL_EXIT_FAILED ? KEEL_SAVE_FAILURE : KEEL_SAVE_NONE);
}

void keel_agent_leave(struct keel_agent *agent, int status)
{
    if (!agent->ending && agent->cluster && keel_cluster_is_adrift(agent->cluster))
        keel_saver_owe(agent, keel_agent_reason_to_save(agent, KEEL_SAVE_STOP));
    agent->released = true;
    if (!agent->ending)
        keel_end_ranks(agent, status, SIGTERM);
    if (!keel_saver_has_saved_alone(agent))
        agent->exit_status = status;
}

static bool all_ranks_live(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++) {
        const struct keel_process *process = agent->ranks[rank].process;
        if (!agent->board->pages[rank].exited && (!process || !process->pid || process->bystander))
            return false;
    }
    return true;
}

/* A job that is asked to stop counts as finished only if every rank answers by exiting with status 0. */
int keel_status_to_hope_for(const struct keel_agent *agent)
{
    struct keel_scene scene = keel_agent_scene(agent);
    bool answers = scene.view && !scene.view->vacancies && !keel_agent_is_custodial(agent);
    return answers && all_ranks_live(agent) ? KEEL_EXIT_FINISHED : KEEL_EXIT_FAILED;
}

void keel_ending_agreed(struct keel_agent *agent, struct keel_ending ending)
{
    agent->all_ending = true;
    if (agent->ending)
        return;
    agent->interrupt_due = ending.signal == SIGINT;
    bool asked = ending.status == KEEL_EXIT_FINISHED && ending.signal != SIGKILL;
    keel_end_ranks(agent, asked ? keel_status_to_hope_for(agent) : ending.status, ending.signal);
}

static void kill_stragglers(struct keel_agent *agent)
{
    char ranks[200] = "", timeout[32];
    int count = 0;
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].process)
            keel_append(ranks, sizeof ranks, "%s%d", count++ ? ", " : "", agent->board->first_rank + rank);
    if (count > 0)
        keel_agent_say(
            agent, KEEL_WARNING, "killing rank%s %s, still running after the --shutdown-timeout of %s",
            count == 1 ? "" : "s", ranks, keel_format_duration(timeout, agent->config->shutdown_timeout_ns));
    if (count > 0)
        agent->exit_status = KEEL_GREATER(agent->exit_status, KEEL_EXIT_FAILED);
    keel_end_ranks(agent, agent->exit_status, SIGKILL);
}

/* A process that the warm spare has yet to fork is only late. */
static void abandon_the_undying(struct keel_agent *agent)
{
    for (struct keel_process *process = agent->processes; process; process = process->next)
        process->reaped |= process->retired && process->pid != 0;
}

void keel_ending_on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    /* Ranks that stop in good order may be waiting to take one more snapshot. */
    if (agent->ending == KEEL_SIGNALLED && keel_saver_is_busy(agent))
        keel_timer_set(agent->kill_timer,
                       KEEL_GREATER(agent->config->shutdown_timeout_ns, KEEL_TIME_TO_HEAR));
    else if (agent->ending == KEEL_SIGNALLED)
        kill_stragglers(agent);
    else if (agent->ending == KEEL_LINGERING)
        keel_end_ranks(agent, agent->exit_status, SIGTERM);
    else if ((agent->leaving || agent->dumps_alone) && !agent->ending)
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
    else
        abandon_the_undying(agent);
}

/* All agents exit with one status, so each waits until the ranks of all are gone. */
bool keel_ending_is_over(struct keel_agent *agent)
{
    if (!agent->ending || agent->processes || keel_saver_is_busy(agent))
        return false;
    if (agent->all_ending && !agent->told_done && !agent->released) {
        agent->told_done = true;
        keel_report(agent, (struct keel_item){.kind = KEEL_ITEM_DONE, .end.status = agent->exit_status}, NULL,
                    0);
    }
    bool alone = agent->released || agent->rejoining || !keel_agent_scene(agent).view ||
                 keel_cluster_is_adrift(agent->cluster);
    return alone && !keel_hooks_drain_a_host(agent);
}
