/* The warm spare: a Python process that has done the slow imports, and forks every rank on request.
 *
 * Its side is python/keel/_spare.py. A request is a process's variables and its pipes; the
 * answer is "PID PROTECTS". A spare that ends before it has answered once is of no use to this command,
 * and the ranks start cold. */
#include "agent/internal.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/memfd.h"
#include "wire/socket.h"

/* The working directory, which -c puts first on the path, may hold something else named keel. */
static char boot[] = "import sys\n"
                     "if not sys.path[0]: del sys.path[0]\n"
                     "try: from keel._spare import main\n"
                     "except ImportError: sys.exit()\n"
                     "main()";

/* PYTHON OPTIONS -c BOOT SOCKET PRELOAD SCRIPT ARGUMENTS */
static char **spare_argv(const struct keel_agent *agent, char *socket_number)
{
    const struct keel_command *command = &agent->command;
    char *inserted[] = {"-c", boot, socket_number, agent->config->preload};
    size_t count = 0, before = (size_t)command->script;
    while (command->argv[count])
        count++;
    char **argv = calloc(count + KEEL_COUNT_OF(inserted) + 1, sizeof *argv);
    if (!argv)
        return NULL;
    char **next = mempcpy(argv, command->argv, before * sizeof *argv);
    next = mempcpy(next, inserted, sizeof inserted);
    memcpy(next, command->argv + before, (count - before) * sizeof *argv);
    return argv;
}

static void on_readable(evutil_socket_t fd, short what, void *agent)
{
    (void)fd, (void)what;
    keel_spare_listen(agent);
}

static int launch(struct keel_agent *agent, int their_socket, struct keel_error *err)
{
    struct keel_spare *spare = &agent->spare;
    char number[16];
    pid_t pid;
    snprintf(number, sizeof number, "%d", their_socket);
    int rc = keel_spawn_pipes(agent, -1, 0, NULL, &spare->pipes, err);
    if (rc != KEEL_OK)
        return rc;
    char **argv = spare_argv(agent, number);
    rc = argv ? keel_spawn(agent,
                           (struct keel_launch){
                               .program = agent->command.program, .argv = argv, .extra_fd = their_socket},
                           &spare->pipes, &pid, err)
              : keel_fail_nomem(err);
    free(argv);
    keel_pipes_close_output(&spare->pipes);
    if (rc != KEEL_OK)
        return rc;
    keel_log(KEEL_INFO, "the warm spare is process %d", (int)pid);
    fcntl(spare->socket, F_SETFL, O_NONBLOCK);
    spare->readable = event_new(agent->base, spare->socket, EV_READ | EV_PERSIST, on_readable, agent);
    return spare->readable && event_add(spare->readable, NULL) == 0 ? KEEL_OK : keel_fail_nomem(err);
}

void keel_spare_start(struct keel_agent *agent)
{
    struct keel_error err;
    int ends[2];
    if (!agent->config->warm_spare || !agent->command.script ||
        socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return;
    agent->spare.socket = ends[0];
    if (launch(agent, ends[1], &err) != KEEL_OK) {
        keel_log(KEEL_WARNING, "no warm spare: %s", err.text);
        keel_spare_stop(agent);
    }
    keel_close(&ends[1]);
}

void keel_spare_stop(struct keel_agent *agent)
{
    struct keel_spare *spare = &agent->spare;
    if (spare->readable)
        event_free(spare->readable);
    keel_close(&spare->socket);
    keel_pipes_close(&spare->pipes);
    *spare = (struct keel_spare){.socket = -1, .pipes = KEEL_NO_PIPES};
}

static struct keel_process *next_unborn(const struct keel_agent *agent)
{
    struct keel_process *process = agent->processes;
    while (process && (process->pid != 0 || process->retired))
        process = process->next;
    return process;
}

/* A spare that cannot be asked is as good as dead, which its socket is then made to say. */
void keel_spare_ask(struct keel_agent *agent)
{
    struct keel_process *process = next_unborn(agent);
    char variables[KEEL_VARIABLES_SIZE];
    if (!process || agent->spare.asked || agent->ending)
        return;
    struct iovec part = {variables, keel_environment_of(agent, process, variables)};
    const struct keel_pipes *pipes = &process->pipes;
    int fds[] = {pipes->output[0], pipes->output[1], pipes->lifeline[0], pipes->lifeline[1]};
    if (keel_socket_send(agent->spare.socket, &part, 1, fds, KEEL_COUNT_OF(fds), NULL) != KEEL_OK)
        shutdown(agent->spare.socket, SHUT_RDWR);
    agent->spare.asked = process->id;
}

static void on_spare_ended(struct keel_agent *agent)
{
    bool proven = agent->spare.proven;
    keel_spare_stop(agent);
    if (agent->ending)
        return;
    keel_log(proven ? KEEL_WARNING : KEEL_INFO, "%s",
             proven ? "the warm spare died; starting another" : "no warm spare for this command");
    if (proven)
        keel_spare_start(agent);
    if (agent->spare.socket >= 0)
        keel_spare_ask(agent);
    else
        for (struct keel_process *process; (process = next_unborn(agent));)
            keel_process_launch(agent, process);
}

void keel_spare_listen(struct keel_agent *agent)
{
    struct keel_spare *spare = &agent->spare;
    char answer[64], *rest;
    size_t size;
    int fd, rc;
    if (spare->socket < 0 || (rc = keel_socket_receive(spare->socket, answer, sizeof answer - 1, &size, &fd,
                                                       NULL)) == KEEL_PENDING)
        return;
    answer[rc == KEEL_OK ? size : 0] = '\0';
    long pid = strtol(answer, &rest, 10);
    if (pid <= 0 || !spare->asked) {
        on_spare_ended(agent);
        return;
    }
    keel_process_born(agent, keel_process_by_id(agent, spare->asked), (pid_t)pid);
    spare->asked = 0;
    spare->proven = true;
    keel_spare_ask(agent);
    if (strtol(rest, NULL, 10))
        keel_report_event(agent, 0, (struct keel_event){.type = KEEL_EV_PROTECTS}, NULL);
}
