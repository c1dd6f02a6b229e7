/* Naming the ranks that are persistently last to arrive, and remembering who is under suspicion.
 *
 * The controller surveys all ranks at intervals. Each agent keeps what the job has said of its own ranks. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include "watch/pace.h"

struct keel_agent;
struct event;

struct keel_stragglers {
    struct event *timer;
    struct keel_pace *paces; /* by world rank, on the controller */
    int world;               /* that they are for */
};

struct keel_repute {
    uint8_t suspected; /* as in the standing, until the rank's `changes` go past these */
    uint64_t changes;
    uint8_t slow_percent; /* as in the standing, for this process */
    int process;
};

void keel_stragglers_start(struct keel_agent *agent);

/* After the last survey. */
void keel_stragglers_stop(struct keel_agent *agent);

/* A note may have a `suspect` event, or the ranks that have `caught_up`. */
void keel_stragglers_on_note(struct keel_agent *agent, const json_t *note);
