#include "checkpoint/sidecar.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

#define LARGEST (1024 * KEEL_MIB)

/* The contents follow. */
struct head {
    uint64_t version;
    uint64_t checksum; /* of the contents, seeded with the version */
};

static int path_of(char path[PATH_MAX], const char *folder, int rank, struct keel_sidecar kind,
                   struct keel_error *err)
{
    return keel_path(path, err, "%s/rank-%05d.%s", folder, rank, kind.suffix);
}

int keel_sidecar_write(const struct keel_save *save, int rank, struct keel_sidecar kind, const void *data,
                       size_t size, struct keel_error *err)
{
    char draft[PATH_MAX], path[PATH_MAX];
    struct head head = {kind.version, XXH3_64bits_withSeed(data, size, kind.version)};
    struct keel_output *output;
    int rc = keel_draft_path(save, draft, err);
    if (rc != KEEL_OK || (rc = path_of(path, draft, rank, kind, err)) != KEEL_OK ||
        (rc = keel_output_open(path, sizeof head + size, NULL, &output, err)) != KEEL_OK)
        return rc;
    if ((rc = keel_output_put(output, &head, sizeof head, err)) == KEEL_OK)
        rc = keel_output_put(output, data, size, err);
    return keel_output_close(output, rc, NULL, err);
}

static int read_contents(int fd, const char *path, size_t size, struct head *head, void *data,
                         struct keel_error *err)
{
    int rc = keel_read_part(fd, path, head, sizeof *head, 0, err);
    if (rc != KEEL_OK || (rc = keel_read_part(fd, path, data, size, sizeof *head, err)) != KEEL_OK)
        return rc;
    return XXH3_64bits_withSeed(data, size, head->version) == head->checksum
               ? KEEL_OK
               : keel_fail(err, KEEL_EINVAL, "%s is damaged: its checksum is wrong", path);
}

int keel_sidecar_read(const char *folder, int rank, struct keel_sidecar kind, void **data_out,
                      size_t *size_out, struct keel_error *err)
{
    char path[PATH_MAX];
    struct head head;
    uint64_t size;
    void *data = NULL;
    int fd = -1, rc = path_of(path, folder, rank, kind, err);
    *data_out = NULL;
    if (rc != KEEL_OK || (access(path, F_OK) < 0 && errno == ENOENT) ||
        (rc = keel_open_part(path, &fd, &size, err)) != KEEL_OK)
        return rc;
    if (size < sizeof head || size > LARGEST)
        rc = keel_fail(err, KEEL_EINVAL, "%s is damaged: it has %" PRIu64 " bytes", path, size);
    else if (!(data = malloc(size)))
        rc = keel_fail_nomem(err);
    else
        rc = read_contents(fd, path, *size_out = size - sizeof head, &head, data, err);
    keel_close(&fd);
    if (rc == KEEL_OK && head.version == kind.version)
        *data_out = data;
    else
        free(data);
    return rc;
}

void keel_sidecar_remove(const char *folder, int rank, struct keel_sidecar kind)
{
    char path[PATH_MAX];
    if (path_of(path, folder, rank, kind, NULL) == KEEL_OK)
        unlink(path);
}
