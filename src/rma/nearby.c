/* Short cuts inside a node, where the general way would take longer than a small operation itself. */
#include "rma/internal.h"

#include <string.h>

/* The part of this node that holds these bytes, or NULL. */
static inline const struct keel_rma_part *part_nearby(struct keel_rma *rma, int rank, const void *address,
                                                      size_t size)
{
    bool found = rma && !rma->traces && keel_board_page(rma->host.board, rank) &&
                 keel_rma_check(rma, NULL) == KEEL_OK &&
                 keel_rma_find(rma, KEEL_CALL_PUT, rank, address, size, NULL) == KEEL_OK;
    return found ? &rma->recent->parts[rank] : NULL;
}

bool keel_rma_copy_nearby(struct keel_rma *rma, bool gets, int rank, const void *from, void *to, size_t size)
{
    const void *remote = gets ? from : to;
    const struct keel_rma_part *part = part_nearby(rma, rank, remote, size);
    if (!part || !from || !to)
        return false;
    char *place = part->window + keel_part_offset(part, remote);
    keel_rma_keep_order(false);
    memmove(gets ? to : place, gets ? place : from, size);
    keel_rma_keep_order(!gets);
    return true;
}

bool keel_rma_add_nearby(struct keel_rma *rma, int rank, enum keel_rma_type type, const void *scale,
                         const void *from, void *to, size_t size)
{
    const struct keel_rma_part *part = part_nearby(rma, rank, to, size);
    if (!part || !scale || !from || (unsigned)type >= KEEL_RMA_TYPES || size > KEEL_BYTES_PER_TURN ||
        (((uintptr_t)to | size) & (keel_rma_type_size(type) - 1)) != 0 ||
        keel_rma_path(rma->recent, type) != KEEL_PATH_TARGET || !keel_guard_try(part->window, rma->host.rank))
        return false;
    keel_rma_keep_order(false);
    keel_row_add(&(struct keel_row){part->window + keel_part_offset(part, to), from, size, 1, 0, 0}, type,
                 scale);
    keel_guard_drop(part->window, rma->host.rank);
    keel_rma_keep_order_after_atomic();
    return true;
}
