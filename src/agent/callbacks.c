/* At the job's end, once Keel's own save is over, ranks are summoned to save, one to rename, and all to exit.
 *
 * Nodes with such ranks say so before they answer the save's survey. So with the save's result every node
 * knows how many have yet to report that their ranks have saved. */
#include "agent/callbacks.h"

#include <stdio.h>
#include <string.h>

#include "agent/saving.h"
#include "base/text.h"
#include "control/bytes.h"

#define BIT(occasion) (1U << (occasion))
#define LAST_ONES (BIT(KEEL_ON_SAVE) | BIT(KEEL_ON_RENAME) | BIT(KEEL_ON_EXIT))
#define NONE (-1)
/* Stop, clean and save may follow a callback that is still running. */
#define LIMITS_IN_A_STAGE 4
/* A callback that waits for other ranks gets this much longer, again and again, so that the one it waits for
 * is named. That one may have begun later, by up to a limit. */
#define BYSTANDERS_GRACE KEEL_SECOND

struct callee {
    int process; /* its id */
    unsigned added;
    int running, summoned; /* occasions, or NONE */
    int64_t deadline_ns, last_grace_ns;
    uint32_t epoch; /* when the deadline was set */
};

enum stage { BEFORE, KEELS_SAVE, SAVING, OTHERS_SAVING, RENAMING, OTHERS_RENAMING, EXITING, OVER };

struct keel_callees {
    struct event *timer;
    enum stage stage;
    int64_t stage_ends_ns;
    bool dumped, failed_here, failed, renamed;
    int nodes, nodes_saved;
    uint64_t renamer; /* a member */
    struct callee ranks[KEEL_MAX_LOCAL_RANKS];
};

static const char *const names[KEEL_OCCASIONS] = {"stop",     "clean", "rebuild", "repair",
                                                  "rollback", "save",  "rename",  "exit"};

static void wake(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what, (void)context;
}

static struct keel_callees *callees_of(struct keel_agent *agent)
{
    if (!agent->callees) {
        agent->callees = keel_allocate(1, sizeof *agent->callees);
        agent->callees->timer = evtimer_new(agent->base, wake, NULL);
    }
    return agent->callees;
}

void keel_callbacks_close(struct keel_agent *agent)
{
    if (agent->callees)
        event_free(agent->callees->timer);
    free(agent->callees);
    agent->callees = NULL;
}

/* NULL unless the rank's present process has callbacks. */
static struct callee *callee_of(const struct keel_agent *agent, int rank)
{
    const struct keel_process *process = agent->ranks[rank].process;
    struct callee *callee = agent->callees ? &agent->callees->ranks[rank] : NULL;
    return callee && process && callee->process == process->id ? callee : NULL;
}

static json_t *fault_of(struct keel_agent *agent, int rank, enum keel_fault_kind kind, int occasion,
                        const char *how)
{
    char message[900];
    int world_rank = agent->board->first_rank + rank;
    snprintf(message, sizeof message, "the %s callback of rank %d on %s %.600s", names[occasion], world_rank,
             agent->host, how);
    return keel_fault_of(agent, kind, &world_rank, 1, message);
}

/* In a recovery a new process may do better. At the end there are only the other callbacks to go on with. */
static void on_failure(struct keel_agent *agent, int rank, int occasion, const char *why)
{
    char how[600];
    snprintf(how, sizeof how, "has failed: %.500s", why);
    json_t *fault = fault_of(agent, rank, KEEL_FAULT_EXITED, occasion, how);
    agent->callees->failed_here |= occasion == KEEL_ON_SAVE;
    if (agent->ending)
        keel_report_note(agent, json_pack("{s:o}", "fault", fault));
    else
        keel_report_dismissal(agent, rank, fault);
}

void keel_callbacks_on_notice(struct keel_agent *agent, struct keel_process *process,
                              const struct keel_message *notice)
{
    struct callee *callee = &callees_of(agent)->ranks[process->rank];
    int occasion = notice->header.callback.occasion, news = notice->header.callback.news;
    if ((unsigned)occasion >= KEEL_OCCASIONS)
        return;
    if (callee->process != process->id || news == KEEL_CALLBACK_REMOVED)
        *callee = (struct callee){.process = process->id, .running = NONE, .summoned = NONE};
    callee->running = news == KEEL_CALLBACK_BEGUN ? occasion : NONE;
    callee->deadline_ns = keel_now() + agent->config->callbacks.limit_ns;
    callee->last_grace_ns = callee->deadline_ns + agent->config->callbacks.limit_ns;
    callee->epoch = agent->board->epoch;
    if (news == KEEL_CALLBACK_ADDED)
        callee->added |= BIT(occasion);
    else if (news == KEEL_CALLBACK_SERVED)
        callee->summoned = NONE;
    else if (news == KEEL_CALLBACK_FAILED)
        on_failure(agent, process->rank, occasion, notice->size ? notice->payload : "");
}

/* Returns when to look again. */
static int64_t keep_time(struct keel_agent *agent, int rank)
{
    struct callee *callee = callee_of(agent, rank);
    char how[100], limit[32];
    if (!callee || callee->running == NONE)
        return KEEL_NEVER;
    /* A new epoch has only just ended its wait, if it had one. */
    bool is_bystander =
        agent->board->pages[rank].wait.kind != KEEL_WAIT_NONE || callee->epoch != agent->board->epoch;
    int64_t now = keel_now();
    if (now >= callee->deadline_ns && is_bystander && callee->deadline_ns <= callee->last_grace_ns) {
        callee->epoch = agent->board->epoch;
        callee->deadline_ns = now + BYSTANDERS_GRACE;
    }
    if (now < callee->deadline_ns)
        return callee->deadline_ns;
    snprintf(how, sizeof how, "has not returned within the --action-time-limit of %s",
             keel_format_duration(limit, agent->config->callbacks.limit_ns));
    keel_report_dismissal(agent, rank, fault_of(agent, rank, KEEL_FAULT_STUCK, callee->running, how));
    return KEEL_NEVER;
}

/* ---- The end ---- */

static int first_with(const struct keel_agent *agent, unsigned occasions)
{
    for (int rank = 0; rank < agent->size; rank++)
        if (callee_of(agent, rank) && (callee_of(agent, rank)->added & occasions))
            return rank;
    return NONE;
}

bool keel_callbacks_are_due(const struct keel_agent *agent, const struct keel_process *process)
{
    const struct callee *callee = callee_of(agent, process->rank);
    return callee && (callee->added & LAST_ONES) && agent->callees->stage != OVER;
}

static void enter(struct keel_agent *agent, enum stage stage)
{
    agent->callees->stage = stage;
    agent->callees->stage_ends_ns =
        keel_now() + LIMITS_IN_A_STAGE * agent->config->callbacks.limit_ns + agent->config->node_timeout_ns;
}

static void summon(struct keel_agent *agent, int rank, enum keel_occasion occasion)
{
    struct callee *callee = callee_of(agent, rank);
    if (callee && (callee->added & BIT(occasion)))
        agent->board->pages[rank].summons = callee->summoned = (int)occasion;
    keel_board_ring_all(agent->board);
}

static void summon_all(struct keel_agent *agent, enum keel_occasion occasion, enum stage stage)
{
    for (int rank = 0; rank < agent->size; rank++)
        summon(agent, rank, occasion);
    enter(agent, stage);
}

static void dismiss_all(struct keel_agent *agent)
{
    agent->callees->stage = OVER;
    for (int rank = 0; rank < agent->size; rank++)
        agent->board->pages[rank].summons = KEEL_OCCASIONS;
    if (agent->board)
        keel_board_ring_all(agent->board);
}

static void tell_others(struct keel_agent *agent, const char *what)
{
    keel_report_note(agent,
                     json_pack("{s:s, s:b, s:b}", "callbacks", what, "failed", agent->callees->failed_here,
                               "renames", first_with(agent, BIT(KEEL_ON_RENAME)) != NONE));
}

bool keel_callbacks_hold_ending(struct keel_agent *agent)
{
    struct keel_callees *callees = callees_of(agent);
    if (callees->stage == BEFORE && first_with(agent, LAST_ONES) == NONE) {
        dismiss_all(agent);
    } else if (callees->stage == BEFORE) {
        enter(agent, KEELS_SAVE);
        keel_board_end(agent->board);
        tell_others(agent, "due");
    }
    return callees->stage != OVER;
}

void keel_callbacks_on_news(struct keel_agent *agent, const struct keel_item *news)
{
    if (!agent->callees)
        return;
    struct keel_callees *callees = agent->callees;
    callees->dumped |= news->kind == KEEL_ITEM_SAVED && news->saved.why >= KEEL_SAVE_STOP;
    json_t *note =
        news->kind == KEEL_ITEM_NOTE ? json_loadb(keel_item_text(news), news->size, 0, NULL) : NULL;
    const char *what = json_string_value(json_object_get(note, "callbacks"));
    bool saved = what && strcmp(what, "saved") == 0;
    callees->nodes += what && strcmp(what, "due") == 0;
    callees->renamed |= what && strcmp(what, "renamed") == 0;
    callees->nodes_saved += saved;
    callees->failed |= saved && json_is_true(json_object_get(note, "failed"));
    if (saved && !callees->renamer && json_is_true(json_object_get(note, "renames")))
        callees->renamer = news->origin;
    json_decref(note);
}

/* A rank that has died before it was through has failed. */
static bool are_served(struct keel_agent *agent, bool is_late)
{
    bool served = true;
    for (int rank = 0; rank < agent->size; rank++) {
        struct callee *callee = &agent->callees->ranks[rank];
        if (!callee->process || callee->summoned == NONE)
            continue;
        if (callee_of(agent, rank) && is_late)
            keel_report_dismissal(agent, rank,
                                  fault_of(agent, rank, KEEL_FAULT_STUCK, callee->summoned, "has not begun"));
        if (callee_of(agent, rank)) {
            served = false;
        } else {
            callee->summoned = NONE;
            agent->callees->failed_here = true;
        }
    }
    return served;
}

static void after_all_saves(struct keel_agent *agent)
{
    const struct keel_callees *callees = agent->callees;
    int rank = first_with(agent, BIT(KEEL_ON_RENAME));
    if (callees->failed || callees->nodes_saved < callees->nodes || !callees->renamer) {
        summon_all(agent, KEEL_ON_EXIT, EXITING);
    } else if (callees->renamer != agent->member) {
        enter(agent, OTHERS_RENAMING);
    } else {
        if (rank != NONE)
            summon(agent, rank, KEEL_ON_RENAME);
        enter(agent, RENAMING);
    }
}

static void take_step(struct keel_agent *agent)
{
    struct keel_callees *callees = agent->callees;
    enum stage stage = callees->stage;
    bool is_alone = agent->released || !agent->cluster || keel_cluster_is_adrift(agent->cluster);
    bool is_late = keel_now() >= callees->stage_ends_ns;
    if (stage == KEELS_SAVE && (agent->all_ending || is_alone) && !keel_saver_is_busy(agent)) {
        agent->board->saved_step = keel_saver_final_step(agent);
        if (callees->dumped || keel_saver_has_saved_alone(agent))
            summon_all(agent, KEEL_ON_SAVE, SAVING);
        else
            summon_all(agent, KEEL_ON_EXIT, EXITING);
    } else if (stage == SAVING && are_served(agent, is_late)) {
        enter(agent, OTHERS_SAVING);
        tell_others(agent, "saved");
    } else if (stage == OTHERS_SAVING && (callees->nodes_saved >= callees->nodes || is_alone || is_late)) {
        callees->failed |= is_alone;
        after_all_saves(agent);
    } else if (stage == RENAMING && are_served(agent, is_late)) {
        enter(agent, OTHERS_RENAMING);
        tell_others(agent, "renamed");
    } else if (stage == OTHERS_RENAMING && (callees->renamed || is_alone || is_late)) {
        summon_all(agent, KEEL_ON_EXIT, EXITING);
    } else if (stage == EXITING && are_served(agent, is_late)) {
        dismiss_all(agent);
    }
}

bool keel_callbacks_go_on(struct keel_agent *agent)
{
    struct keel_callees *callees = agent->callees;
    int64_t wake_at_ns = KEEL_NEVER;
    if (!callees || !agent->board)
        return false;
    bool was_over = callees->stage == OVER;
    for (int rank = 0; rank < agent->size; rank++) {
        int64_t due_ns = keep_time(agent, rank);
        wake_at_ns = KEEL_LESSER(wake_at_ns, due_ns);
    }
    for (enum stage before = BEFORE; callees->stage != before;) {
        before = callees->stage;
        take_step(agent);
    }
    if (callees->stage > KEELS_SAVE && callees->stage < OVER)
        wake_at_ns = KEEL_LESSER(wake_at_ns, callees->stage_ends_ns);
    keel_timer_set(callees->timer, wake_at_ns == KEEL_NEVER ? KEEL_NEVER : wake_at_ns - keel_now());
    return !was_over && callees->stage == OVER;
}
