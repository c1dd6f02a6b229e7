/* Signals, and ending the job so that nothing is left. */
#include "agent/internal.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

#define TIME_TO_FAIL (3 * KEEL_SECOND)
/* A process in an uninterruptible wait outlasts SIGKILL. It dies when the wait ends, and is not waited for.
 */
#define TIME_TO_DIE (10 * KEEL_SECOND)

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
    keel_timer_set(agent->kill_timer, TIME_TO_DIE);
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

void keel_ending_on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    if (agent->restart_pending && !agent->ending)
        keel_ranks_start(agent);
    else if (agent->ending == KEEL_KILLED)
        event_base_loopbreak(agent->base);
    else
        keel_agent_end(agent, agent->exit_status = KEEL_EXIT_FAILED,
                       agent->ending == KEEL_LINGERING ? SIGTERM : SIGKILL);
}

static bool all_ranks_live(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (!agent->board->pages[rank].exited &&
            (!agent->ranks[rank].process || !agent->ranks[rank].process->pid))
            return false;
    return true;
}

/* The job counts as finished only if every rank answers the signal by exiting with status 0. */
static void on_request_to_end(struct keel_agent *agent, int signal)
{
    if (agent->ending && signal == SIGINT) {
        keel_agent_end(agent, agent->exit_status = KEEL_EXIT_FAILED, SIGKILL);
    } else if (!agent->ending) {
        keel_agent_say(agent, KEEL_WARNING, "got SIG%s; passing it on to the ranks", sigabbrev_np(signal));
        keel_agent_end(agent, all_ranks_live(agent) ? KEEL_EXIT_FINISHED : KEEL_EXIT_FAILED, signal);
    }
}

/* The ranks are in sessions of their own, which Ctrl-Z does not reach. */
static void suspend(struct keel_agent *agent)
{
    keel_ranks_signal(agent, SIGSTOP);
    raise(SIGSTOP);
    keel_ranks_signal(agent, SIGCONT);
}

void keel_ending_on_signal(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct keel_agent *agent = context;
    for (struct signalfd_siginfo info; read(fd, &info, sizeof info) == sizeof info;) {
        int signal = (int)info.ssi_signo;
        if (signal == SIGCHLD)
            keel_deaths_reap(agent);
        else if (signal == SIGTSTP)
            suspend(agent);
        else if (signal == SIGUSR1 || signal == SIGUSR2)
            keel_ranks_signal(agent, signal);
        else
            on_request_to_end(agent, signal);
    }
}

int keel_ending_catch_signals(struct keel_agent *agent, struct keel_error *err)
{
    static const int caught[] = {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGTSTP};
    struct sigaction hangup;
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < KEEL_COUNT_OF(caught); i++)
        sigaddset(&set, caught[i]);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler == SIG_IGN)
        sigdelset(&set, SIGHUP); /* under nohup */
    signal(SIGCHLD, SIG_DFL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    if ((agent->signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK)) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot catch signals: %s", strerror(errno));
    return KEEL_OK;
}

void keel_ending_release_signals(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    /* One that is pending asked for the end that has now come. */
    while (sigtimedwait(&set, NULL, &(struct timespec){0}) > 0)
        continue;
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}

/* Only a child can be waited for, so this asks the kernel and trusts no number from /proc. */
static void kill_children(void)
{
    DIR *proc = opendir("/proc");
    if (!proc)
        return;
    for (struct dirent *entry; (entry = readdir(proc));) {
        siginfo_t info;
        long pid = strtol(entry->d_name, NULL, 10);
        if (pid > 0 && waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0)
            kill((pid_t)pid, SIGKILL);
    }
    closedir(proc);
}

/* The agent is a subreaper: whatever a rank leaves becomes its child, as do a killed child's children. */
void keel_ending_sweep(void)
{
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    for (int64_t deadline = keel_now() + TIME_TO_DIE; keel_now() < deadline;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0)
            return;
        if (reaped == 0) {
            kill_children();
            sigtimedwait(&children, NULL, &(struct timespec){.tv_nsec = 100 * KEEL_MS});
        }
    }
}
