/* The rows behind settings.h. To add a setting, add a field to struct keel_config and a row to
 * settings_table.c, then run scripts/settings_doc.py. */
#pragma once

#include <stdio.h>

#include "base/quantity.h"
#include "base/settings.h"

enum { KEEL_NAME_SIZE = 64, KEEL_RANGE_SIZE = 160 };

struct keel_setting;

enum keel_storage { KEEL_STORE_INT64, KEEL_STORE_ENUM, KEEL_STORE_BOOL, KEEL_STORE_STRING };

struct keel_value_type {
    enum keel_storage storage;
    const char *placeholder; /* stands for the value in --help */
    const char *range;       /* what is allowed, after what the row's limits or choices tell */
    const struct keel_unit *units;
    /* Both get trimmed text, which they may change. A string has `check`, or nothing if any will do. */
    bool (*parse)(const struct keel_setting *setting, char *text, int64_t *number);
    bool (*check)(char *text);
    bool keeps_quotes, is_path;
};

extern const struct keel_value_type keel_count_type, keel_duration_type, keel_size_type, keel_ranks_type,
    keel_nodes_type, keel_choice_type, keel_switch_type, keel_text_type, keel_file_type, keel_folder_type,
    keel_host_type, keel_optional_host_type, keel_command_type, keel_endpoint_type, keel_modules_type,
    keel_backends_type, keel_streams_type, keel_rank_list_type;

extern const struct keel_value_type keel_optional_folder_type, keel_interval_type, keel_signal_type,
    keel_resume_type;

struct keel_setting {
    const char *name;     /* gives --NAME and KEEL_NAME */
    char letter;          /* the short flag, if any */
    const char *alias;    /* another long flag */
    bool torchrun;        /* torchrun has it too, so PET_NAME counts */
    const char *variable; /* the name that it has in other software, or HCCL_DFS_CONFIG:KEY */
    const char *mpi_key;  /* its key in mpi.conf */
    bool true_or_1;       /* in `variable` these two mean on, and anything else off */
    bool job_wide;        /* all nodes take the controller's value */
    const char *lenient;  /* what a value that we do not know means there */
    struct {
        const char *unit;
        int min, max;
        const char *zero; /* if set, 0 is allowed too, and stands for this */
    } counted;            /* there, if this has a unit, a duration is a whole number of it */
    bool in_rank;         /* ranks read it too */
    const struct keel_value_type *type;
    size_t offset; /* in struct keel_config */
    int64_t min, max;
    bool may_be_never;      /* the word "never" gives KEEL_NEVER */
    const char *choices[5]; /* in the order of the enum */
    const char *range;      /* replaces the text made from the type */
    const char *initial;    /* a number whose default is "auto" may be KEEL_AUTO */
    const char *help;
};

/* One of torchrun's flags that is no setting here. */
struct keel_foreign_flag {
    const char *name;
    enum { KEEL_IGNORED_SWITCH, KEEL_IGNORED_VALUE, KEEL_REFUSED } treatment;
};

/* Both end with a row whose name is NULL. */
extern const struct keel_setting keel_settings[];
extern const struct keel_foreign_flag keel_foreign_flags[];

/* The row with this name or alias, in any letter case, or NULL. */
const struct keel_setting *keel_setting_find(const char *name, size_t length);

/* The same for a whole string. */
const struct keel_setting *keel_setting_named(const char *name);

/* PREFIX followed by the name in capitals. Returns buffer. */
const char *keel_variable_name(char buffer[KEEL_NAME_SIZE], const char *prefix, const char *name);

struct keel_spellings {
    size_t count;
    char names[4][KEEL_NAME_SIZE];
};

struct keel_spellings keel_setting_flags(const struct keel_setting *setting);
struct keel_spellings keel_setting_variables(const struct keel_setting *setting); /* strongest first */

/* ---- Values ---- */

/* Parse text into the setting's field. `source` is the flag or variable to blame for a bad value. */
int keel_setting_store(struct keel_config *config, const struct keel_setting *setting, const char *text,
                       const char *source, struct keel_error *err);

/* Read the `counted` variable's text as a duration that keel_setting_store takes. */
int keel_setting_uncount(const struct keel_setting *setting, const char *text, char duration[32],
                         struct keel_error *err);

/* The field of a setting that is not a string. */
int64_t keel_setting_number(const struct keel_config *config, const struct keel_setting *setting);

/* The value, as text that reads back the same. It lies in buffer or belongs to config or the table. */
const char *keel_setting_text(const struct keel_config *config, const struct keel_setting *setting,
                              char buffer[32]);

const char *keel_setting_range(const struct keel_setting *setting, char buffer[KEEL_RANGE_SIZE]);

/* Cut "HOST[:PORT]" in two, leaving the host in text. *port is "" if there is none. */
void keel_endpoint_split(char *text, const char **port);

/* ---- Loading ---- */

/* Call keel_config_free whether or not it fails. */
int keel_config_load_defaults(struct keel_config *config, struct keel_error *err);

/* keel_setting_store, and remember that the user gave the value. */
int keel_config_set(struct keel_config *config, const struct keel_setting *setting, const char *text,
                    const char *source, struct keel_error *err);

/* Back to the default. */
int keel_config_unset(struct keel_config *config, const struct keel_setting *setting, struct keel_error *err);

/* The flag, variable or FILE:LINE that gave the value, or "default". */
const char *keel_config_source(const struct keel_config *config, const struct keel_setting *setting);

int keel_config_read_flags(struct keel_config *config, int argc, char **argv, int *rest,
                           struct keel_error *err);

/* The KEY of a row's variable that is "HCCL_DFS_CONFIG:KEY", else NULL. */
const char *keel_dfs_key(const char *variable);

/* The last value that the list gives the key, for the caller to free, or NULL. */
int keel_dfs_find(const char *key, char **value, struct keel_error *err);

/* Refuse an item that has no value, and warn of unknown keys. */
int keel_dfs_check(struct keel_error *err);

/* Give what is still open the values of the Slurm step that this process is a task of, if any. */
int keel_config_read_slurm(struct keel_config *config, struct keel_error *err);

/* Settle what follows from other settings, and refuse those that contradict each other. */
int keel_config_reconcile(struct keel_config *config, struct keel_error *err);

/* Turn on the progress thread if the path of atomics needs it. Returns whether it was off. */
bool keel_config_force_progress_thread(struct keel_config *config);

/* ---- Printing ---- */

void keel_settings_print_help(FILE *out);
void keel_config_print(const struct keel_config *config, FILE *out);
