/* Lists, maps and names. Diagnosis runs in a process of its own, so lack of memory ends it, with status 2. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/allocate.h"

#define KEEL_NONE (-1)

char *keel_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

#define KEEL_LIST(type)                                                                                      \
    struct {                                                                                                 \
        type *at; /* NOLINT(bugprone-macro-parentheses) */                                                   \
        size_t count, room;                                                                                  \
    }

void *keel_list_reserve(void *items, size_t count, size_t *room, size_t size)
    __attribute__((returns_nonnull));

/* Append a value, which must not refer to the list itself. */
#define KEEL_PUSH(list, ...)                                                                                 \
    ((list).at = keel_list_reserve((list).at, (list).count, &(list).room, sizeof *(list).at),                \
     (list).at[(list).count++] = (__VA_ARGS__))

#define KEEL_EACH(item, list)                                                                                \
    for (__typeof__ (&*(list).at)(item) = (list).at; (item) && (item) < (list).at + (list).count; (item)++)

/* From 64-bit hashes to numbers. Keys are never compared in full. A zeroed map is empty. */
struct keel_map {
    uint64_t *keys;
    int32_t *values;
    size_t count, room;
};

static inline uint64_t keel_mix(uint64_t hash, uint64_t value)
{
    hash = (hash * UINT64_C(0x9e3779b97f4a7c15) + value + 1) * UINT64_C(0xbf58476d1ce4e5b9);
    return hash ^ (hash >> 29);
}

uint64_t keel_hash(const char *text, size_t length);

/* The key's value, or KEEL_NONE. */
int32_t keel_map_get(const struct keel_map *map, uint64_t key);

/* Where the key's value is kept, until the next call; a new key has KEEL_NONE. */
int32_t *keel_map_at(struct keel_map *map, uint64_t key) __attribute__((returns_nonnull));

/* Set a key's value; if it had another, it becomes KEEL_AMBIGUOUS for good. */
#define KEEL_AMBIGUOUS (-2)
void keel_map_agree(struct keel_map *map, uint64_t key, int32_t value);

void keel_map_free(struct keel_map *map);

/* Short texts, each kept once and known by a number; 0 is the empty text. Adding is safe from any thread. */
struct keel_names {
    pthread_mutex_t lock;
    struct keel_map numbers;
    KEEL_LIST(char *) texts;
};

int32_t keel_names_add(struct keel_names *names, const char *text, size_t length);
const char *keel_names_text(const struct keel_names *names, int32_t name);
void keel_names_free(struct keel_names *names);

/* A copy that is valid UTF-8 and cannot steer a terminal: other bytes become '?', tabs a space. */
char *keel_printable(const char *text, size_t length) __attribute__((returns_nonnull));
