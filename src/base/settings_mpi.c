/* Which value counts: a flag's or variable's, this node's file's, or the job's. */
#include "base/settings_mpi.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

static struct keel_mpi_value own_value(const struct keel_config *config, struct keel_mpi_values file,
                                       const struct keel_setting *setting)
{
    struct keel_mpi_value given = keel_mpi_values_find(config->mpi_layers->given, setting);
    return given.text ? given : keel_mpi_values_find(file, setting);
}

int keel_mpi_resolve(const struct keel_config *config, struct keel_mpi_values file,
                     struct keel_mpi_values *resolved, struct keel_error *err)
{
    struct keel_mpi_values values = {0};
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++) {
        struct keel_mpi_value value = own_value(config, file, setting);
        if (value.text && keel_mpi_values_add(&values, setting, value, err) != KEEL_OK) {
            free(values.data);
            return KEEL_ENOMEM;
        }
    }
    *resolved = values;
    return KEEL_OK;
}

static int set(struct keel_config *config, const struct keel_setting *setting, struct keel_mpi_value value,
               struct keel_error *err)
{
    return value.text ? keel_config_set(config, setting, value.text, value.source, err)
                      : keel_config_unset(config, setting, err);
}

static int set_from_node(struct keel_config *config, const struct keel_setting *setting,
                         struct keel_mpi_value value, int node, struct keel_error *err)
{
    char *source;
    if (!value.text || node == config->node_rank)
        return set(config, setting, value, err);
    if (asprintf(&source, "%s on node %d", value.source, node) < 0)
        return keel_fail_nomem(err);
    int rc = keel_config_set(config, setting, value.text, source, err);
    free(source);
    return rc;
}

static int follow(struct keel_config *config, const struct keel_setting *setting, struct keel_mpi_values job,
                  int node, struct keel_mpi_listener listener, struct keel_error *err)
{
    struct keel_mpi_value own = own_value(config, config->mpi_layers->file, setting);
    bool has_own = own.text || config->mpi_layers->file.size > 0;
    int rc = set(config, setting, own, err);
    if (rc != KEEL_OK || (has_own && !setting->job_wide))
        return rc;
    char before[32], after[32], text[1000];
    const char *wanted = keel_mpi_spelling(config, setting, before);
    rc = set_from_node(config, setting, keel_mpi_values_find(job, setting), node, err);
    if (rc == KEEL_OK && has_own && strcmp(wanted, keel_mpi_spelling(config, setting, after)) != 0) {
        snprintf(text, sizeof text, "node %d has %s=%s (%s), but all nodes use node %d's value, %s",
                 (int)config->node_rank, setting->mpi_key, wanted, own.text ? own.source : "the default",
                 node, keel_mpi_spelling(config, setting, after));
        listener.on_warning(listener.context, text);
    }
    return rc;
}

int keel_config_follow_mpi(struct keel_config *config, struct keel_mpi_values job, int node,
                           struct keel_mpi_listener listener, struct keel_error *err)
{
    int rc = KEEL_OK;
    for (const struct keel_setting *setting = keel_settings; setting->name && rc == KEEL_OK; setting++)
        if (keel_setting_is_mpi(setting))
            rc = follow(config, setting, job, node, listener, err);
    return rc;
}

static int keep_given(struct keel_config *config, struct keel_error *err)
{
    if (!(config->mpi_layers = calloc(1, sizeof *config->mpi_layers)))
        return keel_fail_nomem(err);
    int rc = KEEL_OK;
    for (const struct keel_setting *setting = keel_settings; setting->name && rc == KEEL_OK; setting++) {
        char buffer[32];
        struct keel_mpi_value value = {keel_setting_text(config, setting, buffer),
                                       keel_config_source(config, setting)};
        if (keel_setting_is_mpi(setting) && keel_config_given(config, setting->name))
            rc = keel_mpi_values_add(&config->mpi_layers->given, setting, value, err);
    }
    return rc;
}

static void print_warning(void *context, const char *text)
{
    (void)context;
    fprintf(stderr, "keel: warning: %s\n", text);
}

int keel_config_read_mpi(struct keel_config *config, struct keel_error *err)
{
    int rc = keep_given(config, err);
    if (rc == KEEL_OK)
        rc = keel_mpi_file_read(config, false, (struct keel_mpi_listener){print_warning, NULL},
                                &config->mpi_layers->file, err);
    for (const struct keel_setting *setting = keel_settings; setting->name && rc == KEEL_OK; setting++)
        if (keel_setting_is_mpi(setting))
            rc = set(config, setting, own_value(config, config->mpi_layers->file, setting), err);
    return rc;
}
