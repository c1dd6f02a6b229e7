/* Members are seldom seen at the same call, so a second survey asks for their marks at the last call that all
 * have made. If those differ, more surveys halve the way to the first call that does. */
#include "agent/internal.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"
#include "control/bytes.h"
#include "kernels/kernels.h"

#define PERIOD (100 * KEEL_MS)
/* An audit costs the controller four messages for every node. */
#define PERIOD_PER_NODE (10 * KEEL_MS)
/* How long a rank's failure waits for more members to come to a call, and say who has it right. */
#define TIME_TO_VOTE (3 * KEEL_SECOND)

static void *copy_of(const void *items, size_t count, size_t size)
{
    void *copy = keel_allocate(count + 1, size);
    return count ? memcpy(copy, items, count * size) : copy;
}

static void keep(struct keel_accounts *kept, struct keel_accounts accounts)
{
    void *before = kept->items;
    *kept = (struct keel_accounts){copy_of(accounts.items, accounts.count, sizeof *accounts.items),
                                   accounts.count};
    free(before);
}

static void finish(struct keel_agent *agent)
{
    struct keel_audit *audit = &agent->audit;
    free(audit->ranks);
    free(audit->accounts.items);
    free(audit->differing.items);
    if (audit->timer && audit->hurried)
        keel_timer_set(audit->timer, 0);
    *audit = (struct keel_audit){.timer = audit->timer, .in_use = audit->in_use, .told_in = audit->told_in};
}

static bool is_auditor(const struct keel_agent *agent)
{
    return agent->cluster && keel_agent_scene(agent).view && keel_cluster_leads(agent->cluster) &&
           !agent->ending && !agent->rejoining;
}

/* Ends the audit if what a survey has found is of no use any more. */
static bool goes_on(struct keel_agent *agent, const struct keel_standing *ranks, int world)
{
    bool current = world && is_auditor(agent) && keel_agent_course(agent)->epoch == agent->audit.epoch;
    for (int rank = 0; current && rank < world; rank++)
        current = !ranks[rank].presence || ranks[rank].epoch == agent->audit.epoch;
    if (!current)
        finish(agent);
    return current;
}

static void conclude(struct keel_agent *agent)
{
    keel_inquest_judge(agent, agent->audit.ranks, agent->audit.world, agent->audit.accounts);
    finish(agent);
}

static void describe(const struct keel_account *account, char *text, size_t size)
{
    struct keel_call call = account->mark.call;
    keel_append(text, size, "rank %d called %s", account->rank, keel_call_name(call.kind));
    if (call.kind == KEEL_CALL_BARRIER || call.kind >= KEEL_CALL_SEND)
        return;
    const struct keel_call_traits *traits = &keel_call_traits[call.kind];
    if (traits->reduces && call.reduction < KEEL_REDUCTION_COUNT)
        keel_append(text, size, " (%s)", keel_reduction_name(call.reduction));
    keel_append(text, size, " of ");
    if (!traits->varies)
        keel_append(text, size, "%" PRIu64 " ", call.count);
    if (call.type < KEEL_TYPE_COUNT)
        keel_append(text, size, "%s", keel_type_name(call.type));
    else
        keel_append(text, size, "elements of another type (%d)", call.type);
    if (traits->rooted)
        keel_append(text, size, " with root %d", call.root);
    else if (traits->varies && call.kind != KEEL_CALL_ALLTOALLV)
        keel_append(text, size, " with counts of digest %08x", (unsigned)call.count);
}

/* The ranks get no error from their library, and may be computing with wrong numbers: they end at once. */
static void tell(struct keel_agent *agent, struct keel_dissent dissent, const int *culprits)
{
    char message[500] = "ranks disagree: ", verdict[600];
    if (dissent.in_this_call) {
        describe(dissent.odd, message, sizeof message);
        keel_append(message, sizeof message, ", but ");
        describe(dissent.usual, message, sizeof message);
        keel_append(message, sizeof message, ", as");
    } else {
        keel_append(message, sizeof message, "rank %d called something else than rank %d, some time before",
                    dissent.odd->rank, dissent.usual->rank);
    }
    keel_append(message, sizeof message, " collective %" PRIu64 " of a group of %d ranks",
                dissent.odd->mark.number, dissent.odd->members.count);
    snprintf(verdict, sizeof verdict, "the job ends, as a retry would fail alike: %s", message);
    keel_report_with(
        agent,
        (struct keel_item){.kind = KEEL_ITEM_END, .end = {.status = KEEL_EXIT_FAILED, .signal = SIGTERM}},
        json_pack("{s:o, s:o}", "fault",
                  keel_fault_of(agent, KEEL_FAULT_MISMATCH, culprits, dissent.count, message), "verdict",
                  keel_json_text(verdict)));
}

static bool more_may_vote(const struct keel_audit *audit)
{
    bool due = false;
    for (size_t i = 0; i < audit->differing.count; i++) {
        const struct keel_account *account = &audit->differing.items[i];
        const struct keel_standing *standing = &audit->ranks[account->rank];
        due |= account->reached <= audit->high && account->mark.number != audit->high &&
               standing->presence == KEEL_ALIVE && !standing->fate;
    }
    for (int rank = 0; rank < audit->world; rank++)
        due &= audit->ranks[rank].fate < KEEL_FATE_DONE || audit->ranks[rank].ended_ns < TIME_TO_VOTE;
    return due;
}

static void judge(struct keel_agent *agent)
{
    struct keel_audit *audit = &agent->audit;
    int *culprits = keel_allocate(audit->differing.count, sizeof *culprits);
    struct keel_dissent dissent = keel_judge_marks(audit->differing, audit->high, culprits);
    if (dissent.odd && (dissent.certain || !more_may_vote(audit))) {
        audit->told_in = audit->epoch;
        tell(agent, dissent, culprits);
    }
    free(culprits);
    finish(agent);
}

static void search(struct keel_agent *agent);

static uint64_t middle_of(const struct keel_audit *audit)
{
    return audit->low + (audit->high - audit->low) / 2;
}

/* Marks that are too old to be known do not differ, so the search ends at the oldest that are not. */
static void on_middle(struct keel_agent *agent, const struct keel_standing *ranks, int world,
                      struct keel_accounts group)
{
    struct keel_audit *audit = &agent->audit;
    if (!goes_on(agent, ranks, world))
        return;
    if (keel_marks_dissent(group, middle_of(audit))) {
        audit->high = middle_of(audit);
        keep(&audit->differing, group);
    } else {
        audit->low = middle_of(audit);
    }
    search(agent);
}

static void search(struct keel_agent *agent)
{
    struct keel_audit *audit = &agent->audit;
    struct keel_accounts question = {0};
    if (audit->high - audit->low == 1) {
        judge(agent);
        return;
    }
    keep(&question, audit->differing);
    for (size_t i = 0; i < question.count; i++)
        question.items[i].mark.number = middle_of(audit);
    keel_survey_accounts(agent, question, on_middle);
    free(question.items);
}

static bool search_if_any_differ(struct keel_agent *agent, struct keel_accounts accounts)
{
    while (accounts.count) {
        struct keel_accounts group = keel_accounts_take_group(&accounts);
        if (keel_marks_dissent(group, keel_highest_mark(group))) {
            agent->audit.high = keel_highest_mark(group);
            keep(&agent->audit.differing, group);
            search(agent);
            return true;
        }
    }
    return false;
}

static void on_common_marks(struct keel_agent *agent, const struct keel_standing *ranks, int world,
                            struct keel_accounts accounts)
{
    if (goes_on(agent, ranks, world) && !search_if_any_differ(agent, accounts))
        conclude(agent);
}

static void ask_for_common_marks(struct keel_agent *agent, struct keel_accounts accounts)
{
    struct keel_accounts question = {keel_allocate(accounts.count + 1, sizeof *accounts.items), 0};
    while (accounts.count) {
        struct keel_accounts group = keel_accounts_take_group(&accounts);
        uint64_t lowest = keel_lowest_mark(group), highest = keel_highest_mark(group);
        for (size_t i = 0; lowest < highest && i < group.count; i++) {
            question.items[question.count] = group.items[i];
            question.items[question.count++].mark.number = lowest;
        }
    }
    if (question.count)
        keel_survey_accounts(agent, question, on_common_marks);
    else
        conclude(agent);
    free(question.items);
}

static void on_latest_marks(struct keel_agent *agent, const struct keel_standing *ranks, int world,
                            struct keel_accounts accounts)
{
    struct keel_audit *audit = &agent->audit;
    if (!goes_on(agent, ranks, world))
        return;
    audit->ranks = copy_of(ranks, (size_t)world, sizeof *ranks);
    audit->world = world;
    keep(&audit->accounts, accounts);
    if (agent->config->checks.mismatch == KEEL_CHECK_OFF)
        conclude(agent);
    else if (!search_if_any_differ(agent, accounts))
        ask_for_common_marks(agent, accounts);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    struct keel_audit *audit = &agent->audit;
    keel_timer_set(audit->timer, PERIOD + agent->config->nnodes * PERIOD_PER_NODE);
    keel_inquest_release_overdue(agent);
    audit->in_use = keel_any_ledger_is_known(agent);
    if (audit->busy || !is_auditor(agent) || !audit->in_use ||
        audit->told_in == keel_agent_course(agent)->epoch)
        return;
    audit->busy = true;
    audit->hurried = false;
    audit->epoch = keel_agent_course(agent)->epoch;
    keel_survey_accounts(agent, (struct keel_accounts){0}, on_latest_marks);
}

void keel_audit_start(struct keel_agent *agent)
{
    agent->audit.timer = evtimer_new(agent->base, on_timer, agent);
    keel_timer_set(agent->audit.timer, PERIOD);
}

void keel_audit_stop(struct keel_agent *agent)
{
    if (agent->audit.timer)
        event_free(agent->audit.timer);
    agent->audit.timer = NULL;
}
