/* Reading a snapshot back: a rank's own regions from its slot, the others from their holders' slices. */
#pragma once

#include "board/board.h"
#include "state/layout.h"
#include "wire/client.h"

struct keel_saved;

/* A broadcast among `count` holders, from the one at `place`. With `holders` NULL, they are all ranks. */
struct keel_sharing {
    int (*share)(void *context, const int *holders, int count, int place, void *data, size_t size,
                 struct keel_error *err);
    void *context;
};

/* The generation must be whole on every rank. It stays so until this rank has finished another step.
 * On several nodes the slices come by `sharing`, so all holders of a region must read it together, and
 * reading fails as a collective does. */
int keel_saved_open(struct keel_client *client, struct keel_board *board, int rank, uint64_t generation,
                    struct keel_sharing sharing, struct keel_saved **saved, struct keel_error *err);
void keel_saved_close(struct keel_saved *saved);

/* Its regions are numbered in the order in which they were protected. */
const struct keel_table *keel_saved_table(const struct keel_saved *saved);

/* Read region i to places[i], unless that is NULL, in an order in which no ranks wait for each other in a
 * ring. */
int keel_saved_read_all(struct keel_saved *saved, void *const *places, struct keel_error *err);

/* Fill every region from the saved one of its name. They must be the same set, with the same sizes and
 * holders: else KEEL_EMISMATCH, and nothing is changed. Own regions are left alone if the saved ones are
 * borrowed. */
int keel_saved_restore(struct keel_saved *saved, const struct keel_regions *regions, struct keel_error *err);
