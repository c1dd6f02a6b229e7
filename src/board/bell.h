/* A futex that costs the ringer no system call unless someone sleeps on it.
 *
 * Sleeper: arm, look at the condition once more, sleep. Ringer: change the condition, fence, ring.
 * Bit 0 says that someone is armed; adding 1 clears it and changes the word for every sleeper at once. */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

uint32_t keel_bell_arm(_Atomic uint32_t *bell);

/* Returns early if the bell rang since keel_bell_arm gave `ticket`, and on a signal. */
void keel_bell_sleep(_Atomic uint32_t *bell, uint32_t ticket, int64_t longest_ns);

void keel_bell_wake(_Atomic uint32_t *bell, uint32_t seen);

static inline void keel_bell_fence(void)
{
#ifdef __SANITIZE_THREAD__
    /* ThreadSanitizer has no fences. */
    static _Atomic int word;
    atomic_fetch_add(&word, 0);
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

static inline void keel_bell_ring(_Atomic uint32_t *bell)
{
    uint32_t seen = atomic_load_explicit(bell, memory_order_relaxed);
    if (seen & 1)
        keel_bell_wake(bell, seen);
}
