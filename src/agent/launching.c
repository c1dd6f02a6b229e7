/* Launching a rank cold, and launching the warm spare, which forks all others. */
#include "agent/internal.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/memfd.h"

/* The working directory, which -c puts first on the path, may hold something else named keel. */
static char boot[] = "import sys\n"
                     "if not sys.path[0]: del sys.path[0]\n"
                     "try: from keel._spare import main\n"
                     "except ImportError: sys.exit()\n"
                     "main()";

void keel_fail_to_start(struct keel_agent *agent, const struct keel_error *err)
{
    bool never_ran = agent->course.epoch == 1;
    keel_agent_give_up(agent, "%s", err->text);
    keel_agent_end(agent, err->code == KEEL_EINVAL && never_ran ? KEEL_EXIT_USAGE : KEEL_EXIT_FAILED,
                   SIGKILL);
}

void keel_process_launch(struct keel_agent *agent, struct keel_process *process)
{
    struct keel_error err;
    char variables[KEEL_VARIABLES_SIZE];
    struct keel_launch launch = {agent->command.program, agent->command.argv, variables,
                                 keel_environment_of(agent, process, variables), 0};
    pid_t pid;
    if (keel_spawn(agent, launch, &process->pipes, &pid, &err) == KEEL_OK)
        keel_process_born(agent, process, pid);
    else
        keel_fail_to_start(agent, &err);
}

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
    snprintf(number, sizeof number, "%d", their_socket);
    int rc = keel_spawn_pipes(agent, -1, 0, NULL, &spare->pipes, err);
    if (rc != KEEL_OK)
        return rc;
    char **argv = spare_argv(agent, number);
    rc = argv ? keel_spawn(agent,
                           (struct keel_launch){
                               .program = agent->command.program, .argv = argv, .extra_fd = their_socket},
                           &spare->pipes, &spare->pid, err)
              : keel_fail_nomem(err);
    free(argv);
    keel_pipes_close_output(&spare->pipes);
    if (rc != KEEL_OK)
        return rc;
    keel_log(KEEL_INFO, "the warm spare is process %d", (int)spare->pid);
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
        for (struct keel_process *process; (process = keel_next_unborn(agent));)
            keel_process_launch(agent, process);
}

void keel_spare_listen(struct keel_agent *agent)
{
    if (!keel_spare_hear(agent))
        on_spare_ended(agent);
}
