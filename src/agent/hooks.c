/* The site's own commands: --health-check and --on-fault-exec. The agent never waits for one in a call. */
#include "agent/internal.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "control/bytes.h"

/* The kernel refuses a variable of more than 128 KiB. */
#define LONGEST_VALUE (64 * KEEL_KIB)

struct keel_hook {
    struct keel_hook *next;
    struct keel_helper process;
    struct event *timer;
    bool is_check, timed_out;
};

static void on_timeout(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_hook *hook = context;
    hook->timed_out = true;
    kill(-hook->process.pid, SIGKILL);
}

static int start(struct keel_agent *agent, char *command, struct keel_bytes variables, bool is_check,
                 struct keel_error *err)
{
    struct keel_hook *hook = calloc(1, sizeof *hook);
    if (!hook || !(hook->timer = evtimer_new(agent->base, on_timeout, hook))) {
        free(hook);
        return keel_fail_nomem(err);
    }
    char *argv[] = {"sh", "-c", command, NULL};
    int rc = keel_helper_start(
        agent, (struct keel_launch){"/bin/sh", argv, variables.data, variables.size, 0}, &hook->process, err);
    if (rc != KEEL_OK) {
        event_free(hook->timer);
        free(hook);
        return rc;
    }
    keel_timer_set(hook->timer, agent->config->hook_timeout_ns);
    hook->is_check = is_check;
    hook->next = agent->hooks;
    agent->hooks = hook;
    return KEEL_OK;
}

/* Before it has joined, the agent brings the result with its application. */
static void fail_check(struct keel_agent *agent, const char *how)
{
    agent->health = KEEL_UNHEALTHY;
    if (agent->cluster && !agent->rejoining)
        keel_report(agent, (struct keel_item){.kind = KEEL_ITEM_UNFIT}, how, strlen(how));
    else
        keel_agent_say(agent, KEEL_ERROR, "this node's --health-check %s", how);
}

void keel_hooks_check_health(struct keel_agent *agent)
{
    struct keel_error err;
    if (!*agent->config->health_check || agent->health != KEEL_HEALTHY)
        return;
    agent->health = KEEL_CHECKING;
    if (start(agent, agent->config->health_check, (struct keel_bytes){0}, true, &err) != KEEL_OK)
        fail_check(agent, "could not be started");
}

/* A list becomes its items between commas. */
static void add_variable(struct keel_bytes *variables, const char *name, const json_t *value)
{
    size_t start = variables->size, count = json_is_array(value) ? json_array_size(value) : 1;
    keel_bytes_append(variables, name, strlen(name));
    for (size_t i = 0; i < count && variables->size - start < LONGEST_VALUE; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        char number[24];
        snprintf(number, sizeof number, "%lld", (long long)json_integer_value(item));
        const char *text = json_is_string(item) ? json_string_value(item) : number;
        keel_bytes_append(variables, ",", i > 0);
        keel_bytes_append(variables, text, strlen(text));
    }
    keel_bytes_append(variables, "", 1);
}

void keel_hooks_on_fault(struct keel_agent *agent, const json_t *fault)
{
    struct keel_bytes variables = {0};
    struct keel_error err;
    if (!*agent->config->on_fault_exec)
        return;
    add_variable(&variables, "KEEL_FAULT_KIND=", json_object_get(fault, "kind"));
    add_variable(&variables, "KEEL_FAULT_RANKS=", json_object_get(fault, "ranks"));
    add_variable(&variables, "KEEL_FAULT_HOSTS=", json_object_get(fault, "hosts"));
    add_variable(&variables, "KEEL_FAULT_MESSAGE=", json_object_get(fault, "message"));
    if (start(agent, agent->config->on_fault_exec, variables, false, &err) != KEEL_OK)
        keel_agent_say(agent, KEEL_WARNING, "cannot run --on-fault-exec: %s", err.text);
    keel_bytes_free(&variables);
}

static void drop(struct keel_hook **link)
{
    struct keel_hook *hook = *link;
    *link = hook->next;
    keel_helper_drop(&hook->process);
    event_free(hook->timer);
    free(hook);
}

void keel_hooks_on_end(struct keel_agent *agent, pid_t pid, int status)
{
    struct keel_hook **link = &agent->hooks;
    char how[100], timeout[32];
    while (*link && (*link)->process.pid != pid)
        link = &(*link)->next;
    if (!*link)
        return;
    bool is_check = (*link)->is_check;
    keel_describe_status(how, status);
    if ((*link)->timed_out)
        snprintf(how, sizeof how, "did not end within the --hook-timeout of %s",
                 keel_format_duration(timeout, agent->config->hook_timeout_ns));
    drop(link);
    if (is_check && status == 0)
        agent->health = KEEL_HEALTHY;
    else if (is_check)
        fail_check(agent, how);
    else if (status != 0)
        keel_agent_say(agent, KEEL_WARNING, "--on-fault-exec %s", how);
}

bool keel_hooks_drain_a_host(const struct keel_agent *agent)
{
    const struct keel_hook *hook = agent->hooks;
    while (hook && hook->is_check)
        hook = hook->next;
    return hook != NULL;
}

void keel_hooks_stop(struct keel_agent *agent)
{
    while (agent->hooks)
        drop(&agent->hooks);
}
