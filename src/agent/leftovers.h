/* Killing what ranks leave running. The agent is a subreaper, so every orphan becomes its child. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Kill every process in a rank's session: wrappers such as `timeout` make process groups of their own.
 * The leader must not have been reaped, or its number could be another's. */
void keel_leftovers_kill_session(pid_t leader);

/* Kill and reap all that descends from a rank. SIGCHLD must be blocked. */
void keel_leftovers_sweep(int64_t patience_ns);
