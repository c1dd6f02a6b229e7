/* The agent of a rank that another launcher has started. */
#pragma once

#include "wire/client.h"

/* Greet this node's agent, and start it first if no other rank has. That waits until all nodes have joined.
 * On success the caller owns the client and the welcome, and the process will take its leave of the agent
 * when it exits. */
int keel_own_agent_greet(struct keel_client **client, int *local_rank, struct keel_message *welcome,
                         struct keel_error *err);
