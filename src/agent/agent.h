/* The agent: starts a machine's ranks, watches them from outside, and carries out the recovery's decisions.
 */
#pragma once

#include "base/settings.h"

/* Run the job to its end, and return the exit status. Says what goes wrong on standard error.
 * It takes over the process: its signals, its children and its environment.
 * If a rank's failure ended the job, *failed_logs is its log folder, for the caller to free; else NULL. */
int keel_agent_run(struct keel_config *config, char **command, char **failed_logs);

/* The same for ranks that another launcher starts, and that call on `listener`. */
int keel_agent_adopt(struct keel_config *config, const char *socket_name, int listener);
