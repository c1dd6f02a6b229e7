/* Small files that lie beside a rank's shard, each with a version and a checksum of its own. */
#pragma once

#include "checkpoint/checkpoint.h"

struct keel_sidecar {
    const char *suffix;
    uint32_t version; /* of the contents */
};

int keel_sidecar_write(const struct keel_save *save, int rank, struct keel_sidecar kind, const void *data,
                       size_t size, struct keel_error *err);

/* `folder` is a checkpoint, or a draft. A file that is missing or of another version gives NULL, and a
 * damaged one KEEL_EINVAL. Free *data_out. */
int keel_sidecar_read(const char *folder, int rank, struct keel_sidecar kind, void **data_out,
                      size_t *size_out, struct keel_error *err);
void keel_sidecar_remove(const char *folder, int rank, struct keel_sidecar kind);
