/* Passing PMIx between the ranks and libpmix, and noting who waits in which fence.
 *
 * libpmix tells its host of a fence only once all local ranks are in it, so it could never say who is
 * missing. The framing is the one that all releases since 2 share, so that they can talk to each other.
 * Whatever is not understood here still passes. */
#include "pmi/library.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define LONGEST_GREETING (64 * KEEL_KIB)
#define WELCOME_SIZE 8 /* a status and the client's number */

enum { COMMAND_FENCE = 3, COMMAND_FINALIZE = 5, COMMAND_CONNECT = 10, COMMAND_DISCONNECT, COMMAND_LOG = 16 };

/* In network order, but for the greeting's. */
struct frame {
    uint32_t client, tag, size, unused;
};

static bool has_frame(struct evbuffer *input, struct frame *frame)
{
    return evbuffer_copyout(input, frame, sizeof *frame) == sizeof *frame &&
           evbuffer_get_length(input) - sizeof *frame >= ntohl(frame->size);
}

static void on_reply(struct bufferevent *inner, void *context)
{
    struct keel_pmi_client *client = context;
    struct evbuffer *input = bufferevent_get_input(inner);
    struct evbuffer *output = client->outer ? bufferevent_get_output(client->outer) : NULL;
    if (!output) {
        evbuffer_drain(input, evbuffer_get_length(input));
        return;
    }
    if (!client->welcomed && evbuffer_get_length(input) >= WELCOME_SIZE)
        client->welcomed = evbuffer_remove_buffer(input, output, WELCOME_SIZE) == WELCOME_SIZE;
    for (struct frame frame; client->welcomed && has_frame(input, &frame);) {
        if (keel_pmi_wait_end(client, frame.tag))
            evbuffer_remove_buffer(input, output, sizeof frame + ntohl(frame.size));
        else
            evbuffer_drain(input, sizeof frame + ntohl(frame.size));
    }
}

static void on_hung_up(struct bufferevent *inner, short what, void *context)
{
    (void)what;
    struct keel_pmi_client *client = context;
    char why[200];
    bufferevent_disable(inner, EV_READ | EV_WRITE);
    snprintf(why, sizeof why, "libpmix has %s rank %d; PMIxDebug=5 shows why",
             client->welcomed ? "hung up on" : "refused", client->rank);
    if (client->outer && !client->finalized)
        keel_pmi_give_up(client->server, why);
}

/* The greeting has the namespace, which other users cannot guess, and then the rank. -1 if it is none here.
 */
static int rank_in(const struct keel_pmi_server *server, const unsigned char *greeting, size_t size)
{
    size_t length = strlen(server->namespace) + 1;
    const unsigned char *name = memmem(greeting, size, server->namespace, length);
    uint32_t rank;
    if (!name || name + length + sizeof rank > greeting + size)
        return -1;
    memcpy(&rank, name + length, sizeof rank);
    return keel_pmi_rank_of(server, (int)ntohl(rank)) ? (int)ntohl(rank) : -1;
}

static bool connect_to_library(struct keel_pmi_client *client)
{
    char why[200];
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&keel_pmix.address, sizeof keel_pmix.address) == 0) {
        client->inner = keel_pmi_connection(client->server, fd);
        bufferevent_setcb(client->inner, on_reply, NULL, on_hung_up, client);
        return true;
    }
    snprintf(why, sizeof why, "cannot connect to libpmix: %s", strerror(errno));
    keel_pmi_give_up(client->server, why);
    if (fd >= 0)
        close(fd);
    return false;
}

static bool read_greeting(struct keel_pmi_client *client, struct evbuffer *input)
{
    struct frame frame;
    if (evbuffer_copyout(input, &frame, sizeof frame) != sizeof frame)
        return true;
    size_t size = sizeof frame + frame.size;
    if (size > LONGEST_GREETING || evbuffer_get_length(input) < size)
        return size <= LONGEST_GREETING;
    int rank = rank_in(client->server, evbuffer_pullup(input, (ssize_t)size), size);
    if (rank >= 0 && keel_pmi_library_start(client->server, keel_pmi_upcalls_open) &&
        connect_to_library(client)) {
        keel_pmi_client_admit(client, rank, "PMIx");
        evbuffer_remove_buffer(input, bufferevent_get_output(client->inner), size);
    }
    return rank >= 0;
}

static bool unpack(pmix_data_buffer_t *buffer, void *values, size_t count, pmix_data_type_t type)
{
    return keel_pmix.PMIx_Data_unpack(NULL, buffer, values, &(int32_t){(int32_t)count}, type) == PMIX_SUCCESS;
}

static void reply(struct keel_pmi_client *client, uint32_t tag, pmix_status_t status)
{
    pmix_data_buffer_t packed = {0};
    keel_pmix.PMIx_Data_pack(NULL, &packed, &status, 1, PMIX_STATUS);
    bufferevent_write(client->outer, &(struct frame){.tag = tag, .size = htonl((uint32_t)packed.bytes_used)},
                      sizeof(struct frame));
    bufferevent_write(client->outer, packed.base_ptr, packed.bytes_used);
    free(packed.base_ptr);
}

static void time_out(struct keel_pmi_client *client, uint32_t tag)
{
    reply(client, tag, PMIX_ERR_TIMEOUT);
}

static void note_fence(struct keel_pmi_client *client, uint32_t tag, char *rest, size_t size)
{
    pmix_data_buffer_t buffer = {rest, rest + size, rest, size, size};
    struct keel_pmi_party party;
    size_t count;
    if (!unpack(&buffer, &count, 1, PMIX_SIZE) || count > size)
        return;
    pmix_proc_t *processes = keel_allocate(count + 1, sizeof *processes);
    if (unpack(&buffer, processes, count, PMIX_PROC) &&
        keel_pmi_party_of(client->server, processes, count, &party)) {
        keel_pmi_wait_begin(client, tag, party, time_out);
        free((void *)party.ranks);
    }
    free(processes);
}

/* A request begins with the number 1 and its command. Since release 4 numbers are packed into few bytes. The
 * members of an older client's fence cannot be read, so they are taken to be all ranks.
 *
 * Returns false for a request to log, which libpmix would confirm and drop. Open MPI 5 reports its errors
 * that way, and prints them itself only if it is refused. */
static bool note_request(struct keel_pmi_client *client, uint32_t tag, char *request, size_t size)
{
    bool is_old = size > 0 && request[0] == 0;
    size_t at = is_old ? 4 : 1;
    int command = size > at ? request[at] : -1;
    bool is_fence = command == COMMAND_FENCE || command == COMMAND_CONNECT || command == COMMAND_DISCONNECT;
    if (command == COMMAND_FINALIZE)
        keel_pmi_client_finalize(client);
    else if (is_fence && is_old)
        keel_pmi_wait_begin(client, tag, (struct keel_pmi_party){0}, time_out);
    else if (is_fence)
        note_fence(client, tag, request + at + 1, size - at - 1);
    return is_old || command != COMMAND_LOG;
}

bool keel_pmi_relay_read(struct keel_pmi_client *client)
{
    struct evbuffer *input = bufferevent_get_input(client->outer);
    if (!client->inner)
        return read_greeting(client, input);
    for (struct frame frame; has_frame(input, &frame);) {
        size_t size = sizeof frame + ntohl(frame.size);
        char *bytes = (char *)evbuffer_pullup(input, (ssize_t)size);
        if (note_request(client, frame.tag, bytes + sizeof frame, ntohl(frame.size))) {
            evbuffer_remove_buffer(input, bufferevent_get_output(client->inner), size);
        } else {
            evbuffer_drain(input, size);
            reply(client, frame.tag, PMIX_ERR_NOT_SUPPORTED);
        }
    }
    return true;
}
