/* The processes that take on ranks: their births, signalling and retiring them. */
#include "agent/adoption.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"

struct keel_process *keel_process_by_id(const struct keel_agent *agent, int id)
{
    struct keel_process *process = agent->processes;
    while (process && process->id != id)
        process = process->next;
    return process;
}

void keel_process_born(struct keel_agent *agent, struct keel_process *process, pid_t pid)
{
    process->pid = pid;
    keel_pipes_close_output(&process->pipes);
    if (process->retired) {
        kill(pid, SIGKILL);
        return;
    }
    agent->ranks[process->rank].last_pid = pid;
    if (agent->held)
        kill(pid, SIGSTOP);
    keel_report_start(agent, process);
}

int keel_ranks_add_process(struct keel_agent *agent, int rank, struct keel_error *err)
{
    char log_name[48];
    agent->ranks[rank].need = KEEL_RANK_SERVED;
    keel_pipes_close(&agent->ranks[rank].finished);
    struct keel_process *process = calloc(1, sizeof *process), **link = &agent->processes;
    if (!process)
        return keel_fail_nomem(err);
    process->id = ++agent->last_process_id;
    process->rank = rank;
    process->pipes = KEEL_NO_PIPES;
    int world_rank = agent->board->first_rank + rank,
        number = keel_file_numbers_take(&agent->file_numbers, world_rank);
    agent->ranks[rank].starts = number + 1;
    snprintf(log_name, sizeof log_name, KEEL_RANK_LOG, world_rank, number);
    int rc = agent->adoption ? KEEL_OK
                             : keel_spawn_pipes(agent, rank, process->id, log_name, &process->pipes, err);
    if (rc != KEEL_OK) {
        free(process);
        return rc;
    }
    while (*link)
        link = &(*link)->next;
    *link = agent->ranks[rank].process = process;
    agent->ranks[rank].last_id = process->id;
    return KEEL_OK;
}

/* Until it is reaped, the process keeps its number from being given to another. */
static void signal_process(struct keel_agent *agent, const struct keel_process *process, int signal)
{
    if (agent->adoption)
        keel_adoption_signal(agent, process, signal);
    else if (process->pid > 0 && !process->reaped && kill(-process->pid, signal) < 0)
        kill(process->pid, signal);
}

void keel_ranks_signal(struct keel_agent *agent, int signal)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].process)
            signal_process(agent, agent->ranks[rank].process, signal);
}

void keel_process_retire(struct keel_agent *agent, struct keel_process *process)
{
    if (process->retired)
        return;
    process->retired = true;
    agent->ranks[process->rank].process = NULL;
    signal_process(agent, process, SIGKILL);
    keel_connection_close(process->connection);
}

void keel_ranks_retire(struct keel_agent *agent)
{
    for (struct keel_process *process = agent->processes; process; process = process->next)
        keel_process_retire(agent, process);
    for (int rank = 0; rank < agent->size; rank++)
        agent->ranks[rank].need = KEEL_RANK_SERVED;
    agent->start_pending = false;
    evtimer_del(agent->bystander_timer);
    keel_timer_set(agent->kill_timer, KEEL_TIME_TO_DIE);
}

/* The warm spare's imports may outlast the time for which the job keeps a place for a node that rejoins. */
static bool is_over(const struct keel_agent *agent, const struct keel_process *process)
{
    bool is_awaited = process->pid != 0 || (agent->spare.asked == process->id && !agent->rejoining);
    return process->retired && (process->reaped || !is_awaited);
}

/* What a rank that finished has left running, such as a filter on its output, lives on until the job ends
 * or the rank starts again. */
static void forget(struct keel_agent *agent, struct keel_process *process)
{
    struct keel_rank *rank = &agent->ranks[process->rank];
    keel_pipes_close_output(&process->pipes);
    if (agent->board->pages[process->rank].exited && rank->last_id == process->id)
        rank->finished = process->pipes;
    else
        keel_pipes_close(&process->pipes);
    free(process);
}

void keel_ranks_tidy(struct keel_agent *agent)
{
    for (struct keel_process **link = &agent->processes, *process; (process = *link);) {
        if (is_over(agent, process)) {
            *link = process->next;
            forget(agent, process);
        } else {
            link = &process->next;
        }
    }
}
