/* The ranks' connections: finding, answering and closing them. */
#include "agent/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

void keel_connection_close(struct keel_connection *connection)
{
    if (!connection)
        return;
    struct keel_connection **link = &connection->agent->connections;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    if (connection->process)
        connection->process->connection = NULL;
    if (connection->agent->courier.connection == connection)
        connection->agent->courier.connection = NULL;
    event_free(connection->readable);
    close(connection->socket);
    free(connection);
}

void keel_connections_close_all(struct keel_agent *agent)
{
    while (agent->connections)
        keel_connection_close(agent->connections);
}

struct keel_connection *keel_connection_by_serial(const struct keel_agent *agent, uint64_t serial)
{
    struct keel_connection *connection = agent->connections;
    while (connection && connection->serial != serial)
        connection = connection->next;
    return connection;
}

void keel_request_answer(struct keel_connection *connection, struct keel_message answer, int rc,
                         struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    struct keel_error failure;
    answer.header.epoch = agent->board ? agent->board->epoch : 0;
    if (rc != KEEL_OK) {
        answer = keel_message_of(answer.header.type, 0);
        answer.header.code = rc;
        answer.payload = err->text;
        answer.size = strlen(err->text);
    }
    if ((rc = keel_message_send(connection->socket, &answer, &failure)) != KEEL_OK && rc != KEEL_EENDED) {
        keel_agent_say(agent, KEEL_ERROR, "cannot answer process %d: %s", (int)connection->pid, failure.text);
        keel_connection_close(connection);
    }
}
