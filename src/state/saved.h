/* Reading a snapshot back: a rank's own regions from its slot, the replicated ones from everyone's slices. */
#pragma once

#include "board/board.h"
#include "state/regions.h"
#include "wire/client.h"

struct keel_saved;

/* A broadcast from a world rank to all. */
struct keel_sharing {
    int (*share)(void *context, int from, void *data, size_t size, struct keel_error *err);
    void *context;
};

/* The generation must be whole on every rank. It stays so until this rank has finished another step.
 * On several nodes the slices come by `sharing`, so all ranks must read the same replicated regions in the
 * same order, and reading fails as a collective does. */
int keel_saved_open(struct keel_client *client, struct keel_board *board, int rank, uint64_t generation,
                    struct keel_sharing sharing, struct keel_saved **saved, struct keel_error *err);
void keel_saved_close(struct keel_saved *saved);

/* Regions are numbered in the order in which they were protected. One past the last has size 0. */
size_t keel_saved_size(const struct keel_saved *saved, size_t region);
int keel_saved_read(struct keel_saved *saved, size_t region, void *data, size_t size, struct keel_error *err);

/* Fill every region from the saved one of its name. They must be the same set, with the same sizes. */
int keel_saved_restore(struct keel_saved *saved, const struct keel_regions *regions, struct keel_error *err);
