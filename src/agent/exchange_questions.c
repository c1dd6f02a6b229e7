/* Questions from one place to another. The asker repeats one until it has the answer, and the other keeps
 * that until it is thanked for it. */
#include "agent/exchange_internal.h"

#define TICKS_TO_REPEAT 2
#define LONGEST_PAUSE 8 /* ticks */

struct keel_question {
    struct keel_question *next;
    uint32_t era;
    int place;       /* the other */
    uint64_t number; /* among the asker's; random at first, since another member may have held its place */
    struct keel_blob *question, *answer;

    /* At the asker. */
    struct keel_exchange_call call;
    int64_t deadline_ns;
    int pause, ticks_left;
    bool due_here; /* it is for this place, whose server has yet to see it */

    uint64_t ticket; /* at the server */
};

static uint64_t next_number(struct keel_exchange *exchange)
{
    if (!exchange->last_number)
        exchange->last_number = keel_random_id() / 2;
    return ++exchange->last_number;
}

static void destroy(struct keel_question *question)
{
    keel_blob_drop(question->question);
    keel_blob_drop(question->answer);
    free(question);
}

static struct keel_question **find(struct keel_question **list, int place, uint64_t number)
{
    while (*list && ((*list)->place != place || (*list)->number != number))
        list = &(*list)->next;
    return list;
}

static struct keel_question *unlink_at(struct keel_question **at)
{
    struct keel_question *question = *at;
    *at = question->next;
    return question;
}

static struct keel_letter letter_to(const struct keel_exchange *exchange, enum keel_letter_kind kind,
                                    int place, uint64_t number)
{
    return (struct keel_letter){.kind = kind,
                                .from = exchange->agent->board->node,
                                .to = place,
                                .id = {.name = number, .era = exchange->eras[false]}};
}

static void end(struct keel_question **at, enum keel_exchange_status status)
{
    struct keel_question *question = unlink_at(at);
    question->call.on_end(
        question->call.context,
        &(struct keel_exchange_end){status, status == KEEL_EXCHANGE_DONE ? question->answer : NULL});
    destroy(question);
}

static void put(struct keel_exchange *exchange, struct keel_question *question)
{
    question->ticks_left = question->pause;
    question->pause = KEEL_LESSER(2 * question->pause, LONGEST_PAUSE);
    question->due_here = question->place == exchange->agent->board->node;
    if (question->due_here)
        event_active(exchange->ending, 0, 0);
    else
        keel_ways_send(exchange, letter_to(exchange, KEEL_LETTER_QUESTION, question->place, question->number),
                       question->question);
}

void keel_questions_ask(struct keel_exchange *exchange, int place, struct keel_exchange_call call)
{
    struct keel_question *question = keel_allocate(1, sizeof *question);
    int64_t now_ns = keel_now(), timeout_ns = keel_exchange_timeout_ns(exchange, &call);
    *question = (struct keel_question){.next = exchange->asked,
                                       .era = exchange->eras[false],
                                       .place = place,
                                       .number = next_number(exchange),
                                       .question = keel_blob_of(call.data, call.size),
                                       .call = call,
                                       .deadline_ns = now_ns + KEEL_LESSER(timeout_ns, KEEL_NEVER - now_ns),
                                       .pause = TICKS_TO_REPEAT};
    exchange->asked = question;
    put(exchange, question);
    keel_exchange_keep_ticking(exchange);
}

static void give_answer(struct keel_exchange *exchange, struct keel_question *heard)
{
    if (heard->place != exchange->agent->board->node) {
        keel_ways_send(exchange, letter_to(exchange, KEEL_LETTER_ANSWER, heard->place, heard->number),
                       heard->answer);
        return;
    }
    struct keel_question *asked = *find(&exchange->asked, heard->place, heard->number);
    if (asked && !asked->answer)
        asked->answer = keel_blob_share(heard->answer);
    destroy(unlink_at(find(&exchange->heard, heard->place, heard->number)));
    event_active(exchange->ending, 0, 0);
}

void keel_exchange_answer(struct keel_agent *agent, uint64_t ticket, const void *answer, size_t size)
{
    struct keel_question *question = agent->exchange ? agent->exchange->heard : NULL;
    while (question && question->ticket != ticket)
        question = question->next;
    if (!question || question->answer)
        return;
    question->answer = keel_blob_of(answer, size);
    give_answer(agent->exchange, question);
}

static void serve(struct keel_exchange *exchange, int place, uint64_t number, const struct keel_blob *data)
{
    struct keel_question *question = *find(&exchange->heard, place, number), **at;
    if (question && question->answer)
        give_answer(exchange, question);
    if (question || !exchange->server)
        return;
    question = keel_allocate(1, sizeof *question);
    *question = (struct keel_question){.next = exchange->heard,
                                       .era = exchange->eras[false],
                                       .place = place,
                                       .number = number,
                                       .ticket = next_number(exchange)};
    exchange->heard = question;
    if (!exchange->server(exchange->server_context, question->ticket, place, data->data, data->size) &&
        *(at = find(&exchange->heard, place, number)))
        destroy(unlink_at(at));
}

void keel_questions_hear(struct keel_exchange *exchange, const struct keel_letter *letter,
                         struct keel_blob *data)
{
    struct keel_question **at;
    if (!exchange->eras[false] || letter->id.era != exchange->eras[false] ||
        letter->to != exchange->agent->board->node)
        return;
    if (letter->kind == KEEL_LETTER_QUESTION) {
        serve(exchange, letter->from, letter->id.name, data);
    } else if (letter->kind == KEEL_LETTER_ANSWER) {
        keel_ways_send(exchange, letter_to(exchange, KEEL_LETTER_THANKS, letter->from, letter->id.name),
                       NULL);
        if (*(at = find(&exchange->asked, letter->from, letter->id.name)) && !(*at)->answer) {
            (*at)->answer = keel_blob_share(data);
            end(at, KEEL_EXCHANGE_DONE);
        }
    } else if (letter->kind == KEEL_LETTER_THANKS &&
               *(at = find(&exchange->heard, letter->from, letter->id.name))) {
        destroy(unlink_at(at));
    }
}

/* A handler may change the list, so each search begins anew. */
void keel_questions_work_locally(struct keel_exchange *exchange)
{
    for (struct keel_question **at = &exchange->asked, *question; (question = *at);) {
        if (question->answer) {
            end(at, KEEL_EXCHANGE_DONE);
        } else if (question->due_here) {
            struct keel_blob *data = keel_blob_share(question->question);
            question->due_here = false;
            serve(exchange, question->place, question->number, data);
            keel_blob_drop(data);
        } else {
            at = &question->next;
            continue;
        }
        at = &exchange->asked;
    }
}

void keel_questions_tick(struct keel_exchange *exchange)
{
    int64_t now_ns = keel_now();
    for (struct keel_question **at = &exchange->asked; *at;) {
        if (now_ns < (*at)->deadline_ns) {
            at = &(*at)->next;
            continue;
        }
        end(at, KEEL_EXCHANGE_TIMED_OUT);
        at = &exchange->asked;
    }
    for (struct keel_question *question = exchange->asked; question; question = question->next)
        if (--question->ticks_left == 0)
            put(exchange, question);
}

void keel_questions_drop_old(struct keel_exchange *exchange)
{
    while (exchange->heard)
        destroy(unlink_at(&exchange->heard));
    for (struct keel_question **at = &exchange->asked; *at;) {
        if ((*at)->era == exchange->eras[false]) {
            at = &(*at)->next;
            continue;
        }
        end(at, KEEL_EXCHANGE_DROPPED);
        at = &exchange->asked;
    }
}
