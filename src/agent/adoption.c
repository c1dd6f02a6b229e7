/* Ranks that wait to be adopted, and an agent that waits for ranks. */
#include "agent/adoption.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"

static void wake(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what, (void)context;
}

int keel_adoption_open(struct keel_agent *agent, struct keel_error *err)
{
    size_t size = (size_t)agent->config->nproc;
    struct keel_adoption *adoption = calloc(1, sizeof *adoption + size * sizeof *adoption->ranks);
    if (!adoption || !(adoption->timer = evtimer_new(agent->base, wake, NULL))) {
        free(adoption);
        return keel_fail_nomem(err);
    }
    for (size_t rank = 0; rank < size; rank++)
        adoption->ranks[rank] = (struct keel_foundling){
            .agent = agent, .itself.fd = -1, .restarter.fd = -1, .held = -1, .doomed = -1};
    agent->adoption = adoption;
    return KEEL_OK;
}

static bool is_waiting(const struct keel_connection *connection)
{
    return connection->greeting.hello.world > 0;
}

static struct keel_foundling *foundling_of(const struct keel_connection *connection)
{
    return &connection->agent->adoption->ranks[connection->greeting.hello.rank];
}

static void refuse(struct keel_connection *connection, struct keel_error *err)
{
    connection->greeting.hello.world = 0;
    keel_request_answer(connection, keel_message_of(KEEL_MSG_HELLO, 0), KEEL_EINVAL, err);
}

/* A process that follows another is only hung up on: it then starts an agent of its own. */
void keel_adoption_close(struct keel_agent *agent)
{
    struct keel_error why;
    if (!agent->adoption)
        return;
    keel_error_set(&why, KEEL_EINVAL, "%s", *agent->verdict ? agent->verdict : "the job has ended");
    for (struct keel_connection *connection = agent->connections, *next; connection; connection = next) {
        next = connection->next;
        if (is_waiting(connection) && !foundling_of(connection)->id)
            refuse(connection, &why);
    }
    /* Held ranks are let go by this process's end, when all is written. */
    for (int rank = 0; rank < agent->config->nproc; rank++) {
        agent->adoption->ranks[rank].held = agent->adoption->ranks[rank].doomed = -1;
        keel_foundling_forget(&agent->adoption->ranks[rank]);
    }
    event_free(agent->adoption->timer);
    free(agent->adoption);
    agent->adoption = NULL;
}

static struct keel_connection *waiting_for(const struct keel_agent *agent, int rank)
{
    struct keel_connection *connection = agent->connections;
    while (connection && !(is_waiting(connection) && connection->greeting.hello.rank == rank))
        connection = connection->next;
    return connection;
}

static void welcome(struct keel_connection *connection, struct keel_header greeting, int id)
{
    struct keel_message hello = {.header = greeting, .fd = -1};
    hello.header.hello.process = id;
    connection->agent->inputs->on_message(connection, &hello);
}

static void on_greeting(struct keel_connection *connection, const struct keel_message *hello)
{
    struct keel_agent *agent = connection->agent;
    struct keel_error err;
    int rank = hello->header.hello.rank, world_rank = hello->header.hello.world_rank;
    if (rank < 0 || rank >= agent->config->nproc) {
        keel_error_set(&err, KEEL_EINVAL,
                       "rank %d is number %d on its node, whose other ranks count %d there", world_rank, rank,
                       (int)agent->config->nproc);
        refuse(connection, &err);
        return;
    }
    struct keel_foundling *foundling = &agent->adoption->ranks[rank];
    const struct keel_connection *rival = waiting_for(agent, rank);
    pid_t holder = rival ? rival->pid : rank < agent->size && agent->ranks[rank].process ? foundling->pid : 0;
    if (holder && holder == connection->pid) {
        welcome(connection, hello->header, foundling->id); /* It has left the job, and joins again. */
    } else if (holder && (rival || keel_foundling_lives(foundling))) {
        keel_error_set(&err, KEEL_EINVAL, "process %d has joined as rank %d already; only one may",
                       (int)holder, world_rank);
        refuse(connection, &err);
    } else {
        connection->greeting = hello->header;
        /* A launcher may give each attempt streams of its own. */
        for (int fd = STDOUT_FILENO; rank == 0 && hello->fd >= 0 && fd <= STDERR_FILENO; fd++)
            dup2(hello->fd, fd);
    }
}

bool keel_adoption_hear(struct keel_connection *connection, const struct keel_message *message)
{
    const struct keel_header *header = &message->header;
    if (header->type == KEEL_MSG_SIGNALLED)
        keel_foundlings_on_signalled(connection, header->status);
    else if (header->type == KEEL_MSG_GOODBYE)
        keel_foundlings_on_goodbye(connection, header->goodbye.status, header->goodbye.is_past_mpi);
    else if (header->type == KEEL_MSG_HELLO && header->hello.process == 0)
        on_greeting(connection, message);
    else
        return false;
    return true;
}

static int take_in(struct keel_connection *connection, struct keel_header greeting, struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    const struct keel_board *board = agent->board;
    int rank = greeting.hello.rank;
    if (greeting.hello.world != board->world || greeting.hello.world_rank != board->first_rank + rank)
        return keel_fail(err, KEEL_EINVAL,
                         "process %d is rank %d of %d to its launcher, but the job has rank %d of %d in its "
                         "place: each node's ranks must be consecutive, and keep their numbers",
                         (int)connection->pid, greeting.hello.world_rank, greeting.hello.world,
                         board->first_rank + rank, board->world);
    struct keel_foundling *foundling = &agent->adoption->ranks[rank];
    int rc = keel_foundling_watch(foundling, connection->pid, greeting.hello.restarter, err);
    if (rc != KEEL_OK || (rc = keel_ranks_add_process(agent, rank, err)) != KEEL_OK)
        return rc;
    keel_page_reset(&agent->board->pages[rank]);
    strcpy(agent->board->last_words, "its agent says why");
    foundling->id = agent->ranks[rank].last_id;
    agent->ranks[rank].process->pid = connection->pid;
    return KEEL_OK;
}

static void adopt(struct keel_connection *connection)
{
    struct keel_agent *agent = connection->agent;
    struct keel_header greeting = connection->greeting;
    struct keel_error err;
    int rc = take_in(connection, greeting, &err);
    if (rc == KEEL_EENDED) {
        keel_connection_close(connection);
    } else if (rc != KEEL_OK) {
        keel_agent_give_up(agent, "%s", err.text);
        keel_agent_end(agent, KEEL_EXIT_FAILED, SIGTERM);
    } else {
        struct keel_process *process = agent->ranks[greeting.hello.rank].process;
        connection->greeting.hello.world = 0;
        welcome(connection, greeting, process->id);
        keel_report_start(agent, process);
    }
}

static void give_up(struct keel_agent *agent, const char *why)
{
    const char *fault = agent->adoption->fault;
    keel_agent_give_up(agent, "giving up, as %s%s%s", why, *fault ? ": " : "", fault);
    if (keel_agent_scene(agent).view)
        keel_agent_fail(agent, KEEL_EXIT_FAILED, SIGTERM,
                        agent->adoption->crashed ? KEEL_SAVE_CRASH : KEEL_SAVE_STOP);
    else
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
}

/* Returns when to look again. */
static int64_t await_rank(struct keel_agent *agent, int rank)
{
    struct keel_foundling *foundling = &agent->adoption->ranks[rank];
    int world_rank = agent->board->first_rank + rank;
    int64_t patience = foundling->id ? agent->config->replace_timeout_ns : agent->config->join_timeout_ns;
    char why[200] = "", timeout[32];
    if (!foundling->wanted_ns)
        foundling->wanted_ns = keel_now();
    if (foundling->id && foundling->restarted != KEEL_BY_ANYBODY && foundling->restarter.fd < 0)
        snprintf(why, sizeof why, "nothing is left that could start rank %d again", world_rank);
    else if (keel_now() - foundling->wanted_ns >= patience)
        snprintf(why, sizeof why, "rank %d has not %s of %s", world_rank,
                 foundling->id ? "been started again within the KEEL_REPLACE_TIMEOUT"
                               : "joined within the KEEL_JOIN_TIMEOUT",
                 keel_format_duration(timeout, patience));
    if (*why)
        give_up(agent, why);
    return foundling->wanted_ns + patience;
}

/* Without anybody that it knows of, the agent could only meet the ranks of the user's next job. */
static bool is_deserted(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->config->nproc; rank++) {
        const struct keel_foundling *foundling = &agent->adoption->ranks[rank];
        bool finished = agent->board && agent->board->pages[rank].exited && foundling->held < 0;
        if (finished || foundling->itself.fd >= 0 || foundling->restarter.fd >= 0)
            return false;
    }
    for (const struct keel_connection *connection = agent->connections; connection;
         connection = connection->next)
        if (connection != agent->courier.connection)
            return false;
    return agent->last_connection > 0;
}

void keel_adoption_go_on(struct keel_agent *agent)
{
    int64_t wake_at_ns = KEEL_NEVER;
    keel_foundlings_let_die(agent);
    for (int rank = 0; rank < agent->size && !agent->ending; rank++) {
        struct keel_foundling *foundling = &agent->adoption->ranks[rank];
        if (agent->ranks[rank].need != KEEL_RANK_DUE)
            continue;
        /* It had finished, but must run again, and its launcher will see to that only if it fails. */
        if (foundling->held >= 0)
            keel_foundling_signal(foundling, SIGKILL);
        struct keel_connection *connection = waiting_for(agent, rank);
        if (connection && foundling->itself.fd < 0 && agent->health == KEEL_HEALTHY)
            adopt(connection);
        int64_t due_ns = agent->ranks[rank].process || agent->ending ? KEEL_NEVER : await_rank(agent, rank);
        wake_at_ns = KEEL_LESSER(wake_at_ns, due_ns);
    }
    if (!agent->ending && is_deserted(agent))
        give_up(agent, "none of this node's ranks is left");
    keel_timer_set(agent->adoption->timer, wake_at_ns == KEEL_NEVER ? KEEL_NEVER : wake_at_ns - keel_now());
}
