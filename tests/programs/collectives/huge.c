/* One reduction of more than 2^32 elements. Only the root's output takes much memory: the inputs are
 * untouched zero pages with a mark here and there. */
#include <sys/mman.h>

#include "trial.h"

#define COUNT ((UINT64_C(1) << 32) + 3 * (uint64_t)SLOT_BYTES + 5)
enum { MARK_EVERY = SLOT_BYTES - 1 };

static uint8_t *map_zeros(struct trial *trial)
{
    void *bytes =
        mmap(NULL, COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED)
        fail(trial, "cannot map 4 GiB");
    madvise(bytes, COUNT, MADV_NOHUGEPAGE);
    return bytes;
}

/* Small enough that the sum over all ranks is never 0. */
static uint8_t mark(size_t at)
{
    return (uint8_t)(1 + at / MARK_EVERY % (UINT8_MAX / MOST_RANKS));
}

static void verify(struct trial *trial, const uint8_t *out, int ranks)
{
    for (size_t at = 0; at < COUNT; at++) {
        int expected = at % MARK_EVERY == 0 ? ranks * mark(at) : 0;
        if (out[at] != expected)
            fail(trial, "element %zu is %d, not %d", at, out[at], expected);
    }
}

void check_huge_count(struct trial *trial)
{
    struct keel_group *world = keel_world(trial->job);
    uint8_t *in = map_zeros(trial), *out = map_zeros(trial);
    for (size_t at = 0; at < COUNT; at += MARK_EVERY)
        in[at] = mark(at);
    out[COUNT - 1] = 1; /* to be overwritten, unless the operation stops short */
    expect_ok(trial, keel_reduce(world, in, out, COUNT, KEEL_UINT8, KEEL_SUM, 0, NULL, &trial->err),
              "reduce");
    if (keel_rank(world) == 0)
        verify(trial, out, keel_size(world));
    munmap(in, COUNT);
    munmap(out, COUNT);
}
