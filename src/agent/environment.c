/* The variables that ranks see: torchrun's, and Keel's own. */
#include "agent/internal.h"

#include <errno.h>
#include <glob.h>
#include <libgen.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/hosting.h"
#include "base/error.h"
#include "base/memfd.h"
#include "base/text.h"

#define USUAL_MASTER_PORT 29500

/* A port that nothing uses now, so that two jobs on one machine do not meet. The socket never listens. */
static int free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_ANY)};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bool found = fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0 &&
                 getsockname(fd, (struct sockaddr *)&address, &size) == 0;
    keel_close(&fd);
    return found ? ntohs(address.sin_port) : USUAL_MASTER_PORT;
}

/* The number of threads changes the bits of a sum, so it must not depend on which node a rank is on. */
static bool any_node_is_shared(const struct keel_roster *roster)
{
    return keel_roster_first_ranks(roster)[roster->places] > roster->places;
}

/* python/keel/_site: of the checkout that built this program, or of the package that came with it. */
static bool find_site(char site[PATH_MAX])
{
    static const char *const places[] = {"../python/keel", "../../python/keel", ".",
                                         "lib*/python3*/*-packages/keel"};
    char program[PATH_MAX], pattern[2 * PATH_MAX + 64] = "";
    ssize_t size = readlink("/proc/self/exe", program, sizeof program - 1);
    program[size > 0 ? size : 0] = '\0';
    for (const char *letter = dirname(dirname(program)); *letter; letter++)
        keel_append(pattern, sizeof pattern, "%s%c", strchr("*?[\\", *letter) ? "\\" : "", *letter);
    size_t top = strlen(pattern);
    bool found = false;
    for (size_t i = 0; i < KEEL_COUNT_OF(places) && !found; i++) {
        glob_t files;
        snprintf(pattern + top, sizeof pattern - top, "/%s/_site/sitecustomize.py", places[i]);
        found = glob(pattern, 0, NULL, &files) == 0 && realpath(dirname(files.gl_pathv[0]), site);
        globfree(&files);
    }
    return found && !strchr(site, ':');
}

/* That reaches every Python below a rank's command, whatever starts it. */
static int put_site_first(struct keel_error *err)
{
    const char *set = getenv("PYTHONPATH"), *before = set ? set : "";
    char site[PATH_MAX], *path;
    if (!find_site(site) || strstr(before, site) == before)
        return KEEL_OK;
    if (asprintf(&path, "%s%s%s", site, *before ? ":" : "", before) < 0)
        return keel_fail_nomem(err);
    int failed = setenv("PYTHONPATH", path, 1);
    free(path);
    return failed ? keel_fail_nomem(err) : KEEL_OK;
}

int keel_environment_set_up(struct keel_agent *agent, struct keel_error *err)
{
    const struct keel_config *config = agent->config;
    const struct keel_roster *roster = keel_agent_scene(agent).roster;
    char size[24], local_size[24], nodes[24], port[24], restarts[24];
    snprintf(size, sizeof size, "%d", keel_roster_first_ranks(roster)[roster->places]);
    snprintf(local_size, sizeof local_size, "%d", (int)config->nproc);
    snprintf(nodes, sizeof nodes, "%d", roster->places);
    snprintf(port, sizeof port, "%d",
             config->master_port == KEEL_AUTO ? free_port() : (int)config->master_port);
    snprintf(restarts, sizeof restarts, "%lld",
             (long long)keel_policy_restart_limit(keel_agent_policy(agent)));
    const struct {
        const char *name, *value;
        bool unless_set;
    } variables[] = {
        {"KEEL_JOB_ID", agent->job_id, false},
        {"WORLD_SIZE", size, false},
        {"LOCAL_WORLD_SIZE", local_size, false},
        {"ROLE_WORLD_SIZE", size, false},
        {"GROUP_WORLD_SIZE", nodes, false},
        {"ROLE_NAME", config->role, false},
        {"MASTER_ADDR", config->master_addr, false},
        {"MASTER_PORT", port, false},
        {"TORCHELASTIC_RUN_ID", *config->rdzv_id ? config->rdzv_id : agent->job_id, false},
        {"TORCHELASTIC_MAX_RESTARTS", restarts, false},
        {"TORCHELASTIC_USE_AGENT_STORE", "False", false},
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", true},
        /* What a killed rank had buffered would be lost, and it is what explains the fault. */
        {"PYTHONUNBUFFERED", "1", true},
        {"OMP_NUM_THREADS", any_node_is_shared(roster) ? "1" : NULL, true},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(variables); i++)
        if (variables[i].value && setenv(variables[i].name, variables[i].value, !variables[i].unless_set) < 0)
            return keel_fail(err, KEEL_ESYS, "cannot set %s: %s", variables[i].name, strerror(errno));
    /* A job started from inside another must not take the outer one's place for its own. */
    static const char *const per_process[] = {
        "RANK", "LOCAL_RANK", "ROLE_RANK", "GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", KEEL_AGENT_VARIABLE};
    for (size_t i = 0; i < KEEL_COUNT_OF(per_process); i++)
        unsetenv(per_process[i]);
    int rc = config->watch_torch ? put_site_first(err) : KEEL_OK;
    return rc == KEEL_OK ? keel_config_export(config, err) : rc;
}

/* Rank 0 listens there, so the address moves with it. */
static const char *master_address(const struct keel_agent *agent)
{
    struct keel_scene scene = keel_agent_scene(agent);
    const struct keel_seat *holder = keel_scene_holder(scene, 0);
    return holder && holder->node != 0 ? holder->contact.address : agent->config->master_addr;
}

size_t keel_environment_of(const struct keel_agent *agent, const struct keel_process *process,
                           char text[KEEL_VARIABLES_SIZE])
{
    int rank = process->rank, world_rank = agent->board->first_rank + rank;
    snprintf(text, KEEL_VARIABLES_SIZE,
             KEEL_AGENT_VARIABLE "=%s:%d:%d\nRANK=%d\nLOCAL_RANK=%d\nROLE_RANK=%d\nGROUP_RANK=%d\n"
                                 "LOCAL_WORLD_SIZE=%d\nMASTER_ADDR=%.1000s\nTORCHELASTIC_RESTART_COUNT=%d\n",
             agent->socket_name, rank, process->id, world_rank, rank, world_rank, agent->board->node,
             agent->size, master_address(agent), (int)agent->course.epoch - 1);
    keel_hosting_add_variables(agent, rank, text, KEEL_VARIABLES_SIZE);
    size_t size = strlen(text);
    for (char *end = text; (end = strchr(end, '\n'));)
        *end++ = '\0';
    return size;
}
