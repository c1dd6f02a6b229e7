/* The post between two ranks of one node: a ring in each direction. */
#pragma once

#include "fabric/post.h"

struct keel_neighbour;

int keel_neighbour_open(struct keel_board *board, struct keel_client *client, uint32_t epoch, int rank,
                        int peer, struct keel_neighbour **neighbour, struct keel_error *err);
void keel_neighbour_close(struct keel_neighbour *neighbour, struct keel_client *client);

void keel_neighbour_send(struct keel_neighbour *neighbour, struct keel_parcel *parcel);
void keel_neighbour_receive(struct keel_neighbour *neighbour, struct keel_parcel *parcel);

/* Sets *moved if bytes have. */
int keel_neighbour_progress(struct keel_neighbour *neighbour, bool *moved, struct keel_error *err);
