#include "base/surroundings.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* An environment, followed by the text of the variables that it has added. */
struct environment {
    struct environment *older;
    char *entries[];
};

/* None is ever freed, as another thread may still be looking through it. */
static struct environment *_Atomic newest;

/* setenv would move the old list from under such a thread. */
uint64_t keel_surroundings_add(const char *const presets[][2], size_t count)
{
    uint64_t added = 0;
    size_t length = 0, text_size = 0;
    for (size_t i = 0; i < count; i++) {
        added |= (uint64_t)!getenv(presets[i][0]) << i;
        text_size += strlen(presets[i][0]) + strlen(presets[i][1]) + sizeof "=";
    }
    while (environ && environ[length])
        length++;
    size_t list_size = (length + count + 1) * sizeof *environ;
    struct environment *fresh = added ? calloc(1, sizeof *fresh + list_size + text_size) : NULL;
    if (!fresh)
        return 0;
    for (size_t i = 0; i < length; i++)
        fresh->entries[i] = environ[i];
    char *text = (char *)fresh->entries + list_size;
    for (size_t i = 0; i < count; i++) {
        if (added >> i & 1) {
            fresh->entries[length++] = text;
            text += sprintf(text, "%s=%s", presets[i][0], presets[i][1]) + 1;
        }
    }
    fresh->older = atomic_exchange(&newest, fresh);
    __atomic_store_n(&environ, fresh->entries, __ATOMIC_RELEASE);
    return added;
}

void keel_surroundings_prepare(struct keel_surroundings *before, const char *const presets[][2], size_t count)
{
    *before = (struct keel_surroundings){
        .presets = presets, .count = count, .set = keel_surroundings_add(presets, count)};
    for (int number = 1; number <= SIGSYS; number++)
        sigaction(number, NULL, &before->actions[number]);
}

void keel_surroundings_restore(const struct keel_surroundings *before)
{
    for (size_t i = 0; i < before->count; i++)
        if (before->set >> i & 1)
            unsetenv(before->presets[i][0]);
    for (int number = 1; number <= SIGSYS; number++) {
        struct sigaction now;
        if (sigaction(number, NULL, &now) == 0 && now.sa_handler != before->actions[number].sa_handler)
            sigaction(number, &before->actions[number], NULL);
    }
}
