/* The file that `keel parse` writes, as JSON lines: a header, each source followed by its clues, an end. */
#include <jansson.h>
#include <stdlib.h>

#include "diagnose/reader.h"

#define MAGIC "{\"keel-parse\":"
enum { FORMAT_VERSION = 1, LONGEST_RECORD = 32768 };
#define LATEST_TIME (INT64_C(1) << 50)

static void write_record(json_t *record, FILE *out)
{
    json_dumpf(record, out, JSON_COMPACT);
    fputc('\n', out);
    json_decref(record);
}

static void write_clue(const struct keel_logs *logs, const struct keel_clue *clue, FILE *out)
{
    json_t *record =
        json_pack("{ss sI sI sI si si ss}", "rule", clue->rule->id, "line", (json_int_t)clue->line, "time",
                  (json_int_t)clue->time, "count", (json_int_t)clue->count, "flags", clue->flags, "focus",
                  clue->focus, "text", clue->text);
    for (int f = 0; f < F_COUNT; f++)
        if (clue->number[f] != KEEL_NONE)
            json_object_set_new(record, keel_number_names[f], json_integer(clue->number[f]));
    for (int w = 0; w < W_COUNT; w++)
        if (clue->word[w])
            json_object_set_new(record, keel_word_names[w],
                                json_string(keel_names_text(&logs->names, clue->word[w])));
    write_record(record, out);
}

void keel_digest_write(const struct keel_logs *logs, const char *host, FILE *out)
{
    char *given = host ? keel_printable(host, strlen(host)) : NULL;
    write_record(json_pack("{si sb}", "keel-parse", FORMAT_VERSION, "overflowed", (int)logs->overflowed),
                 out);
    KEEL_EACH (source, logs->sources) {
        const char *own = source->host ? keel_names_text(&logs->names, source->host) : given;
        write_record(json_pack("{ss ss* ss* sI sI}", "file", source->name, "host", own, "problem",
                               source->problem, "lines", (json_int_t)source->lines, "bytes",
                               (json_int_t)source->bytes),
                     out);
        KEEL_EACH (clue, source->clues)
            write_clue(logs, clue, out);
    }
    write_record(json_pack("{sb}", "end", true), out);
    free(given);
}

bool keel_is_digest(struct keel_span head)
{
    return keel_read_text(head.at, head.at + head.length, MAGIC);
}

struct digest {
    struct keel_reader *reader;
    const char *name;
    struct keel_source *source;
    bool ended;
};

static int64_t number_in(const json_t *record, const char *key, int64_t missing, int64_t most)
{
    const json_t *value = json_object_get(record, key);
    json_int_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    return number < 0 || number > most ? missing : number;
}

static struct keel_span text_in(const json_t *record, const char *key)
{
    const json_t *value = json_object_get(record, key);
    return (struct keel_span){json_is_string(value) ? json_string_value(value) : "",
                              json_string_length(value)};
}

static void read_source(struct digest *digest, const json_t *record)
{
    const char *file = text_in(record, "file").at;
    struct keel_span host = text_in(record, "host");
    char *name = keel_format("%s/%s", digest->name, file + strspn(file, "./"));
    digest->source = keel_sources_add(digest->reader->out, name);
    digest->source->host = keel_names_add(&digest->reader->logs->names, host.at, host.length);
    digest->source->lines = number_in(record, "lines", 0, LATEST_TIME);
    digest->source->bytes = number_in(record, "bytes", 0, LATEST_TIME);
    keel_source_problem(digest->source, text_in(record, "problem").at);
    free(name);
}

static void read_clue(struct digest *digest, const json_t *record)
{
    struct keel_logs *logs = digest->reader->logs;
    const struct keel_rule *rule = keel_rules_find(logs->rules, text_in(record, "rule").at);
    struct keel_span text = text_in(record, "text");
    struct keel_line line = {.start = text.at, .end = text.at + KEEL_LESSER(text.length, KEEL_CLUE_TEXT)};
    size_t length = (size_t)(line.end - line.start);
    if (!rule) {
        keel_source_problem(digest->source, "parsed with rules that are not loaded: give the same --rules");
        return;
    }
    if (keel_rules_ignore(logs->rules, &line) || !keel_logs_afford(logs, length, rule->role == ROLE_CAUSE))
        return;
    line.fields.time = number_in(record, "time", 0, LATEST_TIME);
    line.fields.flags = (unsigned)number_in(record, "flags", 0, UINT16_MAX);
    for (int f = 0; f < F_COUNT; f++)
        line.fields.number[f] = (int32_t)number_in(record, keel_number_names[f], KEEL_NONE, INT32_MAX);
    for (int w = 0; w < W_COUNT; w++)
        line.fields.word[w] = text_in(record, keel_word_names[w]);
    struct keel_clue clue = keel_clue_make(logs, rule, &line.fields);
    clue.line = number_in(record, "line", 0, LATEST_TIME);
    clue.count = (uint32_t)number_in(record, "count", 1, UINT32_MAX);
    clue.focus = (uint16_t)number_in(record, "focus", 0, (int64_t)length);
    clue.text = keel_printable(text.at, length);
    KEEL_PUSH(digest->source->clues, clue);
}

/* Returns what is wrong with the record, or NULL. */
static const char *read_record(struct digest *digest, const char *text, size_t length)
{
    json_t *record = json_loadb(text, length, 0, NULL);
    const char *problem = NULL;
    digest->ended = json_object_get(record, "end");
    if (json_object_get(record, "keel-parse")) {
        if (number_in(record, "keel-parse", 0, INT32_MAX) != FORMAT_VERSION)
            problem = "written by `keel parse` " KEEL_TOO_NEW;
        if (json_is_true(json_object_get(record, "overflowed")))
            digest->reader->logs->overflowed = true;
    } else if (json_object_get(record, "file")) {
        read_source(digest, record);
    } else if (json_object_get(record, "rule") && digest->source) {
        read_clue(digest, record);
    } else if (!digest->ended) {
        problem = "this output of `keel parse` is damaged";
    }
    json_decref(record);
    return problem;
}

void keel_read_digest(struct keel_reader *reader, struct keel_stream *stream, const char *name)
{
    struct digest digest = {.reader = reader, .name = name};
    const char *problem = NULL;
    char *buffer = reader->block;
    for (size_t held = 0, got = 1; got > 0 && !problem && held < LONGEST_RECORD;) {
        got = keel_stream_read(stream, buffer + held, KEEL_BLOCK - held);
        char *at = buffer, *end = buffer + held + got, *stop;
        for (; !problem && at < end && ((stop = memchr(at, '\n', (size_t)(end - at))) || !got); at = stop) {
            stop = stop ? stop + 1 : end;
            if (stop - at > 2)
                problem = read_record(&digest, at, (size_t)(stop - at));
        }
        held = (size_t)(end - at);
        memmove(buffer, at, held);
    }
    if (problem || !digest.ended)
        keel_source_problem(keel_sources_add(reader->out, name),
                            problem ? problem : "this output of `keel parse` is cut short");
}
