/* A new file that is written from start to end, with a checksum, and synced.
 *
 * It gets its name only once it is whole: several nodes may write the same file of a draft, and another may
 * publish that draft at any moment. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Small enough to stay in the cache from reading, through hashing, to writing. */
#define KEEL_CHUNK ((size_t)256 * 1024)

#define KEEL_PARTIAL ".partial" /* ends its name until then */

struct keel_output;

/* `size` is only compared with `ulimit -f`. */
int keel_output_open(const char *path, uint64_t size, struct keel_progress *progress,
                     struct keel_output **output_out, struct keel_error *err);

int keel_output_put(struct keel_output *output, const void *data, size_t size, struct keel_error *err);

/* Put bytes of another file, which is called `name` in messages. */
int keel_output_copy(struct keel_output *output, int fd, const char *name, uint64_t offset, uint64_t size,
                     struct keel_error *err);

/* Free the output. If `rc` is KEEL_OK, sync the file, put it in the place of any at `path`, and describe it
 * in `written`, which may be NULL. After any failure, which is returned, `path` is as it was. */
int keel_output_close(struct keel_output *output, int rc, struct keel_shard *written, struct keel_error *err);

/* Count bytes as done, and fail if the work is cancelled. */
int keel_progress_add(struct keel_progress *progress, uint64_t bytes, const char *path,
                      struct keel_error *err);
