/* Every agent holds the whole store, so it outlives any node. A request goes round as a note, all agents
 * serve the notes in the same order, and the one that was asked answers. Reads go round too: a rank must see
 * what another has set before a barrier. */
#include "agent/internal.h"

#include <string.h>

#include "base/error.h"
#include "control/bytes.h"

#define LARGEST_SHARED_REQUEST (32 * KEEL_MIB)

struct note {
    char marker;
    int32_t op;
    int64_t number;
    uint64_t connection;
    /* The request's payload follows. */
};

static void serve(struct keel_agent *agent, const struct keel_message *request, struct keel_connection *asker)
{
    int op = request->header.store.op;
    bool changes = op != KEEL_STORE_GET && op != KEEL_STORE_COUNT;
    struct keel_message answer = keel_message_of(KEEL_MSG_STORE, 0);
    struct keel_error err;
    int rc = changes || asker ? keel_store_serve(agent->store, request, &answer, &err) : KEEL_OK;
    if (changes && agent->board) {
        agent->board->store_changes++;
        keel_board_ring_all(agent->board);
    }
    if (asker)
        keel_request_answer(asker, answer, rc, &err);
}

void keel_shared_store_ask(struct keel_connection *connection, const struct keel_message *request)
{
    struct keel_agent *agent = connection->agent;
    struct keel_error err;
    if (!agent->peers || agent->released) {
        serve(agent, request, connection);
        return;
    }
    if (request->size > LARGEST_SHARED_REQUEST) {
        keel_request_answer(
            connection, keel_message_of(KEEL_MSG_STORE, 0),
            keel_fail(&err, KEEL_EINVAL, "on several nodes the store takes values of up to 32 MiB"), &err);
        return;
    }
    struct keel_bytes text = {0};
    *(struct note *)keel_bytes_insert(&text, 0, sizeof(struct note)) = (struct note){
        KEEL_STORE_NOTE, request->header.store.op, request->header.store.number, connection->serial};
    keel_bytes_append(&text, request->payload, request->size);
    keel_report(agent, (struct keel_item){.kind = KEEL_ITEM_NOTE, .start = agent->course.starts}, text.data,
                text.size);
    keel_bytes_free(&text);
}

void keel_shared_store_on_note(struct keel_agent *agent, const struct keel_item *item)
{
    const struct note *note = (const struct note *)keel_item_text(item);
    if (item->size < sizeof *note)
        return;
    struct keel_message request = keel_message_of(KEEL_MSG_STORE, 0);
    request.header.store.op = note->op;
    request.header.store.number = note->number;
    request.payload = (void *)(note + 1);
    request.size = item->size - sizeof *note;
    serve(agent, &request,
          item->origin == agent->member ? keel_connection_by_serial(agent, note->connection) : NULL);
}
