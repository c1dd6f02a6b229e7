#include "pmi/server.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "pmi/library.h"
#include "wire/socket.h"

#define TICK_US 100000

static void on_tick(evutil_socket_t fd, short what, void *server)
{
    (void)fd, (void)what;
    keel_pmi_departures_on_tick(server);
    keel_pmi_attendance_on_tick(server);
}

static void take_job(struct keel_pmi_server *server, const char *text)
{
    json_t *first_ranks;
    server->job = json_loads(text, 0, NULL);
    if (json_unpack(server->job, "{s:s, s:s, s:i, s:i, s:o}", "namespace", &server->namespace, "folder",
                    &server->folder, "first_id", &server->first_id, "place", &server->place, "first_ranks",
                    &first_ranks) < 0) {
        keel_pmi_give_up(server, "cannot read the job's description; is PMIxCliTmpDirBase in UTF-8?");
        return;
    }
    server->places = (int)json_array_size(first_ranks) - 1;
    server->first_ranks = keel_allocate(json_array_size(first_ranks), sizeof *server->first_ranks);
    for (int place = 0; place <= server->places; place++)
        server->first_ranks[place] = (int32_t)json_integer_value(json_array_get(first_ranks, (size_t)place));
    server->first = server->first_ranks[server->place];
    server->size = server->first_ranks[server->place + 1] - server->first;
    server->world = server->first_ranks[server->places];
    server->ranks = keel_allocate((size_t)server->size, sizeof *server->ranks);
    event_add(server->accepting, NULL);
    event_add(server->ticking, &(struct timeval){0, TICK_US});
}

static void take_question(struct keel_pmi_server *server, const struct keel_pmi_message *question)
{
    int32_t topic = question->size >= sizeof topic ? *(const int32_t *)question->data : KEEL_PMI_ALARM;
    if (topic == KEEL_PMI_MODEX)
        keel_pmi_upcalls_on_question(server, question);
    else if (topic == KEEL_PMI_ABORT || topic == KEEL_PMI_ANYONE_VANISHED)
        keel_pmi_departures_on_question(server, question);
    else
        keel_pmi_attendance_on_question(server, question);
}

static void take_blame(struct keel_pmi_server *server, bool timed_out)
{
    server->blamed = true;
    server->timed_out = timed_out;
    keel_pmi_waits_time_out(server);
    keel_pmi_upcalls_answer_aborts();
}

static void take(void *context, const struct keel_pmi_message *message)
{
    struct keel_pmi_server *server = context;
    if (message->kind == KEEL_PMI_JOB)
        take_job(server, message->data);
    else if (!server->ranks)
        return;
    else if (message->kind == KEEL_PMI_LIMITS)
        server->limits = *(const struct keel_pmi_limits *)message->data;
    else if (message->kind == KEEL_PMI_EXITED)
        server->ranks[message->number].exited = true;
    else if (message->kind == KEEL_PMI_RESULT)
        keel_pmi_on_answered(server, message);
    else if (message->kind == KEEL_PMI_QUESTION)
        take_question(server, message);
    else if (message->kind == KEEL_PMI_BLAMED)
        take_blame(server, message->number);
}

static void on_readable(struct bufferevent *channel, void *server)
{
    keel_pmi_receive(channel, take, server);
}

static void on_closed(struct bufferevent *channel, short what, void *context)
{
    (void)channel, (void)what;
    struct keel_pmi_server *server = context;
    event_base_loopbreak(server->base);
}

/* The end of the channel is the only order to stop, however the agent ends. */
static void outlast_agent(void)
{
    static const int ignored[] = {SIGPIPE, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    struct rlimit files;
    prctl(PR_SET_PDEATHSIG, 0);
    prctl(PR_SET_NAME, "keel-pmi");
    for (size_t i = 0; i < KEEL_COUNT_OF(ignored); i++)
        signal(ignored[i], SIG_IGN);
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

int keel_pmi_serve(int channel)
{
    /* libpmix's threads may use it until the process is gone. */
    static struct keel_pmi_server server = {.listener = -1};
    char first_byte;
    size_t size;
    outlast_agent();
    if (keel_socket_receive(channel, &first_byte, 1, &size, &server.listener, NULL) != KEEL_OK ||
        server.listener < 0 || evutil_make_socket_nonblocking(channel) < 0)
        return EXIT_FAILURE;
    if (!(server.base = event_base_new()))
        keel_out_of_memory();
    server.keys = json_object();
    server.accepting =
        event_new(server.base, server.listener, EV_READ | EV_PERSIST, keel_pmi_clients_on_accept, &server);
    server.ticking = event_new(server.base, -1, EV_PERSIST, on_tick, &server);
    server.channel = bufferevent_socket_new(server.base, channel, 0);
    bufferevent_setcb(server.channel, on_readable, NULL, on_closed, &server);
    bufferevent_enable(server.channel, EV_READ);
    event_base_dispatch(server.base);
    keel_pmi_library_stop(&server);
    return EXIT_SUCCESS;
}
