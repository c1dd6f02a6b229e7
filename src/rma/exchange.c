/* Fetch-and-add and swap. They take the path of their type's accumulates, to be atomic with those. */
#include "rma/internal.h"

#include "base/error.h"

static int change_by_get_and_put(struct keel_word *word, void *address, struct keel_error *err)
{
    struct keel_rma *rma = word->allocation->rma;
    uint64_t copy = 0;
    struct keel_rma_op get = {.kind = KEEL_CALL_GET, .rank = word->rank, .from = address, .to = &copy};
    struct keel_rma_op put = {.kind = KEEL_CALL_PUT, .rank = word->rank, .from = &copy, .to = address};
    get.size = put.size = word->change.size;
    int rc = keel_rma_start(rma, &get, NULL, err);
    if (rc != KEEL_OK)
        return rc;
    word->before = keel_change_apply(&word->change, &copy);
    return keel_rma_start(rma, &put, NULL, err);
}

static int change_under_guard(struct keel_word *word, void *address, struct keel_error *err)
{
    char *window = word->allocation->parts[word->rank].window;
    int rc = keel_guard_take(word->allocation, word->rank, word->call.kind, err);
    if (rc != KEEL_OK)
        return rc;
    if (window)
        word->before = keel_change_apply(&word->change, window + word->offset);
    else
        rc = change_by_get_and_put(word, address, err);
    int released =
        keel_guard_release(word->allocation, word->rank, word->call.kind, rc == KEEL_OK ? err : NULL);
    return rc != KEEL_OK ? rc : released;
}

static int check(struct keel_rma *rma, enum keel_call_kind kind, int rank, enum keel_rma_type type,
                 const void *address, struct keel_error *err)
{
    if (type != KEEL_RMA_INT32 && type != KEEL_RMA_INT64)
        return keel_fail(err, KEEL_EINVAL, "%s: the type is neither KEEL_RMA_INT32 nor KEEL_RMA_INT64",
                         keel_call_name(kind));
    size_t size = keel_rma_type_size(type);
    if ((uintptr_t)address & (size - 1))
        return keel_fail(err, KEEL_EINVAL, "%s: address %p is no multiple of %zu", keel_call_name(kind),
                         address, size);
    int rc = keel_rma_check_rank(rma, kind, rank, err);
    return rc == KEEL_OK ? keel_rma_find(rma, kind, rank, address, size, err) : rc;
}

int keel_rma_exchange(struct keel_rma *rma, enum keel_call_kind kind, int rank, enum keel_rma_type type,
                      void *address, int64_t *value, struct keel_error *err)
{
    int rc = check(rma, kind, rank, type, address, err);
    if (rc != KEEL_OK)
        return rc;
    const struct keel_rma_part *part = &rma->recent->parts[rank];
    enum keel_rma_path path = keel_rma_path(rma->recent, type);
    struct keel_word word = {
        .allocation = rma->recent,
        .rank = rank,
        .offset = keel_part_offset(part, address),
        .call = {.kind = kind, .type = keel_rma_native_type(type), .count = 1},
        .native = path == KEEL_PATH_NATIVE,
        .guarded = true,
        .change = {kind == KEEL_CALL_SWAP ? KEEL_CHANGE_SWAP : KEEL_CHANGE_ADD, keel_rma_type_size(type),
                   (uint64_t)*value, 0},
    };
    bool by_origin = path == KEEL_PATH_ORIGIN || (path == KEEL_PATH_TARGET && part->window);
    keel_rma_keep_order(false);
    rc = by_origin ? change_under_guard(&word, address, err) : keel_word_change(&word, err);
    keel_rma_keep_order_after_atomic();
    *value = (int64_t)word.before;
    return rc;
}
