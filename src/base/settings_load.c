/* Loading: the defaults, then the flags, then variables, Slurm and mpi.conf for what the flags left open. */
#include "base/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings_mpi.h"
#include "base/text.h"
#include "base/util.h"

static bool is_blank(const char *value)
{
    return !value || value[strspn(value, " \t\r\n\"'")] == '\0';
}

static bool is_true_or_1(const char *value)
{
    char word[KEEL_NAME_SIZE];
    snprintf(word, sizeof word, "%s", value);
    keel_trim(word);
    return strcmp(word, "1") == 0 || keel_spells(word, strlen(word), "true");
}

static int set_from_variable(struct keel_config *config, const struct keel_setting *setting, const char *name,
                             const char *value, struct keel_error *err)
{
    char duration[32];
    if (setting->counted.unit && strcmp(name, setting->variable) == 0) {
        int rc = keel_setting_uncount(setting, value, duration, err);
        return rc != KEEL_OK ? rc : keel_config_set(config, setting, duration, name, err);
    }
    if (setting->true_or_1 && strcmp(name, setting->variable) == 0)
        return keel_config_set(config, setting, is_true_or_1(value) ? "on" : "off", name, err);
    bool lenient = setting->lenient && strcmp(name, setting->variable) == 0;
    int rc = keel_config_set(config, setting, value, name, lenient ? NULL : err);
    return rc != KEEL_OK && lenient ? keel_config_set(config, setting, setting->lenient, name, err) : rc;
}

static int read_dfs_key(struct keel_config *config, const struct keel_setting *setting,
                        struct keel_error *err)
{
    char *value = NULL;
    int rc = keel_dfs_find(keel_dfs_key(setting->variable), &value, err);
    if (value)
        rc = set_from_variable(config, setting, setting->variable, value, err);
    free(value);
    return rc;
}

static int read_variables(struct keel_config *config, const struct keel_setting *setting,
                          struct keel_error *err)
{
    struct keel_spellings variables = keel_setting_variables(setting);
    for (size_t i = 0; i < variables.count; i++) {
        const char *name = variables.names[i], *value = getenv(name);
        if (keel_dfs_key(name))
            return read_dfs_key(config, setting, err);
        if (!is_blank(value))
            return set_from_variable(config, setting, name, value, err);
    }
    return KEEL_OK;
}

static int read_environment(struct keel_config *config, bool rank_only, struct keel_error *err)
{
    int rc = KEEL_OK;
    for (const struct keel_setting *setting = keel_settings; setting->name && rc == KEEL_OK; setting++)
        if (!keel_config_given(config, setting->name) && (setting->in_rank || !rank_only))
            rc = read_variables(config, setting, err);
    return rc;
}

static int apply_endpoint(struct keel_config *config, struct keel_error *err)
{
    const char *source = keel_config_source(config, keel_setting_named("rdzv-endpoint")), *port;
    char *host = strdup(config->rdzv_endpoint);
    if (!host)
        return keel_fail_nomem(err);
    keel_endpoint_split(host, &port);
    int rc = KEEL_OK;
    if (*host && !keel_config_given(config, "master-addr"))
        rc = keel_config_set(config, keel_setting_named("master-addr"), host, source, err);
    if (rc == KEEL_OK && *port && !keel_config_given(config, "master-port"))
        rc = keel_config_set(config, keel_setting_named("master-port"),
                             strtol(port, NULL, 10) ? port : "auto", source, err);
    free(host);
    return rc;
}

/* Whoever sets MindIO TFT's path expects its files there. */
static int apply_log_path(struct keel_config *config, struct keel_error *err)
{
    const char *variable = keel_setting_named("log-dir")->variable;
    if (keel_config_given(config, "log-mode") || is_blank(getenv(variable)))
        return KEEL_OK;
    return keel_config_set(config, keel_setting_named("log-mode"), "PER_PROC", variable, err);
}

static void warn_if_unknown(const char *name)
{
    static const char *const not_settings[] = {"KEEL_JOB_ID",       "KEEL_AGENT",        "KEEL_LIBRARY",
                                               KEEL_TOKEN_VARIABLE, "KEEL_FAULT_KIND",   "KEEL_FAULT_RANKS",
                                               "KEEL_FAULT_HOSTS",  "KEEL_FAULT_MESSAGE"};
    for (size_t i = 0; i < KEEL_COUNT_OF(not_settings); i++)
        if (strcmp(name, not_settings[i]) == 0)
            return;
    char known[KEEL_NAME_SIZE];
    struct keel_suggestion suggestion = {.typed = name + strlen("KEEL_")};
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++) {
        if (strcmp(name, keel_variable_name(known, "KEEL_", setting->name)) == 0)
            return;
        keel_suggestion_offer(&suggestion, setting->name);
    }
    const struct keel_setting *by_alias = keel_setting_named(suggestion.typed);
    const char *meant = by_alias ? by_alias->name : suggestion.nearest;
    if (meant)
        fprintf(stderr, "keel: warning: %s is not a setting; did you mean %s?\n", name,
                keel_variable_name(known, "KEEL_", meant));
    else
        fprintf(stderr, "keel: warning: %s is not a setting; `keel config` lists them\n", name);
}

static void warn_about_unused_variables(void)
{
    char name[KEEL_NAME_SIZE];
    for (char **entry = environ; entry && *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (strncmp(*entry, "KEEL_", strlen("KEEL_")) == 0 && equals && !is_blank(equals + 1)) {
            snprintf(name, sizeof name, "%.*s", (int)(equals - *entry), *entry);
            warn_if_unknown(name);
        }
    }
    for (const struct keel_foreign_flag *foreign = keel_foreign_flags; foreign->name; foreign++)
        if (foreign->treatment == KEEL_REFUSED &&
            !is_blank(getenv(keel_variable_name(name, "PET_", foreign->name))))
            fprintf(stderr, "keel: warning: %s is ignored: Keel does not have torchrun's --%s\n", name,
                    foreign->name);
}

static int complete_from_environment(struct keel_config *config, struct keel_error *err)
{
    int rc = read_environment(config, false, err);
    if (rc == KEEL_OK)
        rc = keel_dfs_check(err);
    if (rc == KEEL_OK)
        rc = apply_endpoint(config, err);
    if (rc == KEEL_OK)
        rc = apply_log_path(config, err);
    if (rc == KEEL_OK)
        rc = keel_config_read_slurm(config, err);
    if (rc == KEEL_OK)
        rc = keel_config_reconcile(config, err);
    if (rc == KEEL_OK)
        rc = keel_config_read_mpi(config, err);
    if (rc == KEEL_OK)
        warn_about_unused_variables();
    return rc;
}

int keel_config_load(struct keel_config *config, int argc, char **argv, int *rest, struct keel_error *err)
{
    int rc = keel_config_load_defaults(config, err);
    if (rc == KEEL_OK)
        rc = keel_config_read_flags(config, argc, argv, rest, err);
    if (rc == KEEL_OK && !config->help)
        rc = complete_from_environment(config, err);
    if (rc != KEEL_OK)
        keel_config_free(config);
    return rc;
}

int keel_config_load_rank(struct keel_config *config, struct keel_error *err)
{
    int rc = keel_config_load_defaults(config, err);
    if (rc == KEEL_OK)
        rc = read_environment(config, true, err);
    if (rc == KEEL_OK)
        rc = apply_log_path(config, err);
    if (rc == KEEL_OK)
        keel_config_force_progress_thread(config); /* its agent has warned of that */
    else
        keel_config_free(config);
    return rc;
}
