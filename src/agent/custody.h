/* The agent of a job whose application keeps its own state: see control/custody.c and python/keel/tft. */
#pragma once

#include "agent/internal.h"

void keel_custody_serve(struct keel_connection *connection, const struct keel_message *request);

/* custody_news.c: keep the roll in the store, and write the events that ranks have asked for. */
void keel_custody_on_news(struct keel_agent *agent, const struct keel_item *news);

/* Have the ranks save and end the job. Returns false, and does nothing, if the state is not theirs. */
bool keel_custody_order_dump(struct keel_agent *agent);

/* A request at the desk: `text` is for the callbacks of the next downgrade or upgrade. */
void keel_custody_serve_params(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);

/* For custody_alone.c: take a rank off the roll; write the event that says why nothing is saved. */
void keel_custody_strike_off(struct keel_agent *agent, int world_rank);
void keel_custody_tell_unsaved(struct keel_agent *agent, const char *why);

/* With no majority in reach, have this node's ranks save. Returns false if they cannot try. From then on,
 * reports go to keel_custody_hear_alone. */
bool keel_custody_dump_alone(struct keel_agent *agent);
void keel_custody_hear_alone(struct keel_agent *agent, struct keel_item report, const void *text,
                             size_t size);
