/* Learning that a rank has died, early and in the right order.
 *
 * A rank that has joined holds a robust mutex, which the kernel releases before it tears down the process's
 * memory. Any process is also reaped, which for a large one comes a tenth of a second later. */
#include "agent/internal.h"

#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/hosting.h"
#include "agent/leftovers.h"
#include "base/proc.h"
#include "base/thread.h"

/* How long a bystander's death is held back for the rank that it lost to finish dying. */
#define CULPRIT_LAG (3 * KEEL_SECOND)

struct watch {
    struct keel_page *page;
    int pipe;
    struct release {
        int process, status;
    } release;
    pid_t holder;
};

int keel_deaths_status_to_come(pid_t pid)
{
    enum { PF_EXITING = 4 };
    char stat[KEEL_PROC_STAT_SIZE];
    keel_proc_read(pid, "stat", stat, sizeof stat);
    /* A process that is only stopped has an exit code too: the signal. */
    bool exiting = keel_proc_stat_field(stat, KEEL_STAT_FLAGS) & PF_EXITING;
    return exiting ? (int)keel_proc_stat_field(stat, KEEL_STAT_EXIT_CODE) : -1;
}

static void *await_release(void *context)
{
    struct watch *watch = context;
    keel_page_hold(watch->page);
    keel_page_release(watch->page);
    if ((watch->release.status = keel_deaths_status_to_come(watch->holder)) > 0 &&
        write(watch->pipe, &watch->release, sizeof watch->release) < 0)
        keel_log(KEEL_DEBUG, "a death will be seen only when the process is reaped");
    free(watch);
    return NULL;
}

/* Without a watcher the death is only seen later. A holder below a wrapper script gets none: whether its
 * failure is the rank's is for the wrapper to say. */
void keel_deaths_watch(struct keel_agent *agent, struct keel_process *process, pid_t holder)
{
    struct watch *watch = holder == process->pid ? malloc(sizeof *watch) : NULL;
    pthread_t thread;
    if (!watch)
        return;
    *watch =
        (struct watch){&agent->board->pages[process->rank], agent->death_pipe[1], {process->id, 0}, holder};
    if (keel_thread_start(&thread, await_release, watch))
        pthread_detach(thread);
    else
        free(watch);
}

/* Whether the process's last words say that a peer went away, as Gloo, NCCL, UCX and PyTorch's store put it.
 */
static bool lost_a_peer(struct keel_agent *agent, const struct keel_process *process)
{
    static const char *const complaints[] = {"Connection closed by peer",
                                             "Connection reset by peer",
                                             "Connection was likely closed",
                                             "remote process exited",
                                             "Broken pipe",
                                             "Connection reset by remote peer"};
    char tail[KEEL_TAIL_SIZE];
    /* An agent that waits is silent to the other nodes. */
    keel_output_catch_up(agent->output, agent->peers
                                            ? KEEL_LESSER(agent->config->node_timeout_ns / 4, KEEL_SECOND)
                                            : KEEL_SECOND);
    keel_output_tail(agent->output, process->rank, process->id, tail);
    for (size_t i = 0; i < KEEL_COUNT_OF(complaints); i++)
        if (strstr(tail, complaints[i]))
            return true;
    return false;
}

/* Those of other nodes may be. */
static bool any_other_alive(const struct keel_agent *agent, const struct keel_process *process)
{
    for (const struct keel_process *other = agent->processes; other; other = other->next)
        if (other != process && !other->retired && !other->bystander)
            return true;
    return agent->board->nodes > 1;
}

static void release_bystanders(struct keel_agent *agent)
{
    evtimer_del(agent->bystander_timer);
    for (;;) {
        struct keel_process *first = NULL;
        for (struct keel_process *process = agent->processes; process; process = process->next)
            if (process->bystander && !process->inquest && !process->retired &&
                (!first || process->bystander < first->bystander))
                first = process;
        if (!first)
            return;
        keel_inquest_report(agent, first);
    }
}

/* Where ranks talk over sockets, a Python rank that fails closes them well before it exits, and its peers
 * can overtake it. Keel's own ranks never fail because a peer did. */
static bool may_be_bystander(struct keel_agent *agent, const struct keel_process *process)
{
    int signal = WIFSIGNALED(process->status) ? WTERMSIG(process->status) : 0;
    const struct keel_page *page = &agent->board->pages[process->rank];
    if (process->status == 0 || agent->ending)
        return false;
    return keel_hosting_has_culprit(agent) ||
           ((signal == 0 || signal == SIGABRT) && (page->phase == KEEL_PHASE_STARTING || page->has_ledger) &&
            lost_a_peer(agent, process));
}

void keel_deaths_on_end(struct keel_agent *agent, struct keel_process *process, int status)
{
    if (process->retired || process->bystander)
        return;
    process->status = status;
    /* What it said before it died comes first, and may well retire it. */
    keel_connections_drain(agent);
    if (process->retired || keel_hosting_on_death(agent, process))
        return;
    if (!may_be_bystander(agent, process)) {
        keel_inquest_report(agent, process);
    } else {
        process->bystander = keel_now();
        if (!evtimer_pending(agent->bystander_timer, NULL))
            keel_timer_set(agent->bystander_timer, CULPRIT_LAG);
    }
    if ((status != 0 && !process->bystander) ||
        (!any_other_alive(agent, process) && !keel_hosting_has_culprit(agent)))
        release_bystanders(agent);
}

void keel_deaths_on_bystander_timer(evutil_socket_t fd, short what, void *agent)
{
    (void)fd, (void)what;
    release_bystanders(agent);
}

void keel_deaths_on_mutex(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct keel_agent *agent = context;
    for (struct release release; read(fd, &release, sizeof release) == sizeof release;) {
        struct keel_process *process = keel_process_by_id(agent, release.process);
        if (process)
            keel_deaths_on_end(agent, process, release.status);
    }
}

static struct keel_process *process_by_pid(const struct keel_agent *agent, pid_t pid)
{
    struct keel_process *process = agent->processes;
    while (process && (process->pid != pid || process->reaped))
        process = process->next;
    return process;
}

static void kill_leftovers(const struct keel_agent *agent, const struct keel_process *process)
{
    char variables[KEEL_VARIABLES_SIZE];
    keel_environment_of(agent, process, variables);
    keel_leftovers_kill_rank(process->pid, variables);
}

static bool any_needs_the_courier(const struct keel_agent *agent)
{
    for (const struct keel_page *page = agent->board->pages; page < agent->board->pages + agent->size; page++)
        if (!page->exited && page->phase != KEEL_PHASE_EPILOGUE)
            return true;
    return false;
}

/* Its successor has another address, which takes a new epoch. */
static void on_couriers_end(struct keel_agent *agent, int status)
{
    keel_helper_drop(&agent->courier.process);
    keel_connections_drain(agent);
    keel_connection_close(agent->courier.connection);
    agent->courier.died_in = agent->board->epoch;
    keel_signals_await_own(agent, status);
    if (!agent->ending && any_needs_the_courier(agent))
        keel_report_courier(agent, status);
}

/* Returns whether there was such a child. */
static bool reap_one(struct keel_agent *agent, idtype_t which, pid_t pid)
{
    siginfo_t child = {0};
    int status = 0;
    if (waitid(which, (id_t)pid, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || !child.si_pid)
        return false;
    /* The child may be a rank whose birth the warm spare has only just reported. */
    keel_spare_listen(agent);
    struct keel_process *process = process_by_pid(agent, child.si_pid);
    if (process && !agent->ending && (child.si_code != CLD_EXITED || child.si_status != 0))
        kill_leftovers(agent, process);
    waitpid(child.si_pid, &status, 0);
    if (process) {
        process->reaped = true;
        keel_deaths_on_end(agent, process, status);
    } else if (child.si_pid == agent->courier.process.pid) {
        on_couriers_end(agent, status);
    } else if (!keel_hosting_on_end(agent, child.si_pid, status)) {
        keel_hooks_on_end(agent, child.si_pid, status);
    }
    return true;
}

/* The kernel hands out ended children in the order of their birth, which could put a bystander first. */
void keel_deaths_reap(struct keel_agent *agent, pid_t first)
{
    reap_one(agent, P_PID, first);
    while (reap_one(agent, P_ALL, 0))
        continue;
}
