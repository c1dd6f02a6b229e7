/* Looking at this node's ranks from outside: their pages, and their processes. */
#include "agent/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "agent/hosting.h"
#include "base/proc.h"

/* A longer gap between two looks is the agent's own pause, in which the ranks may have been paused too. */
#define LONGEST_GAP (500 * KEEL_MS)
/* A rank that sleeps in a wait looks again every 200 ms, if it gets a processor. */
#define TIME_TO_LOOK_AGAIN (600 * KEEL_MS)
#define TIME_TO_PONG (500 * KEEL_MS)

/* For how long the main thread could have run, but had no processor. 0 if the kernel does not count that. */
static int64_t queued_ns(pid_t pid)
{
    char path[40], text[80] = "";
    snprintf(path, sizeof path, "/proc/%d/schedstat", (int)pid);
    FILE *file = pid > 0 ? fopen(path, "re") : NULL;
    const char *second = file && fgets(text, sizeof text, file) ? strchr(text, ' ') : NULL;
    if (file)
        fclose(file);
    return second ? strtoll(second, NULL, 10) : 0;
}

static void add_pace(const struct keel_agent *agent, int rank, struct keel_standing *standing)
{
    const struct keel_page *page = &agent->board->pages[rank];
    const struct keel_rank *own = &agent->ranks[rank];
    int64_t tally_ns = page->wait.tally_ns;
    standing->seen_ns = keel_now();
    standing->waited_ns = tally_ns < 0 ? tally_ns + standing->seen_ns : tally_ns;
    standing->queued_ns = queued_ns(standing->pid);
    standing->busy_until_ns = page->busy_until_ns;
    standing->suspected = own->repute.changes == standing->changes ? own->repute.suspected : 0;
    standing->slow_percent =
        own->process && own->process->id == own->repute.process ? own->repute.slow_percent : 0;
}

/* Below a wrapper script, the process that has joined is the one that matters. */
static pid_t pid_of(const struct keel_process *process)
{
    return !process ? 0 : process->connection ? process->connection->pid : process->pid;
}

/* An MPI program does not join, so it may be any process below the script. */
static pid_t find_stopped(const struct keel_agent *agent, const struct keel_process *process)
{
    pid_t pid = pid_of(process);
    if (pid > 0 && !process->connection && keel_hosting_is_in_use(agent))
        return keel_proc_find_stopped(pid);
    return pid > 0 && keel_proc_is_stopped(pid) ? pid : 0;
}

/* A program may give up a wait at a deadline of its own, and go on to other things. */
static bool is_waiting(const struct keel_page *page, const struct keel_sight *sight, int64_t now)
{
    int64_t patience_ns = KEEL_GREATER(TIME_TO_LOOK_AGAIN, sight->waiting ? sight->still_ns / 2 : 0);
    return page->wait.kind != KEEL_WAIT_NONE && now - page->wait.looked_ns < patience_ns;
}

const struct keel_ledger *keel_ledger_of(const struct keel_agent *agent, int rank)
{
    const struct keel_ledger *ledger =
        agent->board->pages[rank].has_ledger ? keel_memory_ledger(agent->memory, rank) : NULL;
    return ledger && ledger->epoch == agent->board->epoch ? ledger : NULL;
}

/* For whom, if for anybody, shows only beside the other ranks' ledgers. */
static bool may_wait_in_library(const struct keel_ledger *ledger)
{
    return ledger && (ledger->blocked || keel_ledger_has_open(ledger));
}

static bool is_overdue(const struct keel_page *page, int64_t now)
{
    return page->section[0] && page->busy_until_ns < now;
}

static void time_steps(struct keel_sight *sight, uint64_t step, int64_t passed_ns)
{
    sight->in_step_ns += passed_ns;
    if (step == sight->step)
        return;
    if (step != KEEL_NO_STEP && step > sight->step) {
        int64_t took_ns = sight->in_step_ns / (int64_t)KEEL_LESSER(step - sight->step, INT32_MAX);
        sight->step_ns = sight->step_ns ? sight->step_ns + (took_ns - sight->step_ns) / 4 : took_ns;
    }
    sight->step = step;
    sight->in_step_ns = 0;
}

/* Loading is a start's hardest work, and on an overloaded machine some ranks get to it long after others. */
static int64_t starved_ns(const struct keel_page *page, struct keel_sight *sight, pid_t pid)
{
    int64_t before_ns = sight->queued_ns;
    bool starts = page->calls <= 1 && !sight->waiting && !sight->stopped;
    sight->queued_ns = starts ? queued_ns(pid) : 0;
    return before_ns && sight->queued_ns > before_ns ? sight->queued_ns - before_ns : 0;
}

static void look(struct keel_agent *agent, int rank, int64_t now, int64_t passed_ns, bool at_process)
{
    const struct keel_page *page = &agent->board->pages[rank];
    const struct keel_process *process = agent->ranks[rank].process;
    struct keel_sight *sight = &agent->ranks[rank].sight;
    if (at_process || sight->stopped)
        sight->stopped = find_stopped(agent, process);
    bool runs = process && !sight->stopped, waits_in_keel = runs && is_waiting(page, sight, now);
    sight->in_library = runs && !waits_in_keel && may_wait_in_library(keel_ledger_of(agent, rank));
    sight->waiting = waits_in_keel || sight->in_library;
    uint64_t state[] = {process ? (uint64_t)process->id : 0,
                        agent->courier.refilling ? agent->board->epoch : 0,
                        (sight->stopped != 0) | sight->waiting << 1 | is_overdue(page, now) << 2,
                        (uint64_t)page->phase,
                        page->step,
                        page->calls,
                        page->wait.ended,
                        (uint64_t)page->busy_until_ns};
    uint64_t signature = XXH3_64bits(state, sizeof state);
    sight->changes += signature != sight->signature;
    int64_t still_ns =
        sight->still_ns + passed_ns - (at_process ? starved_ns(page, sight, pid_of(process)) : 0);
    sight->still_ns = signature == sight->signature ? KEEL_GREATER(still_ns, 0) : 0;
    sight->signature = signature;
    time_steps(sight, page->step, passed_ns);
}

void keel_ranks_look(struct keel_agent *agent, bool at_processes)
{
    int64_t now = keel_now(), passed_ns = KEEL_LESSER(now - agent->looked_ns, LONGEST_GAP);
    agent->looked_ns = now;
    for (int rank = 0; rank < agent->size; rank++)
        look(agent, rank, now, passed_ns, at_processes);
}

static enum keel_presence presence_of(const struct keel_agent *agent, int rank)
{
    if (!pid_of(agent->ranks[rank].process))
        return agent->board->pages[rank].exited ? KEEL_EXITED : KEEL_NO_PROCESS;
    return agent->ranks[rank].sight.stopped ? KEEL_STOPPED : KEEL_ALIVE;
}

static enum keel_reach reach_of(const struct keel_page *page, const struct keel_sight *sight)
{
    int64_t pinged_ns = page->wait.pinged_ns;
    if (page->wait.broken)
        return KEEL_BROKEN;
    if (!pinged_ns)
        return KEEL_REACHED;
    return page->wait.looked_ns - pinged_ns <
                   KEEL_GREATER(TIME_TO_PONG, KEEL_LESSER(sight->still_ns / 2, 5 * KEEL_SECOND))
               ? KEEL_PINGED
               : KEEL_UNREACHED;
}

static void add_ledger(const struct keel_agent *agent, int rank, struct keel_standing *standing)
{
    const struct keel_ledger *ledger = keel_ledger_of(agent, rank);
    const struct keel_process *process = agent->ranks[rank].process;
    if (process && process->bystander) {
        standing->fate = !process->inquest ? KEEL_FATE_BYSTANDER
                         : process->status ? KEEL_FATE_FAILED
                                           : KEEL_FATE_DONE;
        standing->ended_ns = standing->seen_ns - process->bystander;
    }
    if (!ledger)
        return;
    int64_t tally_ns = ledger->tally_ns;
    standing->waited_ns += tally_ns < 0 ? tally_ns + standing->seen_ns : tally_ns;
    standing->failed_after_ns = process ? ledger->failed_after_ns : 0;
    standing->failed_block = ledger->failed_block;
    if (!agent->ranks[rank].sight.in_library)
        return;
    standing->wait = KEEL_WAIT_LIBRARY;
    standing->for_world = false;
    standing->reach = KEEL_REACHED;
    if (ledger->blocked)
        keel_standing_set_block(standing, ledger->block);
}

struct keel_standing keel_standing_of(struct keel_agent *agent, int rank)
{
    const struct keel_page *page = &agent->board->pages[rank];
    const struct keel_sight *sight = &agent->ranks[rank].sight;
    const struct keel_address *addresses = agent->meetings[KEEL_PARTY_RANKS].own;
    const struct keel_call *call = keel_page_open_call(page);
    struct keel_standing standing = {
        .presence = presence_of(agent, rank),
        .phase = (uint8_t)page->phase,
        .wait = sight->waiting ? (uint8_t)page->wait.kind : KEEL_WAIT_NONE,
        .for_world = page->wait.for_world,
        .reach = reach_of(page, sight),
        .in_call = call != NULL,
        .unmet = addresses && !addresses[rank].size && !page->exited,
        .overdue = is_overdue(page, keel_now()),
        .epoch = agent->board->epoch,
        .node = (int32_t)agent->config->node_rank,
        .pid = sight->stopped ? sight->stopped : pid_of(agent->ranks[rank].process),
        .awaited = page->wait.awaited,
        .step = page->step,
        .calls = page->calls,
        .call = call ? *call : page->recent[(page->calls - 1) % KEEL_RECENT_CALLS].call,
        .refilling = agent->courier.refilling,
        .changes = sight->changes,
        .still_ns = sight->still_ns,
        .step_ns = sight->step_ns,
        .has_ledger = page->has_ledger,
    };
    memcpy(standing.section, page->section, sizeof standing.section - 1);
    add_pace(agent, rank, &standing);
    add_ledger(agent, rank, &standing);
    return standing;
}

bool keel_any_ledger_is_known(const struct keel_agent *agent)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (keel_ledger_of(agent, rank))
            return true;
    return agent->audit.in_use;
}

bool keel_is_unmodified(const struct keel_agent *agent)
{
    return keel_any_ledger_is_known(agent) && !keel_agent_course(agent)->protects;
}
