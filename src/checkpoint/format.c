#include "checkpoint/format.h"

#include <ctype.h>
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "base/allocate.h"
#include "base/error.h"

json_t *keel_checksum_json(uint64_t checksum)
{
    return json_sprintf("%016" PRIx64, checksum);
}

bool keel_checksum_parse(const char *text, uint64_t *checksum)
{
    if (!text || strlen(text) != 16 || strspn(text, "0123456789abcdef") != 16)
        return false;
    *checksum = strtoull(text, NULL, 16);
    return true;
}

char *keel_name_escape(const char *name)
{
    json_t *valid = json_string(name);
    char *text = malloc(3 * strlen(name) + 1), *end = text;
    for (const unsigned char *at = (const unsigned char *)name; text && *at; at++) {
        if (*at == '%' || (!valid && *at > 127))
            end += sprintf(end, "%%%02X", *at);
        else
            *end++ = (char)*at;
    }
    if (text)
        *end = '\0';
    json_decref(valid);
    return text;
}

char *keel_name_unescape(const char *text)
{
    char *name = keel_copy_text(text), *end = name;
    for (; *text; text++) {
        *end++ = *text;
        if (*text == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            end[-1] = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
    }
    *end = '\0';
    return name;
}

int keel_header_add(json_t *header, const char *name, const char *dtype, json_t *shape,
                    struct keel_byte_span span, struct keel_error *err)
{
    json_t *key = json_string(name);
    for (size_t number = 2; key && json_object_get(header, json_string_value(key)); number++) {
        json_decref(key);
        key = json_sprintf("%s#%zu", name, number);
    }
    json_t *tensor = json_pack("{ss so s[II]}", "dtype", dtype, "shape", shape, "data_offsets",
                               (json_int_t)span.start, (json_int_t)span.start + (json_int_t)span.size);
    int failed = json_object_set_new(header, json_string_value(key), tensor);
    json_decref(key);
    return failed ? keel_fail_nomem(err) : KEEL_OK;
}

int keel_header_write(const json_t *header, const char *path, uint64_t data_size,
                      struct keel_progress *progress, struct keel_output **output_out, struct keel_error *err)
{
    size_t used = json_dumpb(header, NULL, 0, JSON_COMPACT), padded = keel_round_up(used, sizeof(uint64_t));
    if (padded > KEEL_LARGEST_HEADER)
        return keel_fail(err, KEEL_ESYS, "cannot write %s: safetensors has no room for so many names", path);
    uint64_t length = htole64(padded), size = sizeof length + padded;
    char *bytes = used ? malloc(size) : NULL;
    if (!bytes)
        return keel_fail_nomem(err);
    char *text = memset(mempcpy(bytes, &length, sizeof length), ' ', padded);
    int rc = json_dumpb(header, text, used, JSON_COMPACT) == used ? KEEL_OK : keel_fail_nomem(err);
    if (rc == KEEL_OK &&
        (rc = keel_output_open(path, size + data_size, progress, output_out, err)) == KEEL_OK &&
        (rc = keel_output_put(*output_out, bytes, size, err)) != KEEL_OK)
        keel_output_close(*output_out, rc, NULL, err);
    free(bytes);
    return rc;
}
