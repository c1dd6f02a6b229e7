/* `keel adopt SOCKET LAUNCHER FLAGS...`: the agent that a rank starts under another launcher.
 * Standard input is the listening socket. Standard output is for why it cannot start. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent/agent.h"
#include "cli/cli.h"

/* The launcher waits for the rank's pipes to close, and has bound the rank to processors that it keeps busy.
 */
static void shed_inheritance(pid_t launcher)
{
    cpu_set_t processors;
    if (syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0) < 0)
        for (long fd = sysconf(_SC_OPEN_MAX); fd > STDERR_FILENO; fd--)
            close((int)fd);
    if (sched_getaffinity(launcher, sizeof processors, &processors) == 0)
        sched_setaffinity(0, sizeof processors, &processors);
}

/* PET_* were meant for torchrun. And where `srun keel run` has an agent for each task, this is one for each
 * node. */
static void translate_variables(void)
{
    char name[256];
    for (char **entry = environ; *entry;) {
        const char *before = *entry;
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        if (strncmp(name, "PET_", 4) == 0)
            unsetenv(name);
        entry += *entry == before;
    }
    const char *nodes = getenv("SLURM_STEP_NUM_NODES");
    if (nodes)
        setenv("SLURM_STEP_NUM_TASKS", nodes, 1);
}

int keel_cli_adopt(int argc, char **argv)
{
    struct keel_config config;
    struct keel_error err;
    int rest, status = 0;
    if (argc < 2)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "`keel adopt` is for libkeel to start; see `keel run`");
    shed_inheritance((pid_t)strtol(argv[1], NULL, 10));
    translate_variables();
    if (keel_config_load(&config, argc - 2, argv + 2, &rest, &err) != KEEL_OK) {
        fputs(err.text, stdout);
        return KEEL_CLI_BAD_USAGE;
    }
    /* As the rank's child it would be found by a program that waits for all of its own. */
    pid_t pid = fork();
    if (pid < 0) {
        printf("cannot start this node's agent: %s", strerror(errno));
        status = KEEL_CLI_FAILED;
    } else if (pid == 0) {
        if (dup2(STDERR_FILENO, STDOUT_FILENO) < 0)
            close(STDOUT_FILENO);
        status = keel_agent_adopt(&config, argv[0], STDIN_FILENO);
    }
    keel_config_free(&config);
    return status;
}
