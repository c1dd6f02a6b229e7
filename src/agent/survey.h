/* How all ranks of the job stand, asked of their agents. */
#pragma once

#include <jansson.h>

#include "watch/standing.h"

struct keel_agent;

/* `standings` is by world rank, and valid during the call. */
typedef void keel_survey_done(struct keel_agent *agent, const struct keel_standing *standings, int world,
                              void *context);

/* For members only. `done` is called once: when all nodes have answered, which may be at once; after half a
 * second without the rest; or with `world` 0 if the agent ends or leaves the job first. */
void keel_survey(struct keel_agent *agent, keel_survey_done *done, void *context);

/* The same of one local rank, now. */
struct keel_standing keel_standing_of(struct keel_agent *agent, int rank);
