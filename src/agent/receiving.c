/* Accepting the ranks' connections, and reading them. */
#include "agent/internal.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "wire/socket.h"

/* Returns whether anything happened. If so, any connection may have been closed, this one too. */
static bool serve_one(struct keel_connection *connection)
{
    struct keel_message message;
    struct keel_error err;
    int rc = keel_message_receive(connection->socket, &message, &err);
    if (rc == KEEL_PENDING)
        return false;
    if (rc != KEEL_OK) {
        if (rc != KEEL_EENDED)
            keel_agent_say(connection->agent, KEEL_ERROR, "dropping process %d: %s", (int)connection->pid,
                           err.text);
        keel_connection_close(connection);
        return true;
    }
    connection->agent->inputs->on_message(connection, &message);
    keel_message_clear(&message);
    return true;
}

/* A process that is alive could keep its socket busy for ever; one that is dead has said little. */
static void drain(struct keel_connection *const *holder)
{
    enum { MOST_MESSAGES = 512 };
    for (int served = 0; served < MOST_MESSAGES && *holder && serve_one(*holder);)
        served++;
}

void keel_connections_drain(struct keel_agent *agent)
{
    for (struct keel_process *process = agent->processes; process; process = process->next)
        drain(&process->connection);
    drain(&agent->courier.connection);
}

static void on_readable(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_connection *connection = context;
    struct keel_agent *agent = connection->agent;
    /* A new process may have been born, or may follow one that has left, in a message not yet read. */
    if (!connection->process && connection != agent->courier.connection) {
        uint64_t serial = connection->serial;
        keel_spare_listen(agent);
        keel_connections_drain(agent);
        connection = keel_connection_by_serial(agent, serial);
    }
    if (connection)
        serve_one(connection);
}

static void admit(struct keel_agent *agent, int socket, pid_t pid)
{
    struct keel_connection *connection = keel_allocate(1, sizeof *connection);
    *connection = (struct keel_connection){.next = agent->connections,
                                           .agent = agent,
                                           .socket = socket,
                                           .pid = pid,
                                           .serial = ++agent->last_connection};
    agent->connections = connection;
    connection->readable = event_new(agent->base, socket, EV_READ | EV_PERSIST, on_readable, connection);
    if (event_add(connection->readable, NULL) < 0)
        keel_connection_close(connection);
}

void keel_connections_on_accept(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    struct keel_agent *agent = context;
    struct keel_error err;
    pid_t pid;
    int socket, rc = keel_socket_accept(fd, &socket, &pid, &err);
    if (rc == KEEL_OK) {
        admit(agent, socket, pid);
    } else if (rc == KEEL_EINVAL) {
        keel_log(KEEL_WARNING, "refused a connection: %s", err.text);
    } else if (rc != KEEL_PENDING) {
        event_del(agent->accepting);
        keel_agent_give_up(agent, "%s", err.text);
        keel_agent_end(agent, KEEL_EXIT_FAILED, SIGKILL);
    }
}
