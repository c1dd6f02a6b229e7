/* What ranks ask for and tell. */
#include "agent/internal.h"

#include <string.h>

#include "base/error.h"

static int greet(struct keel_connection *connection, const struct keel_header *hello,
                 struct keel_message *welcome, struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    struct keel_process *process = keel_process_by_id(agent, hello->hello.process);
    if (!process || process->retired || process->rank != hello->hello.rank)
        return keel_fail(err, KEEL_EENDED, "rank %d is no longer this process's", hello->hello.rank);
    if (process->connection)
        return keel_fail(err, KEEL_EINVAL, "process %d has joined as rank %d already; only one may",
                         (int)process->connection->pid, process->rank);
    process->connection = connection;
    connection->process = process;
    welcome->header.welcome.ranks = agent->size;
    welcome->header.welcome.nodes = agent->board->nodes;
    welcome->header.welcome.prologue = keel_course_prologue(keel_recovery_course(agent->recovery));
    welcome->header.welcome.replacement = keel_recovery_course(agent->recovery)->looped;
    welcome->fd = keel_memory_board_fd(agent->memory);
    return KEEL_OK;
}

static int serve_area(struct keel_agent *agent, int rank, const struct keel_header *request, int *fd,
                      struct keel_error *err)
{
    if ((unsigned)request->area.rank >= (unsigned)agent->size ||
        (unsigned)request->area.which >= KEEL_AREAS ||
        (request->area.size > 0 && request->area.rank != rank) || request->area.size > INT64_MAX / 4096)
        return keel_fail(err, KEEL_EINVAL, "malformed request for memory");
    return keel_memory_area(agent->memory, request->area.rank, request->area.which, request->area.size, fd,
                            err);
}

static int serve_store(struct keel_agent *agent, const struct keel_message *request,
                       struct keel_message *answer, struct keel_error *err)
{
    int op = request->header.store.op, rc = keel_store_serve(agent->store, request, answer, err);
    if (op != KEEL_STORE_GET && op != KEEL_STORE_COUNT) {
        agent->board->store_changes++;
        keel_board_ring_all(agent->board);
    }
    return rc;
}

static int prepare_answer(struct keel_connection *connection, const struct keel_message *request,
                          struct keel_message *answer, struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    const struct keel_header *header = &request->header;
    if (!connection->process)
        return header->type == KEEL_MSG_HELLO
                   ? greet(connection, header, answer, err)
                   : keel_fail(err, KEEL_EINVAL, "a request came before the greeting");
    switch (header->type) {
    case KEEL_MSG_SEGMENT:
        if (agent->board->ending)
            return keel_fail(err, KEEL_EENDED, "the job is being ended; `keel run` says why");
        if (header->epoch != agent->board->epoch)
            return keel_fail(err, KEEL_EPEER, "another rank failed; this step is abandoned");
        return keel_memory_segment(agent->memory, connection->process->rank, header, answer, err);
    case KEEL_MSG_AREA:
        return serve_area(agent, connection->process->rank, header, &answer->fd, err);
    case KEEL_MSG_STORE:
        return serve_store(agent, request, answer, err);
    default:
        return keel_fail(err, KEEL_EINVAL, "a second greeting");
    }
}

static void answer_request(struct keel_connection *connection, const struct keel_message *request)
{
    struct keel_agent *agent = connection->agent;
    struct keel_error err;
    struct keel_message answer = keel_message_of(request->header.type, agent->board->epoch);
    int rc = prepare_answer(connection, request, &answer, &err);
    bool optional = request->header.type == KEEL_MSG_AREA && request->header.area.optional;
    /* Every rank would get the same refusal, and print it. Say it once instead. */
    if ((rc == KEEL_ENOMEM || rc == KEEL_ESYS) && !optional && !agent->ending) {
        keel_decide_fatal(agent, KEEL_FAULT_MEMORY, NULL, 0, err.text);
        return;
    }
    if (rc != KEEL_OK) {
        answer = keel_message_of(request->header.type, 0);
        answer.header.code = rc;
        answer.payload = err.text;
        answer.size = strlen(err.text);
    }
    if ((rc = keel_message_send(connection->socket, &answer, &err)) != KEEL_OK && rc != KEEL_EENDED) {
        keel_agent_say(agent, KEEL_ERROR, "cannot answer process %d: %s", (int)connection->pid, err.text);
        keel_connection_close(connection);
    }
}

static void on_fatal(struct keel_agent *agent, const struct keel_message *notice)
{
    const int *ranks = notice->payload;
    int count = notice->header.fatal.culprits;
    bool memory = notice->header.fatal.kind == KEEL_FAULT_MEMORY;
    if (count < 0 || (size_t)count * sizeof *ranks > notice->size)
        return;
    keel_decide_fatal(agent, memory ? KEEL_FAULT_MEMORY : KEEL_FAULT_MISMATCH, ranks, count,
                      (const char *)(ranks + count));
}

static void on_ready(struct keel_agent *agent, struct keel_event event, const struct keel_header *header)
{
    const struct keel_page *page = &agent->board->pages[event.rank];
    event.type = KEEL_EV_READY;
    event.ready.held[0] = page->held[0];
    event.ready.held[1] = page->held[1];
    event.ready.frontier = page->frontier;
    event.ready.replaceable = header->ready.replaceable;
    event.ready.drifted = header->ready.drifted;
    keel_decide(agent, event);
}

static void take_notice(struct keel_connection *connection, const struct keel_message *notice)
{
    struct keel_agent *agent = connection->agent;
    const struct keel_header *header = &notice->header;
    struct keel_event event = {.rank = connection->process->rank, .epoch = header->epoch};
    switch (header->type) {
    case KEEL_MSG_ALIVE:
        keel_deaths_watch(agent, connection->process, connection->pid);
        event.type = KEEL_EV_JOINED;
        break;
    case KEEL_MSG_PROTECTS:
        event.type = KEEL_EV_PROTECTS;
        break;
    case KEEL_MSG_TIMEOUT:
        event.type = KEEL_EV_TIMEOUT;
        event.timeout_ns = header->timeout_ns;
        break;
    case KEEL_MSG_STEP_DONE:
        event.type = KEEL_EV_STEP_DONE;
        event.step = header->step;
        break;
    case KEEL_MSG_LEFT:
        event.type = KEEL_EV_LEFT;
        break;
    case KEEL_MSG_DIFFERS:
        keel_agent_say(agent, KEEL_WARNING, "rank %d does not start as it did the first time: %s", event.rank,
                       (const char *)notice->payload);
        event.type = KEEL_EV_DIFFERS;
        break;
    case KEEL_MSG_READY:
        on_ready(agent, event, header);
        return;
    case KEEL_MSG_RELEASE:
        keel_memory_release(agent->memory, header->segment.serial);
        return;
    case KEEL_MSG_ABSENT:
        if (header->epoch == agent->board->epoch && (unsigned)header->peer < (unsigned)agent->size)
            keel_decide_absent(agent, header->peer, event.rank);
        return;
    case KEEL_MSG_FATAL:
        on_fatal(agent, notice);
        return;
    default:
        keel_log(KEEL_WARNING, "rank %d sent a message of unknown type %u", event.rank, header->type);
        return;
    }
    keel_decide(agent, event);
}

void keel_request_serve(struct keel_connection *connection, const struct keel_message *message)
{
    if (message->header.type <= KEEL_MSG_STORE || !connection->process)
        answer_request(connection, message);
    else
        take_notice(connection, message);
}
