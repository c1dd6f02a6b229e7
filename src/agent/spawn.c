/* Starting a process that cannot outlive the agent. */
#include "agent/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"
#include "base/proc.h"
#include "control/bytes.h"

static int make_pipe(int ends[2], struct keel_error *err)
{
    if (pipe2(ends, O_CLOEXEC) == 0)
        return KEEL_OK;
    return keel_fail(err, KEEL_ESYS, "cannot make a pipe: %s%s", strerror(errno),
                     errno == EMFILE ? "; raise `ulimit -n`" : "");
}

static struct keel_stream describe_stream(const struct keel_agent *agent, int rank, int id, int console)
{
    const struct keel_config *config = agent->config;
    struct keel_stream stream = {.console = console, .rank = rank, .process = id};
    if (rank < 0)
        return stream;
    int mask = console == STDOUT_FILENO ? KEEL_STDOUT : KEEL_STDERR;
    if (keel_streams_of(config->tee, rank) & mask)
        snprintf(stream.prefix, sizeof stream.prefix, "[%.60s%d]:", config->role, rank);
    else if (keel_streams_of(config->redirects, rank) & mask)
        stream.console = -1;
    if (!keel_filter_admits(config->local_ranks_filter, rank))
        stream.console = -1;
    return stream;
}

static int follow(struct keel_agent *agent, struct keel_stream stream, const char *log_name, int *child_fd,
                  struct keel_error *err)
{
    int ends[2], rc = make_pipe(ends, err);
    if (rc != KEEL_OK)
        return rc;
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    stream.pipe = ends[0];
    *child_fd = ends[1];
    if (log_name && asprintf(&stream.path, "%s/%s", agent->job_dir_path, log_name) < 0) {
        stream.path = NULL;
        keel_log(KEEL_WARNING, "cannot keep output in %s: %s", log_name, strerror(errno));
    }
    return keel_output_add(agent->output, stream, err);
}

void keel_pipes_close_output(struct keel_pipes *pipes)
{
    keel_close(&pipes->output[0]);
    keel_close(&pipes->output[1]);
}

void keel_pipes_close(struct keel_pipes *pipes)
{
    keel_pipes_close_output(pipes);
    keel_close(&pipes->lifeline[0]);
    keel_close(&pipes->lifeline[1]);
}

int keel_spawn_pipes(struct keel_agent *agent, int rank, int id, const char *log_name,
                     struct keel_pipes *pipes, struct keel_error *err)
{
    *pipes = KEEL_NO_PIPES;
    int rc = make_pipe(pipes->lifeline, err);
    for (int i = 0; rc == KEEL_OK && i < 2; i++)
        rc = follow(agent, describe_stream(agent, rank, id, STDOUT_FILENO + i), log_name, &pipes->output[i],
                    err);
    if (rc != KEEL_OK)
        keel_pipes_close(pipes);
    return rc;
}

static bool is_among(const char *variable, const char *variables, size_t size)
{
    for (const char *next = variables; next < variables + size; next += strlen(next) + 1)
        if (strncmp(variable, next, strcspn(next, "=") + 1) == 0)
            return true;
    return false;
}

/* Of two with one name, the later holds. */
static char **join_environment(const char *variables, size_t size)
{
    size_t inherited = 0, count = 0;
    const char *end = variables + size;
    while (environ[inherited])
        inherited++;
    char **all = calloc(inherited + size + 1, sizeof *all);
    if (!all)
        return NULL;
    for (size_t i = 0; i < inherited; i++)
        if (!is_among(environ[i], variables, size))
            all[count++] = environ[i];
    for (const char *next = variables, *rest; next < end; next = rest) {
        rest = next + strlen(next) + 1;
        if (!is_among(next, rest, (size_t)(end - rest)))
            all[count++] = (char *)next;
    }
    return all;
}

/* When one end of a pipe closes, the kernel signals the owner of the other. Made to send SIGKILL to the
 * process group, that reaches grandchildren too, which the parent-death signal does not. Only the agent
 * keeps the ends, so it does not matter which descriptors the process closes, or whether it still lives. */
static void tie_to_agent(const int lifeline[2])
{
    for (int end = 0; end < 2; end++) {
        fcntl(lifeline[end], F_SETOWN, -getpid());
        fcntl(lifeline[end], F_SETSIG, SIGKILL);
        fcntl(lifeline[end], F_SETFL, O_ASYNC);
    }
}

/* Not a session of its own: Linux schedules sessions as groups, and a rank's sched_yield would then not
 * reach the rank that it waits for. Without a controlling terminal, it may still read from one. */
static void leave_job_control(void)
{
    int terminal = open("/dev/tty", O_RDONLY | O_NOCTTY | O_CLOEXEC);
    if (terminal >= 0)
        ioctl(terminal, TIOCNOTTY);
    setpgid(0, 0);
}

/* What was sent to the agent's process group since the fork is the agent's to pass on. A Ctrl-Z would stop
 * the child while the agent waits for its exec. */
static void discard_pending_signals(void)
{
    sigset_t all;
    sigfillset(&all);
    while (sigtimedwait(&all, NULL, &(struct timespec){0}) > 0)
        continue;
}

/* Between fork and exec in a process with threads: nothing here may allocate or lock. */
static void become_child(const struct keel_agent *agent, const struct keel_pipes *pipes, int extra_fd)
{
    static const int restored[] = {SIGPIPE, SIGXFSZ, SIGINT, SIGQUIT, SIGTERM};
    sigset_t none;
    leave_job_control();
    discard_pending_signals();
    tie_to_agent(pipes->lifeline);
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* for sandboxes whose pipes send no signals */
    dup2(pipes->output[0], STDOUT_FILENO);
    dup2(pipes->output[1], STDERR_FILENO);
    if (extra_fd > 0)
        fcntl(extra_fd, F_SETFD, 0);
    setrlimit(RLIMIT_NOFILE, &agent->file_limit);
    for (size_t i = 0; i < KEEL_COUNT_OF(restored); i++)
        signal(restored[i], SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

/* The child writes its errno to `report` if it cannot exec; otherwise the pipe just closes. */
static int await_exec(pid_t child, int report, const char *name, struct keel_error *err)
{
    int cause;
    if (TEMP_FAILURE_RETRY(read(report, &cause, sizeof cause)) != sizeof cause)
        return KEEL_OK;
    waitpid(child, NULL, 0);
    return keel_fail(err, keel_is_shortage(cause) ? KEEL_ESYS : KEEL_EINVAL, "cannot run %s: %s", name,
                     cause == ENOENT    ? "it, or the interpreter that it names, does not exist"
                     : cause == ENOEXEC ? "it is no program for this machine, and has no #! line"
                                        : strerror(cause));
}

static int spawn(const struct keel_agent *agent, struct keel_launch launch, const struct keel_pipes *pipes,
                 pid_t *pid_out, struct keel_error *err)
{
    char **environment = join_environment(launch.variables ? launch.variables : "", launch.variables_size);
    int report[2], rc = environment ? make_pipe(report, err) : keel_fail_nomem(err);
    if (rc != KEEL_OK) {
        free(environment);
        return rc;
    }
    pid_t child = fork();
    if (child == 0) {
        become_child(agent, pipes, launch.extra_fd);
        execve(launch.program, launch.argv, environment);
        _exit(write(report[1], &errno, sizeof errno) < 0 ? 126 : 127);
    }
    keel_close(&report[1]);
    if (child < 0)
        rc = keel_fail(err, KEEL_ESYS, "cannot start a process: %s", strerror(errno));
    else if ((rc = await_exec(child, report[0], launch.argv[0], err)) == KEEL_OK)
        *pid_out = child;
    keel_close(&report[0]);
    free(environment);
    return rc;
}

/* The job's own processes get PMIxEnv, and helpers do not. */
int keel_spawn(const struct keel_agent *agent, struct keel_launch launch, const struct keel_pipes *pipes,
               pid_t *pid_out, struct keel_error *err)
{
    struct keel_bytes variables = {0};
    for (const char *item = agent->config->mpi.env; *(item += strspn(item, "; \t"));) {
        size_t length = strcspn(item, ";");
        if (*item != '=' && memchr(item, '=', length))
            memcpy(keel_bytes_insert(&variables, variables.size, length + 1), item, length);
        item += length;
    }
    if (launch.variables_size)
        keel_bytes_append(&variables, launch.variables, launch.variables_size);
    launch.variables = variables.data;
    launch.variables_size = variables.size;
    int rc = spawn(agent, launch, pipes, pid_out, err);
    keel_bytes_free(&variables);
    return rc;
}

int keel_helper_start(struct keel_agent *agent, struct keel_launch launch, struct keel_helper *helper,
                      struct keel_error *err)
{
    int rc = keel_spawn_pipes(agent, -1, 0, NULL, &helper->pipes, err);
    if (rc == KEEL_OK && (rc = spawn(agent, launch, &helper->pipes, &helper->pid, err)) != KEEL_OK)
        keel_pipes_close(&helper->pipes);
    keel_pipes_close_output(&helper->pipes);
    return rc;
}

/* Closing its lifeline kills its process group. */
void keel_helper_drop(struct keel_helper *helper)
{
    if (helper->pid)
        keel_pipes_close(&helper->pipes);
    helper->pid = 0;
}

/* A single look may fall into the moment in which the whole job is suspended or resumed. */
void keel_wake_if_stopped(struct keel_agent *agent, const char *name, pid_t leader, bool *was_stopped)
{
    bool is_stopped = keel_proc_find_stopped(leader), wakes = is_stopped && *was_stopped;
    *was_stopped = is_stopped && !wakes;
    if (!wakes)
        return;
    keel_agent_say(agent, KEEL_WARNING, "%s is stopped (pid %d on %s), and ranks need it; sending it SIGCONT",
                   name, (int)leader, agent->host);
    kill(-leader, SIGCONT);
}
