/* Some of mpi.conf's settings as plain bytes. */
#include "base/settings_mpi.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"

int keel_mpi_values_add(struct keel_mpi_values *values, const struct keel_setting *setting,
                        struct keel_mpi_value value, struct keel_error *err)
{
    size_t size = values->size + strlen(setting->name) + strlen(value.text) + strlen(value.source) + 3;
    char *data = realloc(values->data, size);
    if (!data)
        return keel_fail_nomem(err);
    stpcpy(stpcpy(stpcpy(data + values->size, setting->name) + 1, value.text) + 1, value.source);
    *values = (struct keel_mpi_values){data, size};
    return KEEL_OK;
}

static const char *next_string(struct keel_mpi_values values, size_t *offset)
{
    if (*offset >= values.size || !memchr(values.data + *offset, '\0', values.size - *offset))
        return NULL;
    const char *string = values.data + *offset;
    *offset += strlen(string) + 1;
    return string;
}

struct keel_mpi_value keel_mpi_values_find(struct keel_mpi_values values, const struct keel_setting *setting)
{
    struct keel_mpi_value found = {0};
    for (size_t offset = 0;;) {
        const char *name = next_string(values, &offset), *text = next_string(values, &offset),
                   *source = next_string(values, &offset);
        if (!name || !text || !source)
            return found;
        if (strcmp(name, setting->name) == 0)
            found = (struct keel_mpi_value){text, source};
    }
}

bool keel_setting_is_mpi(const struct keel_setting *setting)
{
    return setting->mpi_key || setting->offset == offsetof(struct keel_config, mpi.conf);
}

void keel_mpi_layers_free(struct keel_mpi_layers *layers)
{
    if (!layers)
        return;
    free(layers->given.data);
    free(layers->file.data);
    free(layers);
}
