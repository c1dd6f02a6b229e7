/* Where mpi.conf is, and what its keys take. */
#include "base/settings_mpi.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/mpi_conf.h"
#include "base/text.h"
#include "base/util.h"

#define NEWER_KEY "PMIxShareServerTopology" /* of later releases of Slurm; it has no effect here */

/* ---- Values ---- */

/* Each of these turns a value into Keel's spelling, or gives NULL if Slurm would refuse it. */
static const char *translate_switch(const char *text)
{
    static const char *const off_then_on[] = {"false", "true", "no", "yes", "0", "1", "down", "up"};
    for (size_t i = 0; i < KEEL_COUNT_OF(off_then_on); i++)
        if (keel_is_word(text, off_then_on[i]))
            return i % 2 ? "on" : "off";
    return NULL;
}

/* As in C, 0x10 and 020 are both 16. */
static const char *translate_number(const struct keel_setting *setting, const char *text, char buffer[32])
{
    char *end;
    uint64_t number = strtoull(text, &end, 0);
    if (keel_is_word(text, "INFINITE") || keel_is_word(text, "UNLIMITED"))
        number = UINT32_MAX;
    else if (number <= UINT32_MAX && keel_is_word(end, "k"))
        number *= 1024;
    else if (*end)
        return NULL;
    if (number > UINT32_MAX || *text == '-')
        return NULL;
    if (setting->may_be_never && (number == 0 || number == UINT32_MAX))
        return "never";
    snprintf(buffer, 32, "%" PRIu64, number);
    return buffer;
}

static bool is_choice(const struct keel_setting *setting, const char *text)
{
    for (const char *const *choice = setting->choices; *choice; choice++)
        if (keel_is_word(text, *choice))
            return true;
    return false;
}

static const char *translate(const struct keel_setting *setting, const char *text, char buffer[32])
{
    if (setting->type->storage == KEEL_STORE_BOOL)
        return translate_switch(text);
    if (setting->type->storage == KEEL_STORE_INT64)
        return translate_number(setting, text, buffer);
    return setting->type->storage == KEEL_STORE_STRING || is_choice(setting, text) ? text : NULL;
}

static const char *range_in_file(const struct keel_setting *setting, char buffer[KEEL_RANGE_SIZE])
{
    if (setting->type == &keel_switch_type)
        return "true or false, yes or no, 1 or 0, up or down";
    if (setting->type == &keel_duration_type)
        return "0 to 4294967295 seconds, with no unit, or INFINITE";
    return keel_setting_range(setting, buffer);
}

const char *keel_mpi_spelling(const struct keel_config *config, const struct keel_setting *setting,
                              char buffer[32])
{
    if (setting->type == &keel_switch_type)
        return keel_setting_number(config, setting) ? "true" : "false";
    if (setting->type != &keel_duration_type)
        return keel_setting_text(config, setting, buffer);
    int64_t ns = keel_setting_number(config, setting);
    snprintf(buffer, 32, "%.13g", (double)ns / KEEL_SECOND);
    return ns == KEEL_NEVER ? "INFINITE" : buffer;
}

/* ---- Keys ---- */

static const struct keel_setting *find_key(const char *key)
{
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (setting->mpi_key && keel_is_word(key, setting->mpi_key))
            return setting;
    return NULL;
}

static void warn_of_unknown(const struct keel_conf_reader *reader, const char *key, const char *where)
{
    struct keel_suggestion suggestion = {.typed = key};
    for (const struct keel_setting *setting = keel_settings; setting->name; setting++)
        if (setting->mpi_key)
            keel_suggestion_offer(&suggestion, setting->mpi_key);
    if (suggestion.nearest)
        keel_conf_warn(reader, "%s: unknown key %.80s; did you mean %s?", where, key, suggestion.nearest);
    else
        keel_conf_warn(reader, "%s: unknown key %.80s; `keel config` lists the keys", where, key);
}

static int on_pair(const struct keel_conf_reader *reader, const char *key, char *value, const char *where,
                   struct keel_error *err)
{
    const struct keel_setting *setting = find_key(key);
    if (!setting) {
        if (!keel_is_word(key, NEWER_KEY))
            warn_of_unknown(reader, key, where);
        return KEEL_OK;
    }
    char buffer[32], range[KEEL_RANGE_SIZE];
    keel_trim(value);
    const char *text = translate(setting, value, buffer);
    if (text)
        return keel_mpi_values_add(reader->pairs, setting, (struct keel_mpi_value){text, where}, err);
    struct keel_error trouble;
    keel_error_set(&trouble, KEEL_EINVAL, "%s: bad value \"%.80s\" for %s: expected %s", where, value,
                   setting->mpi_key, range_in_file(setting, range));
    if (setting->type != &keel_choice_type)
        return keel_error_copy(err, &trouble);
    /* To Slurm any other word means the default. */
    int rc = keel_conf_object(reader, &trouble, err);
    struct keel_mpi_value initial = {setting->initial, where};
    return rc == KEEL_OK ? keel_mpi_values_add(reader->pairs, setting, initial, err) : rc;
}

/* ---- The file ---- */

/* Where builds of Slurm look, and last where slurmd keeps what a configless controller has sent it. */
static struct keel_mpi_value find_slurm_conf(void)
{
    static const char *const usual[] = {"/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf",
                                        "/usr/local/etc/slurm.conf", "/run/slurm/conf/slurm.conf"};
    const char *named = getenv("SLURM_CONF");
    if (named && *named)
        return (struct keel_mpi_value){named, "SLURM_CONF"};
    for (size_t i = 0; i < KEEL_COUNT_OF(usual); i++)
        if (access(usual[i], F_OK) == 0)
            return (struct keel_mpi_value){usual[i], usual[i]};
    return (struct keel_mpi_value){0};
}

static bool is_absent(const char *path)
{
    return access(path, F_OK) < 0 && (errno == ENOENT || errno == ENOTDIR);
}

static int read_at(const struct keel_conf_reader *reader, struct keel_mpi_value path, struct keel_error *err)
{
    int rc = keel_mpi_values_add(reader->pairs, keel_setting_named("mpi-conf"), path, err);
    return rc == KEEL_OK ? keel_conf_read(reader, path.text, err) : rc;
}

/* A site's file is optional, and not the user's to mend. */
static int read_beside_slurm_conf(const struct keel_conf_reader *reader, struct keel_error *err)
{
    struct keel_mpi_value slurm_conf = find_slurm_conf();
    if (!slurm_conf.text)
        return KEEL_OK;
    char *path = keel_path_beside(slurm_conf.text, "mpi.conf");
    if (!path)
        return keel_fail_nomem(err);
    int rc =
        is_absent(path) ? KEEL_OK : read_at(reader, (struct keel_mpi_value){path, slurm_conf.source}, err);
    free(path);
    return rc;
}

/* All nodes get the same command line, but the file may be on the first only. */
static bool may_lack_named_file(const struct keel_config *config, bool again)
{
    return again ? config->mpi_layers->file.size == 0 : config->node_rank > 0;
}

int keel_mpi_file_read(const struct keel_config *config, bool again, struct keel_mpi_listener listener,
                       struct keel_mpi_values *file, struct keel_error *err)
{
    struct keel_mpi_values values = {0};
    struct keel_mpi_value named =
        keel_mpi_values_find(config->mpi_layers->given, keel_setting_named("mpi-conf"));
    bool is_named = named.text && *named.text;
    struct keel_conf_reader reader = {.forgiving = !is_named && !again,
                                      .files_only = !is_named || again,
                                      .on_pair = on_pair,
                                      .pairs = &values,
                                      .on_warning = listener.on_warning,
                                      .listener = listener.context};
    int rc = KEEL_OK;
    if (!is_named)
        rc = read_beside_slurm_conf(&reader, err);
    else if (!may_lack_named_file(config, again) || !is_absent(named.text))
        rc = read_at(&reader, named, err);
    if (rc == KEEL_OK)
        *file = values;
    else
        free(values.data);
    return rc;
}
