/* The C and Python stacks of ranks, asked of their agents. */
#pragma once

#include <jansson.h>

#define KEEL_MOST_STACKS 4

struct keel_agent;
struct keel_connection;
struct keel_message;
struct keel_packet;

/* Takes over `stacks`: {"RANK": {"c": [...], "python": [...]}}. A frame is a line such as
 * "train (main.c:42)", and the innermost comes first. A rank of which nothing could be had is left out. */
typedef void keel_stacks_done(struct keel_agent *agent, json_t *stacks, void *context);

/* Looks at the first KEEL_MOST_STACKS ranks. `done` is called once, and never from within this call: when
 * all have answered, after half a second without the rest, or from keel_stacks_stop. */
void keel_stacks_gather(struct keel_agent *agent, const int *world_ranks, int count, keel_stacks_done *done,
                        void *context);

void keel_stacks_on_packet(struct keel_agent *agent, const struct keel_packet *packet);
void keel_stacks_on_sample(struct keel_connection *connection, const struct keel_message *notice);

/* When the agent ends. */
void keel_stacks_stop(struct keel_agent *agent);
