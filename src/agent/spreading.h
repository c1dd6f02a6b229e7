/* Spreading a fault to this node's ranks, so that any one rank's log or error names it. */
#pragma once

struct keel_agent;

void keel_spread_fault(struct keel_agent *agent, const char *message);
