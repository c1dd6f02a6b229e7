#include "base/text.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"

enum { LONGEST_WORD = 64 };

struct scale {
    const char *unit;
    double per_next; /* how many of this unit make the next */
};

static const char *format_scaled(char buffer[32], double value, const struct scale *scales)
{
    const struct scale *scale = scales;
    /* Move up early enough that rounding never prints "1000.0 ms". */
    for (; scale->per_next > 0 && (value < 0 ? -value : value) >= scale->per_next - 0.05; scale++)
        value /= scale->per_next;
    snprintf(buffer, 32, "%.*f %s", scale == scales ? 0 : 1, value, scale->unit);
    return buffer;
}

const char *keel_format_size(char buffer[32], uint64_t bytes)
{
    static const struct scale scales[] = {{"B", 1024},   {"KiB", 1024}, {"MiB", 1024}, {"GiB", 1024},
                                          {"TiB", 1024}, {"PiB", 1024}, {"EiB", 0}};
    return format_scaled(buffer, (double)bytes, scales);
}

const char *keel_format_duration(char buffer[32], int64_t ns)
{
    static const struct scale scales[] = {{"ns", 1000}, {"us", 1000}, {"ms", 1000},
                                          {"s", 60},    {"min", 60},  {"h", 0}};
    return format_scaled(buffer, (double)ns, scales);
}

void keel_append(char *buffer, size_t size, const char *format, ...)
{
    size_t used = strlen(buffer);
    va_list args;
    va_start(args, format);
    vsnprintf(buffer + used, size - used, format, args);
    va_end(args);
}

void keel_trim(char *text)
{
    const char *first = text, *end = text + strlen(text);
    while (first < end) {
        if (isspace((unsigned char)*first)) {
            first++;
        } else if (isspace((unsigned char)end[-1])) {
            end--;
        } else if (end - first >= 2 && (*first == '"' || *first == '\'') && end[-1] == *first) {
            first++;
            end--;
        } else {
            break;
        }
    }
    memmove(text, first, (size_t)(end - first));
    text[end - first] = '\0';
}

/* Not tolower: the host program may have chosen a locale where 'I' does not become 'i'. */
static int fold(char letter)
{
    if (letter >= 'A' && letter <= 'Z')
        return letter - 'A' + 'a';
    return letter == '_' ? '-' : letter;
}

bool keel_spells(const char *text, size_t length, const char *word)
{
    if (strlen(word) != length)
        return false;
    for (size_t i = 0; i < length; i++)
        if (fold(text[i]) != fold(word[i]))
            return false;
    return true;
}

bool keel_is_word(const char *text, const char *word)
{
    return keel_spells(text, strlen(text), word);
}

/* Levenshtein distance over the first LONGEST_WORD letters. */
static size_t edit_distance(const char *from, const char *to)
{
    size_t rows = strnlen(from, LONGEST_WORD), columns = strnlen(to, LONGEST_WORD);
    size_t costs[LONGEST_WORD + 1];
    for (size_t column = 0; column <= LONGEST_WORD; column++)
        costs[column] = column;
    for (size_t row = 0; row < rows; row++) {
        size_t diagonal = costs[0]++;
        for (size_t column = 1; column <= columns; column++) {
            size_t replace = diagonal + (fold(from[row]) != fold(to[column - 1]));
            size_t add_or_drop = KEEL_LESSER(costs[column], costs[column - 1]) + 1;
            diagonal = costs[column];
            costs[column] = KEEL_LESSER(replace, add_or_drop);
        }
    }
    return costs[columns];
}

static bool abbreviates(const char *typed, const char *word)
{
    size_t length = 0;
    while (typed[length] && fold(typed[length]) == fold(word[length]))
        length++;
    return !typed[length] && length > 1;
}

/* A looser likeness would take one word for another: "save" for "pause". */
void keel_suggestion_offer(struct keel_suggestion *suggestion, const char *candidate)
{
    size_t distance = edit_distance(suggestion->typed, candidate);
    size_t longer = KEEL_GREATER(strnlen(suggestion->typed, LONGEST_WORD), strlen(candidate));
    bool alike =
        (distance <= longer / 3 + 1 && distance < longer) || abbreviates(suggestion->typed, candidate);
    if (alike && (!suggestion->nearest || distance < suggestion->distance)) {
        suggestion->nearest = candidate;
        suggestion->distance = distance;
    }
}
