/* Keel's own events. Each has a rule named keel.EVENT, or keel.fault.KIND, that says what it means. */
#include <jansson.h>
#include <stdlib.h>

#include "base/text.h"
#include "diagnose/reader.h"

#define FORMAT_VERSION 1 /* of events and of records */
#define LATEST_SECOND 1e11
#define BAD_USAGE_STATUS 2
#define SAVED_STATUS 75

static int32_t number_of(const json_t *value)
{
    json_int_t number = json_is_integer(value) ? json_integer_value(value) : KEEL_NONE;
    return number < 0 || number > INT32_MAX ? KEEL_NONE : (int32_t)number;
}

static struct keel_span span_of(const json_t *value)
{
    return (struct keel_span){json_string_value(value), json_string_length(value)};
}

static bool says(const json_t *object, const char *key, const char *text)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, text) == 0;
}

/* A rank's record has no kind of its own: it is what the rank was doing. */
static const char *kind_of_record(const json_t *record)
{
    const json_t *wait = json_object_get(record, "wait");
    if (says(record, "process", "dead"))
        return "dead";
    if (json_is_string(json_object_get(record, "section")))
        return "busy";
    if (json_is_true(json_object_get(wait, "long")))
        return "waiting";
    return json_is_object(wait) ? "" : "elsewhere";
}

/* A fault's message may give its kind a narrower meaning. */
static const char *kind_of_fault(const json_t *fault, const char *kind)
{
    static const struct {
        const char *kind, *text, *narrower;
    } meanings[] = {
        {"memory", "SIGBUS in ", "page"},
        {"memory", "has a memory error", "memory"},
        {"memory", "Too many open files", "descriptors"},
        {"memory", "shared memory", "shortage"},
        {"link", "has a link error", "link"},
        {"link", "was killed by", "helper"},
        {"link", "cannot be served", "set-up"},
        {"link", "have not reached each other", "set-up"},
        {"link", "needs libfabric", "set-up"},
        {"link", "provider", "set-up"},
        {"absent", "--join-timeout", "set-up"},
        {"mismatch", " is refused, as ", "checkpoint"},
    };
    const char *message = json_string_value(json_object_get(fault, "message"));
    if (json_object_get(fault, "abort_code"))
        return "aborted";
    for (size_t i = 0; message && i < KEEL_COUNT_OF(meanings); i++)
        if (says(fault, "kind", meanings[i].kind) && strstr(message, meanings[i].text))
            return meanings[i].narrower;
    return kind;
}

const struct keel_rule *keel_rule_of_status(const struct keel_rules *rules, int32_t status)
{
    return keel_rules_find(rules, status == 0                  ? "keel.finished"
                                  : status == SAVED_STATUS     ? "keel.saved"
                                  : status == BAD_USAGE_STATUS ? "keel.refused"
                                                               : "keel.failed");
}

static const struct keel_rule *rule_of(const struct keel_rules *rules, const json_t *event)
{
    const char *name = json_string_value(json_object_get(event, "event"));
    const char *kind = json_string_value(json_object_get(event, "kind"));
    if (!name || !json_object_get(event, "job") || !json_object_get(event, "version"))
        return NULL;
    if (strcmp(name, "finished") == 0)
        return keel_rule_of_status(rules, number_of(json_object_get(event, "status")));
    if (strcmp(name, "fault") == 0)
        kind = kind_of_fault(event, kind);
    if (strcmp(name, "record") == 0)
        kind = kind_of_record(event);
    char *plain = keel_format("keel.%s", name), *of_kind = keel_format("keel.%s.%s", name, kind ? kind : "");
    const struct keel_rule *rule = keel_rules_find(rules, of_kind);
    if (!rule)
        rule = keel_rules_find(rules, plain);
    free(plain);
    free(of_kind);
    return rule;
}

/* The message is what people want to read, so it stands for the line. */
static void keep_for_each_rank(struct keel_reader *reader, const struct keel_rule *rule, const json_t *event,
                               struct keel_line *line, int64_t number)
{
    const json_t *ranks = json_object_get(event, "ranks"), *hosts = json_object_get(event, "hosts");
    struct keel_span message = span_of(json_object_get(event, "message"));
    if (message.length) {
        line->start = line->message = message.at;
        line->end = message.at + message.length;
    }
    KEEL_EACH (take, rule->takes)
        keel_pattern_match(take, line, &line->fields);
    if (json_array_size(hosts) == 1)
        line->fields.word[W_HOST] = span_of(json_array_get(hosts, 0));
    for (size_t i = 0; i == 0 || i < json_array_size(ranks); i++) {
        if (json_array_size(ranks))
            line->fields.number[F_RANK] = number_of(json_array_get(ranks, i));
        keel_keep(reader, rule, line, line->start, number);
    }
    line->fields.number[F_RANK] = KEEL_NONE;
    for (size_t i = 0; json_array_size(hosts) > 1 && i < json_array_size(hosts); i++) {
        line->fields.word[W_HOST] = span_of(json_array_get(hosts, i));
        keel_keep(reader, rule, line, line->start, number);
    }
    keel_keep_save(reader);
}

/* Its line is too long to quote, so it is put in words. */
static void keep_record(struct keel_reader *reader, const struct keel_rule *rule, const json_t *record,
                        struct keel_line *line, int64_t number)
{
    const json_t *wait = json_object_get(record, "wait"), *call = json_object_get(wait, "call");
    int32_t *numbers = line->fields.number;
    char text[200];
    numbers[F_WORLD] = number_of(json_object_get(record, "world"));
    numbers[F_PEER] = number_of(json_object_get(wait, "rank"));
    snprintf(text, sizeof text, "rank %d", numbers[F_RANK]);
    if (numbers[F_SEQ] != KEEL_NONE)
        keel_append(text, sizeof text, " in step %d", numbers[F_SEQ]);
    if (says(record, "process", "dead"))
        keel_append(text, sizeof text, " is dead");
    else if (json_is_string(call))
        keel_append(text, sizeof text, " has been in %.40s for %.1f s", json_string_value(call),
                    json_number_value(json_object_get(wait, "seconds")));
    else
        keel_append(text, sizeof text, " is in no collective");
    /* Equal counts of started and done say "idle"; a step is no number of a collective. */
    numbers[F_SEQ] = numbers[F_DONE] = rule->role == ROLE_STATE ? 0 : KEEL_NONE;
    line->start = line->message = text;
    line->end = text + strlen(text);
    keel_keep(reader, rule, line, text, number);
    keel_keep_save(reader);
    line->start = line->message = line->end = "";
}

/* A long line comes cut, as a fault's stacks or the ranks of a large job make it. Its whole members count,
 * and the whole items of a list that is one. */
static json_t *load_cut_event(const char *text, size_t length)
{
    size_t whole = 0;
    int depth = 0;
    bool quoted = false, in_list = false, ends_in_list = false;
    for (size_t i = 0; i < length; i++) {
        if (quoted) {
            quoted = text[i] != '"';
            i += text[i] == '\\';
        } else if (text[i] == '"') {
            quoted = true;
        } else if (text[i] == '{' || text[i] == '[') {
            in_list = ++depth == 2 ? text[i] == '[' : in_list;
        } else if (text[i] == '}' || text[i] == ']') {
            depth--;
        } else if (text[i] == ',' && (depth == 1 || (depth == 2 && in_list))) {
            whole = i;
            ends_in_list = depth == 2;
        }
    }
    char *closed = keel_format("%.*s%s}", (int)whole, text, ends_in_list ? "]" : "");
    json_t *event = json_loads(closed, 0, NULL);
    free(closed);
    return event;
}

/* As `jq` leaves a fault: spread over lines, or in one list with the other events. */
static bool is_rewritten_fault(const struct keel_line *line)
{
    const char *at = line->start;
    while (at < line->end && (*at == ' ' || *at == '\t'))
        at++;
    return (keel_read_text(at, line->end, "\"event\"") || keel_read_text(at, line->end, "[{\"version\"")) &&
           memmem(at, (size_t)(line->end - at), "\"fault\"", strlen("\"fault\""));
}

void keel_keep_event(struct keel_reader *reader, struct keel_line *line, int64_t number)
{
    size_t length = (size_t)(line->end - line->message);
    json_t *event = json_loadb(line->message, length, 0, NULL);
    if (!event && (size_t)(line->end - line->start) >= KEEL_LONGEST_LINE)
        event = load_cut_event(line->message, length);
    const struct keel_rule *rule = rule_of(reader->logs->rules, event);
    int32_t version = number_of(json_object_get(event, "version"));
    if (rule && version > FORMAT_VERSION) {
        char problem[100];
        snprintf(problem, sizeof problem, "it has events or records of version %d, " KEEL_TOO_NEW, version);
        keel_source_problem(reader->source, problem);
    } else if (rule) {
        double seconds = json_number_value(json_object_get(event, "time"));
        keel_fields_clear(&line->fields);
        line->fields.flags = LINE_KEEL;
        line->fields.time = seconds > 0 && seconds < LATEST_SECOND ? (int64_t)(seconds * 1000) : 0;
        line->fields.number[F_RANK] = number_of(json_object_get(event, "rank"));
        line->fields.number[F_PID] = number_of(json_object_get(event, "pid"));
        line->fields.number[F_SEQ] = number_of(json_object_get(event, "step"));
        line->fields.word[W_HOST] = span_of(json_object_get(event, "host"));
        line->fields.word[W_GROUP] = span_of(json_object_get(event, "job"));
        if (says(event, "event", "record"))
            keep_record(reader, rule, event, line, number);
        else
            keep_for_each_rank(reader, rule, event, line, number);
    } else if (is_rewritten_fault(line)) {
        keel_source_problem(reader->source, "it has events " KEEL_TOO_NEW ": each must be a line of its own");
    }
    json_decref(event);
}
