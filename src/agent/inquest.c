/* A library's timeout ends the ranks that wait, and spares the one that they wait for. So the end of a rank
 * that keeps a ledger is told only once the controller has looked for another's fault in it. */
#include "agent/internal.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "control/bytes.h"

#define TIME_TO_JUDGE (5 * KEEL_SECOND)
/* A call that fails sooner has not run into a timeout. */
#define SHORTEST_TIMEOUT (900 * KEEL_MS)
#define TIME_TO_NOTE KEEL_SECOND

/* Libraries end a process by an exception or by abort, and may corrupt its memory in a mismatch. */
static bool may_be_the_librarys_doing(int status)
{
    return WIFEXITED(status) || WTERMSIG(status) == SIGABRT || WTERMSIG(status) == SIGSEGV;
}

void keel_report_exit(struct keel_agent *agent, int rank)
{
    agent->ranks[rank].exited_ns = keel_now();
    agent->board->pages[rank].exited = true;
    keel_board_ring_all(agent->board);
    keel_meeting_enter_if_all_came(agent, KEEL_PARTY_RANKS);
    keel_report_event(agent, rank, (struct keel_event){.type = KEEL_EV_EXITED}, NULL);
}

static void report_death(struct keel_agent *agent, struct keel_process *process)
{
    int rank = process->rank;
    char who[32], how[64];
    keel_process_retire(agent, process);
    keel_signals_await_own(agent, process->status);
    if (process->status == 0) {
        keel_report_exit(agent, rank);
    } else if (agent->ending) {
        agent->exit_status = KEEL_GREATER(agent->exit_status, KEEL_EXIT_FAILED);
        keel_end_all_waits(agent);
    } else {
        snprintf(who, sizeof who, "(pid %d) ", (int)process->pid);
        keel_report_failure(agent, rank, WIFSIGNALED(process->status) ? WTERMSIG(process->status) : 0, who,
                            keel_describe_status(how, process->status));
    }
}

/* Begin an audit now, or when the one in progress is over. */
static void hurry_audit(struct keel_agent *agent)
{
    agent->audit.hurried = agent->audit.in_use = true;
    if (agent->audit.timer && !agent->audit.busy)
        keel_timer_set(agent->audit.timer, 0);
}

static void send_or_take(struct keel_agent *agent, const struct keel_seat *seat, struct keel_packet packet)
{
    if (seat && seat->member == agent->member)
        keel_inquest_on_packet(agent, &packet);
    else if (seat)
        keel_peers_send_to(agent->peers, seat, packet);
}

void keel_inquest_report(struct keel_agent *agent, struct keel_process *process)
{
    struct keel_scene scene = keel_agent_scene(agent);
    if (agent->ending || agent->adoption || !scene.view || !keel_ledger_of(agent, process->rank) ||
        !may_be_the_librarys_doing(process->status)) {
        report_death(agent, process);
        return;
    }
    process->bystander = process->inquest = keel_now();
    send_or_take(agent, keel_scene_seat(scene, scene.view->controller),
                 (struct keel_packet){.type = KEEL_PACKET_INQUEST});
}

void keel_inquest_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->type == KEEL_PACKET_INQUEST) {
        hurry_audit(agent);
        return;
    }
    for (struct keel_process *process = agent->processes; process; process = process->next)
        if (process->inquest && !process->retired && packet->more == agent->board->epoch &&
            packet->number == (uint64_t)agent->board->first_rank + (uint64_t)process->rank)
            report_death(agent, process);
}

void keel_inquest_release_overdue(struct keel_agent *agent)
{
    for (struct keel_process *process = agent->processes; process; process = process->next)
        if (process->inquest && !process->retired && keel_now() - process->inquest >= TIME_TO_JUDGE)
            report_death(agent, process);
}

static void clear(struct keel_agent *agent, const struct keel_standing *ranks, int rank)
{
    send_or_take(agent, keel_scene_seat(keel_agent_scene(agent), ranks[rank].node),
                 (struct keel_packet){
                     .type = KEEL_PACKET_CLEARED, .number = (uint64_t)rank, .more = ranks[rank].epoch});
}

/* The failure that came first, of a rank that failed in a wait or of one that did not; or -1. */
static int first_failure(const struct keel_standing *ranks, int world, bool in_a_wait)
{
    int first = -1;
    for (int rank = 0; rank < world; rank++)
        if (ranks[rank].fate == KEEL_FATE_FAILED && (ranks[rank].failed_after_ns > 0) == in_a_wait &&
            (first < 0 || ranks[rank].ended_ns > ranks[first].ended_ns))
            first = rank;
    return first;
}

static bool clear_plain_ends(struct keel_agent *agent, const struct keel_standing *ranks, int world)
{
    int failed = first_failure(ranks, world, false);
    bool any = failed >= 0;
    for (int rank = 0; rank < world; rank++) {
        if (ranks[rank].fate == KEEL_FATE_DONE || rank == failed) {
            clear(agent, ranks, rank);
            any = true;
        }
    }
    return any;
}

/* NCCL's watchdog aborts the process, which then has no time to note that its call has failed. */
static void infer_timeouts(const struct keel_agent *agent, struct keel_standing *ranks, int world)
{
    int64_t timeout_ns = keel_agent_course(agent)->job_timeout_ns;
    for (struct keel_standing *standing = ranks; standing < ranks + world; standing++) {
        if (!standing->fate || standing->failed_after_ns || !standing->wait || !timeout_ns ||
            standing->still_ns < timeout_ns - timeout_ns / 4)
            continue;
        standing->failed_after_ns = standing->still_ns;
        standing->failed_block = (struct keel_block){standing->call.kind, standing->awaited, 0};
    }
}

/* Have the ranks stand as they did just before their waits failed. */
static void turn_back(struct keel_standing *ranks, int world, struct keel_accounts accounts)
{
    for (struct keel_standing *standing = ranks; standing < ranks + world; standing++) {
        if (standing->failed_after_ns) {
            keel_standing_set_block(standing, standing->failed_block);
            standing->still_ns = standing->failed_after_ns;
        } else if (standing->fate) {
            standing->presence = KEEL_NO_PROCESS;
        }
    }
    keel_resolve_waits(ranks, world, accounts, true);
}

/* What a rank has sent before it exited may still be on its way, so a live wait for that proves nothing. */
static bool blame_an_exit(struct keel_agent *agent, const struct keel_standing *ranks, int world, bool live)
{
    for (int rank = 0; rank < world; rank++) {
        int awaited = ranks[rank].awaited;
        if (ranks[rank].wait != KEEL_WAIT_PEER || awaited < 0 || awaited >= world ||
            ranks[awaited].presence != KEEL_EXITED ||
            (live && (ranks[rank].fate || ranks[awaited].behind_ns < SHORTEST_TIMEOUT)))
            continue;
        if (agent->board && keel_board_page(agent->board, awaited))
            keel_report_absent(agent, awaited - agent->board->first_rank, rank);
        else if (agent->board)
            keel_ask_after(agent, awaited, rank);
        return agent->board != NULL;
    }
    return false;
}

/* A wrong call can reach a peer, and make its library abort, before the caller has noted it. */
static bool may_yet_be_explained(const struct keel_standing *ranks, int failed, struct keel_accounts accounts)
{
    if (failed < 0 || ranks[failed].ended_ns >= TIME_TO_NOTE)
        return false;
    bool unnoted = false, was_in_call = false;
    for (const struct keel_account *it = accounts.items; it < accounts.items + accounts.count; it++) {
        unnoted |= it->reached > it->mark.number && !ranks[it->rank].fate;
        was_in_call |= it->rank == failed && it->open;
    }
    return unnoted && was_in_call;
}

void keel_inquest_judge(struct keel_agent *agent, struct keel_standing *ranks, int world,
                        struct keel_accounts accounts)
{
    infer_timeouts(agent, ranks, world);
    int waiter = first_failure(ranks, world, true);
    if (may_yet_be_explained(ranks, first_failure(ranks, world, false), accounts) ||
        clear_plain_ends(agent, ranks, world))
        return;
    if (waiter >= 0)
        turn_back(ranks, world, accounts);
    bool explained = agent->config->stuck_detection &&
                     (blame_an_exit(agent, ranks, world, waiter < 0) ||
                      (waiter >= 0 && keel_vigil_blame(agent, ranks, world, SHORTEST_TIMEOUT)));
    if (waiter >= 0 && !explained)
        clear(agent, ranks, waiter);
}
