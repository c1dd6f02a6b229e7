/* The layout of a job that `srun keel run` started: each task of the step is a node. */
#include <fcntl.h>
#include <inttypes.h>
#include <netdb.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings_table.h"
#include "base/text.h"

#define LAST_NORMAL_STEP INT64_C(0xfffffff0) /* the ids above mark batch scripts and salloc's shell */

/* Pairs of ports, below the ephemeral range and Kubernetes' node ports. The count is prime. */
enum { FIRST_PORT = 20000, PORT_PAIRS = 2999, PAIRS_BETWEEN_JOBS = 37, HOST_SIZE = 256 };

struct step {
    int64_t job, id, nodes, tasks, task;
};

static bool read_number(const char *variable, int64_t *number)
{
    const char *text = getenv(variable);
    return text && keel_quantity_parse(text, keel_no_units, number);
}

static bool find_step(struct step *step)
{
    return read_number("SLURM_JOB_ID", &step->job) && read_number("SLURM_STEP_ID", &step->id) &&
           step->id <= LAST_NORMAL_STEP && read_number("SLURM_STEP_NUM_NODES", &step->nodes) &&
           read_number("SLURM_STEP_NUM_TASKS", &step->tasks) && read_number("SLURM_PROCID", &step->task);
}

/* "a01" from "a[01-03,7],b". A name may have several brackets. */
static bool first_host(const char *list, char host[HOST_SIZE])
{
    host[0] = '\0';
    for (;;) {
        int length = (int)strcspn(list, "[,");
        keel_append(host, HOST_SIZE, "%.*s", length, list);
        list += length;
        if (*list++ != '[')
            return host[0] != '\0';
        length = (int)strspn(list, "0123456789");
        keel_append(host, HOST_SIZE, "%.*s", length, list);
        list = strchr(list, ']');
        if (length == 0 || !list)
            return false;
        list++;
    }
}

static bool resolves(const char *host)
{
    struct addrinfo *found;
    if (getaddrinfo(host, NULL, NULL, &found) != 0)
        return false;
    freeaddrinfo(found);
    return true;
}

static pid_t start_scontrol(char *node, int output)
{
    char *argv[] = {"scontrol", "--oneliner", "show", "node", node, NULL};
    posix_spawn_file_actions_t actions;
    pid_t pid;
    if (posix_spawn_file_actions_init(&actions) != 0)
        return -1;
    if (posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO) != 0 ||
        posix_spawnp(&pid, argv[0], &actions, NULL, argv, environ) != 0)
        pid = -1;
    posix_spawn_file_actions_destroy(&actions);
    return pid;
}

/* Replace a NodeName with its NodeAddr. No variable tells that, and scontrol has its own time limit. */
static bool ask_scontrol(char host[HOST_SIZE])
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return false;
    pid_t pid = start_scontrol(host, ends[1]);
    close(ends[1]);
    FILE *answer = fdopen(ends[0], "r");
    char word[HOST_SIZE];
    bool found = false;
    while (answer && fscanf(answer, "%255s", word) == 1)
        found = found || sscanf(word, "NodeAddr=%255s", host) == 1;
    if (answer)
        fclose(answer);
    else
        close(ends[0]);
    if (pid > 0)
        waitpid(pid, NULL, 0);
    return found;
}

/* Slurm's controller is asked only if need be: every node of a large job would call it at once. */
static int supply_address(struct keel_config *config, struct keel_error *err)
{
    const char *variable = "SLURM_STEP_NODELIST", *list = getenv(variable);
    char host[HOST_SIZE];
    if (!list || !first_host(list, host))
        return keel_fail(err, KEEL_EINVAL, "cannot find the first host in %s \"%s\"; give --master-addr",
                         variable, list ? list : "");
    bool asked = !resolves(host) && ask_scontrol(host);
    return keel_config_set(config, keel_setting_named("master-addr"), host, asked ? "scontrol" : variable,
                           err);
}

static int supply(struct keel_config *config, const char *name, const char *text, const char *source,
                  struct keel_error *err)
{
    if (keel_config_given(config, name))
        return KEEL_OK;
    return keel_config_set(config, keel_setting_named(name), text, source, err);
}

int keel_port_of_job(uint64_t number)
{
    return FIRST_PORT + 2 * (int)(number % PORT_PAIRS);
}

static int supply_all(struct keel_config *config, const struct step *step, struct keel_error *err)
{
    char port[16], name[48];
    snprintf(port, sizeof port, "%d",
             keel_port_of_job((uint64_t)(step->job % PORT_PAIRS * PAIRS_BETWEEN_JOBS + step->id)));
    snprintf(name, sizeof name, "%" PRId64 ".%" PRId64, step->job, step->id);
    int rc = supply(config, "nnodes", getenv("SLURM_STEP_NUM_TASKS"), "SLURM_STEP_NUM_TASKS", err);
    if (rc == KEEL_OK)
        rc = supply(config, "node-rank", getenv("SLURM_PROCID"), "SLURM_PROCID", err);
    if (rc == KEEL_OK)
        rc = supply(config, "master-port", port, "SLURM_JOB_ID,SLURM_STEP_ID", err);
    if (rc == KEEL_OK)
        rc = supply(config, "rdzv-id", name, "SLURM_JOB_ID,SLURM_STEP_ID", err);
    return rc == KEEL_OK && !keel_config_given(config, "master-addr") ? supply_address(config, err) : rc;
}

int keel_config_read_slurm(struct keel_config *config, struct keel_error *err)
{
    struct step step;
    bool counted = keel_config_given(config, "nnodes");
    if (config->standalone || !find_step(&step) || step.tasks < 2 ||
        (counted && config->nnodes != step.tasks))
        return KEEL_OK;
    if (step.tasks != step.nodes && !counted)
        return keel_fail(err, KEEL_EINVAL,
                         "this Slurm step has %" PRId64 " tasks on %" PRId64 " node(s), and each would start "
                         "ranks of its own: give srun --ntasks-per-node=1, or give Keel --nnodes %" PRId64
                         " to make each task a node",
                         step.tasks, step.nodes, step.tasks);
    return supply_all(config, &step, err);
}
