/* Reading JSON that may lack any field. Only for folders that link Jansson. */
#pragma once

#include <jansson.h>

static inline const char *keel_text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline json_int_t keel_number_at(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}
