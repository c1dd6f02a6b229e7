#include "agent/leftovers.h"

#include <dirent.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/proc.h"
#include "base/util.h"

/* Returns whether `visit` did so for any process. */
static bool each_process(bool (*visit)(pid_t pid, void *context), void *context)
{
    bool any = false;
    DIR *proc = opendir("/proc");
    if (!proc)
        return false;
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        any |= pid > 0 && visit(pid, context);
    }
    closedir(proc);
    return any;
}

static bool has_child(idtype_t which, pid_t pid)
{
    siginfo_t info;
    return waitid(which, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

static bool note_child(pid_t pid, void *context)
{
    struct keel_inherited *inherited = context;
    if (inherited->count == KEEL_COUNT_OF(inherited->pids) || !has_child(P_PID, pid))
        return false;
    inherited->pids[inherited->count++] = pid;
    return true;
}

struct keel_inherited keel_leftovers_inherited(void)
{
    struct keel_inherited inherited = {0};
    if (has_child(P_ALL, 0))
        each_process(note_child, &inherited);
    return inherited;
}

static bool kill_if_marked(pid_t pid, void *variable)
{
    return getsid(pid) == getsid(0) && keel_proc_has_variable(pid, variable) && kill(pid, SIGKILL) == 0;
}

void keel_leftovers_kill_rank(pid_t leader, const char *variable)
{
    kill(-leader, SIGKILL);
    each_process(kill_if_marked, (void *)variable);
}

static bool kill_if_ours(pid_t pid, void *context)
{
    const struct keel_inherited *inherited = context;
    for (int i = 0; i < inherited->count; i++)
        if (inherited->pids[i] == pid)
            return false;
    return has_child(P_PID, pid) && kill(pid, SIGKILL) == 0;
}

void keel_leftovers_sweep(const struct keel_inherited *inherited, int64_t patience_ns)
{
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    for (int64_t deadline = keel_now() + patience_ns; keel_now() < deadline;) {
        pid_t reaped = waitpid(-1, NULL, WNOHANG);
        if (reaped < 0 || (reaped == 0 && !each_process(kill_if_ours, (void *)inherited)))
            return;
        if (reaped == 0)
            sigtimedwait(&children, NULL, &(struct timespec){.tv_nsec = 100 * KEEL_MS});
    }
}
