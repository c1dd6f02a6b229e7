#include "harness/fuzz.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memfd.h"

#define HEADING "==> "

_Noreturn void check_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
    abort();
}

void *exact_copy(const void *data, size_t size)
{
    void *copy = malloc(size + !size);
    CHECK(copy);
    return size ? memcpy(copy, data, size) : copy;
}

static char *text_of(const char *start, const char *end)
{
    char *text = calloc((size_t)(end - start) + 1, 1);
    CHECK(text);
    return memcpy(text, start, (size_t)(end - start));
}

static const char *find(const char *at, const char *end, const char *text)
{
    const char *found = memmem(at, (size_t)(end - at), text, strlen(text));
    return found ? found : end;
}

static void cut(const char *at, const char *end, struct input *input)
{
    const char *name = at, *name_end = at;
    bool begins_with_heading = find(at, end, HEADING) == at;
    const char *stop = begins_with_heading ? at : find(at, end, "\n" HEADING);
    for (;; stop = find(at, end, "\n" HEADING)) {
        input->parts[input->count++] =
            (struct part){text_of(name, name_end), text_of(at, stop), (size_t)(stop - at)};
        if (stop == end || input->count == MOST_PARTS)
            return;
        name = stop + (*stop == '\n') + strlen(HEADING);
        name_end = find(name, end, "\n");
        at = name_end + (name_end < end);
    }
}

bool fuzz_bytes(const char *data, size_t size)
{
    struct input input = {0};
    cut(data, data + size, &input);
    bool taken = fuzz(&input);
    for (size_t i = 0; i < input.count; i++) {
        free(input.parts[i].name);
        free(input.parts[i].text);
    }
    return taken;
}

const struct part *part_named(const struct input *input, const char *name)
{
    for (size_t i = 0; i < input->count; i++)
        if (strcmp(input->parts[i].name, name) == 0)
            return &input->parts[i];
    return NULL;
}

bool part_is(const struct part *part, const char *word)
{
    return strncmp(part->name, word, strlen(word)) == 0;
}

int part_number(const struct part *part)
{
    size_t length = strlen(part->name);
    return length > 0 && isdigit((unsigned char)part->name[length - 1]) ? part->name[length - 1] - '0' : -1;
}

struct memory_file memory_file_of(const void *data, size_t size)
{
    struct memory_file file;
    CHECK(keel_memfd_create("fuzz", &file.fd, NULL) == KEEL_OK);
    CHECK(keel_memfd_write(file.fd, data, size, 0, NULL) == KEEL_OK);
    snprintf(file.path, sizeof file.path, "/proc/self/fd/%d", file.fd);
    return file;
}
