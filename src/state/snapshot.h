/* Writing a rank's part of a snapshot. */
#pragma once

#include "board/board.h"
#include "state/regions.h"
#include "wire/client.h"

struct keel_snapshots {
    struct keel_client *client;
    struct keel_board *board;
    int rank;
    uint32_t retracted_in; /* the epoch of the last generation that it has retracted, or 0 */
    struct {
        char *memory;
        size_t size;
    } slots[2];
};

/* Save the regions as `generation`, in the slot that does not hold `keep`. */
int keel_snapshot_write(struct keel_snapshots *snapshots, const struct keel_regions *regions,
                        uint64_t generation, uint32_t epoch, uint64_t keep, struct keel_error *err);

/* Disown a generation that turned out to be unsound. What replaces it in the same epoch gets another
 * `written_in`, so an agent that is reading or has saved the first does not take one for the other. */
void keel_snapshot_retract(struct keel_snapshots *snapshots, uint64_t generation);

void keel_snapshots_unmap(struct keel_snapshots *snapshots);
