/* An agent whose ranks another launcher starts. It adopts each at its greeting, when it would otherwise
 * start it, and watches it by a pidfd, since it is not its parent. */
#pragma once

#include "agent/internal.h"

/* A descriptor that becomes readable when a process has ended. */
struct keel_pidwatch {
    int fd; /* -1 once it has */
    struct event *readable;
};

/* What is known of a local rank's newest process. */
struct keel_foundling {
    struct keel_agent *agent;
    int id; /* of its struct keel_process, or 0 while the rank has had none */
    pid_t pid;
    struct keel_pidwatch itself, restarter;
    enum { KEEL_BY_ANYBODY, KEEL_BY_RESTARTER, KEEL_BY_NOBODY } restarted;
    bool parting;      /* it has said goodbye, and is ending by itself */
    int held;          /* the socket on which it waits to be let go, or -1 */
    int doomed;        /* the same, if it has a signal to die of once the snapshot is saved */
    int64_t wanted_ns; /* since when the rank has been due, or 0 */
};

struct keel_adoption {
    struct event *timer;
    /* The last fault: processes up to this id were there before it, and it ended this epoch. */
    int fault_id;
    uint32_t fault_epoch;
    char fault[600];
    bool crashed; /* by a rank's own doing */
    struct keel_foundling ranks[];
};

/* adoption.c */
int keel_adoption_open(struct keel_agent *agent, struct keel_error *err);

/* Tells ranks that still wait to be adopted why they will not be. */
void keel_adoption_close(struct keel_agent *agent);

/* Returns whether a message from a process that is no rank yet was for the adoption. */
bool keel_adoption_hear(struct keel_connection *connection, const struct keel_message *message);

/* Between events: adopt the ranks that are due and have come, and give up on those that will not come. */
void keel_adoption_go_on(struct keel_agent *agent);

/* foundlings.c */
int keel_foundling_watch(struct keel_foundling *foundling, pid_t pid, pid_t restarter,
                         struct keel_error *err);
void keel_foundling_forget(struct keel_foundling *foundling);
void keel_foundlings_on_goodbye(struct keel_connection *connection, int status, bool is_past_mpi);

/* A launcher that sees its ranks end may end itself, and a scheduler then kills the agent. So a rank that
 * gets a signal to dump on counts as dead at once, but dies only when the save is over. */
void keel_foundlings_on_signalled(struct keel_connection *connection, int signal);
void keel_foundlings_let_die(struct keel_agent *agent);

/* False also for one whose end has yet to be handled. */
bool keel_foundling_lives(const struct keel_foundling *foundling);

/* foreign_launcher.c */
void keel_foundling_signal(const struct keel_foundling *foundling, int signal);
void keel_adoption_signal(struct keel_agent *agent, const struct keel_process *process, int signal);
void keel_adoption_on_fault(struct keel_agent *agent, const char *message);

/* Change the report of a rank's failure, and its note, for what the launcher does about failures. */
void keel_adoption_amend(struct keel_agent *agent, int rank, int signal, struct keel_item *report,
                         json_t *note);

/* End the ranks' waits with an error that says why: their launcher shows that, and knows no more itself. */
void keel_adoption_fail_ranks(struct keel_agent *agent);
