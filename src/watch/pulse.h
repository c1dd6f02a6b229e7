/* How long a peer has been silent, in ticks of the watcher's own timer.
 *
 * A watcher that was paused has missed ticks, not counted them, so it blames nobody for its own absence.
 * Only ring neighbours send each other beats. When theirs stop, whoever decides asks the suspect itself, and
 * the two waits add up to the node timeout. */
#pragma once

#include <stdbool.h>

#define KEEL_TICKS_TO_DOUBT 6
#define KEEL_TICKS_TO_ANSWER 4
#define KEEL_TICKS_TO_LOSS (KEEL_TICKS_TO_DOUBT + KEEL_TICKS_TO_ANSWER)

/* Zero-initialised, nothing is expected of the peer. */
struct keel_pulse {
    bool expected;
    int silence;
};

/* Expect a sign of the peer, which is known to have been silent for `silence` ticks already. */
static inline void keel_pulse_expect(struct keel_pulse *pulse, int silence)
{
    pulse->expected = true;
    if (pulse->silence < silence)
        pulse->silence = silence;
}

static inline void keel_pulse_hear(struct keel_pulse *pulse)
{
    *pulse = (struct keel_pulse){0};
}

static inline void keel_pulse_tick(struct keel_pulse *pulse)
{
    if (pulse->expected && pulse->silence < KEEL_TICKS_TO_LOSS)
        pulse->silence++;
}

static inline bool keel_pulse_is_lost(const struct keel_pulse *pulse)
{
    return pulse->silence >= KEEL_TICKS_TO_LOSS;
}
