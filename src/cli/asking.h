/* Finding the user's running jobs on this machine, and asking their agents: see agent/desk.h. */
#pragma once

#include <jansson.h>

#include <keel/keel.h>

#include "cli/cli.h"

#define KEEL_ASKING_HELP                                                                                     \
    "  --job ID        which job, if several run here: its id, or the start or end of it\n"

/* Read a command's own flags, --job and --help, and call `run` with the id of the job that they mean.
 * Returns the exit status. */
int keel_cli_with_job(int argc, char **argv, const char *help, const struct keel_cli_flag *flags,
                      int (*run)(const char *job_id, void *context), void *context);

/* Ask the job's agents on this machine in turn, until one answers. Takes over `fields`, which may be NULL.
 * KEEL_EENDED: the job has no agent here any more. */
int keel_cli_ask(const char *job_id, const char *request, json_t *fields, json_t **answer,
                 struct keel_error *err);

/* The same for what must be done once and may take long: only an agent that cannot be reached is passed over.
 */
int keel_cli_order(const char *job_id, const char *request, json_t *fields, json_t **answer,
                   struct keel_error *err);
