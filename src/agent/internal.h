/* The agent's state, shared by the files of agent/. Only the main thread touches it.
 * A rank here is a local one, unless it is called a world rank. */
#pragma once

#include <event2/event.h>
#include <limits.h>
#include <sys/resource.h>

#include "agent/agent.h"
#include "agent/audit.h"
#include "agent/command.h"
#include "agent/desk.h"
#include "agent/events.h"
#include "agent/manager.h"
#include "agent/memory.h"
#include "agent/output.h"
#include "agent/rank_files.h"
#include "agent/saving.h"
#include "agent/store.h"
#include "agent/stragglers.h"
#include "agent/survey.h"
#include "agent/vigil.h"
#include "base/clock.h"
#include "control/cluster.h"

/* A process in an uninterruptible wait outlasts SIGKILL. It is not waited for longer than this. */
#define KEEL_TIME_TO_DIE (10 * KEEL_SECOND)
/* A signal that a spare node gets has most likely gone to the others too. */
#define KEEL_TIME_TO_HEAR KEEL_SECOND

/* The descriptors that a process is born with. */
struct keel_pipes {
    int output[2];   /* its standard output and error, until it has been born */
    int lifeline[2]; /* when this closes, as it does if the agent is killed, the kernel kills its group */
};

#define KEEL_VARIABLES_SIZE 8192

/* The status of a process that its launcher reaped before that could be read. */
#define KEEL_UNKNOWN_SIGNAL 126

#define KEEL_NO_PIPES ((struct keel_pipes){{-1, -1}, {-1, -1}})

struct keel_connection {
    struct keel_connection *next;
    struct keel_agent *agent;
    struct event *readable;
    int socket;
    pid_t pid;
    uint64_t serial;
    struct keel_process *process; /* once it has said hello, unless it is the courier's */
    struct keel_header greeting;  /* of a process that waits to be adopted */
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
    int64_t inquest;   /* since when any end is held back for the controller, with `bystander` set too */
    struct keel_connection *connection;
};

struct keel_rank {
    struct keel_process *process; /* NULL once it has ended or been retired */
    int starts;
    int last_id;
    pid_t last_pid;
    enum { KEEL_RANK_SERVED, KEEL_RANK_DEAD, KEEL_RANK_DUE } need; /* dead until the next epoch, then due */
    int64_t exited_ns;
    struct keel_sight sight;
    struct keel_repute repute;
    struct keel_pipes finished; /* of its last process, if that has finished */
};

struct keel_spare {
    int socket; /* -1: there is none, so ranks start cold */
    struct keel_pipes pipes;
    struct event *readable;
    pid_t pid;
    bool was_stopped;
    bool proven; /* it has forked a rank */
    int asked;   /* the id of the process that it is forking, or 0 */
};

/* A child that is no rank: the courier, or a site's command. */
struct keel_helper {
    pid_t pid; /* or 0 */
    struct keel_pipes pipes;
};

struct keel_courier {
    struct keel_helper process;
    struct keel_connection *connection;
    int id;
    uint32_t died_in; /* another starts in a later epoch */
    bool refilling;   /* the ranks wait for it to fetch what the buddy has for them */
    bool was_stopped;
};

/* A party's exchange of addresses in the board's epoch. */
struct keel_meeting {
    struct keel_agent *agent;
    struct keel_address *own; /* of this node's members of the party */
    bool entered;
    int table; /* a descriptor, once the fence is complete; else -1 */
};

enum keel_health { KEEL_HEALTHY, KEEL_CHECKING, KEEL_UNHEALTHY };

/* Nearly every file sends, and what comes in may concern any of them. So those that receive pass it up
 * through these, which inputs.c fills in. */
extern const struct keel_inputs {
    void (*on_report)(struct keel_agent *agent, struct keel_item report, const void *text, size_t size);
    void (*on_message)(struct keel_connection *connection, const struct keel_message *message);
    /* At the desk. False if there is no request of that name. */
    bool (*on_call)(struct keel_agent *agent, struct keel_caller *caller, const char *name,
                    const json_t *request);
    void (*on_packet)(struct keel_agent *agent, const struct keel_packet *packet);
    void (*on_hangup)(struct keel_agent *agent, int node, uint64_t member, bool refused);
    void (*on_rejection)(struct keel_agent *agent, const char *trouble); /* by the master */
} keel_inputs;

struct keel_agent {
    const struct keel_inputs *inputs;
    struct keel_config *config;
    struct keel_command command;
    char job_id[48], host[HOST_NAME_MAX + 1], socket_name[64];
    char *job_dir_path;
    int job_dir;
    struct keel_file_numbers file_numbers;
    struct rlimit file_limit; /* the user's, which the ranks get */

    struct event_base *base;
    struct event *signals, *accepting, *deaths, *cluster_timer, *bystander_timer, *kill_timer;
    int signal_fd, listener, death_pipe[2];

    struct keel_output *output;
    struct keel_events *events;
    struct keel_store *store;
    struct keel_spare spare;
    struct keel_hosting *hosting;   /* NULL if it serves no MPI programs */
    struct keel_adoption *adoption; /* NULL if the agent starts the ranks itself */
    struct keel_callees *callees;   /* or NULL */
    struct keel_hook *hooks;
    struct keel_gathering *gatherings;
    struct keel_look *looks;
    struct keel_desk *desk;
    struct keel_saver *saver;
    struct keel_manager manager;
    struct keel_reconfiguring *reconfiguring;
    struct keel_terminal *terminal; /* NULL unless `on_terminal` */
    bool on_terminal;               /* it has started on one, and not under nohup */
    struct keel_capture *captures;
    struct keel_records_request *records_requests;
    int captures_made;
    enum keel_health health;
    struct keel_vigil vigil;
    struct keel_audit audit;
    struct keel_stragglers stragglers;
    struct keel_survey *surveys;
    int64_t looked_ns; /* at its ranks */

    /* This agent as a member of the job. */
    struct keel_peers *peers; /* NULL in a job of one node */
    struct keel_exchange *exchange;
    struct keel_cluster *cluster;
    uint64_t member;
    int64_t mention_at_ns;     /* that it is still waiting to join */
    struct keel_course course; /* as far as it has been carried out here */
    bool begun;                /* it has been a member of the job with this id */
    bool in_duties, rejoining, retired;
    bool moving; /* its place belongs to the job's last shape */
    int world;   /* as the ranks' variables have it */

    /* The place that it holds. Without one, `board` is NULL and `size` is 0. */
    struct keel_memory *memory;
    struct keel_board *board;
    int size;
    struct keel_rank *ranks;
    struct keel_meeting meetings[KEEL_PARTIES];
    struct keel_courier courier;
    int64_t told_busy_ns;
    bool held;          /* the ranks are stopped, for want of a majority */
    bool start_pending; /* all ranks start once the old ones are gone */

    struct keel_process *processes; /* all that have not been both reaped and accounted for */
    struct keel_connection *connections;
    int last_process_id;
    uint64_t last_connection;

    enum { KEEL_NOT_ENDING, KEEL_LINGERING, KEEL_SIGNALLED, KEEL_KILLED } ending;
    bool all_ending;    /* the job's end is agreed */
    bool interrupt_due; /* it ends on another node's SIGINT, which may be on its way here too */
    bool told_disorder, told_done;
    bool released;    /* it waits for no other node, and `exit_status` is final */
    bool dumps_alone; /* see custody_alone.c */
    bool leaving;     /* a spare node has been asked to go, and waits to see if the job ends too */
    int64_t awaited_signal_ns;
    int exit_status;
    int culprit; /* whose last output explains the end, or -1 */
    char verdict[1200];
};

/* common.c */
struct keel_policy keel_agent_policy(const struct keel_agent *agent);
struct keel_scene keel_agent_scene(const struct keel_agent *agent);

/* The newest agreed course, which may be ahead of agent->course. For members only. */
const struct keel_course *keel_agent_course(const struct keel_agent *agent);
bool keel_agent_is_custodial(const struct keel_agent *agent);
enum keel_save_reason keel_agent_reason_to_save(const struct keel_agent *agent, enum keel_save_reason why);
bool keel_signal_dumps(const struct keel_agent *agent, int signal);
void keel_agent_say(struct keel_agent *agent, enum keel_log_level level, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void keel_news_say(struct keel_agent *agent, const struct keel_item *news, enum keel_log_level level,
                   const char *format, ...) __attribute__((format(printf, 4, 5)));

/* Keep the agent's last words, unless it has some already. */
void keel_agent_give_up(struct keel_agent *agent, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* As in "was killed by SIGKILL". */
const char *keel_describe_status(char text[64], int status);
void keel_timer_set(struct event *timer, int64_t from_now_ns);
int keel_agent_open_job_dir(struct keel_agent *agent, struct keel_error *err);
uint64_t keel_random_id(void);

/* membership.c */
void keel_membership_join(struct keel_agent *agent);
void keel_membership_on_report(struct keel_agent *agent, struct keel_item report, const void *text,
                               size_t size);
void keel_membership_on_timer(evutil_socket_t fd, short what, void *agent);

/* After an event for the cluster: do what it has decided. That may close any connection. */
void keel_membership_act(struct keel_agent *agent);

/* peers.c */
#define KEEL_DIRECT (UINT64_C(1) << 63) /* in the number of a KEEL_PACKET_FENCE: it takes a direct link */

int keel_peers_open(struct keel_agent *agent, struct keel_error *err);
void keel_peers_close(struct keel_peers *peers);
struct keel_contact keel_peers_contact(const struct keel_peers *peers);
void keel_peers_send(struct keel_peers *peers, int node, const struct keel_contact *contact,
                     const struct keel_packet *packet);
void keel_peers_forget(struct keel_peers *peers, int node);

/* Send to a member, or to whichever holds a place. The packet needs only its type, numbers and blob. */
void keel_peers_send_to(struct keel_peers *peers, const struct keel_seat *seat, struct keel_packet packet);
void keel_peers_send_to_place(struct keel_peers *peers, int place, struct keel_packet packet);

/* Whether there is a control link to the member; and how much waits to leave on that, or on the direct one.
 */
bool keel_peers_are_linked(const struct keel_peers *peers, const struct keel_seat *seat);
size_t keel_peers_backlog(const struct keel_peers *peers, const struct keel_seat *seat, bool direct);

/* Whether nothing listened when the node was last dialled; and how the master's address last failed. */
bool keel_peers_was_refused(const struct keel_peers *peers, int node);
const char *keel_peers_master_trouble(const struct keel_peers *peers);

/* place.c: the duties that concern this node's ranks. */
void keel_place_prepare_starts(struct keel_agent *agent);
void keel_place_take(struct keel_agent *agent, int place);
void keel_place_restart(struct keel_agent *agent);
void keel_place_enter(struct keel_agent *agent);
void keel_place_halt(struct keel_agent *agent);
void keel_place_move(struct keel_agent *agent);
void keel_place_resume(struct keel_agent *agent);
void keel_place_report_busy(struct keel_agent *agent);
void keel_place_hold_if_adrift(struct keel_agent *agent);

/* Kill all that works for the place. Once that is gone, it can be dropped. */
void keel_place_vacate(struct keel_agent *agent);
void keel_place_drop(struct keel_agent *agent);

/* meetings.c */
int keel_meetings_open(struct keel_agent *agent, struct keel_error *err);
void keel_meetings_close(struct keel_agent *agent);
void keel_meetings_reset(struct keel_agent *agent);
void keel_meeting_on_address(struct keel_agent *agent, int rank, const struct keel_message *notice);
void keel_meeting_enter_if_all_came(struct keel_agent *agent, enum keel_party party);

/* courier.c */
void keel_courier_start_if_due(struct keel_agent *agent);
void keel_courier_stop(struct keel_agent *agent);

/* hooks.c */
void keel_hooks_check_health(struct keel_agent *agent);
void keel_hooks_on_fault(struct keel_agent *agent, const json_t *fault);
void keel_hooks_on_end(struct keel_agent *agent, pid_t pid, int status);
bool keel_hooks_drain_a_host(const struct keel_agent *agent); /* an --on-fault-exec is still running */
void keel_hooks_stop(struct keel_agent *agent);

/* environment.c */
int keel_environment_set_up(struct keel_agent *agent, struct keel_error *err);

/* The variables that differ among processes: "NAME=VALUE", each ended by a NUL. The first is unique to
 * the process. Returns the total size. */
size_t keel_environment_of(const struct keel_agent *agent, const struct keel_process *process,
                           char text[KEEL_VARIABLES_SIZE]);

/* spawn.c */
struct keel_launch {
    const char *program;
    char **argv;
    const char *variables; /* as from keel_environment_of; they override the agent's */
    size_t variables_size;
    int extra_fd; /* is left open, if above 0 */
};

/* Start a process in a new process group. */
int keel_spawn(const struct keel_agent *agent, struct keel_launch launch, const struct keel_pipes *pipes,
               pid_t *pid_out, struct keel_error *err);

/* Make the pipes of a process. Its output goes to `log_name` as well; rank -1 is any that is no rank. */
int keel_spawn_pipes(struct keel_agent *agent, int rank, int id, const char *log_name,
                     struct keel_pipes *pipes, struct keel_error *err);
void keel_pipes_close_output(struct keel_pipes *pipes);
void keel_pipes_close(struct keel_pipes *pipes);

int keel_helper_start(struct keel_agent *agent, struct keel_launch launch, struct keel_helper *helper,
                      struct keel_error *err);

/* Kills what is left of it. */
void keel_helper_drop(struct keel_helper *helper);

/* Once a second, for a child whose stop would hold the job up with no rank to blame. */
void keel_wake_if_stopped(struct keel_agent *agent, const char *name, pid_t leader, bool *was_stopped);

/* starting.c */
/* Start the ranks that are wanted, unless something is to be waited for. */
void keel_ranks_start_due(struct keel_agent *agent);

/* ranks.c */

/* Give a rank that is due a new process, which has no pid yet. */
int keel_ranks_add_process(struct keel_agent *agent, int rank, struct keel_error *err);
void keel_ranks_signal(struct keel_agent *agent, int signal);
void keel_ranks_retire(struct keel_agent *agent);
void keel_process_born(struct keel_agent *agent, struct keel_process *process, pid_t pid);
void keel_process_retire(struct keel_agent *agent, struct keel_process *process);
struct keel_process *keel_process_by_id(const struct keel_agent *agent, int id);

/* Between events: free what is over. */
void keel_ranks_tidy(struct keel_agent *agent);

/* deaths.c */

/* `first` is the child that SIGCHLD names: the earliest of those that have ended since the last call. */
void keel_deaths_reap(struct keel_agent *agent, pid_t first);
void keel_deaths_watch(struct keel_agent *agent, struct keel_process *process, pid_t holder);
void keel_deaths_on_end(struct keel_agent *agent, struct keel_process *process, int status);

/* The status that a dying process will be reaped with; -1 if it is not dying, or that cannot be read. */
int keel_deaths_status_to_come(pid_t pid);
void keel_deaths_on_mutex(evutil_socket_t fd, short what, void *agent);
void keel_deaths_on_bystander_timer(evutil_socket_t fd, short what, void *agent);

/* launching.c */
void keel_process_launch(struct keel_agent *agent, struct keel_process *process);
void keel_spare_start(struct keel_agent *agent);
void keel_spare_listen(struct keel_agent *agent);
void keel_fail_to_start(struct keel_agent *agent, const struct keel_error *err);

/* spare.c */
void keel_spare_ask(struct keel_agent *agent);
bool keel_spare_hear(struct keel_agent *agent); /* false if it has ended */
struct keel_process *keel_next_unborn(const struct keel_agent *agent);
void keel_spare_stop(struct keel_agent *agent);

/* connections.c */
struct keel_connection *keel_connection_by_serial(const struct keel_agent *agent, uint64_t serial);
void keel_connection_close(struct keel_connection *connection);
void keel_connections_close_all(struct keel_agent *agent);

/* Send the answer, or if `rc` is a failure the refusal that `err` explains. */
void keel_request_answer(struct keel_connection *connection, struct keel_message answer, int rc,
                         struct keel_error *err);

/* receiving.c */
void keel_connections_on_accept(evutil_socket_t fd, short what, void *agent);
void keel_connections_drain(struct keel_agent *agent);

/* requests.c: answer a request, or act on a notice. That may close any connection, this one too. */
void keel_request_serve(struct keel_connection *connection, const struct keel_message *message);

/* shared_store.c. Notes for the store begin with this byte; all others are JSON. */
#define KEEL_STORE_NOTE 'S'
void keel_shared_store_ask(struct keel_connection *connection, const struct keel_message *request);
void keel_shared_store_on_note(struct keel_agent *agent, const struct keel_item *note);

/* notes.c: what this node tells the job. */
void keel_report(struct keel_agent *agent, struct keel_item report, const void *text, size_t size);
void keel_report_event(struct keel_agent *agent, int rank, struct keel_event event, const char *text);
void keel_report_start(struct keel_agent *agent, const struct keel_process *process);
void keel_report_wedged(struct keel_agent *agent, int rank);
void keel_report_courier(struct keel_agent *agent, int status);
void keel_report_fatal(struct keel_agent *agent, enum keel_fault_kind kind, const int *world_ranks, int count,
                       const char *text);

/* These take over the note, which every member gets. notes.c says what it may hold. */
void keel_report_with(struct keel_agent *agent, struct keel_item report, json_t *note);
void keel_report_note(struct keel_agent *agent, json_t *note);

/* The fields of a `fault` event. */
json_t *keel_fault_of(const struct keel_agent *agent, enum keel_fault_kind kind, const int *world_ranks,
                      int count, const char *message);

/* A note with the fault of a rank, or with -1 of this node; and the report of a rank's event. */
json_t *keel_note_of_fault(const struct keel_agent *agent, enum keel_fault_kind kind, int rank,
                           const char *message);
struct keel_item keel_item_of(const struct keel_agent *agent, int rank, struct keel_event event);

/* failures.c. The first takes over the note. */
void keel_report_dead(struct keel_agent *agent, int rank, int signal, json_t *note);
void keel_report_failure(struct keel_agent *agent, int rank, int signal, const char *who, const char *how);
void keel_report_trouble(struct keel_agent *agent, int rank, enum keel_fault_kind kind, const char *text);

/* Kill a rank's process for a fault of its own. Takes over the fault. */
void keel_report_dismissal(struct keel_agent *agent, int rank, json_t *fault);

/* reports.c: acting on what others have found. */
void keel_end_all_waits(struct keel_agent *agent);
void keel_report_absent(struct keel_agent *agent, int rank, int waiting_world_rank);

/* Act on a fault that the controller has found: replace this node's culprits, or renew the links. */
void keel_report_halt(struct keel_agent *agent, const json_t *fault);

/* Ask the agent of a world rank on another node whether that has exited; and that agent's side. */
void keel_ask_after(struct keel_agent *agent, int world_rank, int waiting_world_rank);
void keel_on_asked_after(struct keel_agent *agent, const struct keel_packet *packet);

/* news.c: what the job tells this node, and this node its user. */
void keel_news_tell(struct keel_agent *agent, const struct keel_item *news);
void keel_news_adrift(struct keel_agent *agent, int lost);
void keel_news_expelled(struct keel_agent *agent);

/* ending.c */

/* End the job. Ranks get `signal` now, or with 0 a moment to fail by themselves first. */
void keel_agent_end(struct keel_agent *agent, int status, int signal);

/* The same, where a checkpoint is written for another reason than a failure that would come again. */
void keel_agent_fail(struct keel_agent *agent, int status, int signal, enum keel_save_reason why);

/* End this agent alone: the job may go on without it. */
void keel_agent_leave(struct keel_agent *agent, int status);

/* For stopping.c. The first concerns this node alone. */
void keel_end_ranks(struct keel_agent *agent, int status, int signal);
void keel_end_job(struct keel_agent *agent, int status, int signal, enum keel_save_reason save,
                  const char *cause);
int keel_status_to_hope_for(const struct keel_agent *agent);

void keel_ending_agreed(struct keel_agent *agent, struct keel_ending ending);
void keel_ending_go_on(struct keel_agent *agent); /* after the ranks' last callbacks */
void keel_ending_on_timer(evutil_socket_t fd, short what, void *agent);

/* Between events. */
bool keel_ending_is_over(struct keel_agent *agent);

/* stopping.c */
void keel_ending_on_request(struct keel_agent *agent, int signal);

/* A child has ended with this status. If by a signal that schedulers send to all processes at once, the
 * agent's own may be on its way, and comes first. */
void keel_signals_await_own(struct keel_agent *agent, int status);

/* signals.c */
int keel_signals_catch(struct keel_agent *agent, struct keel_error *err);
void keel_signals_on_signal(evutil_socket_t fd, short what, void *agent);
void keel_signals_release(int status);
