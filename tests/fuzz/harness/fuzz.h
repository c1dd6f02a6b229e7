/* What the fuzz targets share. Each is built twice: for libFuzzer, and to replay its seeds. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* An input is cut at lines of the form "==> NAME". What comes before the first is a part named "". */
struct part {
    char *name;
    char *text; /* followed by a NUL */
    size_t size;
};

enum { MOST_PARTS = 32 };

struct input {
    size_t count; /* at least 1 */
    struct part parts[MOST_PARTS];
};

/* The target. Returns whether the product took the input as valid. It may change the parts' text. */
bool fuzz(struct input *input);

/* Cut the bytes up and call the target. */
bool fuzz_bytes(const char *data, size_t size);

/* The first part with this name, or NULL. */
const struct part *part_named(const struct input *input, const char *name);

/* For names like "close 2": whether it begins with the word, and the digit that it ends in, or -1. */
bool part_is(const struct part *part, const char *word);
int part_number(const struct part *part);

#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
_Noreturn void check_failed(const char *condition, const char *file, int line);

/* With nothing after the bytes, so that ASan sees a read past their end. */
void *exact_copy(const void *data, size_t size);

struct memory_file {
    int fd; /* for the caller to close */
    char path[32];
};

struct memory_file memory_file_of(const void *data, size_t size);
