/* The agent's life: setting up, the event loop, and the last words. */
#include "agent/adoption.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "agent/callbacks.h"
#include "agent/exchange.h"
#include "agent/hangup.h"
#include "agent/hosting.h"
#include "agent/leftovers.h"
#include "agent/reconfigure.h"
#include "agent/records.h"
#include "agent/stacks.h"
#include "base/error.h"
#include "base/memfd.h"
#include "wire/socket.h"

#define TAIL_LINES 25

/* Otherwise a pipe or a log could become "standard output", and get the ranks' lines. */
static void fill_standard_descriptors(void)
{
    int fd;
    while ((fd = open("/dev/null", O_RDWR)) >= 0 && fd <= STDERR_FILENO)
        continue;
    keel_close(&fd);
}

/* The name holds if this agent founds the job, or never joins one. */
static void name_job(struct keel_agent *agent)
{
    char date[24];
    struct tm local;
    time_t now = time(NULL);
    uint32_t unique = (uint32_t)keel_random_id();
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", localtime_r(&now, &local));
    snprintf(agent->job_id, sizeof agent->job_id, "%s-%08x", date, unique);
    if (!*agent->socket_name)
        snprintf(agent->socket_name, sizeof agent->socket_name, "keel-%s", agent->job_id);
    if (gethostname(agent->host, sizeof agent->host - 1) < 0 || !*agent->host)
        strcpy(agent->host, "localhost");
}

/* Everything that the user's command line can get wrong, as far as that shows without other nodes. */
static int check_usage(struct keel_agent *agent, char **words, struct keel_error *err)
{
    const struct keel_config *config = agent->config;
    int top = -1, rc = words ? keel_command_resolve(&agent->command, config, words, err) : KEEL_OK;
    if (rc != KEEL_OK || (rc = keel_log_dir_open(config->log.dir, &top, err)) != KEEL_OK)
        return rc;
    keel_close(&top);
    struct keel_log_options log = config->log;
    log.supervises = true;
    log.timeout_ns = config->node_timeout_ns;
    if ((rc = keel_log_open(&log, "agent", err)) != KEEL_OK ||
        (rc = keel_events_open(agent->job_id, config->events, log.timeout_ns, &agent->events, err)) !=
            KEEL_OK)
        return rc;
    return config->nnodes == 1 ? keel_agent_open_job_dir(agent, err) : KEEL_OK;
}

/* The kernel may have no room for one more descriptor to watch. Inside a bufferevent only this tells. */
static void on_libevent_complaint(int severity, const char *text)
{
    if (severity >= EVENT_LOG_WARN && (errno == ENOMEM || errno == ENOSPC))
        keel_note_shortage();
    keel_log(KEEL_WARNING, "libevent: %s", text);
}

static int open_event_loop(struct keel_agent *agent, struct keel_error *err)
{
    event_set_log_callback(on_libevent_complaint);
    struct event_config *options = event_config_new();
    if (options &&
        event_config_set_flag(options, EVENT_BASE_FLAG_PRECISE_TIMER | EVENT_BASE_FLAG_NO_CACHE_TIME |
                                           EVENT_BASE_FLAG_IGNORE_ENV) == 0)
        agent->base = event_base_new_with_config(options);
    if (options)
        event_config_free(options);
    if (!agent->base || pipe2(agent->death_pipe, O_CLOEXEC | O_NONBLOCK) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot set up the event loop: %s", strerror(errno));
    const struct {
        struct event **event;
        int fd; /* or -1 for a timer */
        event_callback_fn callback;
    } table[] = {
        {&agent->signals, agent->signal_fd, keel_signals_on_signal},
        {&agent->accepting, agent->listener, keel_connections_on_accept},
        {&agent->deaths, agent->death_pipe[0], keel_deaths_on_mutex},
        {&agent->cluster_timer, -1, keel_membership_on_timer},
        {&agent->bystander_timer, -1, keel_deaths_on_bystander_timer},
        {&agent->kill_timer, -1, keel_ending_on_timer},
    };
    for (size_t i = 0; i < KEEL_COUNT_OF(table); i++) {
        bool timer = table[i].fd < 0;
        *table[i].event =
            event_new(agent->base, table[i].fd, timer ? 0 : EV_READ | EV_PERSIST, table[i].callback, agent);
        if (!*table[i].event || (!timer && event_add(*table[i].event, NULL) < 0))
            return keel_fail_nomem(err);
    }
    return KEEL_OK;
}

static int set_up(struct keel_agent *agent, struct keel_error *err)
{
    getrlimit(RLIMIT_NOFILE, &agent->file_limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){agent->file_limit.rlim_max, agent->file_limit.rlim_max});
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    keel_reserve_take();
    if (!(agent->store = keel_store_create()))
        return keel_fail_nomem(err);
    bool adopts = agent->listener >= 0;
    int rc = keel_signals_catch(agent, err);
    if (rc == KEEL_OK && !adopts)
        rc = keel_socket_listen(agent->socket_name, &agent->listener, err);
    if (rc != KEEL_OK || (rc = open_event_loop(agent, err)) != KEEL_OK ||
        (rc = keel_vigil_start(agent, err)) != KEEL_OK || (rc = keel_saver_open(agent, err)) != KEEL_OK ||
        (adopts && (rc = keel_adoption_open(agent, err)) != KEEL_OK))
        return rc;
    /* A node may come to hold any place, with any number of ranks. */
    return keel_output_start(agent->config->nnodes > 1 ? KEEL_MAX_LOCAL_RANKS : (int)agent->config->nproc,
                             &agent->output, err);
}

static void end_for_want_of_memory(struct keel_agent *agent)
{
    keel_agent_give_up(agent, "the agent on %s is out of memory; check `ulimit -v`", agent->host);
    keel_agent_end(agent, KEEL_EXIT_FAILED, SIGKILL);
}

/* Go on with whatever has waited for a process to end. Returns false once the agent's work is over. */
static bool between_events(struct keel_agent *agent)
{
    keel_ranks_tidy(agent);
    if (agent->rejoining && !agent->processes && !agent->ending) {
        keel_surveys_cancel(agent);
        keel_place_drop(agent);
        keel_cluster_destroy(agent->cluster);
        agent->cluster = NULL;
        agent->rejoining = agent->moving = false;
    }
    if (agent->moving && !agent->processes && !agent->ending)
        keel_place_move(agent);
    if (!agent->cluster && agent->health != KEEL_CHECKING && !agent->ending)
        keel_membership_join(agent);
    if (keel_is_short_of_memory() && !agent->ending)
        end_for_want_of_memory(agent);
    keel_reconfigure_go_on(agent);
    keel_place_hold_if_adrift(agent);
    keel_saver_go_on(agent);
    if (keel_callbacks_go_on(agent))
        keel_ending_go_on(agent);
    keel_ranks_start_due(agent);
    if (agent->adoption)
        keel_adoption_go_on(agent);
    keel_ranks_tidy(agent);
    keel_hosting_go_on(agent);
    keel_saver_go_on(agent);
    if (keel_callbacks_go_on(agent))
        keel_ending_go_on(agent);
    keel_courier_start_if_due(agent);
    keel_manager_tell(agent);
    return !keel_ending_is_over(agent);
}

static void supervise(struct keel_agent *agent)
{
    struct keel_inherited inherited = keel_leftovers_inherited();
    keel_reconfigure_start(agent);
    keel_hangup_start(agent);
    keel_hooks_check_health(agent);
    keel_desk_open(agent);
    keel_stragglers_start(agent);
    keel_audit_start(agent);
    while (between_events(agent) && event_base_loop(agent->base, EVLOOP_ONCE) == 0)
        continue;
    keel_stacks_stop(agent);
    keel_probes_stop(agent);
    keel_spare_stop(agent);
    keel_courier_stop(agent);
    keel_hooks_stop(agent);
    keel_hosting_stop(agent);
    keel_surveys_cancel(agent);
    keel_stragglers_stop(agent);
    keel_records_finish(agent);
    keel_records_end_requests(agent);
    keel_manager_stop(agent);
    keel_hangup_stop(agent);
    keel_reconfigure_stop(agent);
    keel_saver_refuse_callers(agent);
    keel_desk_close(agent);
    keel_exchange_close(agent);
    keel_peers_close(agent->peers);
    keel_output_await_ends(agent->output, 200 * KEEL_MS);
    keel_leftovers_sweep(&inherited, KEEL_TIME_TO_DIE);
}

/* What a terminal would show of a line that a progress bar has drawn over. */
static const char *last_drawn(const char *line)
{
    for (const char *at = line; (at = strchr(at, '\r'));)
        if (*++at && *at != '\r')
            line = at;
    return line;
}

static void show_last_output(struct keel_agent *agent, int rank)
{
    char tail[KEEL_TAIL_SIZE], quoted[KEEL_TAIL_SIZE + 8];
    keel_output_catch_up(agent->output, KEEL_SECOND);
    keel_output_tail(agent->output, rank, agent->ranks[rank].last_id, tail);
    size_t start = strlen(tail);
    for (int lines = 0; start > 0 && (tail[start - 1] != '\n' || ++lines <= TAIL_LINES);)
        start--;
    if (!tail[start])
        return;
    int world_rank = agent->board->first_rank + rank;
    keel_agent_say(agent, KEEL_INFO, "the last output of rank %d, from %s/rank-%d.%d.log:", world_rank,
                   agent->job_dir_path, world_rank, agent->ranks[rank].starts - 1);
    for (char *rest = tail + start, *line; (line = strsep(&rest, "\n")) && (rest || *line);) {
        snprintf(quoted, sizeof quoted, "  | %s\n", last_drawn(line));
        keel_output_say(agent->output, quoted);
    }
}

static void tear_down(struct keel_agent *agent)
{
    struct event *events[] = {agent->signals,       agent->accepting,       agent->deaths,
                              agent->cluster_timer, agent->bystander_timer, agent->kill_timer};
    keel_saver_close(agent);
    keel_callbacks_close(agent);
    keel_adoption_close(agent);
    keel_connections_close_all(agent);
    keel_place_drop(agent);
    keel_vigil_stop(agent);
    keel_audit_stop(agent);
    keel_hosting_free(agent);
    for (size_t i = 0; i < KEEL_COUNT_OF(events); i++)
        if (events[i])
            event_free(events[i]);
    if (agent->base)
        event_base_free(agent->base);
    for (struct keel_process *process; (process = agent->processes); free(process))
        agent->processes = process->next;
    keel_close(&agent->listener);
    keel_close(&agent->signal_fd);
    keel_close(&agent->job_dir);
    keel_store_destroy(agent->store);
    keel_cluster_destroy(agent->cluster);
    keel_command_free(&agent->command);
    free(agent->job_dir_path);
    free(agent->file_numbers.next);
}

/* Returns false if the log directory has stalled. */
static bool write_what_is_left(struct keel_agent *agent)
{
    const struct keel_config *config = agent->config;
    size_t lost[KEEL_EVENTS_FILES] = {0};
    /* Nothing is left to clean up, so a signal may end the wait for a slow disk or reader. */
    keel_signals_release(agent->exit_status);
    keel_events_close(agent->events, config->shutdown_timeout_ns, lost);
    for (int i = 0; i < KEEL_EVENTS_FILES; i++)
        if (lost[i] > 0)
            keel_agent_say(agent, KEEL_WARNING, "%s has stalled; events missing from it: %zu",
                           i == KEEL_EVENTS_OF_USER ? config->events : "the log directory", lost[i]);
    keel_log_close();
    keel_output_stop(agent->output, config->shutdown_timeout_ns);
    return lost[KEEL_EVENTS_OF_LOG_DIR] == 0;
}

static struct keel_agent blank_agent(struct keel_config *config)
{
    return (struct keel_agent){.inputs = &keel_inputs,
                               .config = config,
                               .job_dir = -1,
                               .signal_fd = -1,
                               .listener = -1,
                               .spare = {.socket = -1, .pipes = KEEL_NO_PIPES},
                               .culprit = -1};
}

static int live(struct keel_agent *agent, char **command, char **failed_logs)
{
    const struct keel_config *config = agent->config;
    struct keel_error err;
    fill_standard_descriptors();
    name_job(agent);
    bool usable = check_usage(agent, command, &err) == KEEL_OK;
    if (usable && set_up(agent, &err) != KEEL_OK)
        agent->exit_status = KEEL_EXIT_FAILED;
    else if (!usable || (config->nnodes > 1 && keel_peers_open(agent, &err) != KEEL_OK))
        agent->exit_status = keel_is_shortage(errno) || errno == EAGAIN ? KEEL_EXIT_FAILED : KEEL_EXIT_USAGE;
    unsetenv(KEEL_TOKEN_VARIABLE);
    if (agent->exit_status)
        keel_agent_give_up(agent, "%s", err.text);
    else
        supervise(agent);
    if (agent->culprit >= 0)
        show_last_output(agent, agent->culprit);
    if (*agent->verdict)
        keel_agent_say(agent, KEEL_ERROR, "%s", agent->verdict);
    if (agent->events)
        keel_events_write(agent->events, "finished",
                          keel_hosting_add_abort(agent, json_pack("{s:i}", "status", agent->exit_status)));
    keel_log(KEEL_INFO, "job %s ends with status %d", agent->job_id, agent->exit_status);
    *failed_logs =
        agent->culprit >= 0 && agent->exit_status && agent->job_dir_path ? strdup(agent->job_dir_path) : NULL;
    tear_down(agent);
    if (!write_what_is_left(agent)) {
        free(*failed_logs);
        *failed_logs = NULL;
    }
    return agent->exit_status;
}

int keel_agent_run(struct keel_config *config, char **command, char **failed_logs)
{
    struct keel_agent agent = blank_agent(config);
    return live(&agent, command, failed_logs);
}

int keel_agent_adopt(struct keel_config *config, const char *socket_name, int listener)
{
    struct keel_agent agent = blank_agent(config);
    char *failed_logs;
    snprintf(agent.socket_name, sizeof agent.socket_name, "%s", socket_name);
    agent.listener = fcntl(listener, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(listener);
    if (agent.listener < 0)
        return KEEL_EXIT_FAILED;
    int status = live(&agent, NULL, &failed_logs);
    free(failed_logs);
    return status;
}
