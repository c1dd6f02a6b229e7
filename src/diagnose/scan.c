/* The fast path. One search finds every rule's fixed text in a block; only lines with a hit are looked at.
 * A sample of the other lines shows which ranks were there, and how far they came. */
#include <stdlib.h>

#include "diagnose/reader.h"

#define SURVEY_EDGE (16 * KEEL_KIB) /* at either end of a log */
#define SURVEY_BLOCK 512            /* at the end of every other block */
#define OVERLAP 512                 /* carried over where a line has to be split */

#define CUT_MESSAGE "a line is longer than 16 KiB: it was searched in parts"

struct block {
    struct keel_reader *reader;
    const char *start, *end;
    const char *line_start, *line_end; /* of the line that gathers hits */
    const char *counted;               /* `lines` holds up to here */
    int64_t lines;
};

struct keel_reader *keel_reader_create(struct keel_logs *logs, const struct keel_search *search)
{
    struct keel_reader *reader = keel_allocate(1, sizeof *reader);
    reader->logs = logs;
    reader->repeats = keel_repeats_create();
    reader->frame_line = KEEL_NONE;
    reader->searcher = keel_searcher_create(search);
    reader->block = keel_allocate(KEEL_BLOCK, 1);
    reader->pattern_visit = keel_allocate(logs->rules->patterns.count, sizeof *reader->pattern_visit);
    reader->seen = keel_rules_find(logs->rules, "line.seen");
    reader->progress = keel_rules_find(logs->rules, "line.progress");
    reader->event = keel_rules_find(logs->rules, "keel.event");
    return reader;
}

void keel_reader_destroy(struct keel_reader *reader)
{
    keel_searcher_destroy(reader->searcher);
    keel_repeats_destroy(reader->repeats);
    free(reader->block);
    free(reader->pattern_visit);
    free(reader->candidates.at);
    free(reader->series.at);
    free(reader->unsaved.at);
    free(reader);
}

static int64_t count_lines(const char *at, const char *end)
{
    typedef unsigned char bytes __attribute__((vector_size(16)));
    int64_t count = 0;
    while (end - at >= 64) {
        bytes sums = {0}, part[4];
        for (int round = 0; round < 63 && end - at >= 64; round++, at += 64) {
            memcpy(part, at, sizeof part);
            sums -= (bytes)((part[0] == '\n') + (part[1] == '\n') + (part[2] == '\n') + (part[3] == '\n'));
        }
        for (size_t i = 0; i < sizeof sums; i++)
            count += sums[i];
    }
    for (; at < end; at++)
        count += *at == '\n';
    return count;
}

/* A carriage return ends a line too, as a progress bar's next state would overwrite it. */
static const char *line_end(const char *at, const char *end)
{
    const size_t stride = 512; /* so that a log without line feeds is not searched to its end for each line */
    for (size_t length; at < end; at += length) {
        length = KEEL_LESSER((size_t)(end - at), stride);
        const char *stop = memchr(at, '\n', length);
        const char *sooner = memchr(at, '\r', stop ? (size_t)(stop - at) : length);
        if (sooner || stop)
            return sooner ? sooner : stop;
    }
    return end;
}

static const char *line_start(const char *start, const char *at)
{
    const char *stop = memrchr(start, '\n', (size_t)(at - start));
    if (stop)
        start = stop + 1;
    stop = memrchr(start, '\r', (size_t)(at - start));
    return stop ? stop + 1 : start;
}

static struct keel_span trimmed(const char *start, const char *end)
{
    while (start < end && *start == '\0') /* the hole that truncating a log in use leaves */
        start++;
    while (end > start && (end[-1] == ' ' || end[-1] == '\t'))
        end--;
    return (struct keel_span){start, (size_t)(end - start)};
}

static void finish_line(struct block *block)
{
    if (block->reader->candidates.count == 0)
        return;
    block->lines += count_lines(block->counted, block->line_start);
    block->counted = block->line_end;
    keel_judge_text(block->reader, trimmed(block->line_start, block->line_end), block->lines + 1);
    block->reader->candidates.count = 0;
}

static void on_hit(void *context, uint32_t id, const char *hit)
{
    struct block *block = context;
    struct keel_reader *reader = block->reader;
    if (hit >= block->line_end) {
        finish_line(block);
        const size_t reach = KEEL_LONGEST_LINE;
        const char *low = (size_t)(hit - block->line_end) > reach ? hit - reach : block->line_end;
        const char *high = (size_t)(block->end - hit) > reach ? hit + reach : block->end;
        block->line_start = line_start(low, hit);
        block->line_end = line_end(hit, high);
        if ((size_t)(block->line_end - block->line_start) >= reach)
            keel_source_problem(reader->source, CUT_MESSAGE);
        reader->visit++;
    }
    if (reader->pattern_visit[id] != reader->visit) {
        reader->pattern_visit[id] = reader->visit;
        KEEL_PUSH(reader->candidates, id);
    }
}

static void search_lines(struct block *block, const char *from, const char *to)
{
    block->line_end = from;
    if (!keel_search(block->reader->searcher, (struct keel_span){from, (size_t)(to - from)}, on_hit, block))
        keel_source_problem(block->reader->source, "the search failed");
    finish_line(block);
}

/* In a flood it is quicker to know a line by its shape, and to search only the others. */
static void walk_flood(struct block *block)
{
    struct keel_reader *reader = block->reader;
    const char *unsearched = block->start;
    for (const char *at = block->start, *stop; at < block->end; at = stop + 1) {
        stop = line_end(at, block->end);
        struct keel_span text = trimmed(at, stop);
        struct keel_shape *shape = keel_repeats_recall(reader, text);
        if (shape && at - unsearched > 1) { /* more than the rest of a CRLF */
            search_lines(block, unsearched, at);
            unsearched = at;
            shape = keel_repeats_recall(reader, text); /* those lines may have taken its place */
        }
        if (!shape)
            continue;
        block->lines += count_lines(block->counted, at);
        block->counted = stop;
        keel_judge_shaped(reader, shape, text, block->lines + 1);
        reader->candidates.count = 0;
        unsearched = stop + (stop < block->end);
    }
    search_lines(block, unsearched, block->end);
}

/* Survey the lines that start in [from, to); `lines` have ended before `from`. */
static void survey(const struct block *block, const char *from, const char *to, int64_t lines, bool at_edge)
{
    for (const char *at = from, *stop; at < to; at = stop + 1) {
        struct keel_line line;
        stop = line_end(at, block->end);
        if (stop > at && (at == block->start || at[-1] == '\n' || at[-1] == '\r')) {
            struct keel_span text = trimmed(at, stop);
            keel_line_read(&line, text.at, text.at + text.length);
            if (at_edge)
                keel_survey_complaint(block->reader, &line, lines + 1);
            keel_survey_line(block->reader, &line, lines + 1);
        }
        lines += stop < block->end && *stop == '\n';
    }
}

static void scan_block(struct keel_reader *reader, char *start, char *end, bool first, bool last)
{
    struct keel_source *source = reader->source;
    end = keel_make_plain(start, end);
    size_t length = (size_t)(end - start);
    struct block block = {
        .reader = reader, .start = start, .end = end, .counted = start, .lines = source->lines};
    bool flood = !first && !reader->warming && reader->familiar_bytes > KEEL_BLOCK / 2;
    reader->familiar_bytes = 0;
    if (flood)
        walk_flood(&block);
    else
        search_lines(&block, start, end);
    block.lines += count_lines(block.counted, end);

    size_t head = first ? KEEL_LESSER(length, SURVEY_EDGE) : 0;
    size_t tail = KEEL_LESSER(length - head, last ? SURVEY_EDGE : SURVEY_BLOCK);
    survey(&block, start, start + head, source->lines, true);
    survey(&block, end - tail, end, block.lines - count_lines(end - tail, end), last);
    keel_keep_save(reader);
    keel_repeats_save(reader->repeats);
    source->lines = block.lines;
}

static void warm_up(struct keel_reader *reader, struct keel_stream *stream, size_t lead)
{
    lead = keel_stream_read(stream, reader->block, lead);
    reader->source->lines = -count_lines(reader->block, reader->block + lead);
    reader->warming = true;
    scan_block(reader, reader->block, reader->block + lead, false, false);
    reader->warming = false;
}

void keel_scan(struct keel_reader *reader, struct keel_stream *stream, struct keel_source *source,
               size_t lead)
{
    char *buffer = reader->block;
    size_t held = 0;
    reader->source = source;
    if (lead)
        warm_up(reader, stream, lead);
    for (bool first = true, last = false; !last; first = false) {
        size_t got = keel_stream_read(stream, buffer + held, KEEL_BLOCK - held), length = held + got;
        source->bytes += (int64_t)got;
        last = length < KEEL_BLOCK;
        size_t whole = last ? length : (size_t)(line_start(buffer, buffer + length) - buffer);
        if (length - whole > KEEL_BLOCK / 2) {
            if (buffer[length - 1] != '\0')
                keel_source_problem(source, CUT_MESSAGE);
            whole = length - OVERLAP;
        }
        scan_block(reader, buffer, buffer + whole, first, last);
        held = length - whole;
        memmove(buffer, buffer + whole, held);
    }
    keel_repeats_end(reader);
    keel_keep_end(reader);
}
