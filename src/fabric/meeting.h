/* How the ranks, or the couriers, learn each other's addresses in every epoch. */
#pragma once

#include "board/board.h"
#include "fabric/net.h"
#include "wire/client.h"

/* Set the first four members, and leave the others zero. */
struct keel_meeting {
    struct keel_net *net;
    struct keel_client *client;
    struct keel_board *board;
    enum keel_party party;
    uint32_t epoch;
    struct keel_address *table; /* by world rank or by node; NULL until they have met */
};

/* End the last epoch, open an endpoint for this one, and tell the agent its address. */
int keel_meeting_enter(struct keel_meeting *meeting, uint32_t epoch, struct keel_error *err);

/* KEEL_OK once the net has its peers, and KEEL_PENDING until then, also if the epoch is over. Never waits:
 * the bell rings when it is worth asking again. */
int keel_meeting_poll(struct keel_meeting *meeting, struct keel_error *err);

/* End the epoch, as keel_net_leave does. */
void keel_meeting_leave(struct keel_meeting *meeting);
