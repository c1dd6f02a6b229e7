/* Feeds the recovery's state machine, carries out its actions, and tells the user of both. */
#include "agent/internal.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "base/text.h"

static void report_fault(struct keel_agent *agent, enum keel_fault_kind kind, const int *ranks, int count,
                         const char *message)
{
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ranks[i]));
    keel_events_write(agent->events, "fault",
                      json_pack("{s:s, s:o, s:[o], s:o}", "kind", keel_fault_kind_name(kind), "ranks", list,
                                "hosts", keel_json_text(agent->host), "message", keel_json_text(message)));
    keel_agent_say(agent, KEEL_ERROR, "%s", message);
}

static void report_wedged(struct keel_agent *agent)
{
    char message[400], where[200], patience[32];
    keel_format_duration(
        patience, keel_policy_patience_ns(keel_agent_policy(agent), keel_recovery_course(agent->recovery)));
    for (int rank = 0; rank < agent->size; rank++) {
        if (!keel_recovery_was_wedged(agent->recovery, rank))
            continue;
        keel_page_describe(&agent->board->pages[rank], where, sizeof where);
        snprintf(message, sizeof message, "rank %d on %s has not come to the recovery within %s: it is %s",
                 rank, agent->host, patience, where);
        report_fault(agent, KEEL_FAULT_STUCK, &rank, 1, message);
    }
}

/* Talk of steps and loops means nothing to a program that knows nothing of Keel. */
static bool any_joined(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (agent->board->pages[rank].phase != KEEL_PHASE_STARTING)
            return true;
    return false;
}

static void restart(struct keel_agent *agent, enum keel_restart why)
{
    static const char *const reasons[] = {
        [KEEL_RESTART_OUTSIDE_LOOP] = "not all of them are in the loop",
        [KEEL_RESTART_IRREPLACEABLE] = ("the job has a process group that is not Keel's, or its collectives "
                                        "before the loop exceed --record-limit"),
        [KEEL_RESTART_DIFFERS] = "the code before the loop took another path",
        [KEEL_RESTART_WEDGED] = "a survivor is stuck",
    };
    if (why == KEEL_RESTART_WEDGED)
        report_wedged(agent);
    if (any_joined(agent))
        keel_agent_say(agent, KEEL_WARNING, "starting all ranks again, since %s", reasons[why]);
    else
        keel_agent_say(agent, KEEL_WARNING, "starting all ranks again");
    keel_ranks_retire(agent);
    agent->restart_pending = true;
    /* The old ranks may hold ports and devices, so a restart waits for them, but not if they cannot die. */
    keel_timer_set(agent->kill_timer, KEEL_TIME_TO_DIE);
}

/* A rank that got further may hold a newer generation, and the steps to come need not repeat it. */
static void resume(struct keel_agent *agent, struct keel_resume from)
{
    for (int rank = 0; rank < agent->size; rank++)
        for (int slot = 0; slot < 2; slot++)
            if (agent->board->pages[rank].held[slot] != from.generation)
                agent->board->pages[rank].held[slot] = KEEL_NO_STEP;
    keel_board_resume(agent->board, from);
}

static void report_running(struct keel_agent *agent, uint64_t step)
{
    char size[32];
    keel_events_write(agent->events, "running", json_pack("{s:I}", "step", (json_int_t)step));
    keel_agent_say(agent, KEEL_INFO, "job %s is running on %d rank%s, with %s of shared memory",
                   agent->job_id, agent->size, agent->size == 1 ? "" : "s",
                   keel_format_size(size, keel_memory_total(agent->memory)));
}

static void report_recovered(struct keel_agent *agent, const struct keel_recovered *recovery)
{
    char took[32];
    int64_t took_us = recovery->took_ns / KEEL_US;
    keel_events_write(agent->events, "recovered",
                      json_pack("{s:s, s:I, s:f, s:b, s:I}", "strategy",
                                recovery->restarted ? "restart" : "replace", "step",
                                (json_int_t)recovery->step, "seconds", (double)took_us / 1e6, "exact",
                                recovery->exact, "steps_repeated", (json_int_t)recovery->steps_repeated));
    keel_agent_say(agent, recovery->exact ? KEEL_INFO : KEEL_WARNING,
                   "recovered in %s at step %" PRIu64 ", with %" PRIu64 " step%s repeated%s",
                   keel_format_duration(took, recovery->took_ns), recovery->step, recovery->steps_repeated,
                   recovery->steps_repeated == 1 ? "" : "s",
                   recovery->exact ? ""
                                   : "; protected state is back, but collectives before the loop gave other "
                                     "results than at first, so the run may now take another course");
}

static void conclude(struct keel_agent *agent, enum keel_verdict verdict, int culprit)
{
    char where[48] = "before its first step";
    int64_t limit = keel_policy_restart_limit(keel_agent_policy(agent));
    if (verdict == KEEL_FINISHED) {
        keel_agent_end(agent, KEEL_EXIT_FINISHED, SIGKILL);
        return;
    }
    const struct keel_page *page = &agent->board->pages[culprit];
    if (page->step != KEEL_NO_STEP)
        snprintf(where, sizeof where, "%s step %" PRIu64, page->phase >= KEEL_PHASE_LEAVING ? "after" : "at",
                 (uint64_t)page->step);
    agent->culprit = culprit;
    if (verdict == KEEL_CRASH_LOOP)
        keel_agent_give_up(agent, "giving up: rank %d has failed %d times %s", culprit,
                           KEEL_CRASHES_AT_A_STEP, where);
    else if (verdict == KEEL_NO_RECOVERY)
        keel_agent_give_up(agent, "the job ends: rank %d failed, and --on-fault is exit", culprit);
    else if (verdict == KEEL_UNPROTECTED)
        keel_agent_give_up(agent,
                           "the job ends: rank %d failed first, and no state is protected "
                           "(--max-restarts N would start it over)",
                           culprit);
    else
        keel_agent_give_up(
            agent, "giving up: rank %d failed, and --max-restarts allows %" PRId64 " recover%s in an hour",
            culprit, limit, limit == 1 ? "y" : "ies");
    keel_agent_end(agent, KEEL_EXIT_FAILED, SIGTERM);
}

static void carry_out(struct keel_agent *agent, const struct keel_event *event,
                      const struct keel_actions *act)
{
    keel_timer_set(agent->recovery_timer,
                   act->wake_at_ns == KEEL_NEVER ? KEEL_NEVER : act->wake_at_ns - keel_now());
    if (act->restart)
        restart(agent, act->restart);
    if (act->epoch) {
        agent->restarts++;
        keel_board_set_epoch(agent->board, act->epoch);
    }
    if (act->replace >= 0)
        keel_rank_start(agent, act->replace);
    if (act->epoch)
        keel_memory_drop_segments(agent->memory);
    if (act->resume)
        resume(agent, act->from);
    if (act->running)
        report_running(agent, event->step);
    if (act->recovered)
        report_recovered(agent, &act->recovery);
    if (act->verdict != KEEL_GOES_ON && act->verdict != KEEL_ENDED)
        conclude(agent, act->verdict, act->culprit);
    if (act->absent >= 0)
        keel_decide_absent(agent, act->absent, -1);
}

void keel_decide(struct keel_agent *agent, struct keel_event event)
{
    event.now_ns = keel_now();
    struct keel_actions act = keel_recovery_step(agent->recovery, event);
    carry_out(agent, &event, &act);
}

void keel_decide_on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    int64_t busy_until_ns = keel_board_busy_until(agent->board);
    keel_decide(agent, (struct keel_event){.type = KEEL_EV_TIMER, .busy_until_ns = busy_until_ns});
}

/* `how` goes between the rank's name and where it was. */
static void on_failure(struct keel_agent *agent, int rank, int signal, const char *who, const char *how)
{
    const struct keel_page *page = &agent->board->pages[rank];
    struct keel_event event = {.type = KEEL_EV_DIED,
                               .now_ns = keel_now(),
                               .rank = rank,
                               .step = page->phase == KEEL_PHASE_RECOVERY ? KEEL_NO_STEP : page->step,
                               .from_outside = signal == SIGKILL || signal == SIGTERM};
    struct keel_actions act = keel_recovery_step(agent->recovery, event);
    char message[500], where[200];
    keel_page_describe(page, where, sizeof where);
    snprintf(message, sizeof message, "rank %d %son %s %s%s%s", rank, who, agent->host, how,
             *where ? " " : "", where);
    if (act.blame)
        report_fault(agent, signal ? KEEL_FAULT_KILLED : KEEL_FAULT_EXITED, &rank, 1, message);
    carry_out(agent, &event, &act);
}

void keel_decide_death(struct keel_agent *agent, struct keel_process *process)
{
    int rank = process->rank, signal = WIFSIGNALED(process->status) ? WTERMSIG(process->status) : 0;
    char who[32], how[64];
    keel_process_retire(agent, process);
    if (process->status == 0) {
        agent->board->pages[rank].exited = true;
        keel_board_ring_all(agent->board);
        keel_decide(agent, (struct keel_event){.type = KEEL_EV_EXITED, .rank = rank});
        return;
    }
    if (agent->ending) {
        agent->exit_status = KEEL_GREATER(agent->exit_status, KEEL_EXIT_FAILED);
        keel_board_end(agent->board);
        return;
    }
    snprintf(who, sizeof who, "(pid %d) ", (int)process->pid);
    if (!signal)
        snprintf(how, sizeof how, "exited with status %d", WEXITSTATUS(process->status));
    else if (sigabbrev_np(signal))
        snprintf(how, sizeof how, "was killed by SIG%s", sigabbrev_np(signal));
    else
        snprintf(how, sizeof how, "was killed by signal %d", signal);
    on_failure(agent, rank, signal, who, how);
}

void keel_decide_absent(struct keel_agent *agent, int rank, int waiter)
{
    char how[96] = "left the others waiting: it exited with status 0";
    if (!agent->board->pages[rank].exited)
        return;
    if (agent->ending) {
        keel_board_end(agent->board);
        return;
    }
    if (waiter >= 0)
        snprintf(how, sizeof how, "left rank %d waiting: it exited with status 0", waiter);
    agent->board->pages[rank].exited = false;
    on_failure(agent, rank, 0, "", how);
}

void keel_decide_fatal(struct keel_agent *agent, enum keel_fault_kind kind, const int *ranks, int count,
                       const char *text)
{
    if (agent->ending)
        return;
    report_fault(agent, kind, ranks, count, text);
    if (kind == KEEL_FAULT_MISMATCH)
        keel_agent_give_up(agent, "the job ends, as a retry would fail alike: %s", text);
    /* Ranks that disagree are let live to see their own error, which says where in the program it is. */
    keel_agent_end(agent, KEEL_EXIT_FAILED, kind == KEEL_FAULT_MISMATCH ? 0 : SIGKILL);
}
