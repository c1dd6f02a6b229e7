/* The record of a rank's prologue in a checkpoint, so that a seed that was drawn and broadcast holds again.
 * Large results are mostly initial weights, which the snapshot overrides: of those only digests are saved. */
#include "agent/saver.h"

#include "base/memfd.h"
#include "checkpoint/sidecar.h"
#include "control/bytes.h"
#include "job/record_layout.h"

#define ROOM_FOR_LARGER_RESULTS (256 * KEEL_KIB)

static const struct keel_sidecar prologue = {"prologue", KEEL_RECORD_VERSION};

/* Leaves `out` empty if the record is. */
static int abridge(int fd, struct keel_bytes *out, struct keel_error *err)
{
    struct keel_record_summary summary;
    size_t offset = sizeof summary, room = ROOM_FOR_LARGER_RESULTS;
    int rc = keel_memfd_read(fd, &summary, sizeof summary, 0, err);
    if (rc != KEEL_OK || summary.entries == 0)
        return rc;
    keel_bytes_append(out, &summary, sizeof summary);
    for (uint64_t i = 0; rc == KEEL_OK && i < summary.entries; i++) {
        struct keel_record_key key;
        if ((rc = keel_memfd_read(fd, &key, sizeof key, offset, err)) != KEEL_OK)
            break;
        size_t size = key.kept ? key.op.size : 0;
        offset += sizeof key + size;
        key.kept = key.kept && (size <= KEEL_SMALL_RESULT || size <= room);
        room -= key.kept && size > KEEL_SMALL_RESULT ? size : 0;
        keel_bytes_append(out, &key, sizeof key);
        if (key.kept && size > 0)
            rc = keel_memfd_read(fd, keel_bytes_insert(out, out->size, size), size, offset - size, err);
    }
    return rc;
}

/* A rank that starts again may be writing its record anew. Any other that is left out would make a resume
 * inexact with nobody knowing. */
int keel_record_save(const struct keel_save *save, const struct keel_piece *piece, struct keel_error *err)
{
    struct keel_bytes record = {0};
    uint32_t recorded_in = keel_piece_recorded_in(piece);
    int rc = recorded_in ? abridge(piece->record_fd, &record, err) : KEEL_OK;
    if (keel_piece_recorded_in(piece) != recorded_in)
        rc = KEEL_OK;
    else if (rc == KEEL_OK && record.size > 0)
        rc = keel_sidecar_write(save, piece->rank, prologue, record.data, record.size, err);
    keel_bytes_free(&record);
    return rc;
}

int keel_record_load(const char *checkpoint, int rank, void **record_out, size_t *size_out,
                     struct keel_error *err)
{
    return keel_sidecar_read(checkpoint, rank, prologue, record_out, size_out, err);
}
