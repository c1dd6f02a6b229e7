#include "agent/leftovers.h"

#include <dirent.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

/* Returns whether there was any. /proc only suggests numbers: `chosen` asks the kernel about each. */
static bool kill_each(bool (*chosen)(pid_t pid, pid_t session), pid_t session)
{
    bool any = false;
    DIR *proc = opendir("/proc");
    if (!proc)
        return false;
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && chosen(pid, session))
            any |= kill(pid, SIGKILL) == 0;
    }
    closedir(proc);
    return any;
}

static bool is_member(pid_t pid, pid_t session)
{
    return getsid(pid) == session;
}

void keel_leftovers_kill_session(pid_t leader)
{
    kill(-leader, SIGKILL);
    kill_each(is_member, leader);
}

/* A child in the agent's own session is from the shell that became the agent, as in `> >(tee log)`. */
static bool is_child_outside(pid_t pid, pid_t session)
{
    siginfo_t info;
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && !is_member(pid, session);
}

void keel_leftovers_sweep(int64_t patience_ns)
{
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    for (int64_t deadline = keel_now() + patience_ns; keel_now() < deadline;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0 || (reaped == 0 && !kill_each(is_child_outside, getsid(0))))
            return;
        if (reaped == 0)
            sigtimedwait(&children, NULL, &(struct timespec){.tv_nsec = 100 * KEEL_MS});
    }
}
