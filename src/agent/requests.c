/* What ranks ask for and tell. */
#include "agent/adoption.h"

#include <string.h>

#include "agent/callbacks.h"
#include "agent/custody.h"
#include "agent/hosting.h"
#include "agent/stacks.h"
#include "base/error.h"

static int greet_courier(struct keel_connection *connection, int id, struct keel_error *err)
{
    struct keel_courier *courier = &connection->agent->courier;
    if (!courier->process.pid || courier->id != id || courier->connection)
        return keel_fail(err, KEEL_EENDED, "this process is no longer the node's courier");
    courier->connection = connection;
    return KEEL_OK;
}

static int greet_rank(struct keel_connection *connection, int rank, int id, struct keel_error *err)
{
    struct keel_process *process = keel_process_by_id(connection->agent, id);
    if (!process || process->retired || process->rank != rank)
        return keel_fail(err, KEEL_EENDED, "rank %d is no longer this process's", rank);
    if (process->connection)
        return keel_fail(err, KEEL_EINVAL, "process %d has joined as rank %d already; only one may",
                         (int)process->connection->pid, connection->agent->board->first_rank + rank);
    process->connection = connection;
    connection->process = process;
    return KEEL_OK;
}

static int greet(struct keel_connection *connection, const struct keel_header *hello,
                 struct keel_message *welcome, struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    int rc = hello->hello.rank == KEEL_COURIER
                 ? greet_courier(connection, hello->hello.process, err)
                 : greet_rank(connection, hello->hello.rank, hello->hello.process, err);
    if (rc != KEEL_OK)
        return rc;
    welcome->header.welcome.ranks = agent->size;
    welcome->header.welcome.nodes = agent->board->nodes;
    welcome->header.welcome.prologue = keel_course_prologue(keel_agent_course(agent));
    welcome->header.welcome.replacement = keel_agent_course(agent)->looped;
    welcome->header.welcome.refill = agent->courier.refilling;
    welcome->fd = keel_memory_board_fd(agent->memory);
    return KEEL_OK;
}

static bool is_couriers(const struct keel_connection *connection)
{
    return connection == connection->agent->courier.connection;
}

/* A rank may read the areas of any on its node, and write its own. */
static int serve_area(const struct keel_connection *connection, const struct keel_header *request, int *fd,
                      struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    bool is_ward = request->area.rank < 0;
    int rank = is_ward ? request->area.rank : request->area.rank - agent->board->first_rank;
    bool allowed =
        is_couriers(connection) || (!is_ward && (!request->area.size || rank == connection->process->rank));
    if (!allowed || (rank < 0 && !is_ward))
        return keel_fail(err, KEEL_EINVAL, "malformed request for memory");
    return keel_memory_area(agent->memory, rank, request->area.which, request->area.size, fd, err);
}

static int check_epoch(const struct keel_board *board, uint32_t epoch, struct keel_error *err)
{
    return board->ending || epoch != board->epoch ? keel_board_fail(board, err) : KEEL_OK;
}

static int prepare_answer(struct keel_connection *connection, const struct keel_message *request,
                          struct keel_message *answer, struct keel_error *err)
{
    struct keel_agent *agent = connection->agent;
    const struct keel_header *header = &request->header;
    if (!connection->process && !is_couriers(connection))
        return header->type == KEEL_MSG_HELLO
                   ? greet(connection, header, answer, err)
                   : keel_fail(err, KEEL_EINVAL, "a request came before the greeting");
    if (header->type == KEEL_MSG_AREA)
        return serve_area(connection, header, &answer->fd, err);
    if (header->type == KEEL_MSG_LEDGER && connection->process)
        return keel_memory_open_ledger(agent->memory, connection->process->rank, &answer->fd, err);
    int rc = check_epoch(agent->board, header->epoch, err);
    if (rc != KEEL_OK)
        return rc;
    if (header->type == KEEL_MSG_SEGMENT && connection->process)
        return keel_memory_segment(agent->memory, connection->process->rank, header, answer, err);
    if (header->type == KEEL_MSG_ADDRESSES && agent->board->nodes > 1)
        answer->fd = agent->meetings[is_couriers(connection) ? KEEL_PARTY_COURIERS : KEEL_PARTY_RANKS].table;
    return answer->fd >= 0 ? KEEL_OK : keel_fail(err, KEEL_EINVAL, "a request out of turn");
}

static void answer_request(struct keel_connection *connection, const struct keel_message *request)
{
    struct keel_error err;
    struct keel_message answer = keel_message_of(request->header.type, 0);
    int rc = prepare_answer(connection, request, &answer, &err);
    bool optional = request->header.type == KEEL_MSG_LEDGER ||
                    (request->header.type == KEEL_MSG_AREA && request->header.area.optional) ||
                    (request->header.type == KEEL_MSG_SEGMENT && request->header.segment.shared_out);
    /* Every rank would get the same refusal, and print it. Say it once instead. */
    if ((rc == KEEL_ENOMEM || rc == KEEL_ESYS) && !optional && !connection->agent->ending)
        keel_report_fatal(connection->agent, KEEL_FAULT_MEMORY, NULL, 0, err.text);
    else
        keel_request_answer(connection, answer, rc, &err);
}

static void on_fatal(struct keel_agent *agent, const struct keel_message *notice)
{
    const int *ranks = notice->payload;
    int count = notice->header.fatal.culprits, kind = notice->header.fatal.kind;
    if (count < 0 || (size_t)count * sizeof *ranks > notice->size)
        return;
    keel_report_fatal(agent,
                      kind == KEEL_FAULT_MEMORY || kind == KEEL_FAULT_LINK ? kind : KEEL_FAULT_MISMATCH,
                      ranks, count, (const char *)(ranks + count));
}

static struct keel_event readiness(const struct keel_page *page, const struct keel_header *header)
{
    return (struct keel_event){.type = KEEL_EV_READY,
                               .ready = {.held = {page->held[0], page->held[1]},
                                         .written_in = {page->written_in[0], page->written_in[1]},
                                         .frontier = page->frontier,
                                         .first = header->ready.first,
                                         .replaceable = header->ready.replaceable},
                               .drifted = header->ready.drifted};
}

static void on_absent(struct keel_agent *agent, int waiter, const struct keel_header *header)
{
    struct keel_board *board = agent->board;
    if (header->epoch != board->epoch || (unsigned)header->peer >= (unsigned)board->world)
        return;
    if (keel_board_page(board, header->peer))
        keel_report_absent(agent, header->peer - board->first_rank, board->first_rank + waiter);
    else if (agent->ending && agent->exit_status != KEEL_EXIT_FINISHED)
        keel_board_end(board); /* as the death of a local rank would */
    else
        keel_ask_after(agent, header->peer, board->first_rank + waiter);
}

static void take_notice_of_rank(struct keel_connection *connection, const struct keel_message *notice)
{
    struct keel_agent *agent = connection->agent;
    const struct keel_header *header = &notice->header;
    int rank = connection->process->rank;
    struct keel_event event = {0};
    switch (header->type) {
    case KEEL_MSG_ALIVE:
        keel_deaths_watch(agent, connection->process, connection->pid);
        event.type = KEEL_EV_JOINED;
        break;
    case KEEL_MSG_PROTECTS:
        event.type = KEEL_EV_PROTECTS;
        break;
    case KEEL_MSG_TIMEOUT:
        event = (struct keel_event){.type = KEEL_EV_TIMEOUT, .timeout_ns = header->timeout_ns};
        break;
    case KEEL_MSG_STEP_DONE:
        event = (struct keel_event){.type = KEEL_EV_STEP_DONE,
                                    .step = header->done.step,
                                    .stepping_ns = header->done.stepping_ns,
                                    .drifted = header->done.drifted};
        break;
    case KEEL_MSG_HALTED:
        event = (struct keel_event){
            .type = KEEL_EV_HALTED, .step = header->halted.step, .halt = header->halted.halt};
        break;
    case KEEL_MSG_TROUBLE:
        if (!agent->ending)
            keel_report_trouble(agent, rank, header->trouble, notice->size ? notice->payload : "");
        return;
    case KEEL_MSG_LEFT:
        event.type = KEEL_EV_LEFT;
        break;
    case KEEL_MSG_DIFFERS:
        event.type = KEEL_EV_DIFFERS;
        break;
    case KEEL_MSG_UNPAIRED:
        event.type = KEEL_EV_UNPAIRED;
        break;
    case KEEL_MSG_READY:
        event = readiness(&agent->board->pages[rank], header);
        event.ready.replaceable &= !keel_hosting_is_in_use(agent);
        break;
    case KEEL_MSG_KEPT:
        keel_saver_on_kept(agent, header->step);
        return;
    case KEEL_MSG_RELEASE:
        keel_memory_release(agent->memory, header->segment.serial);
        return;
    case KEEL_MSG_ABSENT:
        on_absent(agent, rank, header);
        return;
    case KEEL_MSG_CALLBACK:
        keel_callbacks_on_notice(agent, connection->process, notice);
        return;
    case KEEL_MSG_SAMPLE:
        keel_stacks_on_sample(connection, notice);
        return;
    default:
        keel_log(KEEL_WARNING, "process %d sent a message of unknown type %u", (int)connection->pid,
                 header->type);
        return;
    }
    event.epoch = header->epoch;
    keel_report_event(agent, rank, event, event.type == KEEL_EV_DIFFERS ? notice->payload : NULL);
}

void keel_request_serve(struct keel_connection *connection, const struct keel_message *message)
{
    struct keel_agent *agent = connection->agent;
    uint32_t type = message->header.type;
    if (agent->adoption && !connection->process && keel_adoption_hear(connection, message))
        return;
    if (type == KEEL_MSG_STORE && connection->process)
        keel_shared_store_ask(connection, message);
    else if (type == KEEL_MSG_CUSTODY && connection->process)
        keel_custody_serve(connection, message);
    else if (type <= KEEL_MSG_STORE || (!connection->process && !is_couriers(connection)))
        answer_request(connection, message);
    else if (type == KEEL_MSG_FATAL)
        on_fatal(agent, message);
    else if (type == KEEL_MSG_ADDRESS)
        keel_meeting_on_address(agent, connection->process ? connection->process->rank : KEEL_COURIER,
                                message);
    else if (connection->process)
        take_notice_of_rank(connection, message);
    else if (type == KEEL_MSG_REFILLED)
        agent->courier.refilling = false;
}
