#include "agent/custody.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "agent/adoption.h"
#include "base/json.h"
#include "control/bytes.h"

/* A recovery has fewer phases than this, each of which the ranks limit themselves. */
#define LIMITS_IN_A_RECOVERY 16

struct plea {
    struct keel_agent *agent;
    int rank;
    const json_t *fields;
};

static bool is_set(const struct plea *plea, const char *key)
{
    return json_is_true(json_object_get(plea->fields, key));
}

static void order(struct keel_agent *agent, enum keel_strategy strategy, uint32_t epoch)
{
    keel_report(agent,
                (struct keel_item){.kind = KEEL_ITEM_ORDER,
                                   .order = {.strategy = strategy, .node = -1, .epoch = epoch}},
                NULL, 0);
}

bool keel_custody_order_dump(struct keel_agent *agent)
{
    if (!keel_agent_is_custodial(agent) || agent->ending)
        return false;
    if (agent->dumps_alone || keel_cluster_is_adrift(agent->cluster))
        return agent->dumps_alone || keel_custody_dump_alone(agent);
    order(agent, KEEL_STRATEGY_DUMP, 0);
    return true;
}

/* ---- What ranks say ---- */

static struct keel_event event_of(const struct plea *plea, enum keel_event_type type)
{
    return (struct keel_event){.type = type,
                               .epoch = (uint32_t)keel_number_at(plea->fields, "epoch"),
                               .step = (uint64_t)keel_number_at(plea->fields, "step")};
}

/* Takes over the note. */
static void report_event(const struct plea *plea, struct keel_event event, json_t *note)
{
    char *text = note ? json_dumps(note, JSON_COMPACT) : NULL;
    json_decref(note);
    keel_report_event(plea->agent, plea->rank, event, text);
    free(text);
}

/* Without a list, the rank means itself. */
static json_t *fault_of(const struct plea *plea)
{
    const json_t *list = json_object_get(plea->fields, "ranks");
    const struct keel_board *board = plea->agent->board;
    int count = list ? (int)json_array_size(list) : 1;
    int *ranks = keel_allocate((size_t)count + 1, sizeof *ranks);
    for (int i = 0; i < count; i++)
        ranks[i] = list ? (int)((uint64_t)json_integer_value(json_array_get(list, (size_t)i)) %
                                (uint64_t)board->world)
                        : board->first_rank + plea->rank;
    enum keel_fault_kind kind = KEEL_FAULT_EXITED;
    for (enum keel_fault_kind named = 0; named <= KEEL_FAULT_SLOW; named++)
        if (strcmp(keel_text_at(plea->fields, "kind"), keel_fault_kind_name(named)) == 0)
            kind = named;
    json_t *fault = keel_fault_of(plea->agent, kind, ranks, count, keel_text_at(plea->fields, "message"));
    free(ranks);
    if (*keel_text_at(plea->fields, "code"))
        json_object_set(fault, "code", json_object_get(plea->fields, "code"));
    return fault;
}

static json_t *note_of_event(const char *name, json_t *fields)
{
    return json_pack("{s:s, s:o}", "custody", name, "fields", fields);
}

static uint32_t abilities_of(const struct plea *plea)
{
    const struct keel_agent *agent = plea->agent;
    bool replaces = !agent->adoption || agent->adoption->ranks[plea->rank].restarted == KEEL_BY_ANYBODY;
    bool saves = agent->config->on_fault != KEEL_ON_FAULT_EXIT;
    return keel_strategy_bit(KEEL_STRATEGY_EXIT) | keel_strategy_bit(KEEL_STRATEGY_RETRY) |
           (saves ? keel_strategy_bit(KEEL_STRATEGY_DUMP) : 0) |
           (replaces && is_set(plea, "arf") ? keel_strategy_bit(KEEL_STRATEGY_RECOVER) : 0) |
           (replaces && is_set(plea, "zit")
                ? keel_strategy_bit(KEEL_STRATEGY_DOWNGRADE) | keel_strategy_bit(KEEL_STRATEGY_UPGRADE)
                : 0);
}

static void on_join(const struct plea *plea)
{
    report_event(plea, event_of(plea, KEEL_EV_PROTECTS), NULL);
}

static void on_step(const struct plea *plea)
{
    const struct keel_config *config = plea->agent->config;
    struct keel_event custody = event_of(plea, KEEL_EV_CUSTODY);
    custody.abilities = abilities_of(plea);
    custody.timeout_ns =
        config->replace_timeout_ns + LIMITS_IN_A_RECOVERY * (config->callbacks.limit_ns + 10 * KEEL_SECOND);
    report_event(plea, custody, NULL);
    report_event(plea, event_of(plea, KEEL_EV_STEP_DONE), NULL);
}

static void on_trouble(const struct plea *plea)
{
    report_event(plea, event_of(plea, KEEL_EV_TROUBLE), json_pack("{s:o}", "fault", fault_of(plea)));
}

static void on_fault(const struct plea *plea)
{
    keel_report_note(plea->agent, json_pack("{s:o}", "fault", fault_of(plea)));
}

static void on_resign(const struct plea *plea)
{
    keel_report_dismissal(plea->agent, plea->rank, fault_of(plea));
}

static void on_evict(const struct plea *plea)
{
    keel_report_note(plea->agent, json_pack("{s:o, s:I}", "fault", fault_of(plea), "halt",
                                            keel_number_at(plea->fields, "epoch")));
}

static void on_failed(const struct plea *plea)
{
    json_t *fault = fault_of(plea);
    json_object_set_new(fault, "ends_recovery", json_true());
    report_event(plea, event_of(plea, KEEL_EV_FAILED), json_pack("{s:o}", "fault", fault));
}

static void on_resume(const struct plea *plea)
{
    json_t *isolated = json_object_get(plea->fields, "isolated");
    struct keel_event event = event_of(plea, KEEL_EV_RESTORED);
    event.count = (int)json_array_size(isolated);
    event.drifted = !is_set(plea, "exact");
    event.ready.frontier = KEEL_GREATER((uint64_t)keel_number_at(plea->fields, "reached"), event.step) + 1;
    if (event.count > 0 && is_set(plea, "first"))
        keel_report_note(plea->agent, note_of_event("isolated", json_pack("{s:O}", "ranks", isolated)));
    report_event(plea, event, NULL);
}

static void on_halted(const struct plea *plea)
{
    struct keel_event event = event_of(plea, KEEL_EV_HALTED);
    event.halt = (uint32_t)keel_number_at(plea->fields, "halt");
    report_event(plea, event, NULL);
}

static void on_leave(const struct plea *plea)
{
    plea->agent->board->pages[plea->rank].phase = KEEL_PHASE_EPILOGUE;
    report_event(plea, event_of(plea, KEEL_EV_LEFT), NULL);
}

static void end(struct keel_agent *agent, int status, json_t *note)
{
    char *text = json_dumps(note, JSON_COMPACT);
    json_decref(note);
    keel_report(agent,
                (struct keel_item){.kind = KEEL_ITEM_END, .end = {.status = status, .signal = SIGTERM}}, text,
                text ? strlen(text) : 0);
    free(text);
}

static void on_saved(const struct plea *plea)
{
    end(plea->agent, KEEL_EXIT_SAVED,
        note_of_event("checkpoint", json_pack("{s:s, s:I}", "path", keel_text_at(plea->fields, "path"),
                                              "step", keel_number_at(plea->fields, "step"))));
}

static void on_unsaved(const struct plea *plea)
{
    if (keel_number_at(plea->fields, "epoch") == plea->agent->course.epoch)
        end(plea->agent, KEEL_EXIT_FAILED,
            note_of_event("unsaved", json_pack("{s:s}", "message", keel_text_at(plea->fields, "message"))));
}

/* Another launcher's signal to a rank is the only warning that the job gets. */
static void on_signal(const struct plea *plea)
{
    if (plea->agent->adoption)
        keel_custody_order_dump(plea->agent);
}

/* The manager lived in a rank that has died, and would come back with it. */
static void on_orphaned(const struct plea *plea)
{
    bool recovers = keel_agent_course(plea->agent)->offer & keel_strategy_bit(KEEL_STRATEGY_RECOVER);
    order(plea->agent, recovers ? KEEL_STRATEGY_RECOVER : KEEL_STRATEGY_DUMP,
          (uint32_t)keel_number_at(plea->fields, "epoch"));
}

static const struct {
    const char *what;
    void (*hear)(const struct plea *plea);
} pleas[] = {
    {"join", on_join},     {"step", on_step},         {"trouble", on_trouble}, {"fault", on_fault},
    {"resign", on_resign}, {"evict", on_evict},       {"failed", on_failed},   {"resume", on_resume},
    {"halted", on_halted}, {"leave", on_leave},       {"saved", on_saved},     {"unsaved", on_unsaved},
    {"signal", on_signal}, {"orphaned", on_orphaned},
};

/* Hearing it may close the connection, so the answer goes first. */
void keel_custody_serve(struct keel_connection *connection, const struct keel_message *request)
{
    struct keel_agent *agent = connection->agent;
    json_t *fields = json_loadb(request->payload, request->size, 0, NULL);
    struct plea plea = {agent, connection->process->rank, fields};
    struct keel_message answer = keel_message_of(KEEL_MSG_CUSTODY, 0);
    const struct keel_course *course = keel_agent_course(agent);
    char text[200];
    answer.payload = text;
    answer.size = (size_t)snprintf(
        text, sizeof text, "{\"job\": \"%s\", \"epoch\": %u, \"new\": %d, \"replace_ms\": %" PRId64 "}",
        agent->job_id, course->epoch, course->custody.kept && course->epoch != course->custody.since,
        agent->config->replace_timeout_ns / KEEL_MS);
    keel_request_answer(connection, answer, KEEL_OK, NULL);
    for (size_t i = 0; i < KEEL_COUNT_OF(pleas); i++)
        if (strcmp(keel_text_at(fields, "what"), pleas[i].what) == 0 &&
            (!agent->ending || pleas[i].hear == on_fault))
            pleas[i].hear(&plea);
    json_decref(fields);
}

void keel_custody_serve_params(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    json_t *text = json_object_get(request, "text");
    if (!json_is_string(text)) {
        keel_desk_refuse(caller, "\"text\" must be a string");
        return;
    }
    keel_desk_answer(caller, json_object());
    keel_report_note(agent, json_pack("{s:O}", "params", text));
}
