/* Settings from the command line. Not getopt: it keeps global state and knows no '_' for '-'. */
#include <string.h>

#include "base/error.h"
#include "base/settings_table.h"
#include "base/text.h"

struct words {
    char **next, **end;
};

struct flag {
    char typed[KEEL_NAME_SIZE]; /* with its dashes, without its value */
    const char *name;           /* in typed, after the dashes */
    bool is_short;
    const char *value; /* from the same word, or NULL */
};

static void split_flag(const char *word, struct flag *flag)
{
    flag->is_short = word[1] != '-';
    size_t length = flag->is_short ? 2 : strcspn(word, "=");
    snprintf(flag->typed, sizeof flag->typed, "%.*s", (int)length, word);
    flag->name = flag->typed + (flag->is_short ? 1 : 2);
    flag->value = word[length] ? word + length + (word[length] == '=') : NULL;
}

static const struct keel_setting *find_setting(const struct flag *flag)
{
    if (!flag->is_short)
        return keel_setting_find(flag->name, strlen(flag->name));
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (setting->letter == flag->name[0])
            return setting;
    return NULL;
}

/* The switch that "--no-NAME" turns off, or NULL. */
static const struct keel_setting *find_negated_switch(const struct flag *flag)
{
    if (flag->value || strlen(flag->name) < 3 || !keel_spells(flag->name, 3, "no-"))
        return NULL;
    const struct keel_setting *setting = keel_setting_find(flag->name + 3, strlen(flag->name + 3));
    return setting && setting->type == &keel_switch_type ? setting : NULL;
}

static const struct keel_foreign_flag *find_foreign(const struct flag *flag)
{
    for (const struct keel_foreign_flag *foreign = keel_foreign_flags; foreign->name; foreign++)
        if (keel_is_word(flag->name, foreign->name))
            return foreign;
    return NULL;
}

static int take_value(struct flag *flag, struct words *words, struct keel_error *err)
{
    if (flag->value)
        return KEEL_OK;
    if (words->next == words->end || strncmp(*words->next, "--", 2) == 0)
        return keel_fail(err, KEEL_EINVAL, "%s needs a value", flag->typed);
    flag->value = *words->next++;
    return KEEL_OK;
}

/* "--warm-spare off" takes the next word. torchrun's switches never do: "--no-python true" runs true. */
static int read_switch(struct keel_config *config, const struct keel_setting *setting,
                       const struct flag *flag, struct words *words, struct keel_error *err)
{
    if (!flag->value && !setting->torchrun && words->next < words->end &&
        keel_config_set(config, setting, *words->next, flag->typed, NULL) == KEEL_OK) {
        words->next++;
        return KEEL_OK;
    }
    return keel_config_set(config, setting, flag->value ? flag->value : "on", flag->typed, err);
}

static int read_foreign(const struct keel_foreign_flag *foreign, struct flag *flag, struct words *words,
                        struct keel_error *err)
{
    if (foreign->treatment == KEEL_REFUSED)
        return keel_fail(err, KEEL_EINVAL, "Keel does not have torchrun's %s; leave it out", flag->typed);
    return foreign->treatment == KEEL_IGNORED_VALUE ? take_value(flag, words, err) : KEEL_OK;
}

static int refuse_unknown(const char *word, struct keel_error *err)
{
    char typed[KEEL_NAME_SIZE];
    snprintf(typed, sizeof typed, "%.*s", (int)strcspn(word, "="), word);
    struct keel_suggestion suggestion = {.typed = typed + strspn(typed, "-")};
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++) {
        keel_suggestion_offer(&suggestion, setting->name);
        if (setting->alias)
            keel_suggestion_offer(&suggestion, setting->alias);
    }
    for (const struct keel_foreign_flag *foreign = keel_foreign_flags; foreign->name; foreign++)
        if (foreign->treatment != KEEL_REFUSED)
            keel_suggestion_offer(&suggestion, foreign->name);
    if (suggestion.nearest)
        return keel_fail(err, KEEL_EINVAL, "unknown flag %s; did you mean --%s?", typed, suggestion.nearest);
    return keel_fail(err, KEEL_EINVAL, "unknown flag %s; `keel run --help` lists the flags", typed);
}

static int read_flag(struct keel_config *config, const char *word, struct words *words,
                     struct keel_error *err)
{
    struct flag flag;
    split_flag(word, &flag);
    const struct keel_setting *setting = find_setting(&flag);
    if (setting && setting->type == &keel_switch_type)
        return read_switch(config, setting, &flag, words, err);
    if (setting) {
        int rc = take_value(&flag, words, err);
        return rc != KEEL_OK ? rc : keel_config_set(config, setting, flag.value, flag.typed, err);
    }
    setting = find_negated_switch(&flag);
    if (setting)
        return keel_config_set(config, setting, "off", flag.typed, err);
    const struct keel_foreign_flag *foreign = find_foreign(&flag);
    config->standalone |= foreign && strcmp(foreign->name, "standalone") == 0;
    return foreign ? read_foreign(foreign, &flag, words, err) : refuse_unknown(word, err);
}

/* "-nnodes" and mpirun's "-np" are mistaken flags, and not -n with a bad value. */
static bool is_word_after_one_dash(const char *word)
{
    return word[1] != '-' && word[2] >= 'a' && word[2] <= 'z';
}

int keel_config_read_flags(struct keel_config *config, int argc, char **argv, int *rest,
                           struct keel_error *err)
{
    struct words words = {argv, argv + argc};
    while (!config->help && words.next < words.end && (*words.next)[0] == '-' && (*words.next)[1]) {
        const char *word = *words.next++;
        if (strcmp(word, "--") == 0)
            break;
        config->help = strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
        int rc = config->help ? KEEL_OK : read_flag(config, word, &words, err);
        if (rc != KEEL_OK)
            return is_word_after_one_dash(word) ? refuse_unknown(word, err) : rc;
    }
    *rest = (int)(words.next - argv);
    return KEEL_OK;
}
