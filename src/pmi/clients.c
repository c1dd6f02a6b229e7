/* The ranks' connections, whichever protocol they speak. */
#include "pmi/internal.h"

#include <errno.h>
#include <sys/socket.h>

#define MOST_STRANGERS 256

static void destroy(struct keel_pmi_client *client)
{
    struct keel_pmi_client **link = &client->server->clients;
    while (*link != client)
        link = &(*link)->next;
    *link = client->next;
    if (client->inner)
        bufferevent_free(client->inner);
    free(client);
}

/* libpmix is not told of a rank that vanishes. It would let the others through their fences without it, and
 * they would fail for reasons of their own. */
static void lose(struct keel_pmi_client *client)
{
    struct keel_pmi_rank *state = client->finalized ? NULL : keel_pmi_rank_of(client->server, client->rank);
    keel_pmi_waits_drop(client);
    bufferevent_free(client->outer);
    client->outer = NULL;
    if (state && --state->sessions == 0)
        state->vanished_ns = keel_now();
    if (!state || !client->inner)
        destroy(client);
}

static void on_event(struct bufferevent *connection, short what, void *client)
{
    (void)connection, (void)what;
    lose(client);
}

static void on_readable(struct bufferevent *outer, void *context)
{
    struct keel_pmi_client *client = context;
    char first = 0;
    evbuffer_copyout(bufferevent_get_input(outer), &first, 1);
    /* PMIx begins with the number -1. */
    bool is_pmi1 = client->rank < 0 ? first == 'c' : !client->inner;
    if (!(is_pmi1 ? keel_pmi1_read(client) : keel_pmi_relay_read(client)))
        lose(client);
}

/* Anyone on this machine can call, and stay silent. All ranks may be about to speak, too. */
static void send_away_oldest_stranger(struct keel_pmi_server *server)
{
    struct keel_pmi_client *oldest = NULL;
    int unproven = 0;
    for (struct keel_pmi_client *client = server->clients; client; client = client->next) {
        if (client->rank < 0) {
            oldest = client;
            unproven++;
        }
    }
    if (oldest && unproven > server->size + MOST_STRANGERS)
        lose(oldest);
}

void keel_pmi_clients_on_accept(evutil_socket_t listener, short what, void *context)
{
    (void)what;
    struct keel_pmi_server *server = context;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0 && (errno == EMFILE || errno == ENFILE)) {
        event_del(server->accepting);
        keel_pmi_give_up(server, "out of file descriptors; raise `ulimit -n`");
    }
    if (fd < 0)
        return;
    struct keel_pmi_client *client = keel_allocate(1, sizeof *client);
    *client = (struct keel_pmi_client){
        .next = server->clients, .server = server, .outer = keel_pmi_connection(server, fd), .rank = -1};
    server->clients = client;
    bufferevent_setcb(client->outer, on_readable, NULL, on_event, client);
    send_away_oldest_stranger(server);
}
