/* The news of a job whose application keeps its own state. Every agent changes its store alike. */
#include "agent/custody.h"

#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "control/bytes.h"

/* python/keel/tft reads these. */
#define ROLL_KEY "keel/roll"
#define PARAMS_KEY "keel/params"

static void change_store(struct keel_agent *agent, enum keel_store_op op, const char *key, const char *value)
{
    struct keel_message answer, request = keel_message_of(KEEL_MSG_STORE, 0);
    request.header.store.op = op;
    request.size = strlen(key) + 1 + strlen(value);
    request.payload = keel_allocate(request.size + 1, 1);
    stpcpy(stpcpy(request.payload, key) + 1, value);
    keel_store_serve(agent->store, &request, &answer, NULL);
    free(request.payload);
    if (agent->board) {
        agent->board->store_changes++;
        keel_board_ring_all(agent->board);
    }
}

static void mark(struct keel_agent *agent, char sign, int rank)
{
    char line[16];
    snprintf(line, sizeof line, "%c%d\n", sign, rank);
    change_store(agent, KEEL_STORE_APPEND, ROLL_KEY, line);
}

void keel_custody_strike_off(struct keel_agent *agent, int world_rank)
{
    mark(agent, '-', world_rank);
}

static void tell_event(struct keel_agent *agent, const struct keel_item *news, const char *name,
                       json_t *fields)
{
    const char *path = keel_text_at(fields, "path");
    keel_events_write(agent->events, name, json_incref(fields));
    if (strcmp(name, "checkpoint") == 0)
        keel_news_say(agent, news, KEEL_WARNING,
                      "the application has saved step %lld%s%s; start it again from that checkpoint",
                      (long long)keel_number_at(fields, "step"), *path ? " in " : "", path);
    else if (strcmp(name, "unsaved") == 0)
        keel_news_say(agent, news, KEEL_ERROR, "the application cannot save: %s",
                      keel_text_at(fields, "message"));
    else
        keel_news_say(agent, news, KEEL_WARNING, "the job goes on without %zu of its ranks",
                      json_array_size(json_object_get(fields, "ranks")));
}

void keel_custody_tell_unsaved(struct keel_agent *agent, const char *why)
{
    json_t *fields = json_pack("{s:s}", "message", why);
    tell_event(agent, NULL, "unsaved", fields);
    json_decref(fields);
}

static void on_note(struct keel_agent *agent, const struct keel_item *news, const json_t *note)
{
    const json_t *fault = json_object_get(note, "fault"), *ranks = json_object_get(fault, "ranks");
    bool spoils = strcmp(keel_text_at(fault, "kind"), keel_fault_kind_name(KEEL_FAULT_MEMORY)) == 0;
    for (size_t i = 0; spoils && i < json_array_size(ranks); i++)
        mark(agent, '!', (int)json_integer_value(json_array_get(ranks, i)));
    if (json_object_get(note, "params"))
        change_store(agent, KEEL_STORE_SET, PARAMS_KEY, keel_text_at(note, "params"));
    if (*keel_text_at(note, "custody"))
        tell_event(agent, news, keel_text_at(note, "custody"), json_object_get(note, "fields"));
}

void keel_custody_on_news(struct keel_agent *agent, const struct keel_item *news)
{
    if (!keel_agent_is_custodial(agent))
        return;
    for (int i = 0; news->kind == KEEL_ITEM_LOST && i < news->loss.ranks.count; i++)
        keel_custody_strike_off(agent, news->loss.ranks.first + i);
    if (news->kind == KEEL_ITEM_EVENT && news->event.type == KEEL_EV_DIED)
        keel_custody_strike_off(agent, news->event.rank);
    if (news->size == 0 || *keel_item_text(news) != '{')
        return;
    json_t *note = json_loadb(keel_item_text(news), news->size, 0, NULL);
    on_note(agent, news, note);
    json_decref(note);
}
