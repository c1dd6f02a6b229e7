/* Paths, directories and files, with errors that name them. */
#pragma once

#include "checkpoint/checkpoint.h"

int keel_path(char path[PATH_MAX], struct keel_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* KEEL_ESYS, as "cannot VERB PATH: " and the meaning of errno. */
#define keel_fail_file(err, verb, path)                                                                      \
    keel_fail(err, keel_is_shortage(errno) ? KEEL_ENOMEM : KEEL_ESYS, "cannot %s %s: %s", verb, path,        \
              strerror(errno))

int keel_sync_dir(const char *dir, struct keel_error *err);
int keel_sync_parent(const char *path, struct keel_error *err);

/* As mkdir -p, and each new directory survives a power cut. */
int keel_make_synced_dirs(const char *dir, struct keel_error *err);

/* Open a part of a checkpoint for reading. KEEL_EINVAL if it is missing, or no plain file. */
int keel_open_part(const char *path, int *fd_out, uint64_t *size_out, struct keel_error *err);
int keel_read_part(int fd, const char *path, void *data, size_t size, uint64_t offset,
                   struct keel_error *err);
