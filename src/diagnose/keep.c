/* Keeping clues in bounded memory: of each series of like lines, only the first and the last. */
#include <stdlib.h>

#include "diagnose/reader.h"

/* So many series of a rule, in one source, count as rare: a lone cause survives a flood of symptoms. */
enum { RARE_SERIES = 8, TEXT_BEFORE_MATCH = 160, SHORT_TEXT = 160 };

uint64_t keel_series_key(const struct keel_rule *rule, const struct keel_fields *fields)
{
    uint64_t key = keel_mix((uintptr_t)rule, fields->flags | (fields->time ? 0x10000 : 0));
    key = keel_mix(key, keel_hash((const char *)fields->number, F_SEQ * sizeof *fields->number));
    for (int w = 0; w < W_COUNT; w++)
        if (fields->word[w].length)
            key = keel_mix(key + (uint64_t)w, keel_hash(fields->word[w].at, fields->word[w].length));
    return key;
}

static struct keel_span excerpt(const struct keel_rule *rule, const struct keel_line *line, const char *focus)
{
    size_t most = rule->role == ROLE_FACT ? SHORT_TEXT : KEEL_CLUE_TEXT;
    const char *start = line->start;
    if ((size_t)(line->end - start) > most && focus - start > TEXT_BEFORE_MATCH)
        start = focus - TEXT_BEFORE_MATCH / 4;
    return (struct keel_span){start, KEEL_LESSER((size_t)(line->end - start), most)};
}

static size_t word_bytes(const struct keel_fields *fields)
{
    size_t bytes = 0;
    for (int w = 0; w < W_COUNT; w++)
        bytes += fields->word[w].length;
    return bytes;
}

static void start_series(struct keel_reader *reader, uint64_t key, const struct keel_rule *rule,
                         const struct keel_line *line, const char *focus, int64_t number)
{
    struct keel_span text = excerpt(rule, line, focus);
    int32_t *of_rule = keel_map_at(&reader->series_of_rule, (uintptr_t)rule);
    if (!keel_logs_afford(reader->logs, text.length + word_bytes(&line->fields), *of_rule + 1 < RARE_SERIES))
        return;
    ++*of_rule;
    struct keel_clue clue = keel_clue_make(reader->logs, rule, &line->fields);
    clue.line = number;
    clue.text = keel_printable(text.at, text.length);
    clue.focus = (uint16_t)(focus - text.at);
    *keel_map_at(&reader->series_by_key, key) = (int32_t)reader->series.count;
    KEEL_PUSH(reader->series,
              (struct keel_series){.first = (int32_t)reader->source->clues.count, .last = KEEL_NONE});
    KEEL_PUSH(reader->source->clues, clue);
}

void keel_keep_count(struct keel_reader *reader, int32_t series, int64_t lines)
{
    struct keel_clue *last = &reader->source->clues.at[reader->series.at[series].last];
    last->count = (uint32_t)KEEL_LESSER(last->count + lines, UINT32_MAX);
}

bool keel_keep_refuses(const struct keel_reader *reader, const struct keel_rule *rule)
{
    return atomic_load_explicit(&reader->logs->overflowed, memory_order_relaxed) &&
           keel_map_get(&reader->series_of_rule, (uintptr_t)rule) + 1 >= RARE_SERIES;
}

static void extend_series(struct keel_reader *reader, int32_t index, const struct keel_line *line,
                          const char *focus, int64_t number)
{
    struct keel_series *series = &reader->series.at[index];
    struct keel_source *source = reader->source;
    struct keel_span text = excerpt(source->clues.at[series->first].rule, line, focus);
    if (series->last == KEEL_NONE) {
        if (!keel_logs_afford(reader->logs, text.length, false))
            return;
        struct keel_clue copy = source->clues.at[series->first];
        copy.text = NULL;
        copy.count = 0;
        series->last = (int32_t)source->clues.count;
        KEEL_PUSH(source->clues, copy);
    }
    struct keel_clue *last = &source->clues.at[series->last];
    keel_keep_count(reader, index, 1);
    reader->extended = index;
    if (number < last->line) /* it was put off */
        return;
    memcpy(last->number, line->fields.number, sizeof last->number);
    if (last->rule == reader->progress) /* how many lines back the progress before this stands */
        last->number[F_DONE] = (int32_t)KEEL_LESSER(number - last->line, INT32_MAX);
    last->line = number;
    last->time = line->fields.time;
    last->focus = (uint16_t)(focus - text.at);
    if (!series->unsaved.at)
        KEEL_PUSH(reader->unsaved, index);
    series->unsaved = text;
}

void keel_keep(struct keel_reader *reader, const struct keel_rule *rule, const struct keel_line *line,
               const char *focus, int64_t number)
{
    if (reader->warming)
        return;
    uint64_t key = keel_series_key(rule, &line->fields);
    int32_t index = keel_map_get(&reader->series_by_key, key);
    if (index == KEEL_NONE)
        start_series(reader, key, rule, line, focus, number);
    else
        extend_series(reader, index, line, focus, number);
}

void keel_keep_save(struct keel_reader *reader)
{
    KEEL_EACH (index, reader->unsaved) {
        struct keel_series *series = &reader->series.at[*index];
        struct keel_clue *last = &reader->source->clues.at[series->last];
        free(last->text);
        last->text = keel_printable(series->unsaved.at, series->unsaved.length);
        series->unsaved.at = NULL;
    }
    reader->unsaved.count = 0;
}

static int compare_lines(const void *left, const void *right)
{
    const struct keel_clue *a = left, *b = right;
    if (a->line != b->line)
        return a->line < b->line ? -1 : 1;
    if (a->rule != b->rule)
        return a->rule < b->rule ? -1 : 1;
    return memcmp(a->number, b->number, sizeof a->number);
}

void keel_keep_end(struct keel_reader *reader)
{
    struct keel_source *source = reader->source;
    if (source->clues.count) {
        qsort(source->clues.at, source->clues.count, sizeof *source->clues.at, compare_lines);
        source->clues.at = keel_reallocate(source->clues.at, source->clues.count * sizeof *source->clues.at);
        source->clues.room = source->clues.count;
    }
    keel_map_free(&reader->series_by_key);
    keel_map_free(&reader->series_of_rule);
    reader->series.count = 0;
    reader->bar = 0;
    reader->frame_line = KEEL_NONE;
    memset(reader->taken, 0, sizeof reader->taken);
    for (int i = 0; i < KEEL_CONTEXTS; i++)
        reader->contexts[i].writer = 0;
}
