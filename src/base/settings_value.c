/* Between text and the fields of struct keel_config. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/settings_table.h"
#include "base/text.h"

static void put_number(void *field, enum keel_storage storage, int64_t number)
{
    if (storage == KEEL_STORE_BOOL)
        *(bool *)field = number != 0;
    else if (storage == KEEL_STORE_ENUM)
        *(int *)field = (int)number;
    else
        *(int64_t *)field = number;
}

int64_t keel_setting_number(const struct keel_config *config, const struct keel_setting *setting)
{
    const void *field = (const char *)config + setting->offset;
    if (setting->type->storage == KEEL_STORE_BOOL)
        return *(const bool *)field;
    if (setting->type->storage == KEEL_STORE_ENUM)
        return *(const int *)field;
    return *(const int64_t *)field;
}

static int refuse(const char *text, const char *source, const char *range, struct keel_error *err)
{
    char shown[200];
    snprintf(shown, sizeof shown, "%s", text);
    keel_trim(shown);
    for (char *letter = shown; *letter; letter++)
        if ((unsigned char)*letter < ' ')
            *letter = ' ';
    return keel_fail(err, KEEL_EINVAL, "bad value \"%s\" for %s: expected %s", shown, source, range);
}

static void append_counted_range(const struct keel_setting *setting, char range[KEEL_RANGE_SIZE])
{
    bool has_gap = setting->counted.zero && setting->counted.min > 1;
    keel_append(range, KEEL_RANGE_SIZE, "%s%d to %d", has_gap ? "0 or " : "",
                setting->counted.zero && !has_gap ? 0 : setting->counted.min, setting->counted.max);
}

int keel_setting_uncount(const struct keel_setting *setting, const char *text, char duration[32],
                         struct keel_error *err)
{
    char copy[KEEL_NAME_SIZE], range[KEEL_RANGE_SIZE] = "";
    int64_t count;
    bool fits = snprintf(copy, sizeof copy, "%s", text) < (int)sizeof copy;
    keel_trim(copy);
    if (!fits || !keel_quantity_parse(copy, keel_no_units, &count))
        count = -1;
    if (count == 0 && setting->counted.zero) {
        snprintf(duration, 32, "%s", setting->counted.zero);
        return KEEL_OK;
    }
    if (count >= setting->counted.min && count <= setting->counted.max) {
        snprintf(duration, 32, "%d %s", (int)count, setting->counted.unit);
        return KEEL_OK;
    }
    append_counted_range(setting, range);
    keel_append(range, sizeof range, ", in whole %s", setting->counted.unit);
    return refuse(text, setting->variable, range, err);
}

static void drop_line_ends(char *text)
{
    for (size_t length = strlen(text); length > 0 && strchr("\r\n", text[length - 1]);)
        text[--length] = '\0';
}

/* Shells leave the tilde in --log-dir=~/logs and in quotes, and a directory named "~" is a trap to remove.
 * Takes `path`, and returns NULL for want of memory. */
static char *expand_home(char *path)
{
    const char *home = getenv("HOME");
    char *expanded;
    if (path[0] != '~' || (path[1] && path[1] != '/') || !home || *home != '/')
        return path;
    if (asprintf(&expanded, "%s%s", home, path + 1) < 0)
        expanded = NULL;
    free(path);
    return expanded;
}

int keel_setting_store(struct keel_config *config, const struct keel_setting *setting, const char *text,
                       const char *source, struct keel_error *err)
{
    const struct keel_value_type *type = setting->type;
    void *field = (char *)config + setting->offset;
    char *copy = strdup(text);
    if (!copy)
        return keel_fail_nomem(err);
    if (type->keeps_quotes)
        drop_line_ends(copy);
    else
        keel_trim(copy);
    if (type->is_path && !(copy = expand_home(copy)))
        return keel_fail_nomem(err);
    int64_t number = 0;
    bool valid = type->parse ? type->parse(setting, copy, &number) : !type->check || type->check(copy);
    if (valid && type->storage == KEEL_STORE_STRING) {
        free(*(char **)field);
        *(char **)field = copy;
        return KEEL_OK;
    }
    free(copy);
    char range[KEEL_RANGE_SIZE];
    if (!valid)
        return refuse(text, source, keel_setting_range(setting, range), err);
    put_number(field, type->storage, number);
    return KEEL_OK;
}

const char *keel_setting_text(const struct keel_config *config, const struct keel_setting *setting,
                              char buffer[32])
{
    if (setting->type->storage == KEEL_STORE_STRING)
        return *(char *const *)((const char *)config + setting->offset);
    int64_t number = keel_setting_number(config, setting);
    if (setting->type->storage == KEEL_STORE_BOOL)
        return number ? "on" : "off";
    if (setting->type->storage == KEEL_STORE_ENUM)
        return setting->choices[number];
    if (number == KEEL_NEVER)
        return "never";
    return number == KEEL_AUTO ? "auto" : keel_quantity_format(buffer, number, setting->type->units);
}

const char *keel_setting_range(const struct keel_setting *setting, char buffer[KEEL_RANGE_SIZE])
{
    const struct keel_value_type *type = setting->type;
    if (setting->range)
        return setting->range;
    buffer[0] = '\0';
    if (type->units) {
        char min[32], max[32];
        keel_append(
            buffer, KEEL_RANGE_SIZE, "%s to %s%s%s", keel_quantity_format(min, setting->min, type->units),
            keel_quantity_format(max, setting->max, type->units), setting->may_be_never ? ", never" : "",
            strcmp(setting->initial, "auto") == 0 ? ", or auto" : "");
    }
    for (size_t i = 0; setting->choices[i]; i++) {
        const char *separator = setting->choices[i + 1] ? ", " : " or ";
        keel_append(buffer, KEEL_RANGE_SIZE, "%s%s", i > 0 ? separator : "", setting->choices[i]);
    }
    if (type->range)
        keel_append(buffer, KEEL_RANGE_SIZE, "%s", type->range);
    if (setting->counted.unit) {
        const char *key = keel_dfs_key(setting->variable);
        keel_append(buffer, KEEL_RANGE_SIZE, "; %s is ", key ? key : setting->variable);
        append_counted_range(setting, buffer);
        keel_append(buffer, KEEL_RANGE_SIZE, " %s", setting->counted.unit);
    }
    return buffer;
}
