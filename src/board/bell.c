#include "board/bell.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

uint32_t keel_bell_arm(_Atomic uint32_t *bell)
{
    uint32_t ticket = atomic_fetch_or(bell, 1) | 1;
    keel_bell_fence();
    return ticket;
}

void keel_bell_sleep(_Atomic uint32_t *bell, uint32_t ticket, int64_t longest_ns)
{
    struct timespec longest = {longest_ns / KEEL_SECOND, longest_ns % KEEL_SECOND};
    syscall(SYS_futex, bell, FUTEX_WAIT, ticket, &longest, NULL, 0);
}

static void wake_all(_Atomic uint32_t *bell)
{
    syscall(SYS_futex, bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void keel_bell_wake(_Atomic uint32_t *bell, uint32_t seen)
{
    /* Whoever loses this race leaves the waking to the winner. */
    if (atomic_compare_exchange_strong(bell, &seen, seen + 1))
        wake_all(bell);
}

void keel_bell_rouse(_Atomic uint32_t *bell)
{
    atomic_fetch_add(bell, 2);
    wake_all(bell);
}
