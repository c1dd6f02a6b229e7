#include "agent/internal.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memfd.h"
#include "control/bytes.h"
#include "wire/socket.h"

#define MOST_CALLERS 32
#define LONGEST_REQUEST (64 * KEEL_KIB)

struct keel_caller {
    struct keel_caller *next;
    struct keel_agent *agent;
    struct bufferevent *stream;
    bool in_service; /* it is neither read nor written meanwhile, and must stay */
};

struct keel_desk {
    char job_id[sizeof((struct keel_agent *)0)->job_id];
    int listener;
    struct event *accepting;
    struct keel_caller *callers; /* the newest first */
};

static void dismiss(struct keel_caller *caller)
{
    struct keel_caller **link = &caller->agent->desk->callers;
    while (*link != caller)
        link = &(*link)->next;
    *link = caller->next;
    bufferevent_free(caller->stream);
    free(caller);
}

static void on_written(struct bufferevent *stream, void *caller)
{
    (void)stream;
    dismiss(caller);
}

static void on_hangup(struct bufferevent *stream, short what, void *caller)
{
    (void)stream, (void)what;
    dismiss(caller);
}

static int add_text(const char *text, size_t size, void *output)
{
    return evbuffer_add(output, text, size);
}

void keel_desk_answer(struct keel_caller *caller, json_t *fields)
{
    struct evbuffer *output = bufferevent_get_output(caller->stream);
    json_t *answer = json_pack("{s:i}", "version", KEEL_DESK_VERSION);
    json_object_update_new(answer, fields);
    json_dump_callback(answer, add_text, output, JSON_COMPACT | JSON_REAL_PRECISION(15));
    json_decref(answer);
    evbuffer_add(output, "\n", 1);
    caller->in_service = false;
    bufferevent_setcb(caller->stream, NULL, on_written, on_hangup, caller);
}

void keel_desk_refuse(struct keel_caller *caller, const char *format, ...)
{
    char why[400];
    va_list args;
    va_start(args, format);
    vsnprintf(why, sizeof why, format, args);
    va_end(args);
    keel_desk_answer(caller, json_pack("{s:o}", "error", keel_json_text(why)));
}

static void serve(struct keel_caller *caller, const json_t *request)
{
    const char *name = json_string_value(json_object_get(request, "request"));
    if (json_integer_value(json_object_get(request, "version")) != KEEL_DESK_VERSION)
        keel_desk_refuse(caller, "this agent takes requests with \"version\": %d", KEEL_DESK_VERSION);
    else if (!name || !caller->agent->inputs->on_call(caller->agent, caller, name, request))
        keel_desk_refuse(caller, "unknown \"request\": \"%.64s\"", name ? name : "");
}

static void on_readable(struct bufferevent *stream, void *context)
{
    struct keel_caller *caller = context;
    struct evbuffer *input = bufferevent_get_input(stream);
    size_t size = 0;
    char *line = evbuffer_readln(input, &size, EVBUFFER_EOL_LF);
    if (!line && evbuffer_get_length(input) < LONGEST_REQUEST)
        return;
    bufferevent_disable(stream, EV_READ);
    caller->in_service = true;
    json_error_t error = {.text = "it is too long"};
    json_t *request = line ? json_loadb(line, size, 0, &error) : NULL;
    if (request)
        serve(caller, request);
    else
        keel_desk_refuse(caller, "the request is not a line of JSON: %s", error.text);
    json_decref(request);
    free(line);
}

/* Callers that neither ask nor read make way for new ones, the oldest first. */
static bool make_room(struct keel_desk *desk)
{
    struct keel_caller *idle = NULL;
    int count = 0;
    for (struct keel_caller *caller = desk->callers; caller; caller = caller->next, count++)
        idle = caller->in_service ? idle : caller;
    if (count >= MOST_CALLERS && idle)
        dismiss(idle);
    return count < MOST_CALLERS || idle;
}

static void admit(struct keel_agent *agent, int socket)
{
    struct bufferevent *stream =
        make_room(agent->desk) ? bufferevent_socket_new(agent->base, socket, BEV_OPT_CLOSE_ON_FREE) : NULL;
    if (!stream) {
        close(socket);
        return;
    }
    struct keel_caller *caller = keel_allocate(1, sizeof *caller);
    *caller = (struct keel_caller){.next = agent->desk->callers, .agent = agent, .stream = stream};
    agent->desk->callers = caller;
    bufferevent_setcb(stream, on_readable, NULL, on_hangup, caller);
    bufferevent_enable(stream, EV_READ);
}

static void stop_listening(struct keel_desk *desk)
{
    if (desk->accepting)
        event_free(desk->accepting);
    desk->accepting = NULL;
    keel_close(&desk->listener);
}

static void on_call(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct keel_agent *agent = context;
    struct keel_error err;
    pid_t pid;
    int socket, rc = keel_socket_accept(fd, &socket, &pid, &err);
    if (rc == KEEL_OK) {
        admit(agent, socket);
    } else if (rc == KEEL_ESYS) {
        keel_agent_say(agent, KEEL_WARNING, "`keel status` cannot reach this node any more: %s", err.text);
        stop_listening(agent->desk);
    }
}

void keel_desk_open(struct keel_agent *agent)
{
    if (!agent->desk) {
        agent->desk = keel_allocate(1, sizeof *agent->desk);
        agent->desk->listener = -1;
    }
    struct keel_desk *desk = agent->desk;
    struct keel_error err;
    char name[108];
    if (strcmp(desk->job_id, agent->job_id) == 0)
        return;
    memcpy(desk->job_id, agent->job_id, sizeof desk->job_id);
    stop_listening(desk);
    snprintf(name, sizeof name, KEEL_DESK_PREFIX "%s/%d/%d", (unsigned)geteuid(), agent->job_id,
             (int)agent->config->node_rank, (int)getpid());
    if (keel_stream_listen(name, &desk->listener, &err) != KEEL_OK) {
        keel_agent_say(agent, KEEL_WARNING, "`keel status` cannot reach this node: %s", err.text);
        return;
    }
    desk->accepting = event_new(agent->base, desk->listener, EV_READ | EV_PERSIST, on_call, agent);
    event_add(desk->accepting, NULL);
}

void keel_desk_close(struct keel_agent *agent)
{
    if (!agent->desk)
        return;
    for (struct keel_caller *caller = agent->desk->callers, *next; caller; caller = next) {
        struct evbuffer *answer = bufferevent_get_output(caller->stream);
        next = caller->next;
        send(bufferevent_getfd(caller->stream), evbuffer_pullup(answer, -1), evbuffer_get_length(answer),
             MSG_DONTWAIT | MSG_NOSIGNAL);
        dismiss(caller);
    }
    stop_listening(agent->desk);
    free(agent->desk);
    agent->desk = NULL;
}
