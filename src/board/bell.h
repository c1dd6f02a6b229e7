/* A futex that costs the ringer no system call unless someone sleeps on it.
 *
 * Sleeper: arm, look at the condition once more, sleep. Ringer: change the condition, fence, ring.
 * Each stores and then loads, with a full fence in between, so one of the two sees the other.
 * Bit 0 says that someone is armed; adding 1 clears it and changes the word for every sleeper at once. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

uint32_t keel_bell_arm(_Atomic uint32_t *bell);

/* Returns early if the bell rang since keel_bell_arm gave `ticket`, and on a signal. */
void keel_bell_sleep(_Atomic uint32_t *bell, uint32_t ticket, int64_t longest_ns);

void keel_bell_wake(_Atomic uint32_t *bell, uint32_t seen);

/* Ring with a system call in any case. A ringer that is killed or stopped just after it has cleared bit 0
 * leaves sleepers whom no other ring would wake. */
void keel_bell_rouse(_Atomic uint32_t *bell);

static inline void keel_bell_fence(void)
{
    atomic_thread_fence(memory_order_seq_cst);
}

static inline void keel_bell_ring(_Atomic uint32_t *bell)
{
    uint32_t seen = atomic_load_explicit(bell, memory_order_relaxed);
    if (seen & 1)
        keel_bell_wake(bell, seen);
}
