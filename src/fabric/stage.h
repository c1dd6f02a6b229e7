/* Copying into a staging slot, by whichever kind of store is faster at the moment.
 *
 * A slot's lines were last read by another processor. If that one shares a cache with this one, ordinary
 * stores win. If not, taking each line back costs more than writing past the caches. A virtual machine hides
 * which is the case, and it changes as threads move, so the writer measures. Readers need not know. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/util.h"

/* Zero-initialised, it knows nothing yet. */
struct keel_stager {
    uint32_t turn;
    int64_t cost[2]; /* nanoseconds for a MiB: with ordinary stores, with streaming ones */
};

void keel_stage_large(struct keel_stager *stager, char *slot, const char *from, size_t size);

static inline void keel_stage(struct keel_stager *stager, char *slot, const char *from, size_t size)
{
    if (size >= 16 * KEEL_KIB)
        keel_stage_large(stager, slot, from, size);
    else if (size > 0)
        memcpy(slot, from, size);
}
