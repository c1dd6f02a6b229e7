/* Keel's own log, one per process. Safe from any thread. */
#pragma once

#include <keel/keel.h>
#include <sys/types.h>

enum keel_log_level { KEEL_DEBUG, KEEL_INFO, KEEL_WARNING, KEEL_ERROR };
enum keel_log_mode { KEEL_LOG_PER_PROC, KEEL_LOG_ONLY_ONE, KEEL_LOG_AUTO };

struct keel_log_options {
    char *dir;
    int level; /* enum keel_log_level */
    int mode;  /* enum keel_log_mode */
    bool to_stdout;
    pid_t agent;        /* in a rank: whose file it shares in KEEL_LOG_AUTO */
    bool supervises;    /* in an agent, whose children then cannot log */
    int64_t timeout_ns; /* if positive: after which others take this process for lost */
};

/* Start logging; `who` ("agent", "rank 3") goes into every line. Makes the directory if needed.
 * Both arguments are copied. Without `err` it neither waits for a disk that hangs nor reports a bad
 * directory. */
int keel_log_open(const struct keel_log_options *options, const char *who, struct keel_error *err);
void keel_log_close(void);

/* Write one whole line. Never fails, waits neither for another process nor for a disk that hangs, and keeps
 * errno. Does nothing while the log is not open. */
void keel_log(enum keel_log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Make a log directory with its parents and open it, close-on-exec. The directory itself must be
 * writable and no symbolic link; links above it are fine. */
int keel_log_dir_open(const char *path, int *fd_out, struct keel_error *err);
