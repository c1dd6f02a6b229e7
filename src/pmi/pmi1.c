/* PMI-1, which MPICH and its descendants speak: lines of NAME=VALUE words, each answered by one such line.
 * What ranks put reaches the other nodes with the next barrier, as "KEY\0VALUE\0". */
#include "pmi/internal.h"

#include <stdio.h>
#include <string.h>

#include "base/text.h"

#define LONGEST_LINE 4096
#define LONGEST_VALUE 1024

#define REPLY(client, ...) evbuffer_add_printf(bufferevent_get_output((client)->outer), __VA_ARGS__)

/* "" if the line has no such word. `name` ends in '='. */
static const char *value_in(const char *line, const char *name, char value[LONGEST_LINE])
{
    size_t length = strlen(name);
    while (*line && strncmp(line, name, length) != 0) {
        line += strcspn(line, " ");
        line += strspn(line, " ");
    }
    line += *line ? length : 0;
    /* A value that is put may have spaces. */
    int size = (int)strcspn(line, strcmp(name, "value=") == 0 ? "" : " ");
    snprintf(value, LONGEST_LINE, "%.*s", size, line);
    return value;
}

static long number_in(const char *line, const char *name)
{
    char value[LONGEST_LINE];
    return strtol(value_in(line, name, value), NULL, 10);
}

static void store(struct keel_pmi_server *server, const char *key, const char *value)
{
    json_object_set_new_nocheck(server->keys, key, json_string_nocheck(value));
}

/* Runs of nodes with equally many ranks. If that is too long to get, MPICH compares host names instead. */
static void store_mapping(struct keel_pmi_server *server)
{
    char text[LONGEST_LINE] = "(vector";
    const int32_t *first = server->first_ranks;
    for (int place = 0, run; place < server->places; place += run) {
        int size = first[place + 1] - first[place];
        for (run = 1; place + run < server->places && first[place + run + 1] - first[place + run] == size;)
            run++;
        keel_append(text, sizeof text, ",(%d,%d,%d)", place, run, size);
    }
    keel_append(text, sizeof text, ")");
    store(server, "PMI_process_mapping", strlen(text) < LONGEST_VALUE / 2 ? text : "");
}

/* The ids begin at a random number, which keeps other users out. */
static bool greet(struct keel_pmi_client *client, const char *line)
{
    struct keel_pmi_server *server = client->server;
    long id = number_in(line, "pmiid=");
    if (id < server->first_id || id - server->first_id >= server->size)
        return false;
    if (json_object_size(server->keys) == 0)
        store_mapping(server);
    keel_pmi_client_admit(client, server->first + (int)(id - server->first_id), "PMI-1");
    REPLY(client, "cmd=initack\ncmd=set size=%d\ncmd=set rank=%d\ncmd=set debug=0\n", server->world,
          client->rank);
    return true;
}

static void put(struct keel_pmi_client *client, const char *line)
{
    char key[LONGEST_LINE], value[LONGEST_LINE];
    if (!*value_in(line, "key=", key) || strlen(value_in(line, "value=", value)) > LONGEST_VALUE) {
        REPLY(client, "cmd=put_result rc=-1 msg=%s\n", *key ? "value_too_long" : "no_key");
        return;
    }
    store(client->server, key, value);
    keel_bytes_append(&client->server->new_keys, key, strlen(key) + 1);
    keel_bytes_append(&client->server->new_keys, value, strlen(value) + 1);
    REPLY(client, "cmd=put_result rc=0 msg=success\n");
}

static void get(struct keel_pmi_client *client, const char *line)
{
    char key[LONGEST_LINE];
    const char *value = json_string_value(json_object_get(client->server->keys, value_in(line, "key=", key)));
    if (value)
        REPLY(client, "cmd=get_result rc=0 msg=success value=%s\n", value);
    else
        REPLY(client, "cmd=get_result rc=-1 msg=key_not_found value=unknown\n");
}

static void leave_barrier(struct keel_pmi_server *server, void *context, const void *data, size_t size)
{
    (void)context;
    if (!data)
        return;
    for (const char *key = data, *end = key + size, *value; key < end; key = value + strlen(value) + 1) {
        if ((value = key + strlen(key) + 1) >= end)
            break;
        if (!strchr(value, '\n')) /* No rank can have put one, and it would end the answer to a get. */
            store(server, key, value);
    }
    for (struct keel_pmi_client *client = server->clients; client; client = client->next) {
        if (client->in_barrier && keel_pmi_wait_end(client, 0))
            REPLY(client, "cmd=barrier_out\n");
        client->in_barrier = false;
    }
}

/* The protocol has no barrier that fails, but clients fail on an answer that they do not expect. */
static void time_out(struct keel_pmi_client *client, uint32_t tag)
{
    (void)tag;
    REPLY(client, "cmd=barrier_timed_out\n");
}

static void enter_barrier(struct keel_pmi_client *client, const char *line)
{
    (void)line;
    struct keel_pmi_server *server = client->server;
    struct keel_bytes *part = &server->new_keys;
    int inside = 0;
    if (client->in_barrier)
        return;
    client->in_barrier = true;
    keel_pmi_wait_begin(client, 0, (struct keel_pmi_party){0}, time_out);
    for (const struct keel_pmi_client *other = server->clients; other; other = other->next)
        inside += other->in_barrier;
    if (inside != server->size)
        return;
    /* Whether any rank has put something is not known here, so no barrier counts as one without data. */
    keel_pmi_fence(server, (struct keel_pmi_party){0}, part->data ? part->data : "", part->size, KEEL_NEVER,
                   leave_barrier, NULL);
    keel_bytes_free(part);
}

static void finalize(struct keel_pmi_client *client, const char *line)
{
    (void)line;
    keel_pmi_client_finalize(client);
    REPLY(client, "cmd=finalize_ack\n");
}

/* It gets no answer: MPICH would return from MPI_Abort. */
static void on_abort(struct keel_pmi_client *client, const char *line)
{
    keel_pmi_on_abort(client->server, KEEL_PMI_GONE, client->rank, (int)number_in(line, "exitcode="), "");
}

static void tell_name(struct keel_pmi_client *client, const char *line)
{
    (void)line;
    REPLY(client, "cmd=my_kvsname kvsname=%s\n", client->server->namespace);
}

static void tell_size(struct keel_pmi_client *client, const char *line)
{
    (void)line;
    REPLY(client, "cmd=universe_size size=%d\n", client->server->world);
}

static void init(struct keel_pmi_client *client, const char *line)
{
    REPLY(client, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=%d\n",
          number_in(line, "pmi_version=") == 1 ? 0 : -1);
}

static const struct {
    const char *name;
    void (*serve)(struct keel_pmi_client *client, const char *line);
    const char *reply; /* if that is all */
} commands[] = {
    {"init", init, NULL},
    {"get_maxes", NULL, "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024"},
    {"get_appnum", NULL, "cmd=appnum appnum=0"},
    {"get_my_kvsname", tell_name, NULL},
    {"get_universe_size", tell_size, NULL},
    {"put", put, NULL},
    {"get", get, NULL},
    {"barrier_in", enter_barrier, NULL},
    {"finalize", finalize, NULL},
    {"abort", on_abort, NULL},
    {"publish_name", NULL, "cmd=publish_result info=unsupported rc=-1 msg=unsupported"},
    {"unpublish_name", NULL, "cmd=unpublish_result info=unsupported rc=-1 msg=unsupported"},
    {"lookup_name", NULL, "cmd=lookup_result info=unsupported rc=-1 msg=unsupported"},
};

static bool serve(struct keel_pmi_client *client, const char *line)
{
    char command[LONGEST_LINE];
    value_in(line, "cmd=", command);
    if (client->rank < 0)
        return strcmp(command, "initack") == 0 && greet(client, line);
    for (size_t i = 0; i < KEEL_COUNT_OF(commands); i++) {
        if (strcmp(command, commands[i].name) != 0)
            continue;
        if (commands[i].serve)
            commands[i].serve(client, line);
        else
            REPLY(client, "%s\n", commands[i].reply);
        return true;
    }
    keel_pmi_say(client->server, KEEL_WARNING,
                 "rank %d has made a PMI request that Keel does not serve: %.80s", client->rank, line);
    return false;
}

bool keel_pmi1_read(struct keel_pmi_client *client)
{
    struct evbuffer *input = bufferevent_get_input(client->outer);
    bool good = true;
    size_t length;
    for (char *line; good && (line = evbuffer_readln(input, &length, EVBUFFER_EOL_CRLF)); free(line))
        good = length < LONGEST_LINE && serve(client, line);
    return good && evbuffer_get_length(input) < LONGEST_LINE;
}
