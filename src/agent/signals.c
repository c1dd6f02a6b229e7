/* The signals that the agent gets, and what it does with each. */
#include "agent/internal.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent/hangup.h"
#include "base/error.h"

#define SECONDS_FOR_LAST_OUTPUT 1

/* The ranks are in process groups of their own, which Ctrl-Z does not reach. */
static void suspend(struct keel_agent *agent)
{
    keel_ranks_signal(agent, SIGSTOP);
    raise(SIGSTOP);
    if (!agent->held)
        keel_ranks_signal(agent, SIGCONT);
}

/* One SIGCHLD may stand for several children. */
static void on_child(struct keel_agent *agent, const struct signalfd_siginfo *info)
{
    keel_deaths_reap(agent, (pid_t)info->ssi_pid);
    if (info->ssi_code == CLD_STOPPED || info->ssi_code == CLD_CONTINUED)
        keel_vigil_on_job_control(agent);
}

void keel_signals_on_signal(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct keel_agent *agent = context;
    for (struct signalfd_siginfo info; read(fd, &info, sizeof info) == sizeof info;) {
        int signal = (int)info.ssi_signo;
        if (signal == SIGCHLD)
            on_child(agent, &info);
        else if (signal == SIGINT || signal == SIGQUIT || keel_signal_dumps(agent, signal))
            keel_ending_on_request(agent, signal);
        else if (agent->adoption && (signal == SIGTSTP || signal == SIGUSR1 || signal == SIGUSR2))
            continue; /* The ranks have it from their launcher. */
        else if (signal == SIGHUP)
            keel_hangup_on_signal(agent);
        else if (signal == SIGTSTP)
            suspend(agent);
        else
            keel_ranks_signal(agent, signal);
    }
}

int keel_signals_catch(struct keel_agent *agent, struct keel_error *err)
{
    static const int caught[] = {SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGHUP, SIGUSR1, SIGUSR2, SIGTSTP};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < KEEL_COUNT_OF(caught); i++)
        sigaddset(&set, caught[i]);
    agent->on_terminal = keel_hangup_matters();
    if (keel_signal_of(agent->config->checkpoints.signal))
        sigaddset(&set, keel_signal_of(agent->config->checkpoints.signal));
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    pthread_sigmask(SIG_BLOCK, &set, NULL);
    if ((agent->signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK)) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot catch signals: %s", strerror(errno));
    return KEEL_OK;
}

static volatile sig_atomic_t final_status;

static void on_late_signal(int number)
{
    if (number == SIGALRM)
        _exit(final_status);
    signal(number, SIG_IGN);
    alarm(SECONDS_FOR_LAST_OUTPUT);
}

/* Schedulers send SIGTERM more than once, and go by the status: a late one must not change that. */
void keel_signals_release(int status)
{
    struct sigaction late = {.sa_handler = on_late_signal, .sa_flags = SA_RESTART};
    sigset_t set;
    final_status = status;
    sigaction(SIGTERM, &late, NULL);
    sigaction(SIGALRM, &late, NULL);
    sigemptyset(&set);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGALRM);
    /* One that is pending asked for the end that has now come. */
    while (sigtimedwait(&set, NULL, &(struct timespec){0}) > 0)
        continue;
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}
