/* A set of values, and where each has come from. */
#include "base/settings.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/settings_mpi.h"

/* One for each row of the table. */
struct keel_origins {
    char *source; /* NULL for the default */
};

static bool is_given(const struct keel_config *config, const struct keel_setting *setting)
{
    return config->origins[setting - keel_settings].source != NULL;
}

bool keel_config_given(const struct keel_config *config, const char *name)
{
    const struct keel_setting *setting = keel_setting_named(name);
    return setting && is_given(config, setting);
}

const char *keel_config_source(const struct keel_config *config, const struct keel_setting *setting)
{
    return is_given(config, setting) ? config->origins[setting - keel_settings].source : "default";
}

static void set_source(struct keel_config *config, const struct keel_setting *setting, char *source)
{
    free(config->origins[setting - keel_settings].source);
    config->origins[setting - keel_settings].source = source;
}

int keel_config_set(struct keel_config *config, const struct keel_setting *setting, const char *text,
                    const char *source, struct keel_error *err)
{
    int rc = keel_setting_store(config, setting, text, source, err);
    if (rc != KEEL_OK)
        return rc;
    char *copy = strdup(source);
    set_source(config, setting, copy);
    return copy ? KEEL_OK : keel_fail_nomem(err);
}

int keel_config_unset(struct keel_config *config, const struct keel_setting *setting, struct keel_error *err)
{
    set_source(config, setting, NULL);
    return keel_setting_store(config, setting, setting->initial, "the default", err);
}

void keel_config_free(struct keel_config *config)
{
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (setting->type->storage == KEEL_STORE_STRING)
            free(*(char **)((char *)config + setting->offset));
    for (const struct keel_setting *setting = keel_settings; setting->name && config->origins; setting++)
        set_source(config, setting, NULL);
    free(config->origins);
    keel_mpi_layers_free(config->mpi_layers);
    *config = (struct keel_config){0};
}

int keel_config_load_defaults(struct keel_config *config, struct keel_error *err)
{
    *config = (struct keel_config){0};
    const struct keel_setting *setting = keel_settings;
    for (; setting->name; setting++) {
        int rc = keel_setting_store(config, setting, setting->initial, "the default", err);
        if (rc != KEEL_OK)
            return rc;
    }
    config->origins = calloc((size_t)(setting - keel_settings) + 1, sizeof *config->origins);
    return config->origins ? KEEL_OK : keel_fail_nomem(err);
}

/* A rank may change its directory before it joins. Links stay unresolved, so that they are still refused. */
static char *absolute_path(const char *path)
{
    char *joined, *here = getcwd(NULL, 0);
    if (!here || asprintf(&joined, "%s/%s", here, path) < 0)
        joined = NULL;
    free(here);
    return joined;
}

int keel_config_export(const struct keel_config *config, struct keel_error *err)
{
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++) {
        if (!setting->in_rank)
            continue;
        char name[KEEL_NAME_SIZE], buffer[32];
        const char *text = keel_setting_text(config, setting, buffer);
        char *path = setting->type == &keel_folder_type && text[0] != '/' ? absolute_path(text) : NULL;
        int failed = setenv(keel_variable_name(name, "KEEL_", setting->name), path ? path : text, 1);
        free(path);
        if (failed)
            return keel_fail_nomem(err);
    }
    return KEEL_OK;
}
