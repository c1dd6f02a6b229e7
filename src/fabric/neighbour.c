#include "fabric/neighbour.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/error.h"
#include "board/bell.h"
#include "fabric/ring.h"
#include "fabric/segment.h"
#include "fabric/stage.h"

/* In a slot, in the place of a label. */
struct envelope {
    uint64_t tag, size;
};
static_assert(sizeof(struct envelope) <= sizeof(struct keel_label), "an envelope must fit");

/* A message that was in the way of one with a wanted tag. */
struct early_message {
    struct keel_parcel parcel; /* first, so that it is freed as a parcel */
    char data[];
};

struct direction {
    struct keel_ring *ring;
    uint64_t round;
    size_t moved; /* bytes of the current message */
    struct keel_parcel *waiting;
};

struct keel_neighbour {
    struct keel_segment segment;
    struct keel_stager stager;
    _Atomic uint32_t *bell; /* the peer's */
    struct direction out, in;
    struct keel_parcel *arriving; /* a receive, or an early message */
    bool arriving_early;
    struct keel_parcel *early; /* complete, oldest first */
};

int keel_neighbour_open(struct keel_board *board, struct keel_client *client, uint32_t epoch, int rank,
                        int peer, struct keel_neighbour **neighbour_out, struct keel_error *err)
{
    /* No group has these members, so none has this key. */
    int pair[] = {-1, KEEL_LESSER(rank, peer), KEEL_GREATER(rank, peer)};
    size_t ring_size = keel_ring_size(KEEL_SLOT_CAPACITY);
    struct keel_neighbour *neighbour = calloc(1, sizeof *neighbour);
    if (!neighbour)
        return keel_fail_nomem(err);
    int rc = keel_segment_attach(&neighbour->segment, client, epoch, XXH3_64bits(pair, sizeof pair), 2,
                                 2 * ring_size, err);
    if (rc != KEEL_OK) {
        free(neighbour);
        return rc;
    }
    neighbour->out.ring = (struct keel_ring *)(neighbour->segment.memory + (rank < peer ? 0 : ring_size));
    neighbour->in.ring = (struct keel_ring *)(neighbour->segment.memory + (rank < peer ? ring_size : 0));
    neighbour->bell = &keel_board_page(board, peer)->bell;
    *neighbour_out = neighbour;
    return KEEL_OK;
}

void keel_neighbour_close(struct keel_neighbour *neighbour, struct keel_client *client)
{
    keel_segment_detach(&neighbour->segment, client);
    for (struct keel_parcel *message; (message = neighbour->early); free(message))
        neighbour->early = message->next;
    if (neighbour->arriving_early)
        free(neighbour->arriving);
    free(neighbour);
}

static void append(struct keel_parcel **link, struct keel_parcel *parcel)
{
    while (*link)
        link = &(*link)->next;
    parcel->next = NULL;
    *link = parcel;
}

static struct keel_parcel *take(struct keel_parcel **link, uint64_t tag)
{
    while (*link && (*link)->tag != tag)
        link = &(*link)->next;
    struct keel_parcel *parcel = *link;
    if (parcel)
        *link = parcel->next;
    return parcel;
}

static struct keel_slot *next_slot(const struct direction *direction)
{
    return keel_ring_slot(direction->ring, KEEL_SLOT_CAPACITY, direction->round);
}

/* Count a round of a message of `size` bytes. Returns whether that was its last. */
static bool pass(struct keel_neighbour *neighbour, struct direction *direction, size_t piece, size_t size)
{
    direction->round++;
    direction->moved = direction->moved + piece < size ? direction->moved + piece : 0;
    keel_bell_fence();
    keel_bell_ring(neighbour->bell);
    return direction->moved == 0;
}

static void write_slots(struct keel_neighbour *neighbour)
{
    struct direction *out = &neighbour->out;
    while (out->waiting && out->round < keel_ring_consumed(out->ring) + KEEL_RING_SLOTS) {
        struct keel_parcel *parcel = out->waiting;
        struct keel_slot *slot = next_slot(out);
        size_t piece = KEEL_LESSER(parcel->size - out->moved, KEEL_SLOT_CAPACITY);
        keel_stage(&neighbour->stager, keel_slot_payload(slot, parcel->size), parcel->data + out->moved,
                   piece);
        memcpy(&slot->label, &(struct envelope){parcel->tag, parcel->size}, sizeof(struct envelope));
        keel_slot_publish(slot, out->round);
        if (pass(neighbour, out, piece, parcel->size)) {
            out->waiting = parcel->next;
            parcel->transfer.status = KEEL_OK;
        }
    }
}

void keel_neighbour_send(struct keel_neighbour *neighbour, struct keel_parcel *parcel)
{
    append(&neighbour->out.waiting, parcel);
    write_slots(neighbour);
}

static void hand_over(struct keel_parcel *message, struct keel_parcel *receive)
{
    receive->transfer.size = message->transfer.size;
    if (message->size > 0)
        memcpy(receive->data, message->data, KEEL_LESSER(message->size, receive->size));
    receive->transfer.status = message->size > receive->size ? KEEL_EMISMATCH : KEEL_OK;
    free(message);
}

void keel_neighbour_receive(struct keel_neighbour *neighbour, struct keel_parcel *parcel)
{
    struct keel_parcel *message = take(&neighbour->early, parcel->tag);
    if (message)
        hand_over(message, parcel);
    else
        append(&neighbour->in.waiting, parcel);
}

static int choose_destination(struct keel_neighbour *neighbour, const struct keel_slot *slot,
                              struct keel_error *err)
{
    struct envelope envelope;
    memcpy(&envelope, &slot->label, sizeof envelope);
    if (!(neighbour->arriving = take(&neighbour->in.waiting, envelope.tag))) {
        struct early_message *message = malloc(sizeof *message + envelope.size);
        if (!message)
            return keel_fail_nomem(err);
        message->parcel =
            (struct keel_parcel){.tag = envelope.tag, .data = message->data, .size = envelope.size};
        neighbour->arriving = &message->parcel;
        neighbour->arriving_early = true;
    }
    neighbour->arriving->transfer.size = envelope.size;
    return KEEL_OK;
}

static void complete(struct keel_neighbour *neighbour)
{
    struct keel_parcel *parcel = neighbour->arriving, *receive;
    if (!neighbour->arriving_early)
        parcel->transfer.status = parcel->transfer.size > parcel->size ? KEEL_EMISMATCH : KEEL_OK;
    else if ((receive = take(&neighbour->in.waiting, parcel->tag)))
        hand_over(parcel, receive);
    else
        append(&neighbour->early, parcel);
    neighbour->arriving = NULL;
    neighbour->arriving_early = false;
}

/* While nothing is wanted, messages stay in the ring, which holds their sender back. */
static int read_slots(struct keel_neighbour *neighbour, struct keel_error *err)
{
    struct direction *in = &neighbour->in;
    while ((in->waiting || neighbour->arriving) && keel_slot_holds(next_slot(in), in->round)) {
        struct keel_slot *slot = next_slot(in);
        int rc = neighbour->arriving ? KEEL_OK : choose_destination(neighbour, slot, err);
        if (rc != KEEL_OK)
            return rc;
        struct keel_parcel *parcel = neighbour->arriving;
        size_t size = parcel->transfer.size, piece = KEEL_LESSER(size - in->moved, KEEL_SLOT_CAPACITY);
        if (piece > 0 && size <= parcel->size)
            memcpy(parcel->data + in->moved, keel_slot_payload(slot, size), piece);
        keel_ring_consume(in->ring, in->round);
        if (pass(neighbour, in, piece, size))
            complete(neighbour);
    }
    return KEEL_OK;
}

int keel_neighbour_progress(struct keel_neighbour *neighbour, bool *moved, struct keel_error *err)
{
    uint64_t rounds = neighbour->out.round + neighbour->in.round;
    write_slots(neighbour);
    int rc = read_slots(neighbour, err);
    *moved |= neighbour->out.round + neighbour->in.round != rounds;
    return rc;
}
