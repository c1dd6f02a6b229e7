/* Any node may ask, by a note. The controller reads its file and answers with another, and as notes reach all
 * members in one order, all hold the same settings. A request that is open when the controller is lost is
 * answered by the next. */
#include "agent/reconfigure.h"

#include <stdio.h>
#include <string.h>

#include "agent/exchange.h"
#include "agent/internal.h"
#include "base/settings_mpi.h"
#include "base/text.h"
#include "control/bytes.h"

/* Shorter than a caller's patience. */
#define TIME_TO_AGREE (4 * KEEL_SECOND)
#define OLD_ONES_STAY "the old settings stay"

enum { MESSAGE_SIZE = 1200 };

enum note_kind {
    NOTE_REQUEST,  /* values: the sender's, if it has a file, in case that the controller has none */
    NOTE_SETTINGS, /* values: the job's */
    NOTE_REFUSAL,  /* text: what is wrong with the controller's file */
    NOTE_NO_FILE,
};

struct note {
    char marker;
    uint8_t kind;
    int32_t node;     /* whose values follow */
    uint64_t answers; /* the number of the last request among the news, or 0 at the start */
};

struct keel_reconfiguring {
    /* In this life as a member. */
    uint64_t member;
    struct keel_bytes settings; /* the last NOTE_SETTINGS */
    struct keel_bytes request;  /* the last NOTE_REQUEST, until it is answered */
    uint64_t request_number, own_request_number;
    int own_requests_under_way;
    bool answering;

    struct keel_bytes callers; /* pointers */
    struct event *timer;
    char warnings[MESSAGE_SIZE]; /* for the callers */
};

static struct keel_mpi_values values_in(const struct keel_bytes *note)
{
    return (struct keel_mpi_values){note->data + sizeof(struct note), note->size - sizeof(struct note)};
}

static const struct note *head_of(const struct keel_bytes *note)
{
    return (const struct note *)note->data;
}

static void keep(struct keel_bytes *kept, const void *note, size_t size)
{
    keel_bytes_free(kept);
    keel_bytes_append(kept, note, size);
}

static void send_note(struct keel_agent *agent, struct note head, const void *body, size_t size)
{
    struct keel_bytes text = {0};
    struct note *note = keel_bytes_insert(&text, 0, sizeof *note);
    note->marker = KEEL_SETTINGS_NOTE;
    note->kind = head.kind;
    note->node = head.node;
    note->answers = head.answers;
    keel_bytes_append(&text, body, size);
    keel_report(agent, (struct keel_item){.kind = KEEL_ITEM_NOTE}, text.data, text.size);
    keel_bytes_free(&text);
}

static struct keel_reconfiguring *state_of(const struct keel_agent *agent)
{
    struct keel_reconfiguring *state = agent->reconfiguring;
    if (state->member != agent->member) {
        keel_bytes_free(&state->settings);
        keel_bytes_free(&state->request);
        state->member = agent->member;
        state->request_number = state->own_request_number = 0;
        state->own_requests_under_way = 0;
        state->answering = false;
    }
    return state;
}

bool keel_reconfigure_is_settled(const struct keel_agent *agent)
{
    return !agent->peers || state_of(agent)->settings.size > 0;
}

/* ---- This node's file and settings ---- */

static void say_warning(void *agent, const char *text)
{
    keel_agent_say(agent, KEEL_WARNING, "warning: %s", text);
}

static void collect_warning(void *warnings, const char *text)
{
    keel_append(warnings, MESSAGE_SIZE, "\nwarning: %s", text);
}

static int read_own_file(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_mpi_values file, *kept = &agent->config->mpi_layers->file;
    int rc =
        keel_mpi_file_read(agent->config, true, (struct keel_mpi_listener){say_warning, agent}, &file, err);
    if (rc == KEEL_OK) {
        free(kept->data);
        *kept = file;
    }
    return rc;
}

static struct keel_mpi_values resolve(const struct keel_agent *agent, struct keel_mpi_values file)
{
    struct keel_mpi_values values;
    if (keel_mpi_resolve(agent->config, file, &values, NULL) != KEEL_OK)
        keel_out_of_memory();
    return values;
}

/* By key, as mpi.conf spells them. */
static json_t *current_values(const struct keel_config *config)
{
    json_t *values = json_object();
    char buffer[32];
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (setting->mpi_key)
            json_object_set_new(values, setting->mpi_key,
                                keel_json_text(keel_mpi_spelling(config, setting, buffer)));
    return values;
}

/* Returns the values that have changed. */
static json_t *follow(struct keel_agent *agent, const void *note, size_t size)
{
    struct keel_bytes *settings = &state_of(agent)->settings;
    struct keel_error err;
    json_t *before = current_values(agent->config), *value;
    const char *key;
    keep(settings, note, size);
    if (keel_config_follow_mpi(agent->config, values_in(settings), head_of(settings)->node,
                               (struct keel_mpi_listener){say_warning, agent}, &err) != KEEL_OK)
        say_warning(agent, err.text);
    keel_exchange_reconfigure(agent);
    json_t *changed = current_values(agent->config);
    json_object_foreach(before, key, value)
    {
        if (json_equal(value, json_object_get(changed, key)))
            json_object_del(changed, key);
    }
    json_decref(before);
    return changed;
}

/* ---- Asking ---- */

static void answer_callers(struct keel_reconfiguring *state, bool refused, const char *message)
{
    char text[2 * MESSAGE_SIZE];
    snprintf(text, sizeof text, "%s%s", message, refused ? "" : state->warnings);
    for (size_t i = 0; i < state->callers.size / sizeof(void *); i++)
        keel_desk_answer(((void **)state->callers.data)[i],
                         json_pack("{s:o}", refused ? "error" : "message", keel_json_text(text)));
    keel_bytes_free(&state->callers);
    evtimer_del(state->timer);
}

static void on_timer(evutil_socket_t fd, short what, void *state)
{
    (void)fd, (void)what;
    answer_callers(state, true, "the controller has not answered yet; the request stays open");
}

/* A file that is bad here goes no further. */
static int ask(struct keel_agent *agent, struct keel_error *err)
{
    struct keel_reconfiguring *state = state_of(agent);
    struct keel_mpi_values file, offer = {0};
    *state->warnings = '\0';
    int rc = keel_mpi_file_read(agent->config, true,
                                (struct keel_mpi_listener){collect_warning, state->warnings}, &file, err);
    if (rc != KEEL_OK)
        return rc;
    if (file.size > 0)
        offer = resolve(agent, file);
    state->own_requests_under_way++;
    send_note(agent, (struct note){.kind = NOTE_REQUEST, .node = (int32_t)agent->config->node_rank},
              offer.data, offer.size);
    free(offer.data);
    free(file.data);
    return KEEL_OK;
}

static void refuse(struct keel_agent *agent, const char *why)
{
    char message[MESSAGE_SIZE];
    snprintf(message, sizeof message, "%s; " OLD_ONES_STAY, why);
    keel_agent_say(agent, KEEL_ERROR, "%s", message);
    answer_callers(agent->reconfiguring, true, message);
}

void keel_reconfigure(struct keel_agent *agent)
{
    struct keel_error err;
    if (agent->ending)
        answer_callers(agent->reconfiguring, true, "the job is ending");
    else if (!keel_agent_scene(agent).view)
        refuse(agent, "cannot read mpi.conf again before this node has joined the job");
    else if (ask(agent, &err) != KEEL_OK)
        refuse(agent, err.text);
}

void keel_reconfigure_serve(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    (void)request;
    struct keel_reconfiguring *state = agent->reconfiguring;
    if (state->callers.size == 0)
        keel_timer_set(state->timer, TIME_TO_AGREE);
    keel_bytes_append(&state->callers, &caller, sizeof(void *));
    keel_reconfigure(agent);
}

/* ---- The controller's answer ---- */

static void send_own_settings(struct keel_agent *agent, uint64_t answers)
{
    struct keel_mpi_values values = resolve(agent, agent->config->mpi_layers->file);
    struct note head = {.kind = NOTE_SETTINGS, .node = (int32_t)agent->config->node_rank, .answers = answers};
    send_note(agent, head, values.data, values.size);
    free(values.data);
}

static void answer_request(struct keel_agent *agent, const struct keel_reconfiguring *state)
{
    const struct keel_mpi_values *file = &agent->config->mpi_layers->file, offer = values_in(&state->request);
    struct note head = {.node = (int32_t)agent->config->node_rank, .answers = state->request_number};
    struct keel_error err;
    bool had_file = file->size > 0;
    if (read_own_file(agent, &err) != KEEL_OK) {
        head.kind = NOTE_REFUSAL;
        send_note(agent, head, err.text, strlen(err.text));
    } else if (had_file || file->size > 0) {
        send_own_settings(agent, head.answers);
    } else {
        head.kind = offer.size > 0 ? NOTE_SETTINGS : NOTE_NO_FILE;
        head.node = head_of(&state->request)->node;
        send_note(agent, head, offer.data, offer.size);
    }
}

void keel_reconfigure_go_on(struct keel_agent *agent)
{
    struct keel_reconfiguring *state = state_of(agent);
    bool settled = keel_reconfigure_is_settled(agent);
    if ((settled && state->request.size == 0) || state->answering || !keel_agent_scene(agent).view ||
        !keel_cluster_leads(agent->cluster))
        return;
    state->answering = true;
    if (settled)
        answer_request(agent, state);
    else
        send_own_settings(agent, 0);
}

/* ---- News ---- */

static void describe_changes(const char *file, json_t *changed, char message[MESSAGE_SIZE])
{
    const char *key, *separator = "";
    json_t *value;
    snprintf(message, MESSAGE_SIZE, "reconfigured %s%s: %s", *file ? "from " : "without an mpi.conf", file,
             json_object_size(changed) ? "" : "nothing has changed");
    json_object_foreach(changed, key, value)
    {
        keel_append(message, MESSAGE_SIZE, "%s%s=%s", separator, key, json_string_value(value));
        separator = ", ";
    }
}

static void take_new_settings(struct keel_agent *agent, const struct keel_item *item,
                              char message[MESSAGE_SIZE])
{
    struct keel_error err;
    if (item->origin != agent->member && read_own_file(agent, &err) != KEEL_OK)
        keel_agent_say(agent, KEEL_ERROR, "%s; node %d keeps what it has read before", err.text,
                       (int)agent->config->node_rank);
    json_t *changed = follow(agent, keel_item_text(item), item->size);
    const char *file = agent->config->mpi.conf;
    describe_changes(file, changed, message);
    keel_events_write(agent->events, "reconfigured",
                      json_pack("{s:o, s:o}", "file", keel_json_text(file), "changed", changed));
}

static void on_answer(struct keel_agent *agent, const struct keel_item *item, const struct note *note)
{
    struct keel_reconfiguring *state = state_of(agent);
    char message[MESSAGE_SIZE] = "there is no mpi.conf to read; " OLD_ONES_STAY;
    bool refused = note->kind == NOTE_REFUSAL, asked_here = state->own_request_number > 0;
    if (note->kind == NOTE_SETTINGS)
        take_new_settings(agent, item, message);
    else if (refused)
        snprintf(message, sizeof message, "on node %d, %s; " OLD_ONES_STAY, note->node,
                 (const char *)(note + 1));
    if (asked_here || item->origin == agent->member)
        keel_agent_say(agent, refused ? KEEL_ERROR : KEEL_INFO, "%s", message);
    else
        keel_log(refused ? KEEL_ERROR : KEEL_INFO, "%s", message);
    if (note->answers >= state->request_number)
        keel_bytes_free(&state->request);
    if (asked_here && note->answers >= state->own_request_number && state->own_requests_under_way == 0) {
        state->own_request_number = 0;
        answer_callers(state, refused, message);
    }
}

void keel_reconfigure_on_note(struct keel_agent *agent, const struct keel_item *item)
{
    struct keel_reconfiguring *state = state_of(agent);
    const struct note *note = (const struct note *)keel_item_text(item);
    bool own = item->origin == agent->member;
    if (item->size < sizeof *note)
        return;
    if (note->kind == NOTE_REQUEST) {
        keep(&state->request, note, item->size);
        state->request_number = item->number;
        state->own_request_number = own ? item->number : state->own_request_number;
        state->own_requests_under_way -= own;
        return;
    }
    state->answering &= !own;
    if (note->answers > 0)
        on_answer(agent, item, note);
    else if (!keel_reconfigure_is_settled(agent))
        json_decref(follow(agent, note, item->size));
}

/* ---- Nodes that join late ---- */

struct keel_blob *keel_reconfigure_pack(const struct keel_agent *agent, struct keel_blob *rest)
{
    const struct keel_bytes *settings = &state_of(agent)->settings;
    struct keel_bytes packed = {0};
    uint64_t size = settings->size;
    keel_bytes_append(&packed, &size, sizeof size);
    keel_bytes_append(&packed, settings->data, settings->size);
    keel_bytes_append(&packed, rest->data, rest->size);
    struct keel_blob *baggage = keel_blob_of(packed.data, packed.size);
    keel_bytes_free(&packed);
    keel_blob_drop(rest);
    return baggage;
}

struct keel_blob *keel_reconfigure_unpack(struct keel_agent *agent, const struct keel_blob *baggage)
{
    uint64_t size;
    if (!baggage || baggage->size < sizeof size)
        return NULL;
    memcpy(&size, baggage->data, sizeof size);
    if (size > baggage->size - sizeof size)
        return NULL;
    if (size >= sizeof(struct note))
        json_decref(follow(agent, baggage->data + sizeof size, size));
    return keel_blob_of(baggage->data + sizeof size + size, baggage->size - sizeof size - size);
}

/* ---- The desk, and the agent's life ---- */

void keel_settings_serve(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    (void)request;
    json_t *settings = json_object();
    char buffer[32];
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        json_object_set_new(settings, setting->name,
                            json_pack("{s:o, s:o}", "text",
                                      keel_json_text(keel_setting_text(agent->config, setting, buffer)),
                                      "source", keel_json_text(keel_config_source(agent->config, setting))));
    keel_desk_answer(caller, json_pack("{s:o}", "settings", settings));
}

void keel_reconfigure_start(struct keel_agent *agent)
{
    struct keel_reconfiguring *state = agent->reconfiguring = keel_allocate(1, sizeof *state);
    state->timer = evtimer_new(agent->base, on_timer, state);
}

void keel_reconfigure_stop(struct keel_agent *agent)
{
    struct keel_reconfiguring *state = agent->reconfiguring;
    answer_callers(state, true, "the job has ended");
    event_free(state->timer);
    keel_bytes_free(&state->settings);
    keel_bytes_free(&state->request);
    free(state);
    agent->reconfiguring = NULL;
}
