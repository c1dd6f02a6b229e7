#include "replica/courier.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memfd.h"
#include "board/bell.h"
#include "replica/internal.h"

/* No ring is ever missed; this only bounds how long a dead agent goes unnoticed. */
#define LONGEST_SLEEP (2 * KEEL_SECOND)
/* A transfer fails because a neighbour has gone, and the epoch then ends. If it does not, only the connection
 * has broken, and this courier's exit brings a new epoch about. */
#define TIME_FOR_NEW_EPOCH (10 * KEEL_SECOND)

static int greet(struct keel_courier *courier, struct keel_error *err)
{
    char socket_name[100];
    const char *address = getenv(KEEL_AGENT_VARIABLE);
    struct keel_message welcome, hello = keel_message_of(KEEL_MSG_HELLO, 0);
    if (!address ||
        sscanf(address, "%99[^:]:%d:%d", socket_name, &hello.header.hello.rank,
               &hello.header.hello.process) != 3 ||
        hello.header.hello.rank != KEEL_COURIER)
        return keel_fail(err, KEEL_EINVAL, "only `keel run` starts a courier");
    int rc = keel_client_open(socket_name, &courier->client, err);
    if (rc != KEEL_OK || (rc = keel_client_ask(courier->client, &hello, &welcome, err)) != KEEL_OK)
        return rc;
    courier->refilling = welcome.header.welcome.refill;
    size_t size = keel_board_size(welcome.header.welcome.ranks, welcome.header.welcome.nodes);
    rc = keel_memfd_map(welcome.fd, size, (void **)&courier->board, err);
    keel_message_clear(&welcome);
    return rc;
}

static int find_neighbours(struct keel_courier *courier, struct keel_error *err)
{
    const struct keel_board *board = courier->board;
    const int32_t *first_ranks = keel_board_first_ranks(board);
    courier->buddy = (board->node + 1) % board->nodes;
    courier->ward = (board->node + board->nodes - 1) % board->nodes;
    int wards = first_ranks[courier->ward + 1] - first_ranks[courier->ward];
    courier->senders = calloc((size_t)board->ranks, sizeof *courier->senders);
    courier->keepers = calloc((size_t)wards, sizeof *courier->keepers);
    if (!courier->senders || !courier->keepers)
        return keel_fail_nomem(err);
    courier->wards = wards;
    for (int i = 0; i < board->ranks; i++)
        courier->senders[i].talk.local_rank = i;
    for (int i = 0; i < wards; i++)
        courier->keepers[i].local_rank = i;
    return KEEL_OK;
}

static int open_net(struct keel_courier *courier, struct keel_error *err)
{
    struct keel_config config;
    struct keel_board *board = courier->board;
    int rc = keel_config_load_rank(&config, err);
    if (rc != KEEL_OK)
        return rc;
    /* Without the thread, waiting for the neighbours would mean polling for as long as the job lasts. */
    config.net.progress_thread = true;
    courier->meeting =
        (struct keel_meeting){.client = courier->client, .board = board, .party = KEEL_PARTY_COURIERS};
    rc = keel_net_open(&config.net, board->address, &board->courier_bell, &courier->meeting.net, err);
    keel_config_free(&config);
    return rc;
}

static void leave_epoch(struct keel_courier *courier)
{
    keel_meeting_leave(&courier->meeting);
    courier->begun = false;
    courier->gives_up_at = KEEL_NEVER;
    for (int i = 0; i < courier->wards; i++)
        for (int area = 0; area < KEEL_AREAS; area++)
            courier->keepers[i].shelves[area].window = NULL;
}

static void begin_talks(struct keel_courier *courier)
{
    for (int i = 0; i < courier->wards; i++)
        keel_keeper_begin(courier, &courier->keepers[i]);
    for (int i = 0; i < courier->board->ranks; i++)
        keel_sender_begin(courier, &courier->senders[i]);
    courier->begun = true;
}

static void report_refill(struct keel_courier *courier)
{
    for (int i = 0; i < courier->board->ranks; i++)
        if (courier->senders[i].to_fetch)
            return;
    struct keel_message notice = keel_message_of(KEEL_MSG_REFILLED, courier->meeting.epoch);
    keel_client_tell(courier->client, &notice);
    courier->refilling = false;
}

/* A talk whose transfer has failed is over for this epoch, and the others go on. */
static int advance_talks(struct keel_courier *courier, struct keel_error *err)
{
    int result = KEEL_PENDING;
    for (int i = 0; i < courier->wards + courier->board->ranks; i++) {
        int rc = i < courier->wards
                     ? keel_keeper_advance(courier, &courier->keepers[i], err)
                     : keel_sender_advance(courier, &courier->senders[i - courier->wards], err);
        if (rc == KEEL_OK)
            result = KEEL_OK;
        else if (rc == KEEL_EPEER)
            courier->gives_up_at = KEEL_LESSER(courier->gives_up_at, keel_now() + TIME_FOR_NEW_EPOCH);
        else if (rc != KEEL_PENDING)
            return rc;
    }
    if (courier->refilling)
        report_refill(courier);
    return result;
}

/* Returns KEEL_PENDING if there was nothing to do. */
static int advance(struct keel_courier *courier, struct keel_error *err)
{
    uint32_t epoch = courier->board->epoch;
    if (courier->board->ending || epoch == 0)
        return KEEL_EENDED;
    if (epoch != courier->meeting.epoch) {
        leave_epoch(courier);
        return keel_meeting_enter(&courier->meeting, epoch, err);
    }
    int rc = keel_meeting_poll(&courier->meeting, err);
    if (rc != KEEL_OK)
        return rc;
    if (keel_now() >= courier->gives_up_at)
        return keel_fail(err, KEEL_EPEER, "the courier has lost its connection to node %d or %d",
                         courier->ward, courier->buddy);
    if (!courier->begun)
        begin_talks(courier);
    return advance_talks(courier, err);
}

/* The net's thread does all the polling. */
static int work(struct keel_courier *courier, struct keel_error *err)
{
    _Atomic uint32_t *bell = &courier->board->courier_bell;
    for (;;) {
        uint32_t ticket = keel_bell_arm(bell);
        int rc = advance(courier, err);
        if (rc < 0)
            return rc;
        if (rc == KEEL_OK)
            continue;
        keel_bell_sleep(bell, ticket, KEEL_LESSER(keel_net_rest(courier->meeting.net), LONGEST_SLEEP));
        if (*bell == ticket && keel_client_lost(courier->client))
            return keel_client_fail_lost(courier->client, err);
    }
}

static void unmap_shelves(struct keel_courier *courier, struct keel_talk *talk)
{
    for (int area = 0; area < KEEL_AREAS; area++)
        keel_shelf_unmap(courier, &talk->shelves[area]);
}

static void clean_up(struct keel_courier *courier)
{
    if (courier->meeting.net) {
        leave_epoch(courier);
        for (int i = 0; i < courier->wards; i++)
            unmap_shelves(courier, &courier->keepers[i]);
        for (int i = 0; i < courier->board->ranks; i++)
            unmap_shelves(courier, &courier->senders[i].talk);
        keel_net_close(courier->meeting.net);
    }
    free(courier->keepers);
    free(courier->senders);
    if (courier->board)
        munmap(courier->board, keel_board_size(courier->board->ranks, courier->board->nodes));
    keel_client_close(courier->client);
}

int keel_courier_run(void)
{
    struct keel_courier courier = {0};
    struct keel_error err;
    int rc = greet(&courier, &err);
    if (rc == KEEL_OK && (rc = find_neighbours(&courier, &err)) == KEEL_OK &&
        (rc = open_net(&courier, &err)) == KEEL_OK)
        rc = work(&courier, &err);
    bool is_fatal = rc != KEEL_EENDED && rc != KEEL_EPEER && courier.board;
    if (is_fatal)
        keel_client_fatal(courier.client, courier.board->epoch,
                          rc == KEEL_ENOMEM ? KEEL_FAULT_MEMORY : KEEL_FAULT_LINK, NULL, 0, err.text);
    if (rc != KEEL_EENDED && (!is_fatal || keel_client_lost(courier.client)))
        fprintf(stderr, "keel: %s\n", err.text);
    clean_up(&courier);
    return rc != KEEL_EENDED;
}
