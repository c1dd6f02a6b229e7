#include "checkpoint/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "base/util.h"
#include "checkpoint/files.h"

/* The disk is given work in batches while the next are copied, and may fall this far behind. So the last
 * sync is short, and progress is the disk's and not the page cache's. */
#define BATCH (8 * KEEL_MIB)
#define LEAD (64 * KEEL_MIB)

struct keel_output {
    int fd;
    uint64_t size, submitted;
    XXH3_state_t *hash;
    struct keel_progress *progress;
    char path[PATH_MAX], partial[PATH_MAX];
    char chunk[KEEL_CHUNK];
};

int keel_progress_add(struct keel_progress *progress, uint64_t bytes, const char *path,
                      struct keel_error *err)
{
    if (!progress)
        return KEEL_OK;
    progress->bytes += bytes;
    return progress->cancelled ? keel_fail(err, KEEL_EENDED, "work on %s was cancelled", path) : KEEL_OK;
}

static int create(struct keel_output *output, uint64_t size, struct keel_error *err)
{
    char allowed[32];
    struct rlimit limit;
    /* Past this limit the kernel answers with SIGXFSZ. */
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
        return keel_fail(err, KEEL_ESYS, "cannot write %s: files are limited to %s; raise `ulimit -f`",
                         output->path, keel_format_size(allowed, limit.rlim_cur));
    int rc = keel_path(output->partial, err, "%s.%d-%" PRId64 KEEL_PARTIAL, output->path, (int)getpid(),
                       keel_now());
    if (rc != KEEL_OK)
        return rc;
    output->fd = open(output->partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return output->fd >= 0 ? KEEL_OK : keel_fail_file(err, "create", output->path);
}

int keel_output_open(const char *path, uint64_t size, struct keel_progress *progress,
                     struct keel_output **output_out, struct keel_error *err)
{
    struct keel_output *output = calloc(1, sizeof *output);
    if (!output || !(output->hash = XXH3_createState())) {
        free(output);
        return keel_fail_nomem(err);
    }
    XXH3_64bits_reset(output->hash);
    output->progress = progress;
    output->fd = -1;
    int rc = keel_path(output->path, err, "%s", path);
    if (rc == KEEL_OK && (rc = create(output, size, err)) == KEEL_OK)
        *output_out = output;
    else
        keel_output_close(output, rc, NULL, err);
    return rc;
}

/* An error that a wait has reported does not come again from fsync. */
static bool sync_range(int fd, uint64_t start, uint64_t size, unsigned flags)
{
    return sync_file_range(fd, (off_t)start, (off_t)size, flags) == 0 || errno == ENOSYS || errno == EINVAL ||
           errno == EOPNOTSUPP || errno == EINTR;
}

static int submit(struct keel_output *output, struct keel_error *err)
{
    for (; output->size - output->submitted >= BATCH; output->submitted += BATCH)
        if (!sync_range(output->fd, output->submitted, BATCH, SYNC_FILE_RANGE_WRITE) ||
            (output->submitted >= LEAD &&
             !sync_range(output->fd, output->submitted - LEAD, BATCH, SYNC_FILE_RANGE_WAIT_BEFORE)))
            return keel_fail_file(err, "write", output->path);
    return KEEL_OK;
}

int keel_output_put(struct keel_output *output, const void *data, size_t size, struct keel_error *err)
{
    XXH3_64bits_update(output->hash, data, size);
    for (size_t done = 0; done < size;) {
        ssize_t moved = write(output->fd, (const char *)data + done, size - done);
        if (moved > 0)
            done += (size_t)moved;
        else if (moved == 0)
            return keel_fail(err, KEEL_ESYS, "cannot write %s: the disk takes no more", output->path);
        else if (errno != EINTR)
            return keel_fail_file(err, "write", output->path);
    }
    output->size += size;
    int rc = submit(output, err);
    return rc == KEEL_OK ? keel_progress_add(output->progress, size, output->path, err) : rc;
}

int keel_output_copy(struct keel_output *output, int fd, const char *name, uint64_t offset, uint64_t size,
                     struct keel_error *err)
{
    int rc = KEEL_OK;
    for (uint64_t done = 0, piece; rc == KEEL_OK && done < size; done += piece) {
        piece = KEEL_LESSER(size - done, KEEL_CHUNK - output->size % KEEL_CHUNK);
        if ((rc = keel_read_part(fd, name, output->chunk, piece, offset + done, err)) == KEEL_OK)
            rc = keel_output_put(output, output->chunk, piece, err);
    }
    return rc;
}

int keel_output_close(struct keel_output *output, int rc, struct keel_shard *written, struct keel_error *err)
{
    if (rc == KEEL_OK && fsync(output->fd) < 0)
        rc = keel_fail_file(err, "sync", output->path);
    if (output->fd >= 0 && close(output->fd) < 0 && rc == KEEL_OK)
        rc = keel_fail_file(err, "write", output->path);
    if (rc == KEEL_OK && rename(output->partial, output->path) < 0)
        rc = keel_fail_file(err, "write", output->path);
    if (rc != KEEL_OK && output->fd >= 0)
        unlink(output->partial);
    if (rc == KEEL_OK && written)
        *written = (struct keel_shard){output->size, XXH3_64bits_digest(output->hash)};
    XXH3_freeState(output->hash);
    free(output);
    return rc;
}
