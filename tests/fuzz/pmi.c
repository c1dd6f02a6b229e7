/* The server of PMI-1 and PMIx, as place 0 of a job with two ranks on each of two nodes. Parts are events:
 *   rank N, library N, close N   bytes from connection N's rank or from libpmix, and the end of it
 *   question                     from the other node's server
 *   result N, silence N          the end of the errand that is N before the last
 *   exited N, blamed N, tick     from the agent, and a second on the clock
 * Nothing listens and no loop runs: bytes are put into the connections' buffers. */
#include <sys/eventfd.h>

#include "harness/fuzz.h"

/* The server lasts as long as its process, so its entries and its lists are private. */
#include "pmi/attendance.c" /* NOLINT(bugprone-suspicious-include) */
#include "pmi/server.c"     /* NOLINT(bugprone-suspicious-include) */

enum { CONNECTIONS = 4, WORLD = 4 };

static struct keel_pmi_server pmi;
static struct keel_pmi_client *connections[CONNECTIONS];
static int64_t clock_seconds;
static bool all_served;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
__typeof__(clock_gettime) __wrap_clock_gettime;
__typeof__(keel_pmi_library_start) __wrap_keel_pmi_library_start;
__typeof__(keel_pmi_upcalls_on_question) __wrap_keel_pmi_upcalls_on_question;
int __wrap_accept4(int listener, void *address, void *size, int flags);
int __wrap_connect(int fd, const void *address, socklen_t size);

int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    (void)clock;
    *now = (struct timespec){.tv_sec = clock_seconds};
    return 0;
}

bool __wrap_keel_pmi_library_start(struct keel_pmi_server *server,
                                   pmix_server_module_t *(*open_upcalls)(struct keel_pmi_server *))
{
    (void)open_upcalls;
    return !server->failed;
}

/* It only passes the question to libpmix. */
void __wrap_keel_pmi_upcalls_on_question(struct keel_pmi_server *server,
                                         const struct keel_pmi_message *question)
{
    (void)server, (void)question;
}

int __wrap_accept4(int listener, void *address, void *size, int flags)
{
    (void)listener, (void)address, (void)size, (void)flags;
    return eventfd(0, EFD_CLOEXEC);
}

int __wrap_connect(int fd, const void *address, socklen_t size)
{
    (void)fd, (void)address, (void)size;
    return 0;
}
/* NOLINTEND(bugprone-reserved-identifier) */

/* In libpmix's place: a count and a rank take one byte each. */
static pmix_status_t unpack(const pmix_proc_t *source, pmix_data_buffer_t *buffer, void *values,
                            int32_t *count, pmix_data_type_t type)
{
    (void)source;
    if (*count > buffer->pack_ptr - buffer->unpack_ptr)
        return PMIX_ERR_UNPACK_READ_PAST_END_OF_BUFFER;
    for (int32_t i = 0; i < *count; i++, buffer->unpack_ptr++) {
        if (type == PMIX_SIZE)
            ((size_t *)values)[i] = (unsigned char)*buffer->unpack_ptr;
        else
            ((pmix_proc_t *)values)[i] = keel_pmi_process(&pmi, *(signed char *)buffer->unpack_ptr);
    }
    return PMIX_SUCCESS;
}

static pmix_status_t pack(const pmix_proc_t *target, pmix_data_buffer_t *buffer, void *values, int32_t count,
                          pmix_data_type_t type)
{
    (void)target, (void)count, (void)type;
    buffer->base_ptr = exact_copy(values, buffer->bytes_used = sizeof(pmix_status_t));
    return PMIX_SUCCESS;
}

static void receive(struct bufferevent *connection, const void *data, size_t size)
{
    evbuffer_unfreeze(bufferevent_get_input(connection), false);
    CHECK(evbuffer_add(bufferevent_get_input(connection), data, size) == 0);
    if (size > 0)
        bufferevent_trigger(connection, EV_READ, 0);
}

static void tell(struct keel_pmi_message message)
{
    receive(pmi.channel, &message, sizeof message);
    receive(pmi.channel, message.data ? message.data : "", message.size);
}

static void check_finding(const char *text)
{
    json_t *finding = json_loads(text, 0, NULL), *ranks = json_object_get(finding, "ranks");
    CHECK(json_string_length(json_object_get(finding, "message")) > 0 && json_array_size(ranks) > 0);
    for (size_t i = 0; i < json_array_size(ranks); i++)
        CHECK((uint64_t)json_integer_value(json_array_get(ranks, i)) < WORLD);
    json_decref(finding);
}

/* The agent hands this place's questions back to it, and then their answers. */
static void on_message(void *context, const struct keel_pmi_message *message)
{
    (void)context;
    if (message->kind == KEEL_PMI_FINDING) {
        CHECK(message->number >= 0 && message->number <= KEEL_PMI_ABORTING);
        check_finding(message->data);
    }
    CHECK(message->kind != KEEL_PMI_ASK || (message->place >= 0 && message->place < pmi.places));
    if (message->kind == KEEL_PMI_ANSWER || (message->kind == KEEL_PMI_ASK && message->place == pmi.place))
        tell((struct keel_pmi_message){message->kind == KEEL_PMI_ASK ? KEEL_PMI_QUESTION : KEEL_PMI_RESULT, 0,
                                       message->id, true, message->size, message->data});
}

static void play_agent(struct bufferevent *agent)
{
    struct evbuffer *sent = bufferevent_get_output(pmi.channel), *input = bufferevent_get_input(agent);
    evbuffer_unfreeze(sent, true);
    evbuffer_unfreeze(input, false);
    while (evbuffer_get_length(sent) > 0) {
        CHECK(evbuffer_add_buffer(input, sent) == 0);
        keel_pmi_receive(agent, on_message, NULL);
        CHECK(evbuffer_get_length(input) == 0);
    }
}

/* Forget those that the server has dropped. A client of PMI-1 gets only whole answers, each on its line. */
static void look_at_connections(void)
{
    for (struct keel_pmi_client **it = connections; it < connections + CONNECTIONS; it++) {
        const struct keel_pmi_client *client = pmi.clients;
        while (client && client != *it)
            client = client->next;
        if (!client || !client->outer)
            *it = NULL;
        if (!*it || client->inner)
            continue;
        struct evbuffer *answers = bufferevent_get_output(client->outer);
        evbuffer_unfreeze(answers, true);
        for (char *line; (line = evbuffer_readln(answers, NULL, EVBUFFER_EOL_LF)); free(line))
            CHECK(strncmp(line, "cmd=", strlen("cmd=")) == 0);
        CHECK(evbuffer_get_length(answers) == 0);
    }
}

static void play(const struct part *part)
{
    int number = KEEL_GREATER(part_number(part), 0) % CONNECTIONS;
    struct keel_pmi_client *client = connections[number];
    if (part_is(part, "rank")) {
        if (!client)
            keel_pmi_clients_on_accept(-1, EV_READ, &pmi);
        connections[number] = client ? client : pmi.clients;
        receive(connections[number]->outer, part->text, part->size);
    } else if (part_is(part, "library") && client && client->inner) {
        receive(client->inner, part->text, part->size);
    } else if (part_is(part, "close") && client) {
        bufferevent_trigger_event(client->outer, BEV_EVENT_EOF, 0);
    } else if (part_is(part, "question")) {
        tell((struct keel_pmi_message){.kind = KEEL_PMI_QUESTION, .size = part->size, .data = part->text});
    } else if (part_is(part, "result") || part_is(part, "silence")) {
        tell((struct keel_pmi_message){KEEL_PMI_RESULT, 0, pmi.last_errand - (uint64_t)number,
                                       part_is(part, "result"), part->size, part->text});
    } else if (part_is(part, "exited")) {
        tell((struct keel_pmi_message){.kind = KEEL_PMI_EXITED, .number = number % pmi.size});
    } else if (part_is(part, "blamed")) {
        tell((struct keel_pmi_message){.kind = KEEL_PMI_BLAMED, .number = number % 2});
    } else if (part_is(part, "tick")) {
        clock_seconds += 1 << 2 * number;
        on_tick(-1, EV_TIMEOUT, &pmi);
    }
    look_at_connections();
    all_served &= !part_is(part, "rank") || (connections[number] && connections[number]->rank >= 0);
}

static void start(void)
{
    static const char job[] = "{\"namespace\": \"job\", \"folder\": \"\", \"first_id\": 100, \"place\": 0,"
                              " \"first_ranks\": [0, 2, 4], \"hosts\": [\"a\", \"b\"]}";
    static const struct keel_pmi_limits limits = {2 * KEEL_SECOND, 5 * KEEL_SECOND, .debug = 1};
    keel_pmix = (struct keel_pmix){.PMIx_Data_pack = pack, .PMIx_Data_unpack = unpack};
    clock_seconds = 1;
    pmi = (struct keel_pmi_server){.base = event_base_new(), .keys = json_object()};
    pmi.accepting = event_new(pmi.base, -1, 0, keel_pmi_clients_on_accept, &pmi);
    pmi.ticking = event_new(pmi.base, -1, EV_PERSIST, on_tick, &pmi);
    pmi.channel = bufferevent_socket_new(pmi.base, -1, 0);
    bufferevent_setcb(pmi.channel, on_readable, NULL, on_closed, &pmi);
    tell((struct keel_pmi_message){.kind = KEEL_PMI_JOB, .size = strlen(job), .data = job});
    tell((struct keel_pmi_message){.kind = KEEL_PMI_LIMITS, .size = sizeof limits, .data = &limits});
}

static void stop(void)
{
    for (uint64_t id = 1; pmi.errands; id++)
        keel_pmi_on_answered(&pmi, &(struct keel_pmi_message){.id = id});
    for (struct keel_pmi_client *client; (client = pmi.clients); free(client)) {
        pmi.clients = client->next;
        keel_pmi_waits_drop(client);
        if (client->outer)
            bufferevent_free(client->outer);
        if (client->inner)
            bufferevent_free(client->inner);
    }
    for (struct keel_pmi_circle *circle; (circle = pmi.circles); free(circle)) {
        pmi.circles = circle->next;
        free((void *)circle->party.ranks);
        free(circle->entered);
    }
    bufferevent_free(pmi.channel);
    event_free(pmi.accepting);
    event_free(pmi.ticking);
    event_base_free(pmi.base);
    keel_bytes_free(&pmi.new_keys);
    json_decref(pmi.keys);
    json_decref(pmi.job);
    free(pmi.first_ranks);
    free(pmi.ranks);
    memset(connections, 0, sizeof connections);
}

bool fuzz(struct input *input)
{
    start();
    struct bufferevent *agent = bufferevent_socket_new(pmi.base, -1, 0);
    all_served = true;
    for (size_t i = 0; i < input->count; i++) {
        play(&input->parts[i]);
        play_agent(agent);
    }
    bufferevent_free(agent);
    bool taken = all_served && pmi.in_use;
    stop();
    return taken;
}
