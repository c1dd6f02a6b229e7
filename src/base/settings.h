/* Every setting, from one table that feeds flags, variables, --help, `keel config` and the manual. */
#pragma once

#include <keel/keel.h>

#include "base/log.h"

#define KEEL_AUTO (-1) /* the value of a number that was left to Keel */
#define KEEL_MAX_LOCAL_RANKS 1024
#define KEEL_MAX_NODES 65536
#define KEEL_TOKEN_VARIABLE "KEEL_TOKEN" /* a secret, and so no setting */

enum keel_on_fault { KEEL_ON_FAULT_RECOVER, KEEL_ON_FAULT_DUMP, KEEL_ON_FAULT_EXIT };

enum keel_mismatch_check { KEEL_CHECK_ON, KEEL_CHECK_OFF, KEEL_CHECK_FIRST };

struct keel_origins;
struct keel_mpi_layers;

/* What a rank checks of its own operations. */
struct keel_check_options {
    int mismatch;       /* enum keel_mismatch_check */
    int64_t monitor_ns; /* or 0 */
};

struct keel_callback_options {
    int64_t limit_ns;
    bool stop_clean_before_dump;
    bool mindspore, use_agent_store; /* for keel.tft */
};

struct keel_net_options {
    char *library;
    char *provider; /* "" for libfabric's first that will do */
    int64_t cq_entries;
    bool progress_thread;
    bool native_atomics;
    int64_t emulates_at_target; /* else at the origin */
    int64_t log_level;          /* 0 errors, 1 warnings, 2 information, 3 debugging, 4 every transfer */
};

struct keel_checkpoint_options {
    char *dir;    /* "" for the job's own, under the log directory */
    char *resume; /* see keel_resume_path */
    char *every;  /* see keel_interval_of */
    char *signal; /* see keel_signal_of */
    int64_t keep, timeout_ns;
};

struct keel_tls_options {
    char *certificate, *key, *authority, *revocations; /* files; all "" for a pre-shared key */
    char *token_file;
    int64_t check_period_ns, warn_ahead_ns;
};

enum keel_coll_fence { KEEL_COLL_FENCE_MIXED, KEEL_COLL_FENCE_TREE, KEEL_COLL_FENCE_RING };

/* The keys of mpi.conf. A running job may load them again, so read each when it is needed and keep no
 * pointer to a string. keel_config_given(config, "pmix-coll-fence") tells a set value from a default. */
struct keel_mpi_options {
    char *conf;     /* the file, named or found */
    int coll_fence; /* enum keel_coll_fence */
    bool fence_barrier;
    bool direct_conn, direct_conn_early, direct_conn_ucx, direct_same_arch;
    char *net_devices_ucx, *tls_ucx;
    int64_t timeout_ns; /* or KEEL_NEVER */
    char *cli_tmp_dir_base;
    char *env;     /* NAME=VALUE between semicolons; an item without '=' counts for nothing */
    int64_t debug; /* 0, or libpmix's level */
};

/* Strings are never NULL: an unset one is "". */
struct keel_config {
    int64_t nproc;
    int64_t nnodes; /* spare ones included */
    int64_t node_rank;
    int64_t spare_nodes;
    int64_t min_nodes; /* or KEEL_AUTO */
    char *master_addr;
    int64_t master_port;  /* or KEEL_AUTO: any free port */
    int64_t control_port; /* never KEEL_AUTO on several nodes, nor is master_port */
    char *local_addr;
    int64_t retry_times;
    int64_t join_timeout_ns, node_timeout_ns, replace_timeout_ns, hook_timeout_ns;
    char *health_check, *on_fault_exec;
    struct keel_net_options net;
    struct keel_tls_options tls;
    struct keel_mpi_options mpi;
    bool serve_mpi;
    int64_t max_restarts; /* or KEEL_AUTO */
    int on_fault;         /* enum keel_on_fault */
    char *manager_task;
    int64_t manager_timeout_ns;
    int64_t stuck_after_ns;     /* or KEEL_AUTO, or KEEL_NEVER */
    int64_t suspect_after_ns;   /* or KEEL_AUTO */
    int64_t connect_timeout_ns; /* or KEEL_AUTO */
    int64_t connect_probe_ns;
    bool stuck_detection, fault_spreading;
    bool watch_torch;
    struct keel_check_options checks;
    struct keel_callback_options callbacks;
    int64_t shutdown_timeout_ns;
    struct keel_checkpoint_options checkpoints;
    int64_t snapshot_every, verify_every;
    int64_t record_limit; /* bytes */
    int64_t memory_limit; /* bytes, or KEEL_AUTO */
    char *inner_backend;  /* read by python/keel/torch/_inner.py */
    bool warm_spare;
    char *preload; /* module names between commas */
    char *python;
    bool module;
    bool no_python;
    char *role;
    char *rdzv_id;
    char *rdzv_endpoint; /* already applied to master_addr and master_port */
    char *redirects;
    char *tee;
    char *local_ranks_filter;
    char *events;
    struct keel_log_options log;
    bool standalone; /* torchrun's flag: a Slurm step does not make this one of several nodes */
    bool help;       /* --help was among the flags, and loading stopped there */
    struct keel_origins *origins;
    struct keel_mpi_layers *mpi_layers; /* only from keel_config_load */
};

/* Load every setting: from the flags at the front of argv, else KEEL_*, else the other variable, else the
 * Slurm step or mpi.conf, else the default. Flags end at "--", which is skipped, or at the first word that is
 * no flag; *rest is the index of what follows. Warnings go to standard error. On success, free the result
 * with keel_config_free. */
int keel_config_load(struct keel_config *config, int argc, char **argv, int *rest, struct keel_error *err);

/* Load only the settings that act inside a rank (`in_rank`), from variables, with no warnings. The others
 * get their defaults. */
int keel_config_load_rank(struct keel_config *config, struct keel_error *err);

/* Set this process's KEEL_* variables so that keel_config_load_rank in its children gives these values. */
int keel_config_export(const struct keel_config *config, struct keel_error *err);

void keel_config_free(struct keel_config *config);

/* Whether the user gave the setting with this flag name, such as "log-dir", in any spelling. */
bool keel_config_given(const struct keel_config *config, const char *name);

/* A port for the job with this number, with the next one free for its agents. */
int keel_port_of_job(uint64_t number);

/* What loaded checkpoint options mean. At most one of an interval's fields is not 0. */
struct keel_interval {
    int64_t steps, ns;
};

struct keel_interval keel_interval_of(const char *every);
int keel_signal_of(const char *signal);           /* 0 for none */
const char *keel_resume_path(const char *resume); /* NULL for auto and never */
bool keel_resumes_never(const char *resume);

enum { KEEL_STDOUT = 1, KEEL_STDERR = 2 };

/* Which of a rank's streams a loaded `redirects` or `tee` names: "3", or by local rank "0:1,1:2". */
int keel_streams_of(const char *value, int local_rank);

/* Whether a loaded `local_ranks_filter` lets a rank through. An empty one lets all through. */
bool keel_filter_admits(const char *value, int local_rank);
