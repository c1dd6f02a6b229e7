/* The port on which ranks call, the server behind it, and that server's errands to other nodes. */
#include "agent/hosting_internal.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "agent/exchange.h"
#include "base/error.h"
#include "base/memfd.h"
#include "control/bytes.h"
#include "pmi/folder.h"
#include "wire/socket.h"

#define USUAL_PATIENCE (10 * KEEL_SECOND)
#define TIME_TO_CLEAN_UP (3 * KEEL_SECOND)

struct errand {
    struct keel_agent *agent;
    uint32_t start;
    uint64_t id;
};

static void on_errand_end(void *context, const struct keel_exchange_end *end)
{
    struct errand *errand = context;
    const struct keel_hosting *hosting = errand->agent->hosting;
    bool done = end->status == KEEL_EXCHANGE_DONE;
    if (end->status != KEEL_EXCHANGE_DROPPED && hosting && hosting->door.start == errand->start)
        keel_hosting_tell(errand->agent, (struct keel_pmi_message){.kind = KEEL_PMI_RESULT,
                                                                   .id = errand->id,
                                                                   .number = done,
                                                                   .data = done ? end->data->data : NULL,
                                                                   .size = done ? end->data->size : 0});
    free(errand);
}

/* What is passed on begins at `offset`. */
static struct keel_exchange_call call_for(struct keel_agent *agent, const struct keel_pmi_message *message,
                                          size_t offset)
{
    struct errand *errand = keel_allocate(1, sizeof *errand);
    *errand = (struct errand){agent, agent->hosting->door.start, message->id};
    return (struct keel_exchange_call){.data = (const char *)message->data + offset,
                                       .size = message->size - offset,
                                       .timeout_ns = message->number,
                                       .on_end = on_errand_end,
                                       .context = errand};
}

static void enter_fence(struct keel_agent *agent, const struct keel_pmi_message *message)
{
    const struct keel_pmi_fence *fence = message->data;
    keel_exchange_enter(
        agent,
        (struct keel_exchange_fence){.name = fence->name,
                                     .name_size = sizeof fence->name,
                                     .places = fence->places ? (const int *)(fence + 1) : NULL,
                                     .place_count = fence->places,
                                     .barrier = fence->barrier},
        call_for(agent, message, sizeof *fence + (size_t)fence->places * sizeof(int)));
}

static bool is_current(const struct keel_agent *agent)
{
    const struct keel_door *door = &agent->hosting->door;
    return agent->board && door->start && door->start == agent->course.starts &&
           door->member == agent->member;
}

static void take(void *context, const struct keel_pmi_message *message)
{
    struct keel_agent *agent = context;
    const char *text = message->data;
    if (!is_current(agent))
        return;
    if (message->kind == KEEL_PMI_IN_USE)
        agent->hosting->door.in_use = true;
    else if (message->kind == KEEL_PMI_FENCE)
        enter_fence(agent, message);
    else if (message->kind == KEEL_PMI_ASK)
        keel_exchange_ask(agent, message->place, call_for(agent, message, 0));
    else if (message->kind == KEEL_PMI_ANSWER)
        keel_exchange_answer(agent, message->id, message->data, message->size);
    else if (message->kind == KEEL_PMI_FINDING)
        keel_hosting_on_finding(agent, message);
    else if (message->kind == KEEL_PMI_SAY && message->number == KEEL_DEBUG)
        keel_agent_say(agent, KEEL_INFO, "PMIx on node %d: %s", (int)agent->config->node_rank, text);
    else if (message->kind == KEEL_PMI_SAY)
        keel_agent_say(agent, (enum keel_log_level)message->number, "%s", text);
    else if (message->kind == KEEL_PMI_FAILED)
        keel_hosting_fail(agent, text);
}

static void on_readable(struct bufferevent *channel, void *agent)
{
    keel_pmi_receive(channel, take, agent);
}

static void tell_limits(struct keel_agent *agent)
{
    const struct keel_config *config = agent->config;
    struct keel_pmi_limits *told = &agent->hosting->door.limits;
    struct keel_pmi_limits limits = {
        .suspect_ns = config->suspect_after_ns == KEEL_AUTO ? USUAL_PATIENCE : config->suspect_after_ns,
        .timeout_ns = config->mpi.timeout_ns,
        .debug = config->mpi.debug,
        .every_fence = keel_config_given(config, "pmix-timeout"),
        .on_hold = agent->held || keel_agent_scene(agent).view->vacancies};
    if (limits.timeout_ns == told->timeout_ns && limits.debug == told->debug &&
        limits.every_fence == told->every_fence && limits.on_hold == told->on_hold)
        return;
    *told = limits;
    keel_hosting_tell(agent,
                      (struct keel_pmi_message){.kind = KEEL_PMI_LIMITS, .data = told, .size = sizeof *told});
}

/* It has no lifeline, as it cleans up after a killed agent. */
static int spawn_server(struct keel_agent *agent, int channel, struct keel_error *err)
{
    struct keel_hosting *hosting = agent->hosting;
    char number[16], *argv[] = {"keel", "pmi", number, NULL};
    struct keel_pipes pipes;
    pid_t pid;
    snprintf(number, sizeof number, "%d", channel);
    int rc = keel_spawn_pipes(agent, -1, 0, NULL, &pipes, err);
    if (rc != KEEL_OK)
        return rc;
    keel_close(&pipes.lifeline[0]);
    keel_close(&pipes.lifeline[1]);
    rc = keel_spawn(agent,
                    (struct keel_launch){.program = "/proc/self/exe", .argv = argv, .extra_fd = channel},
                    &pipes, &pid, err);
    keel_pipes_close(&pipes);
    if (rc != KEEL_OK)
        return rc;
    struct keel_hosted_server *server = keel_allocate(1, sizeof *server);
    *server = (struct keel_hosted_server){.next = hosting->servers, .pid = pid, .start = hosting->door.start};
    memcpy(server->folder, hosting->door.folder, sizeof server->folder);
    hosting->servers = server;
    keel_log(KEEL_INFO, "the PMIx server is process %d", (int)pid);
    return KEEL_OK;
}

static int open_channel(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_door *door = &agent->hosting->door;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot make a socket: %s", strerror(errno));
    int rc = keel_socket_send(ends[0], &(struct iovec){"", 1}, 1, &door->listener, 1, err);
    if (rc == KEEL_OK)
        rc = spawn_server(agent, ends[1], err);
    keel_close(&ends[1]);
    if (rc != KEEL_OK) {
        keel_close(&ends[0]);
        return rc;
    }
    evutil_make_socket_nonblocking(ends[0]);
    door->channel = bufferevent_socket_new(agent->base, ends[0], BEV_OPT_CLOSE_ON_FREE);
    bufferevent_setcb(door->channel, on_readable, NULL, NULL, agent);
    bufferevent_enable(door->channel, EV_READ);
    return KEEL_OK;
}

/* Returns whether it runs. */
static bool start_server(struct keel_agent *agent)
{
    struct keel_door *door = &agent->hosting->door;
    struct keel_error err;
    if (!event_pending(door->knocking, EV_READ, NULL))
        return door->channel;
    event_del(door->knocking);
    if (open_channel(agent, &err) != KEEL_OK) {
        keel_hosting_fail(agent, err.text);
        return false;
    }
    json_t *job = keel_hosting_describe_job(agent);
    char *text = json_dumps(job, JSON_COMPACT);
    keel_hosting_tell(agent, (struct keel_pmi_message){
                                 .kind = KEEL_PMI_JOB, .data = text, .size = text ? strlen(text) : 0});
    free(text);
    json_decref(job);
    tell_limits(agent);
    keel_hosting_catch_up(agent);
    return true;
}

static void close_door(struct keel_hosting *hosting)
{
    struct keel_door *door = &hosting->door;
    /* The socket itself is closed only in the next round of the event loop. */
    if (door->channel) {
        shutdown(bufferevent_getfd(door->channel), SHUT_RDWR);
        bufferevent_free(door->channel);
    }
    if (door->knocking)
        event_free(door->knocking);
    keel_close(&door->listener);
    evtimer_del(hosting->grace);
    *door = (struct keel_door){.listener = -1};
}

static void on_knock(evutil_socket_t fd, short what, void *agent)
{
    (void)fd, (void)what;
    if (is_current(agent))
        start_server(agent);
}

/* Another node may ask after ranks of which none has called. */
static bool on_question(void *agent, uint64_t ticket, int place, const void *question, size_t size)
{
    if (!is_current(agent) || !start_server(agent))
        return false;
    keel_hosting_tell(agent, (struct keel_pmi_message){KEEL_PMI_QUESTION, place, ticket, 0, size, question});
    return true;
}

/* Without loopback, a job that needs no server must still run. */
static bool open_port(struct keel_agent *agent)
{
    struct keel_door *door = &agent->hosting->door;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    door->listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (door->listener < 0 || bind(door->listener, (struct sockaddr *)&address, size) < 0 ||
        listen(door->listener, SOMAXCONN) < 0 ||
        getsockname(door->listener, (struct sockaddr *)&address, &size) < 0)
        return false;
    door->port = ntohs(address.sin_port);
    return true;
}

static void renew_spare_if_stale(struct keel_agent *agent)
{
    struct keel_hosting *hosting = agent->hosting;
    if (strcmp(hosting->spare_env, agent->config->mpi.env) == 0)
        return;
    free(hosting->spare_env);
    hosting->spare_env = keel_copy_text(agent->config->mpi.env);
    keel_spare_stop(agent);
    keel_spare_start(agent);
}

int keel_hosting_prepare(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_hosting *hosting = agent->hosting;
    if (!hosting || is_current(agent))
        return KEEL_OK;
    struct keel_door *door = &hosting->door;
    close_door(hosting);
    renew_spare_if_stale(agent);
    int rc = keel_hosting_describe_start(agent, err);
    if (rc != KEEL_OK)
        return rc;
    if (!open_port(agent))
        keel_agent_say(agent, KEEL_WARNING,
                       "MPI programs cannot start, as no port on 127.0.0.1 is to be had: %s",
                       strerror(errno));
    door->start = agent->course.starts;
    door->member = agent->member;
    door->knocking = event_new(agent->base, door->listener, EV_READ | EV_PERSIST, on_knock, agent);
    if (door->port)
        event_add(door->knocking, NULL);
    keel_exchange_serve(agent, on_question, agent);
    return KEEL_OK;
}

int keel_hosting_set_up(struct keel_agent *agent, struct keel_error *err)
{
    if (!agent->config->serve_mpi || agent->hosting)
        return KEEL_OK;
    struct keel_hosting *hosting = calloc(1, sizeof *hosting);
    if (!hosting || !(hosting->grace = evtimer_new(agent->base, keel_hosting_on_grace, agent))) {
        free(hosting);
        return keel_fail_nomem(err);
    }
    hosting->door.listener = -1;
    hosting->spare_env = keel_copy_text(agent->config->mpi.env);
    agent->hosting = hosting;
    keel_hosting_drop_inherited();
    return KEEL_OK;
}

/* The server of an old start goes after its ranks, whose files it removes. */
void keel_hosting_go_on(struct keel_agent *agent)
{
    struct keel_hosting *hosting = agent->hosting;
    if (!hosting || !hosting->door.start)
        return;
    if (!is_current(agent) && hosting->door.knocking)
        event_del(hosting->door.knocking);
    if (!is_current(agent) && !agent->processes)
        close_door(hosting);
    else if (is_current(agent) && hosting->door.channel)
        tell_limits(agent);
}

void keel_hosting_wake_servers(struct keel_agent *agent)
{
    for (struct keel_hosted_server *server = agent->hosting ? agent->hosting->servers : NULL; server;
         server = server->next)
        keel_wake_if_stopped(agent, "the PMIx server", server->pid, &server->was_stopped);
}

static void forget(struct keel_hosted_server **link)
{
    struct keel_hosted_server *server = *link;
    keel_pmi_folder_remove(server->folder);
    *link = server->next;
    free(server);
}

bool keel_hosting_on_end(struct keel_agent *agent, pid_t pid, int status)
{
    char why[100], how[64];
    if (!agent->hosting)
        return false;
    struct keel_hosted_server **link = &agent->hosting->servers;
    while (*link && (*link)->pid != pid)
        link = &(*link)->next;
    if (!*link)
        return false;
    bool is_needed = is_current(agent) && (*link)->start == agent->course.starts;
    forget(link);
    snprintf(why, sizeof why, "the server %s", keel_describe_status(how, status));
    if (is_needed)
        keel_hosting_fail(agent, why);
    return true;
}

/* One that is late is swept up with the ranks' leftovers. */
void keel_hosting_stop(struct keel_agent *agent)
{
    struct keel_hosting *hosting = agent->hosting;
    sigset_t children;
    if (!hosting)
        return;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    if (hosting->door.channel)
        shutdown(bufferevent_getfd(hosting->door.channel), SHUT_RDWR);
    for (int64_t deadline = keel_now() + TIME_TO_CLEAN_UP; hosting->servers; forget(&hosting->servers))
        while (waitpid(hosting->servers->pid, NULL, WNOHANG) == 0 && keel_now() < deadline)
            sigtimedwait(&children, NULL, &(struct timespec){.tv_nsec = 10 * KEEL_MS});
}

void keel_hosting_free(struct keel_agent *agent)
{
    struct keel_hosting *hosting = agent->hosting;
    if (!hosting)
        return;
    close_door(hosting);
    event_free(hosting->grace);
    json_decref(hosting->blame);
    free(hosting->spare_env);
    free(hosting);
    agent->hosting = NULL;
}
