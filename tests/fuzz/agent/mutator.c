/* A run takes milliseconds, so libFuzzer's small steps get nowhere. Every other change is several of these:
 * a new sketch, an extreme number in a sketch's fields, or another value in JSON. */
#include <stdio.h>

#include "world.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) __attribute__((weak));
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);

#define HEADING "\n==> "
#define ANY_OF(table) (table)[draw(draft, KEEL_COUNT_OF(table))]

struct draft {
    char *data;
    size_t size, room;
    unsigned seed;
};

static size_t draw(struct draft *draft, size_t below)
{
    return (size_t)rand_r(&draft->seed) % below;
}

static void replace(struct draft *draft, size_t at, size_t old_size, const void *text, size_t size)
{
    if (at + old_size > draft->size || draft->size - old_size + size > draft->room)
        return;
    memmove(draft->data + at + size, draft->data + at + old_size, draft->size - at - old_size);
    memcpy(draft->data + at, text, size);
    draft->size = draft->size - old_size + size;
}

/* Where the text next stands, or the end. */
static size_t find(const struct draft *draft, size_t from, const char *text)
{
    const char *found = memmem(draft->data + from, draft->size - from, text, strlen(text));
    return found ? (size_t)(found - draft->data) : draft->size;
}

static size_t find_any(struct draft *draft, const char *text)
{
    return find(draft, draw(draft, draft->size + 1), text);
}

static int32_t draw_number(struct draft *draft)
{
    static const int32_t numbers[] = {0, 0, 1, 1, 2, 3, 4, 5, 9, -1, -1, -2, 4096, INT32_MAX, INT32_MIN};
    return ANY_OF(numbers);
}

static void add_sketch(struct draft *draft)
{
    static const char *const names[] = {"rank 0", "rank 1", "rank 2", "report", "report",
                                        "news",   "packet", "answer", "exit 1", "wait 4"};
    char part[200];
    size_t fields = draw(draft, 2) ? draw(draft, 9) : draw(draft, 32);
    size_t size = (size_t)sprintf(part, HEADING "%s\n%c%c", ANY_OF(names), (int)draw(draft, 26),
                                  (int)(fields * sizeof(int32_t)));
    for (; fields-- > 0; size += sizeof(int32_t))
        memcpy(part + size, &(int32_t){draw(draft, 3) ? draw_number(draft) : 0}, sizeof(int32_t));
    replace(draft, find_any(draft, HEADING), 0, part, size);
}

static void change_field(struct draft *draft)
{
    size_t heading = find_any(draft, HEADING);
    size_t fields = find(draft, KEEL_LESSER(heading + 1, draft->size), "\n") + 3;
    if (fields > draft->size)
        return;
    size_t length = (uint8_t)draft->data[fields - 1], span = length ? length : 512;
    size_t at = fields + draw(draft, span) / sizeof(int32_t) * sizeof(int32_t);
    if (at + sizeof(int32_t) <= find(draft, fields, HEADING))
        replace(draft, at, sizeof(int32_t), &(int32_t){draw_number(draft)}, sizeof(int32_t));
}

static void change_json(struct draft *draft)
{
    static const char *const values[] = {
        "0",  "2",  "-1",   "2147483647", "9223372036854775807", "-9223372036854775808", "null", "true",
        "[]", "{}", "\"\"", "\"link\"",   "[-2147483648,0,0,9]", "\"\\u00e9%s\\n\"",     "1.5"};
    size_t at = find_any(draft, "\":") + 2;
    json_error_t end;
    if (at >= draft->size)
        return;
    json_t *old =
        json_loadb(draft->data + at, draft->size - at, JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &end);
    const char *value = ANY_OF(values);
    if (old)
        replace(draft, at, (size_t)end.position, value, strlen(value));
    json_decref(old);
}

/* NOLINTNEXTLINE(readability-non-const-parameter): it is changed through the draft */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
    static void (*const changes[])(struct draft *) = {add_sketch, change_field, change_json};
    struct draft whole = {(char *)data, size, room, seed}, *draft = &whole;
    if (draw(draft, 2))
        return LLVMFuzzerMutate(data, size, room);
    for (size_t count = 1 + draw(draft, 6); count-- > 0;)
        ANY_OF(changes)(draft);
    return draft->size;
}
