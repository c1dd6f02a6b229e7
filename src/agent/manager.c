#include "agent/internal.h"

#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "control/bytes.h"

/* A caller that has gone is not noticed until it is answered. */
#define LONGEST_WAIT (3 * KEEL_SECOND)
#define TIME_TO_AGREE (30 * KEEL_SECOND)
#define MOST_FAULTS 256

/* For events after the first `after`, or, with a ticket, for the answer to an order. */
struct keel_waiter {
    struct keel_waiter *next;
    struct keel_agent *agent;
    struct keel_caller *caller;
    struct event *timer;
    uint64_t ticket;
    size_t after;
};

static struct keel_caller *dismiss(struct keel_waiter *waiter)
{
    struct keel_caller *caller = waiter->caller;
    struct keel_waiter **link = &waiter->agent->manager.waiters;
    while (*link != waiter)
        link = &(*link)->next;
    *link = waiter->next;
    event_free(waiter->timer);
    free(waiter);
    return caller;
}

static void answer_with_events(struct keel_agent *agent, struct keel_caller *caller, size_t after, bool last)
{
    json_t *answer = json_pack("{s:o, s:I}", "events", keel_events_after(agent->events, after), "next",
                               (json_int_t)keel_events_count(agent->events));
    if (last)
        json_object_set_new(answer, "status", json_integer(agent->exit_status));
    keel_desk_answer(caller, answer);
}

static void end_wait(struct keel_waiter *waiter, bool last)
{
    struct keel_waiter was = *waiter;
    if (!was.ticket)
        answer_with_events(was.agent, dismiss(waiter), was.after, last);
    else if (last)
        keel_desk_refuse(dismiss(waiter), "the job has ended");
    else
        keel_desk_refuse(dismiss(waiter),
                         "no majority of the job's nodes answers; the order holds if they come back");
}

static void on_timer(evutil_socket_t fd, short what, void *waiter)
{
    (void)fd, (void)what;
    end_wait(waiter, false);
}

static void add_waiter(struct keel_agent *agent, struct keel_caller *caller, uint64_t ticket, size_t after)
{
    struct keel_waiter *waiter = keel_allocate(1, sizeof *waiter);
    *waiter = (struct keel_waiter){
        agent->manager.waiters, agent, caller, evtimer_new(agent->base, on_timer, waiter), ticket, after};
    agent->manager.waiters = waiter;
    keel_timer_set(waiter->timer, ticket ? TIME_TO_AGREE : LONGEST_WAIT);
}

/* Refuses the caller unless the field is absent, which leaves *value alone, or a number in range. */
static bool read_number(struct keel_caller *caller, const json_t *request, const char *key, json_int_t most,
                        json_int_t *value)
{
    const json_t *field = json_object_get(request, key);
    if (field &&
        (!json_is_integer(field) || json_integer_value(field) < 0 || json_integer_value(field) > most)) {
        keel_desk_refuse(caller, "\"%s\" must be a whole number from 0 to %lld", key, (long long)most);
        return false;
    }
    *value = field ? json_integer_value(field) : *value;
    return true;
}

void keel_manager_serve_events(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    json_int_t after = 0, count = (json_int_t)keel_events_count(agent->events);
    if (!read_number(caller, request, "after", count, &after))
        return;
    if (after < count)
        answer_with_events(agent, caller, (size_t)after, false);
    else
        add_waiter(agent, caller, 0, (size_t)after);
}

void keel_manager_tell(struct keel_agent *agent)
{
    for (struct keel_waiter *waiter = agent->manager.waiters, *next; waiter; waiter = next) {
        next = waiter->next;
        if (!waiter->ticket && waiter->after < keel_events_count(agent->events))
            end_wait(waiter, false);
    }
}

void keel_manager_stop(struct keel_agent *agent)
{
    for (struct keel_waiter *waiter = agent->manager.waiters, *next; waiter; waiter = next) {
        next = waiter->next;
        end_wait(waiter, true);
    }
    json_decref(agent->manager.faults);
    agent->manager.faults = NULL;
}

static bool is_member(struct keel_agent *agent, struct keel_caller *caller)
{
    if (!keel_agent_scene(agent).view)
        keel_desk_refuse(caller, "this node has yet to join the job");
    return keel_agent_scene(agent).view;
}

static void pass_on(struct keel_agent *agent, struct keel_caller *caller, enum keel_strategy strategy,
                    int node, uint32_t epoch)
{
    struct keel_item order = {.kind = KEEL_ITEM_ORDER,
                              .order = {strategy, node, epoch, .ticket = keel_random_id()}};
    if (!is_member(agent, caller))
        return;
    add_waiter(agent, caller, order.order.ticket, 0);
    keel_report(agent, order, NULL, 0);
}

void keel_manager_serve_attach(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    (void)request;
    pass_on(agent, caller, KEEL_STRATEGY_NONE, -1, 0);
}

void keel_manager_serve_order(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    const char *name = json_string_value(json_object_get(request, "strategy"));
    json_int_t node = agent->config->node_rank, incident = 0;
    char names[200] = "";
    if (!read_number(caller, request, "node", agent->config->nnodes - 1, &node) ||
        !read_number(caller, request, "incident", UINT32_MAX, &incident))
        return;
    for (enum keel_strategy strategy = KEEL_STRATEGY_NONE + 1; strategy < KEEL_STRATEGIES; strategy++) {
        keel_append(names, sizeof names, "%s%s", *names ? ", " : "", keel_strategy_name(strategy));
        if (name && strcmp(name, keel_strategy_name(strategy)) == 0) {
            pass_on(agent, caller, strategy, (int)node, (uint32_t)incident);
            return;
        }
    }
    keel_desk_refuse(caller, "\"strategy\" must be one of %s", names);
}

static bool read_kind(const json_t *request, enum keel_fault_kind *kind)
{
    static const enum keel_fault_kind kinds[] = {KEEL_FAULT_KILLED, KEEL_FAULT_MEMORY, KEEL_FAULT_LINK};
    const char *name = json_string_value(json_object_get(request, "kind"));
    for (size_t i = 0; name && i < KEEL_COUNT_OF(kinds); i++)
        if (strcmp(name, keel_fault_kind_name(*kind = kinds[i])) == 0)
            return true;
    return false;
}

static bool read_ranks(const json_t *list, int world, int *ranks)
{
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_int_t rank = json_integer_value(json_array_get(list, i));
        if (!json_is_integer(json_array_get(list, i)) || rank < 0 || rank >= world)
            return false;
        ranks[i] = (int)rank;
    }
    return json_array_size(list) > 0;
}

/* It goes the way of a fault that Keel has found itself. */
void keel_manager_serve_fault(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    const json_t *list = json_object_get(request, "ranks");
    const char *detail = json_string_value(json_object_get(request, "message"));
    enum keel_fault_kind kind;
    char message[700];
    if (!is_member(agent, caller))
        return;
    int world = keel_roster_world(keel_agent_scene(agent).roster), count = (int)json_array_size(list);
    int *ranks = keel_allocate((size_t)count + 1, sizeof *ranks);
    if (!read_kind(request, &kind)) {
        keel_desk_refuse(caller, "\"kind\" must be killed, memory or link");
    } else if (!read_ranks(list, world, ranks)) {
        keel_desk_refuse(caller, "\"ranks\" must be a list of ranks from 0 to %d", world - 1);
    } else if (agent->ending) {
        keel_desk_refuse(caller, "the job is ending");
    } else {
        snprintf(message, sizeof message, "the manager reports a fault of rank %d%s%s%.500s", ranks[0],
                 count > 1 ? " and others" : "", detail ? ": " : "", detail ? detail : "");
        keel_desk_answer(caller, json_pack("{s:I}", "next", (json_int_t)keel_events_count(agent->events)));
        keel_report_note(agent,
                         json_pack("{s:o, s:I}", "fault", keel_fault_of(agent, kind, ranks, count, message),
                                   "halt", (json_int_t)keel_agent_course(agent)->epoch));
    }
    free(ranks);
}

static void answer_order(struct keel_agent *agent, const struct keel_item *news)
{
    static const char *const reasons[] = {
        [KEEL_REFUSED_ENDING] = "the job is ending",
        [KEEL_REFUSED_NO_LOOP] = "the job protects no state, or has yet to say so",
        [KEEL_REFUSED_NOT_ON_OFFER] = "that is not on offer",
        [KEEL_REFUSED_OUTDATED] = "that incident is no longer the one that waits for a choice",
        [KEEL_REFUSED_BUSY] = "the job is already moving its ranks",
        [KEEL_REFUSED_FIXED] = "another launcher places this job's ranks",
        [KEEL_REFUSED_NO_RANKS] = "that node has no ranks",
        [KEEL_REFUSED_NO_SPARE] = "the job has no spare node",
        [KEEL_REFUSED_NO_VACANCY] = "no lost node waits for a replacement",
        [KEEL_REFUSED_TOO_FEW] = "too few nodes would be left: see --min-nodes",
    };
    struct keel_waiter *waiter = agent->manager.waiters;
    size_t answer = (size_t)news->order.answer;
    while (waiter && waiter->ticket != news->order.ticket)
        waiter = waiter->next;
    if (!waiter)
        return;
    if (answer <= KEEL_SO_ALREADY)
        keel_desk_answer(dismiss(waiter), json_pack("{s:b, s:I}", "changed", answer == KEEL_OBEYED, "next",
                                                    (json_int_t)keel_events_count(agent->events)));
    else if (answer == KEEL_REFUSED_NOT_ON_OFFER && !keel_agent_course(agent)->offer)
        keel_desk_refuse(dismiss(waiter),
                         "cannot %s: that is not on offer, as no fault waits for a choice; a dump request "
                         "(`keel ctl dump`) saves and ends a job at any time",
                         keel_strategy_name(news->order.strategy));
    else
        keel_desk_refuse(dismiss(waiter), "cannot %s: %s",
                         news->order.strategy ? keel_strategy_name(news->order.strategy) : "attach",
                         answer < KEEL_COUNT_OF(reasons) ? reasons[answer] : "?");
}

static void tell_order(struct keel_agent *agent, const struct keel_item *news)
{
    const char *name = keel_strategy_name(news->order.strategy);
    answer_order(agent, news);
    if (news->order.answer != KEEL_OBEYED || !news->order.strategy)
        return;
    keel_events_write(agent->events, "ordered", json_pack("{s:s}", "strategy", name));
    keel_news_say(agent, news, KEEL_INFO, "the job is told to %s", name);
}

void keel_manager_on_fault(struct keel_agent *agent, json_t *fault)
{
    if (!agent->manager.faults)
        agent->manager.faults = json_array();
    if (json_array_size(agent->manager.faults) == MOST_FAULTS)
        json_array_remove(agent->manager.faults, 0);
    json_array_append_new(agent->manager.faults,
                          json_pack("{s:O?, s:O?, s:O?}", "kind", json_object_get(fault, "kind"), "ranks",
                                    json_object_get(fault, "ranks"), "hosts",
                                    json_object_get(fault, "hosts")));
}

static void tell_offer(struct keel_agent *agent, const struct keel_item *news)
{
    json_t *strategies = json_array(), *faults = agent->manager.faults;
    char names[200] = "", timeout[32];
    for (enum keel_strategy strategy = 0; strategy < KEEL_STRATEGIES; strategy++) {
        if (!(news->offer.strategies >> strategy & 1))
            continue;
        json_array_append_new(strategies, json_string(keel_strategy_name(strategy)));
        keel_append(names, sizeof names, "%s%s", *names ? ", " : "", keel_strategy_name(strategy));
    }
    keel_events_write(agent->events, "offer",
                      json_pack("{s:I, s:o, s:o}", "incident", (json_int_t)news->offer.epoch, "strategies",
                                strategies, "faults", faults ? json_copy(faults) : json_array()));
    keel_news_say(agent, news, KEEL_INFO, "the job's manager has up to %s to choose from: %s",
                  keel_format_duration(timeout, agent->config->manager_timeout_ns), names);
}

static void tell_reshaped(struct keel_agent *agent, const struct keel_item *news)
{
    const char *errand = keel_strategy_name(news->reshaped.errand);
    if (!news->reshaped.world) {
        keel_events_write(agent->events, "cancelled", json_pack("{s:s}", "strategy", errand));
        keel_news_say(agent, news, KEEL_WARNING,
                      "cannot %s after all: a node that it needs is gone, or the state could not be saved",
                      errand);
        return;
    }
    /* No duty to move follows if the job or this agent is ending, and the board is outdated all the same. */
    agent->moving |= agent->board && !agent->retired;
    keel_surveys_cancel(agent);
    keel_events_write(agent->events, "resized",
                      json_pack("{s:s, s:i, s:i}", "strategy", errand, "nodes", news->reshaped.places,
                                "world", news->reshaped.world));
    keel_news_say(agent, news, KEEL_WARNING, "the job goes on with %d rank%s on %d node%s",
                  news->reshaped.world, news->reshaped.world == 1 ? "" : "s", news->reshaped.places,
                  news->reshaped.places == 1 ? "" : "s");
}

void keel_manager_on_news(struct keel_agent *agent, const struct keel_item *news)
{
    if (news->kind == KEEL_ITEM_ORDER) {
        tell_order(agent, news);
    } else if (news->kind == KEEL_ITEM_OFFER) {
        tell_offer(agent, news);
    } else if (news->kind == KEEL_ITEM_RESHAPED) {
        tell_reshaped(agent, news);
    } else {
        keel_events_write(agent->events, "paused", json_pack("{s:I}", "step", (json_int_t)news->step));
        keel_news_say(agent, news, KEEL_INFO,
                      "the job is paused before step %" PRIu64 "; `keel ctl resume` lets it go on",
                      news->step);
    }
}
