/* Text that people read and type. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Rounded for a message, as "1.5 MiB" and "12.3 ms". Both return buffer. */
const char *keel_format_size(char buffer[32], uint64_t bytes);
const char *keel_format_duration(char buffer[32], int64_t ns);

/* Add to the string in buffer[0..size), cutting off what does not fit. */
void keel_append(char *buffer, size_t size, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* Remove, in place, what editors and shells leave around a value: white space and pairs of quotes. */
void keel_trim(char *text);

/* Whether text[0..length) is word, but for letter case and '_' in place of '-'. */
bool keel_spells(const char *text, size_t length, const char *word);
bool keel_is_word(const char *text, const char *word); /* the same for a whole string */

/* The search for what a misspelt word meant: set `typed`, then offer each candidate. */
struct keel_suggestion {
    const char *typed;
    const char *nearest; /* NULL while no candidate is close */
    size_t distance;
};

void keel_suggestion_offer(struct keel_suggestion *suggestion, const char *candidate);
