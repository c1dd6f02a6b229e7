/* The snapshots that this node has: its own ranks', and the courier's copies of the place before. */
#include "agent/saver.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"
#include "replica/label.h"

int keel_side_place(const struct keel_agent *agent, enum keel_side side)
{
    const struct keel_board *board = agent->board;
    if (side == KEEL_OWN_SIDE)
        return board->node;
    return board->nodes > 1 ? (board->node + board->nodes - 1) % board->nodes : KEEL_NO_PLACE;
}

/* By the board, which may be of the job's last shape. */
static struct keel_rank_span ranks_of(const struct keel_agent *agent, enum keel_side side)
{
    return keel_ranks_of_place(keel_board_first_ranks(agent->board), keel_side_place(agent, side));
}

/* The memory's own descriptor, or -1. */
static int area_of(struct keel_agent *agent, enum keel_side side, int rank, enum keel_area area)
{
    int fd = -1;
    keel_memory_area(agent->memory, side == KEEL_OWN_SIDE ? rank : KEEL_WARD(rank), area, 0, &fd, NULL);
    return fd;
}

static struct keel_generation labelled(int fd)
{
    struct stat file;
    struct keel_label label;
    if (fstat(fd, &file) < 0 || file.st_size < KEEL_LABEL_ROOM ||
        pread(fd, &label, sizeof label, file.st_size - KEEL_LABEL_ROOM) != sizeof label ||
        label.generation == KEEL_NO_STEP)
        return (struct keel_generation){0};
    atomic_thread_fence(memory_order_acquire);
    return (struct keel_generation){label.generation, (uint32_t)label.written_in};
}

static struct keel_generation in_slot(const struct keel_page *page, int slot)
{
    uint64_t step = page->held[slot];
    return (struct keel_generation){step, step == KEEL_NO_STEP ? 0 : page->written_in[slot]};
}

static struct keel_holding holding_of(struct keel_agent *agent, enum keel_side side, int rank)
{
    struct keel_holding holding = {0};
    for (int slot = 0; slot < 2; slot++) {
        if (side == KEEL_WARD_SIDE)
            holding.slots[slot] = labelled(area_of(agent, side, rank, KEEL_AREA_SLOT0 + slot));
        else if (agent->board->pages[rank].overwriting != 1 + slot)
            holding.slots[slot] = in_slot(&agent->board->pages[rank], slot);
    }
    return holding;
}

struct keel_holding keel_side_holding(struct keel_agent *agent, enum keel_side side)
{
    int count = side == KEEL_OWN_SIDE && agent->courier.refilling ? 0 : ranks_of(agent, side).count;
    struct keel_holding common = count ? holding_of(agent, side, 0) : (struct keel_holding){0};
    for (int rank = 1; rank < count; rank++) {
        struct keel_holding holding = holding_of(agent, side, rank);
        for (int slot = 0; slot < 2; slot++)
            if (!keel_holding_has(holding, common.slots[slot]))
                common.slots[slot] = (struct keel_generation){0};
    }
    return common;
}

bool keel_ranks_are_writing(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->ranks[rank].process && agent->board->pages[rank].overwriting)
            return true;
    return false;
}

int keel_piece_check(const struct keel_piece *piece, struct keel_error *err)
{
    atomic_thread_fence(memory_order_acquire); /* after all that was read of the slot */
    if (keel_same_generation(piece->page ? in_slot(piece->page, piece->slot) : labelled(piece->slot_fd),
                             piece->generation))
        return KEEL_OK;
    return keel_fail(err, KEEL_EPEER, "rank %d has gone back behind its snapshot for step %" PRIu64,
                     piece->rank, piece->generation.step);
}

uint32_t keel_piece_recorded_in(const struct keel_piece *piece)
{
    atomic_thread_fence(memory_order_acquire); /* after all that was read of the record */
    return piece->page ? piece->page->recorded_in : labelled(piece->record_fd).written_in;
}

int keel_side_pieces(struct keel_agent *agent, enum keel_side side, struct keel_generation generation,
                     struct keel_piece *pieces, int *count, struct keel_error *err)
{
    struct keel_rank_span ranks = ranks_of(agent, side);
    for (int rank = 0; rank < ranks.count; rank++) {
        const struct keel_page *page = side == KEEL_OWN_SIDE ? &agent->board->pages[rank] : NULL;
        int slot = keel_same_generation(page ? in_slot(page, 1) : holding_of(agent, side, rank).slots[1],
                                        generation);
        struct keel_piece *piece = &pieces[(*count)++];
        *piece = (struct keel_piece){
            .rank = ranks.first + rank,
            .slot_fd = fcntl(area_of(agent, side, rank, KEEL_AREA_SLOT0 + slot), F_DUPFD_CLOEXEC, 0),
            .record_fd = fcntl(area_of(agent, side, rank, KEEL_AREA_RECORD), F_DUPFD_CLOEXEC, 0),
            .page = page,
            .slot = slot,
            .generation = generation};
        if (piece->slot_fd < 0 || piece->record_fd < 0)
            return keel_fail(err, KEEL_ESYS, "cannot open rank %d's snapshot: %s", piece->rank,
                             strerror(errno));
    }
    return KEEL_OK;
}

void keel_piece_drop(struct keel_piece *piece)
{
    keel_close(&piece->slot_fd);
    keel_close(&piece->record_fd);
}
