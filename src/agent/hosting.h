/* Hosting MPI programs. For each start of all ranks the agent opens a port on loopback, and names it in the
 * ranks' variables. Only when a rank calls there does it start a server (src/pmi), whose fences and questions
 * it passes to the other nodes. A job that uses neither PMIx nor PMI-1 pays for one socket. */
#pragma once

#include <jansson.h>
#include <sys/types.h>

#include <keel/keel.h>

struct keel_agent;
struct keel_process;

/* Before the warm spare starts. It drops the variables of the launcher that started the agent. */
int keel_hosting_set_up(struct keel_agent *agent, struct keel_error *err);

/* Before a rank starts. */
int keel_hosting_prepare(struct keel_agent *agent, struct keel_error *err);

/* Append a rank's variables to `text`, each ended by a newline. */
void keel_hosting_add_variables(const struct keel_agent *agent, int rank, char *text, size_t size);

/* Between events. */
void keel_hosting_go_on(struct keel_agent *agent);

/* Once a second. */
void keel_hosting_wake_servers(struct keel_agent *agent);

/* Waits for the servers to clean up. */
void keel_hosting_stop(struct keel_agent *agent);
void keel_hosting_free(struct keel_agent *agent);

/* A rank here has called the server, so none can be replaced alone. */
bool keel_hosting_is_in_use(const struct keel_agent *agent);

/* A child has been reaped that is no rank. Returns whether it was a server. */
bool keel_hosting_on_end(struct keel_agent *agent, pid_t pid, int status);

/* hosting_faults.c */

/* For a note with a fault. Returns false if that only follows from another, and is not to be told. */
bool keel_hosting_on_note(struct keel_agent *agent, const json_t *note);

/* A rank's process has ended. Returns true if that is dealt with: it had been blamed before. */
bool keel_hosting_on_death(struct keel_agent *agent, struct keel_process *process);

/* Whether a rank has been blamed, so that any other that fails is a bystander. */
bool keel_hosting_has_culprit(const struct keel_agent *agent);

/* Add `abort_code` and `abort_rank` to the `finished` event, if MPI_Abort ended the job. Returns `fields`. */
json_t *keel_hosting_add_abort(const struct keel_agent *agent, json_t *fields);
