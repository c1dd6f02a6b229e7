/* HCCL_DFS_CONFIG: several settings in one variable, as KEY:VALUE between commas. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/settings_table.h"
#include "base/text.h"

#define LIST "HCCL_DFS_CONFIG"

const char *keel_dfs_key(const char *variable)
{
    return variable && strncmp(variable, LIST ":", sizeof LIST) == 0 ? variable + sizeof LIST : NULL;
}

/* No key or value has a quote in it, so one may stand anywhere. NULL for want of memory. */
static char *copy_list(void)
{
    const char *list = getenv(LIST);
    char *copy = strdup(list ? list : "");
    for (char *blank = copy; blank && (blank = strpbrk(blank, "\"'\r\n"));)
        *blank = ' ';
    return copy;
}

/* Cuts the next item off *rest and returns its key, or NULL at the end. *value is NULL without a colon. */
static char *next_item(char **rest, char **value)
{
    while ((*value = strsep(rest, ","))) {
        char *key = strsep(value, ":");
        keel_trim(key);
        if (*key || *value)
            return key;
    }
    return NULL;
}

int keel_dfs_find(const char *key, char **value_out, struct keel_error *err)
{
    char *list = copy_list(), *rest = list, *last = NULL;
    if (!list)
        return keel_fail_nomem(err);
    for (char *typed, *value; (typed = next_item(&rest, &value));)
        if (keel_is_word(typed, key))
            last = value;
    *value_out = last ? memmove(list, last, strlen(last) + 1) : NULL;
    if (!last)
        free(list);
    return KEEL_OK;
}

static void warn_if_unknown(const char *typed)
{
    struct keel_suggestion suggestion = {.typed = typed};
    char keys[KEEL_RANGE_SIZE] = "";
    /* It dumps the tasks of an Ascend device. */
    if (keel_is_word(typed, "task_exception"))
        return;
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++) {
        const char *key = keel_dfs_key(setting->variable);
        if (!key)
            continue;
        if (keel_is_word(typed, key))
            return;
        keel_suggestion_offer(&suggestion, key);
        keel_append(keys, sizeof keys, "%s%s", *keys ? ", " : "", key);
    }
    if (suggestion.nearest)
        fprintf(stderr, "keel: warning: " LIST " has no key \"%s\"; did you mean %s?\n", typed,
                suggestion.nearest);
    else
        fprintf(stderr, "keel: warning: " LIST " has no key \"%s\"; its keys are %s\n", typed, keys);
}

int keel_dfs_check(struct keel_error *err)
{
    char *list = copy_list(), *rest = list;
    int rc = list ? KEEL_OK : keel_fail_nomem(err);
    for (char *key, *value; rc == KEEL_OK && (key = next_item(&rest, &value));) {
        if (value)
            warn_if_unknown(key);
        else
            rc = keel_fail(err, KEEL_EINVAL, "bad item \"%.200s\" in " LIST ": expected KEY:VALUE", key);
    }
    free(list);
    return rc;
}
