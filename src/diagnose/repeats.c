/* Of a series, just the count and the last line are kept. So a line that differs from an earlier one only in
 * digits that decide neither its rule nor its series is counted without being read, and the last such is read
 * when its source ends. */
#include <stdlib.h>

#include "diagnose/shapes.h"

enum { MOST_REPEATS = 2048 };

/* Lines that go to one series. */
struct repeat {
    int32_t series;
    struct keel_candidates candidates;
    int64_t unread, number; /* how many, and the last one's number */
    struct keel_span last;  /* in the block, or in `copy` */
    char *copy;
};

struct keel_repeats {
    struct keel_shape shapes[KEEL_SHAPES];
    uint64_t source; /* counts from 1 */
    struct keel_map by_key;
    KEEL_LIST(struct repeat) all;
    KEEL_LIST(int32_t) in_block;
};

struct keel_repeats *keel_repeats_create(void)
{
    struct keel_repeats *repeats = keel_allocate(1, sizeof *repeats);
    repeats->source = 1;
    return repeats;
}

void keel_repeats_destroy(struct keel_repeats *repeats)
{
    free(repeats->all.at);
    free(repeats->in_block.at);
    free(repeats);
}

static void read_in_full(struct keel_reader *reader, struct keel_span text, int64_t number)
{
    struct keel_line line;
    keel_line_read(&line, text.at, text.at + text.length);
    keel_judge_line(reader, &line, number);
}

static void put_off(struct keel_repeats *repeats, int32_t index, struct keel_span text, int64_t number)
{
    struct repeat *repeat = &repeats->all.at[index];
    if (repeat->last.at == repeat->copy)
        KEEL_PUSH(repeats->in_block, index);
    repeat->last = text;
    repeat->number = number;
    repeat->unread++;
}

/* Read a line, and expect more of it if its series has a last line already. */
static void read_and_expect(struct keel_reader *reader, const struct keel_shape *shape, uint64_t key,
                            struct keel_span text, int64_t number)
{
    struct keel_repeats *repeats = reader->repeats;
    reader->extended = KEEL_NONE;
    keel_candidates_restore(reader, &shape->candidates);
    read_in_full(reader, text, number);
    if (reader->extended == KEEL_NONE || repeats->all.count == MOST_REPEATS ||
        !keel_shape_fits(shape, reader, text))
        return;
    struct repeat repeat = {
        .series = reader->extended, .candidates = shape->candidates, .last.length = text.length};
    repeat.last.at = repeat.copy = keel_allocate(text.length, 1);
    *keel_map_at(&repeats->by_key, key) = (int32_t)repeats->all.count;
    KEEL_PUSH(repeats->all, repeat);
}

void keel_judge_shaped(struct keel_reader *reader, struct keel_shape *shape, struct keel_span text,
                       int64_t number)
{
    struct keel_repeats *repeats = reader->repeats;
    reader->familiar_bytes += shape->one_search ? text.length : 0;
    if (!shape->rule)
        return;
    if (shape->one_rule && shape->unwanted_in != repeats->source &&
        (shape->rule->role == ROLE_HARMLESS || keel_keep_refuses(reader, shape->rule)))
        shape->unwanted_in = repeats->source;
    bool wanted = shape->unwanted_in != repeats->source;
    uint64_t key = wanted || repeats->all.count ? keel_shape_key(shape, text) : 0;
    int32_t index = keel_map_get(&repeats->by_key, key);
    if (index == KEEL_NONE && wanted) {
        read_and_expect(reader, shape, key, text, number);
        return;
    }
    if (index != KEEL_NONE && repeats->all.at[index].last.length != text.length) {
        keel_candidates_restore(reader,
                                &shape->candidates); /* two keys collide: the copy has no room for it */
        read_in_full(reader, text, number);
        return;
    }
    if (index != KEEL_NONE)
        put_off(repeats, index, text, number);
    keel_note_taken(reader, shape->rule, number);
}

void keel_judge_text(struct keel_reader *reader, struct keel_span text, int64_t number)
{
    struct keel_shape *shape =
        reader->warming ? NULL : keel_shape_sight(reader->repeats->shapes, reader, text);
    if (shape)
        keel_judge_shaped(reader, shape, text, number);
    else
        read_in_full(reader, text, number);
}

struct keel_shape *keel_repeats_recall(struct keel_reader *reader, struct keel_span text)
{
    return keel_shape_recall(reader->repeats->shapes, text);
}

void keel_repeats_save(struct keel_repeats *repeats)
{
    KEEL_EACH (index, repeats->in_block) {
        struct repeat *repeat = &repeats->all.at[*index];
        repeat->last.at = memcpy(repeat->copy, repeat->last.at, repeat->last.length);
    }
    repeats->in_block.count = 0;
}

void keel_repeats_end(struct keel_reader *reader)
{
    struct keel_repeats *repeats = reader->repeats;
    KEEL_EACH (repeat, repeats->all) {
        if (repeat->unread > 0) {
            keel_keep_count(reader, repeat->series, repeat->unread - 1);
            keel_candidates_restore(reader, &repeat->candidates);
            read_in_full(reader, repeat->last, repeat->number);
            keel_keep_save(reader);
        }
        free(repeat->copy);
    }
    reader->candidates.count = repeats->all.count = 0;
    repeats->source++;
    keel_map_free(&repeats->by_key);
}
