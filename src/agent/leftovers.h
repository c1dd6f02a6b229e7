/* Killing what ranks leave running. The agent is a subreaper, so every orphan becomes its child. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

/* Children that the agent had before it started any: from the shell that it replaced, as in `> >(tee log)`.
 */
struct keel_inherited {
    int count;
    pid_t pids[32];
};

struct keel_inherited keel_leftovers_inherited(void);

/* Kill a rank's process group, and the processes that have left it, as `timeout` does, but still have the
 * rank's `variable` ("NAME=VALUE"). The leader must not have been reaped, or its number could be another's.
 */
void keel_leftovers_kill_rank(pid_t leader, const char *variable);

/* Kill and reap all that descends from a rank. SIGCHLD must be blocked. */
void keel_leftovers_sweep(const struct keel_inherited *inherited, int64_t patience_ns);
