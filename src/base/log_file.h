/* A log file that many processes append to and rotate without ever waiting for each other.
 *
 * Each line is one write to a descriptor in append mode. Before it, the writer checks that the name still
 * leads to its file. The one that gets the lock on a full file renames it; the rest write on. A line that
 * races with the renaming lands in the renamed file, so none is lost, and a process that is stopped with
 * the lock only delays the rotation. One thread at a time may use a struct keel_log_file. */
#pragma once

#include <keel/keel.h>
#include <sys/types.h>

#define KEEL_LOG_FILE_BYTES (10 << 20)
#define KEEL_LOG_FILES 5 /* NAME, then NAME.old1 to NAME.old4 */

struct keel_log_file {
    int dir_fd;
    int fd; /* -1 until the file could be made */
    bool per_process;
    pid_t owner; /* the process that it is then named after; 0 for the writer */
};

int keel_log_file_open(struct keel_log_file *file, const char *dir, bool per_process, pid_t owner,
                       struct keel_error *err);
void keel_log_file_close(struct keel_log_file *file);

/* The descriptor for the next line, after any rotation that is due; -1 if there is none. */
int keel_log_file_current(struct keel_log_file *file);
