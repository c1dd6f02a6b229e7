/* Ending the job: ranks get a moment to fail by themselves, then a signal, then SIGKILL. */
#include "agent/internal.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"

#define TIME_TO_FAIL (3 * KEEL_SECOND)

void keel_agent_give_up(struct keel_agent *agent, const char *format, ...)
{
    if (*agent->verdict)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(agent->verdict, sizeof agent->verdict, format, args);
    va_end(args);
}

static void kill_ranks(struct keel_agent *agent)
{
    agent->ending = KEEL_KILLED;
    keel_ranks_retire(agent);
    keel_timer_set(agent->kill_timer, KEEL_TIME_TO_DIE);
}

/* A stopped rank could not act on the signal. */
static void signal_ranks(struct keel_agent *agent, int signal)
{
    agent->ending = KEEL_SIGNALLED;
    keel_ranks_signal(agent, signal);
    keel_ranks_signal(agent, SIGCONT);
    keel_timer_set(agent->kill_timer, agent->config->shutdown_timeout_ns);
}

void keel_agent_end(struct keel_agent *agent, int status, int signal)
{
    if (!agent->ending) {
        agent->ending = KEEL_LINGERING;
        agent->exit_status = status;
        keel_decide(agent, (struct keel_event){.type = KEEL_EV_END});
        keel_spare_listen(agent);
        keel_spare_stop(agent);
        for (struct keel_process *process = agent->processes; process; process = process->next)
            if (process->pid == 0 || process->bystander)
                keel_process_retire(agent, process);
    }
    if (signal == SIGKILL)
        kill_ranks(agent);
    else if (signal)
        signal_ranks(agent, signal);
    else
        keel_timer_set(agent->kill_timer, TIME_TO_FAIL);
    /* Ranks that were only asked to stop may need their collectives to do so in good order. */
    if (signal && status != KEEL_EXIT_FINISHED)
        keel_board_end(agent->board);
}

static void kill_stragglers(struct keel_agent *agent)
{
    char ranks[200] = "", timeout[32];
    int count = 0;
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].process)
            keel_append(ranks, sizeof ranks, "%s%d", count++ ? ", " : "", rank);
    if (count > 0)
        keel_agent_say(
            agent, KEEL_WARNING, "killing rank%s %s, still running after the --shutdown-timeout of %s",
            count == 1 ? "" : "s", ranks, keel_format_duration(timeout, agent->config->shutdown_timeout_ns));
    keel_agent_end(agent, agent->exit_status = KEEL_EXIT_FAILED, SIGKILL);
}

void keel_ending_on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    if (agent->restart_pending && !agent->ending)
        keel_ranks_start(agent);
    else if (agent->ending == KEEL_KILLED)
        event_base_loopbreak(agent->base);
    else if (agent->ending == KEEL_SIGNALLED)
        kill_stragglers(agent);
    else
        keel_agent_end(agent, agent->exit_status, SIGTERM);
}
