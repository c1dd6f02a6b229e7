/* Reading the diagnosis, for those who print it. Its texts hold no control characters. */
#pragma once

#include <jansson.h>
#include <stdio.h>

static inline const char *keel_text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline long long keel_number_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

void keel_print_escaped(const char *text, FILE *out);
void keel_draw_timeline(const json_t *charts, FILE *out);
void keel_draw_waits(const json_t *charts, FILE *out);
