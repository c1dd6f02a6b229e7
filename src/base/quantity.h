/* Numbers with units, read and written exactly and in any locale. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A list runs from the largest unit down to the one worth 1, and ends with an empty entry. */
struct keel_unit {
    int64_t worth;
    const char *names[5]; /* the first is the one we print */
};

extern const struct keel_unit keel_no_units[];   /* whole numbers only */
extern const struct keel_unit keel_time_units[]; /* into nanoseconds; a bare number is seconds */
extern const struct keel_unit keel_size_units[]; /* into bytes; K and KiB are 1024, KB is 1000 */

/* Read the digits at *text and step past them. False if there are none, or on overflow. */
bool keel_scan_digits(const char **text, int64_t *value);

/* Read all of text, such as "1.5 GiB". False if it is malformed or negative, or on overflow. */
bool keel_quantity_parse(const char *text, const struct keel_unit *units, int64_t *value);

/* Write value in the largest unit that divides it, so that it reads back the same. Returns buffer. */
const char *keel_quantity_format(char buffer[32], int64_t value, const struct keel_unit *units);
