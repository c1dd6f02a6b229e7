/* The variables that ranks see: torchrun's, and Keel's own. */
#include "agent/internal.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"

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

int keel_environment_set_up(struct keel_agent *agent, struct keel_error *err)
{
    const struct keel_config *config = agent->config;
    char size[24], port[24], restarts[24];
    snprintf(size, sizeof size, "%d", agent->size);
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
        {"LOCAL_WORLD_SIZE", size, false},
        {"ROLE_WORLD_SIZE", size, false},
        {"GROUP_WORLD_SIZE", "1", false},
        {"GROUP_RANK", "0", false},
        {"ROLE_NAME", config->role, false},
        {"MASTER_ADDR", config->master_addr, false},
        {"MASTER_PORT", port, false},
        {"TORCHELASTIC_RUN_ID", *config->rdzv_id ? config->rdzv_id : agent->job_id, false},
        {"TORCHELASTIC_MAX_RESTARTS", restarts, false},
        {"TORCHELASTIC_USE_AGENT_STORE", "False", false},
        {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", true},
        /* What a killed rank had buffered would be lost, and it is what explains the fault. */
        {"PYTHONUNBUFFERED", "1", true},
        {"OMP_NUM_THREADS", agent->size > 1 ? "1" : NULL, true},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(variables); i++)
        if (variables[i].value && setenv(variables[i].name, variables[i].value, !variables[i].unless_set) < 0)
            return keel_fail(err, KEEL_ESYS, "cannot set %s: %s", variables[i].name, strerror(errno));
    /* A job started from inside another must not take the outer one's place for its own. */
    static const char *const per_process[] = {"RANK", "LOCAL_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT",
                                              KEEL_AGENT_VARIABLE};
    for (size_t i = 0; i < KEEL_COUNT_OF(per_process); i++)
        unsetenv(per_process[i]);
    return keel_config_export(config, err);
}

size_t keel_environment_of(const struct keel_agent *agent, const struct keel_process *process, char text[512])
{
    int rank = process->rank;
    int size = snprintf(text, 512,
                        KEEL_AGENT_VARIABLE "=%s:%d:%d\nRANK=%d\nLOCAL_RANK=%d\nROLE_RANK=%d\n"
                                            "TORCHELASTIC_RESTART_COUNT=%d\n",
                        agent->socket_name, rank, process->id, rank, rank, rank, agent->restarts);
    for (char *end = text; (end = strchr(end, '\n'));)
        *end++ = '\0';
    return (size_t)size;
}
