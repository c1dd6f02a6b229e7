#include "diagnose/containers.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

char *keel_format(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0)
        keel_out_of_memory();
    return text;
}

void *keel_list_reserve(void *items, size_t count, size_t *room, size_t size)
{
    if (count < *room)
        return items;
    *room = count + count / 2 + 4;
    return keel_reallocate(items, *room * size);
}

uint64_t keel_hash(const char *text, size_t length)
{
    return XXH3_64bits(text, length);
}

/* Key 0 marks a free slot, so it shares the slot of key 1. */
static size_t find_slot(const struct keel_map *map, uint64_t key)
{
    key += !key;
    size_t slot = keel_mix(key, 0) & (map->room - 1);
    while (map->keys[slot] && map->keys[slot] != key)
        slot = (slot + 1) & (map->room - 1);
    return slot;
}

static void grow_map(struct keel_map *map)
{
    struct keel_map old = *map;
    map->room = old.room ? 2 * old.room : 16;
    map->keys = keel_allocate(map->room, sizeof *map->keys);
    map->values = keel_allocate(map->room, sizeof *map->values);
    for (size_t i = 0; i < old.room; i++) {
        if (!old.keys[i])
            continue;
        size_t slot = find_slot(map, old.keys[i]);
        map->keys[slot] = old.keys[i];
        map->values[slot] = old.values[i];
    }
    keel_map_free(&old);
}

int32_t keel_map_get(const struct keel_map *map, uint64_t key)
{
    if (!map->room)
        return KEEL_NONE;
    size_t slot = find_slot(map, key);
    return map->keys[slot] ? map->values[slot] : KEEL_NONE;
}

int32_t *keel_map_at(struct keel_map *map, uint64_t key)
{
    if (4 * map->count >= 3 * map->room)
        grow_map(map);
    size_t slot = find_slot(map, key);
    if (!map->keys[slot]) {
        map->keys[slot] = key + !key;
        map->values[slot] = KEEL_NONE;
        map->count++;
    }
    return &map->values[slot];
}

void keel_map_agree(struct keel_map *map, uint64_t key, int32_t value)
{
    int32_t *known = keel_map_at(map, key);
    *known = *known == KEEL_NONE || *known == value ? value : KEEL_AMBIGUOUS;
}

void keel_map_free(struct keel_map *map)
{
    free(map->keys);
    free(map->values);
    *map = (struct keel_map){0};
}

int32_t keel_names_add(struct keel_names *names, const char *text, size_t length)
{
    if (length == 0)
        return 0;
    uint64_t hash = keel_hash(text, length);
    pthread_mutex_lock(&names->lock);
    int32_t *number = keel_map_at(&names->numbers, hash);
    if (*number == KEEL_NONE) {
        KEEL_PUSH(names->texts, keel_printable(text, length));
        *number = (int32_t)names->texts.count;
    }
    int32_t name = *number;
    pthread_mutex_unlock(&names->lock);
    return name;
}

const char *keel_names_text(const struct keel_names *names, int32_t name)
{
    return name > 0 ? names->texts.at[name - 1] : "";
}

void keel_names_free(struct keel_names *names)
{
    KEEL_EACH (text, names->texts)
        free(*text);
    free(names->texts.at);
    keel_map_free(&names->numbers);
}

/* The length of the character at `text`; 0 if it is malformed, a control, or turns the writing direction. */
static size_t harmless_length(const unsigned char *text, size_t available)
{
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};
    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    size_t length = text[0] >= 0xf8 ? 0 : text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : text[0] >= 0xc0 ? 2 : 0;
    if (length == 0 || length > available)
        return 0;
    uint32_t code = text[0] & (0x7fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3f);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    bool turns = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return code < least[length] || code > 0x10ffff || surrogate || turns ? 0 : length;
}

char *keel_printable(const char *text, size_t length)
{
    char *copy = keel_reallocate(NULL, length + 1);
    memcpy(copy, text, length);
    copy[length] = '\0';
    for (size_t i = 0, step; i < length; i += step ? step : 1)
        if (!(step = harmless_length((const unsigned char *)text + i, length - i)))
            copy[i] = text[i] == '\t' ? ' ' : '?';
    return copy;
}
