/* Requests to end the job: a signal, or `keel ctl dump`. */
#include "agent/custody.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "agent/saver.h"

#define TIME_BETWEEN_SIGNALS (50 * KEEL_MS)

/* `cause` is as in "got SIGTERM". */
static void dump(struct keel_agent *agent, const char *cause)
{
    keel_end_job(agent, keel_status_to_hope_for(agent), SIGTERM, KEEL_SAVE_STOP, cause);
}

static void pass_on(struct keel_agent *agent, int signal)
{
    char cause[32];
    bool dumps = keel_signal_dumps(agent, signal);
    snprintf(cause, sizeof cause, "got SIG%s", sigabbrev_np(signal));
    if (dumps && keel_custody_order_dump(agent)) {
        keel_agent_say(agent, KEEL_WARNING, "%s; the ranks save by their own callbacks", cause);
        return;
    }
    keel_agent_say(agent, KEEL_WARNING, "%s; %s", cause,
                   dumps && keel_saver_has_state(agent) ? "saving the last snapshot, and ending the ranks"
                   : keel_saver_is_loading(agent) ? "no rank runs yet, and the checkpoints stay as they are"
                   : dumps && signal != SIGTERM   ? "ending the ranks"
                                                  : "passing it on to the ranks");
    if (dumps)
        dump(agent, cause);
    else
        keel_end_job(agent, keel_status_to_hope_for(agent), signal, KEEL_SAVE_NONE, cause);
}

void keel_ending_on_request(struct keel_agent *agent, int signal)
{
    if (agent->interrupt_due && signal == SIGINT) {
        agent->interrupt_due = false;
    } else if (agent->ending && signal == SIGINT) {
        keel_agent_say(agent, KEEL_WARNING, "got SIGINT while the job was ending; killing the ranks");
        keel_end_ranks(agent, agent->exit_status = KEEL_EXIT_FAILED, SIGKILL);
        agent->released |= !agent->processes && !keel_saver_is_busy(agent);
        keel_saver_abandon(agent);
        keel_hooks_stop(agent);
    } else if (agent->ending || agent->leaving) {
        return;
    } else if (!keel_agent_scene(agent).view) {
        keel_agent_give_up(agent, "got SIG%s before it had joined the job", sigabbrev_np(signal));
        keel_agent_leave(agent, KEEL_EXIT_FAILED);
    } else if (!agent->board || agent->retired) {
        keel_agent_say(agent, KEEL_WARNING, "got SIG%s; this node has no ranks, and leaves the job",
                       sigabbrev_np(signal));
        agent->leaving = true;
        keel_timer_set(agent->kill_timer, KEEL_TIME_TO_HEAR);
    } else {
        pass_on(agent, signal);
    }
}

void keel_signals_await_own(struct keel_agent *agent, int status)
{
    int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    sigset_t set;
    if (agent->ending || !keel_signal_dumps(agent, signal) || !keel_saver_has_state(agent) ||
        keel_now() < agent->awaited_signal_ns + KEEL_SECOND)
        return;
    sigemptyset(&set);
    sigaddset(&set, signal);
    int64_t wait_ns = KEEL_LESSER(TIME_BETWEEN_SIGNALS, agent->config->node_timeout_ns / 4);
    if (sigtimedwait(&set, NULL, &(struct timespec){.tv_nsec = wait_ns}) == signal)
        keel_ending_on_request(agent, signal);
    agent->awaited_signal_ns = keel_now();
}

void keel_dump_serve(struct keel_agent *agent, struct keel_caller *caller, const json_t *request)
{
    (void)request;
    struct keel_saver *s = agent->saver;
    size_t waiting = 0;
    while (waiting < KEEL_COUNT_OF(s->callers) && s->callers[waiting])
        waiting++;
    if (keel_custody_order_dump(agent)) {
        keel_desk_answer(caller, json_pack("{s:s}", "message", "the ranks save by their own callbacks"));
    } else if (!keel_saver_has_state(agent)) {
        keel_desk_refuse(
            caller, "the job has no snapshot to save: it protects no state, or has not reached its loop");
    } else if (s->concluded || waiting == KEEL_COUNT_OF(s->callers)) {
        keel_desk_refuse(caller, "the job is ending already");
    } else {
        s->callers[waiting] = caller;
        if (agent->ending)
            return;
        keel_agent_say(agent, KEEL_WARNING,
                       "was asked for a dump; saving the last snapshot, and ending the ranks");
        dump(agent, "was asked for a dump");
    }
}
