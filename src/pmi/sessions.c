/* What both protocols do when a rank connects and finalizes. */
#include "pmi/internal.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

struct bufferevent *keel_pmi_connection(struct keel_pmi_server *server, int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    evutil_make_socket_nonblocking(fd);
    struct bufferevent *connection = bufferevent_socket_new(server->base, fd, BEV_OPT_CLOSE_ON_FREE);
    bufferevent_enable(connection, EV_READ);
    return connection;
}

void keel_pmi_client_admit(struct keel_pmi_client *client, int rank, const char *protocol)
{
    struct keel_pmi_server *server = client->server;
    struct keel_pmi_rank *state = keel_pmi_rank_of(server, rank);
    client->rank = rank;
    state->sessions++;
    state->called = true;
    state->vanished_ns = 0;
    if (!server->in_use)
        keel_pmi_send(server->channel, (struct keel_pmi_message){.kind = KEEL_PMI_IN_USE});
    server->in_use = true;
    keel_pmi_say(server, KEEL_DEBUG, "rank %d has connected with %s", rank, protocol);
}

void keel_pmi_client_finalize(struct keel_pmi_client *client)
{
    if (client->finalized)
        return;
    client->finalized = true;
    keel_pmi_rank_of(client->server, client->rank)->sessions--;
    keel_pmi_say(client->server, KEEL_DEBUG, "rank %d has finalized", client->rank);
}
