/* The agent's state, shared by the files of agent/. Only the main thread touches it. */
#pragma once

#include <event2/event.h>
#include <limits.h>
#include <sys/resource.h>

#include "agent/agent.h"
#include "agent/command.h"
#include "agent/events.h"
#include "agent/memory.h"
#include "agent/output.h"
#include "agent/store.h"
#include "base/clock.h"
#include "control/cluster.h"

/* A process in an uninterruptible wait outlasts SIGKILL. It is not waited for longer than this. */
#define KEEL_TIME_TO_DIE (10 * KEEL_SECOND)

/* The descriptors that a process is born with. */
struct keel_pipes {
    int output[2];   /* its standard output and error, until it has been born */
    int lifeline[2]; /* when this closes, as it does if the agent is killed, the kernel kills its group */
};

#define KEEL_NO_PIPES ((struct keel_pipes){{-1, -1}, {-1, -1}})

struct keel_connection {
    struct keel_connection *next;
    struct keel_agent *agent;
    struct event *readable;
    int socket;
    pid_t pid;
    struct keel_process *process; /* once it has said hello */
};

/* One process that takes on a rank. It leads a process group, which is killed with it. */
struct keel_process {
    struct keel_process *next;
    int id; /* unique in the job */
    int rank;
    pid_t pid; /* 0 while the warm spare has yet to fork it */
    struct keel_pipes pipes;
    bool retired; /* its end is no news any more */
    bool reaped;
    int status;        /* as from waitpid, once it has ended */
    int64_t bystander; /* when it failed, if only because a peer went away: its death is held back. Or 0. */
    struct keel_connection *connection;
};

struct keel_rank {
    struct keel_process *process; /* NULL once it has ended or been retired */
    int starts;
    int last_id;
    struct keel_pipes finished; /* of its last process, if that has finished */
};

struct keel_spare {
    int socket; /* -1: there is none, so ranks start cold */
    struct keel_pipes pipes;
    struct event *readable;
    bool proven; /* it has forked a rank */
    int asked;   /* the id of the process that it is forking, or 0 */
};

struct keel_agent {
    struct keel_config *config;
    struct keel_command command;
    char job_id[48], host[HOST_NAME_MAX + 1], socket_name[64];
    char *job_dir_path;
    int job_dir;
    struct rlimit file_limit; /* the user's, which the ranks get */

    struct event_base *base;
    struct event *signals, *accepting, *deaths, *recovery_timer, *bystander_timer, *kill_timer;
    int signal_fd, listener, death_pipe[2];

    struct keel_output *output;
    struct keel_events *events;
    struct keel_memory *memory;
    struct keel_store *store;
    struct keel_board *board;
    struct keel_recovery *recovery;
    struct keel_spare spare;

    int size;
    struct keel_rank *ranks;
    struct keel_process *processes; /* all that have not been both reaped and accounted for */
    struct keel_connection *connections;
    int last_process_id;
    int restarts;
    bool restart_pending; /* all ranks start once the old ones are gone */

    enum { KEEL_NOT_ENDING, KEEL_LINGERING, KEEL_SIGNALLED, KEEL_KILLED } ending;
    int exit_status;
    int culprit; /* whose last output explains the end, or -1 */
    char verdict[1200];
};

/* agent.c */
struct keel_policy keel_agent_policy(const struct keel_agent *agent);
void keel_agent_say(struct keel_agent *agent, enum keel_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void keel_timer_set(struct event *timer, int64_t from_now_ns);

/* environment.c */
int keel_environment_set_up(struct keel_agent *agent, struct keel_error *err);

/* The variables that differ among processes: "NAME=VALUE", each ended by a NUL. The first is unique to
 * the process. Returns the total size. */
size_t keel_environment_of(const struct keel_agent *agent, const struct keel_process *process,
                           char text[512]);

/* spawn.c: start argv in a new process group, with `variables` added, and with `extra_fd` left open. */
int keel_spawn(const struct keel_agent *agent, char **argv, const char *variables, size_t variables_size,
               const struct keel_pipes *pipes, int extra_fd, pid_t *pid_out, struct keel_error *err);

/* Make the pipes of a process. Its output goes to `log_name` as well; rank -1 is the warm spare. */
int keel_spawn_pipes(struct keel_agent *agent, int rank, int id, const char *log_name,
                     struct keel_pipes *pipes, struct keel_error *err);
void keel_pipes_close_output(struct keel_pipes *pipes);
void keel_pipes_close(struct keel_pipes *pipes);

/* ranks.c */
void keel_rank_start(struct keel_agent *agent, int rank);
void keel_ranks_start(struct keel_agent *agent);
void keel_ranks_signal(struct keel_agent *agent, int signal);
void keel_ranks_retire(struct keel_agent *agent);
void keel_process_launch(struct keel_agent *agent, struct keel_process *process);
void keel_process_born(struct keel_agent *agent, struct keel_process *process, pid_t pid);
void keel_process_retire(struct keel_agent *agent, struct keel_process *process);
struct keel_process *keel_process_by_id(const struct keel_agent *agent, int id);

/* Between events: free what is over, and go on with a restart that waited for it.
 * Returns false once the job has ended and no process is left. */
bool keel_ranks_tidy(struct keel_agent *agent);

/* deaths.c */

/* `first` is the child that SIGCHLD names: the earliest of those that have ended since the last call. */
void keel_deaths_reap(struct keel_agent *agent, pid_t first);
void keel_deaths_watch(struct keel_agent *agent, struct keel_process *process, pid_t holder);
void keel_deaths_on_mutex(evutil_socket_t fd, short what, void *agent);
void keel_deaths_on_bystander_timer(evutil_socket_t fd, short what, void *agent);

/* spare.c */
void keel_spare_start(struct keel_agent *agent);
void keel_spare_ask(struct keel_agent *agent);
void keel_spare_listen(struct keel_agent *agent);
void keel_spare_stop(struct keel_agent *agent);

/* connections.c */
void keel_connections_on_accept(evutil_socket_t fd, short what, void *agent);
void keel_connections_drain(struct keel_agent *agent);
void keel_connection_close(struct keel_connection *connection);
void keel_connections_close_all(struct keel_agent *agent);

/* requests.c: answer a request, or act on a notice. That may close any connection, this one too. */
void keel_request_serve(struct keel_connection *connection, const struct keel_message *message);

/* decisions.c */
void keel_decide(struct keel_agent *agent, struct keel_event event);
void keel_decide_on_timer(evutil_socket_t fd, short what, void *agent);
void keel_decide_death(struct keel_agent *agent, struct keel_process *process);
void keel_decide_absent(struct keel_agent *agent, int rank, int waiter);
void keel_decide_fatal(struct keel_agent *agent, enum keel_fault_kind kind, const int *ranks, int count,
                       const char *text);

/* ending.c */

/* End the job. Ranks get `signal` now, or with 0 a moment to fail by themselves first. */
void keel_agent_end(struct keel_agent *agent, int status, int signal);
void keel_agent_give_up(struct keel_agent *agent, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void keel_ending_on_timer(evutil_socket_t fd, short what, void *agent);

/* signals.c */
int keel_signals_catch(struct keel_agent *agent, struct keel_error *err);
void keel_signals_on_signal(evutil_socket_t fd, short what, void *agent);
void keel_signals_release(void);
