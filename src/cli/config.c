#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/settings_table.h"
#include "cli/cli.h"

static int print_help(void)
{
    puts("Usage: keel config [--json] [FLAGS]\n"
         "Show every setting as `keel run FLAGS` would see it, and where its value came from.\n"
         "--json also gives each setting's spellings, range, default and description.\n");
    keel_settings_print_help(stdout);
    return keel_cli_finish_output();
}

/* A path need not be UTF-8, but JSON must: then '?' stands for each byte outside ASCII. */
static json_t *text_as_json(const char *text)
{
    json_t *string = json_string(text);
    char *ascii = string ? NULL : strdup(text);
    if (!ascii)
        return string;
    for (char *letter = ascii; *letter; letter++)
        if ((unsigned char)*letter > 127)
            *letter = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}

/* Sizes are in bytes and times in seconds; words, "auto" among them, are strings. */
static json_t *value_as_json(const struct keel_config *config, const struct keel_setting *setting)
{
    enum keel_storage storage = setting->type->storage;
    if (storage == KEEL_STORE_BOOL)
        return json_boolean(keel_setting_number(config, setting));
    int64_t number = storage == KEEL_STORE_INT64 ? keel_setting_number(config, setting) : KEEL_AUTO;
    char buffer[32];
    if (number == KEEL_AUTO || number == KEEL_NEVER)
        return text_as_json(keel_setting_text(config, setting, buffer));
    return setting->type == &keel_duration_type ? json_real((double)number / 1e9) : json_integer(number);
}

static json_t *spellings_as_json(struct keel_spellings spellings)
{
    json_t *list = json_array();
    for (size_t i = 0; i < spellings.count; i++)
        json_array_append_new(list, json_string(spellings.names[i]));
    return list;
}

static json_t *setting_as_json(const struct keel_config *config, const struct keel_setting *setting)
{
    char range[KEEL_RANGE_SIZE];
    /* clang-format off */
    return json_pack("{so ss so so ss ss ss}",
                     "value", value_as_json(config, setting),
                     "source", keel_config_source(config, setting),
                     "flags", spellings_as_json(keel_setting_flags(setting)),
                     "variables", spellings_as_json(keel_setting_variables(setting)),
                     "range", keel_setting_range(setting, range),
                     "default", setting->initial,
                     "help", setting->help);
    /* clang-format on */
}

static int print_json(const struct keel_config *config)
{
    json_t *all = json_object();
    int failed = 0;
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        failed |= json_object_set_new(all, setting->name, setting_as_json(config, setting));
    char *text = failed ? NULL : json_dumps(all, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_decref(all);
    if (!text)
        return keel_cli_fail(KEEL_CLI_FAILED, "out of memory");
    puts(text);
    free(text);
    return keel_cli_finish_output();
}

static int print_table(const struct keel_config *config)
{
    keel_config_print(config, stdout);
    return keel_cli_finish_output();
}

/* Returns how many words are left. */
static int remove_word(int argc, char **argv, const char *word)
{
    int kept = 0;
    for (int i = 0; i < argc; i++)
        if (strcmp(argv[i], word) != 0)
            argv[kept++] = argv[i];
    return kept;
}

int keel_cli_config(int argc, char **argv)
{
    struct keel_config config;
    struct keel_error err;
    int rest, status, count = remove_word(argc, argv, "--json");
    if (keel_config_load(&config, count, argv, &rest, &err) != KEEL_OK)
        return keel_cli_fail(KEEL_CLI_BAD_USAGE, "%s", err.text);
    if (config.help)
        status = print_help();
    else if (rest < count)
        status = keel_cli_fail(KEEL_CLI_BAD_USAGE, "`keel config` takes only flags, not \"%s\"", argv[rest]);
    else
        status = count < argc ? print_json(&config) : print_table(&config);
    keel_config_free(&config);
    return status;
}
