/* A node's courier: the process that copies its ranks' snapshots and records to the next node, keeps the
 * copies of the node before, and fetches its node's back when that has taken over from a lost one. */
#pragma once

/* Work for the agent that KEEL_AGENT names, until the job ends. Returns the exit status. */
int keel_courier_run(void);
