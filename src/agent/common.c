/* What any part of the agent may ask of it as a whole. */
#include "agent/internal.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"

/* In a larger job only the controller prints what concerns other nodes: srun would show every copy. */
#define MOST_NODES_THAT_PRINT 8

struct keel_scene keel_agent_scene(const struct keel_agent *agent)
{
    return agent->cluster ? keel_cluster_scene(agent->cluster) : (struct keel_scene){0};
}

const struct keel_course *keel_agent_course(const struct keel_agent *agent)
{
    return &keel_agent_scene(agent).view->course;
}

struct keel_policy keel_agent_policy(const struct keel_agent *agent)
{
    const struct keel_config *config = agent->config;
    return (struct keel_policy){.recover = config->on_fault == KEEL_ON_FAULT_RECOVER,
                                .max_restarts = config->max_restarts,
                                .stuck_after_ns = config->stuck_after_ns,
                                .managed = *config->manager_task,
                                .choice_ns = config->manager_timeout_ns,
                                .fewest_places =
                                    agent->adoption ? 0 : (int)KEEL_GREATER(config->min_nodes, 1),
                                .elastic = config->min_nodes != KEEL_AUTO};
}

bool keel_agent_is_custodial(const struct keel_agent *agent)
{
    return keel_agent_scene(agent).view && keel_agent_course(agent)->custody.kept;
}

enum keel_save_reason keel_agent_reason_to_save(const struct keel_agent *agent, enum keel_save_reason why)
{
    return agent->config->on_fault == KEEL_ON_FAULT_EXIT ? KEEL_SAVE_NONE : why;
}

bool keel_signal_dumps(const struct keel_agent *agent, int signal)
{
    return signal == SIGTERM || (signal && signal == keel_signal_of(agent->config->checkpoints.signal));
}

void keel_agent_say(struct keel_agent *agent, enum keel_log_level level, const char *format, ...)
{
    char text[1400], line[sizeof text + 8];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    snprintf(line, sizeof line, "keel: %s\n", text);
    keel_log(level, "%s", text);
    if (agent->output)
        keel_output_say(agent->output, line);
    else
        fputs(line, stderr);
}

void keel_news_say(struct keel_agent *agent, const struct keel_item *news, enum keel_log_level level,
                   const char *format, ...)
{
    char text[1400];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    if (!news || news->origin == agent->member || agent->config->nnodes <= MOST_NODES_THAT_PRINT ||
        keel_cluster_leads(agent->cluster))
        keel_agent_say(agent, level, "%s", text);
    else
        keel_log(level, "%s", text);
}

void keel_agent_give_up(struct keel_agent *agent, const char *format, ...)
{
    if (*agent->verdict)
        return;
    va_list args;
    va_start(args, format);
    vsnprintf(agent->verdict, sizeof agent->verdict, format, args);
    va_end(args);
}

const char *keel_describe_status(char text[64], int status)
{
    if (!WIFSIGNALED(status))
        snprintf(text, 64, "exited with status %d", WEXITSTATUS(status));
    else if (WTERMSIG(status) == KEEL_UNKNOWN_SIGNAL)
        snprintf(text, 64, "has died");
    else if (sigabbrev_np(WTERMSIG(status)))
        snprintf(text, 64, "was killed by SIG%s", sigabbrev_np(WTERMSIG(status)));
    else
        snprintf(text, 64, "was killed by signal %d", WTERMSIG(status));
    return text;
}

/* Agents of one job may share a host. */
int keel_agent_open_job_dir(struct keel_agent *agent, struct keel_error *err)
{
    const struct keel_config *config = agent->config;
    char node[32] = "";
    if (config->nnodes > 1)
        snprintf(node, sizeof node, "/node-%d", (int)config->node_rank);
    free(agent->job_dir_path);
    keel_close(&agent->job_dir);
    if (asprintf(&agent->job_dir_path, "%s/%s/%s%s", config->log.dir, agent->job_id, agent->host, node) < 0) {
        agent->job_dir_path = NULL;
        return keel_fail_nomem(err);
    }
    int rc = keel_log_dir_open(agent->job_dir_path, &agent->job_dir, err);
    if (rc != KEEL_OK)
        return rc;
    keel_file_numbers_read(&agent->file_numbers, agent->job_dir_path);
    return keel_events_keep_in(agent->events, agent->job_dir_path, err);
}

void keel_timer_set(struct event *timer, int64_t from_now_ns)
{
    int64_t us = KEEL_GREATER(from_now_ns, 0) / KEEL_US + 1;
    if (from_now_ns == KEEL_NEVER)
        evtimer_del(timer);
    else
        event_add(timer, &(struct timeval){us / 1000000, us % 1000000});
}

uint64_t keel_random_id(void)
{
    uint64_t id;
    if (getrandom(&id, sizeof id, GRND_NONBLOCK) != sizeof id)
        id = (uint64_t)keel_now() << 22 ^ (uint64_t)getpid();
    return id | (uint64_t)1 << 63;
}
