#include "control/recovery.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/settings.h"

#define HOUR (3600 * KEEL_SECOND)
#define DEFAULT_PATIENCE (1800 * KEEL_SECOND)
/* How long the others get to show that the job protects state, when a rank is killed before any has. */
#define TIME_TO_DECLARE (2 * KEEL_SECOND)
/* No hour has room for more recoveries. */
#define LONGEST_HISTORY (1 << 20)

enum member_state { STARTING, PARKED, LOOPING, LEFT, EXITED, DEAD };

struct member {
    enum member_state state;
    bool renewed; /* its process was started by the recovery in progress */
    bool wedged;
    uint64_t held[2];
    uint64_t crash_step;
    int crashes;
};

enum phase { GATHERING, RUNNING, UNDECIDED, OVER };

struct keel_recovery {
    struct keel_policy policy;
    enum phase phase;
    uint32_t epoch;
    int64_t wake_at_ns, job_timeout_ns;
    bool joined, protects;
    bool looped;   /* the ranks have all reached the loop once */
    bool together; /* and have done so since they were last all started */
    bool recorded; /* their prologues are on record */
    bool replaceable, drifted, running;
    int undecided_rank;

    bool recovering;
    int64_t fault_ns;
    uint64_t frontier;
    struct keel_resume resume;

    int64_t *history; /* a ring: when the last recoveries began */
    size_t history_size, recoveries;

    int ranks;
    struct member members[];
};

int64_t keel_recovery_restart_limit(const struct keel_recovery *r)
{
    return r->policy.max_restarts == KEEL_AUTO ? KEEL_DEFAULT_RESTARTS : r->policy.max_restarts;
}

int64_t keel_recovery_patience_ns(const struct keel_recovery *r)
{
    if (r->policy.stuck_after_ns != KEEL_AUTO)
        return r->policy.stuck_after_ns;
    return r->job_timeout_ns > 0 ? r->job_timeout_ns : DEFAULT_PATIENCE;
}

struct keel_recovery *keel_recovery_create(int ranks, struct keel_policy policy)
{
    struct keel_recovery *r = calloc(1, sizeof *r + (size_t)ranks * sizeof *r->members);
    if (!r)
        return NULL;
    *r = (struct keel_recovery){
        .policy = policy, .epoch = 1, .wake_at_ns = KEEL_NEVER, .replaceable = true, .ranks = ranks};
    r->history_size = (size_t)KEEL_LESSER(keel_recovery_restart_limit(r), LONGEST_HISTORY);
    if (!(r->history = calloc(r->history_size + 1, sizeof *r->history))) {
        free(r);
        return NULL;
    }
    return r;
}

void keel_recovery_destroy(struct keel_recovery *r)
{
    if (r)
        free(r->history);
    free(r);
}

enum keel_prologue keel_recovery_prologue(const struct keel_recovery *r)
{
    return r->together ? KEEL_PROLOGUE_REPLAY : r->recorded ? KEEL_PROLOGUE_CONFIRM : KEEL_PROLOGUE_RECORD;
}

bool keel_recovery_has_looped(const struct keel_recovery *r)
{
    return r->looped;
}

bool keel_recovery_was_wedged(const struct keel_recovery *r, int rank)
{
    return r->members[rank].wedged;
}

static int find_member(const struct keel_recovery *r, enum member_state state)
{
    for (int rank = 0; rank < r->ranks; rank++)
        if (r->members[rank].state == state)
            return rank;
    return -1;
}

static bool all_members(const struct keel_recovery *r, enum member_state state)
{
    for (int rank = 0; rank < r->ranks; rank++)
        if (r->members[rank].state != state)
            return false;
    return true;
}

static void conclude(struct keel_recovery *r, enum keel_verdict verdict, int culprit,
                     struct keel_actions *act)
{
    r->phase = OVER;
    r->wake_at_ns = KEEL_NEVER;
    act->verdict = verdict;
    act->culprit = culprit;
}

static void restart_all(struct keel_recovery *r, enum keel_restart why, struct keel_actions *act)
{
    for (int rank = 0; rank < r->ranks; rank++) {
        r->members[rank].state = STARTING;
        r->members[rank].renewed = true;
    }
    r->phase = GATHERING;
    r->together = false;
    r->replaceable = true;
    r->wake_at_ns = KEEL_NEVER;
    act->restart = why;
    act->epoch = ++r->epoch;
}

static void be_patient(struct keel_recovery *r, int64_t from_ns)
{
    r->wake_at_ns = from_ns + KEEL_LESSER(keel_recovery_patience_ns(r), KEEL_NEVER - from_ns);
}

static void replace_one(struct keel_recovery *r, int dead, int64_t now_ns, struct keel_actions *act)
{
    for (int rank = 0; rank < r->ranks; rank++)
        if (r->members[rank].state == PARKED)
            r->members[rank].state = LOOPING;
    r->members[dead].state = STARTING;
    r->members[dead].renewed = true;
    r->phase = GATHERING;
    be_patient(r, now_ns);
    act->replace = dead;
    act->epoch = ++r->epoch;
}

static bool spend_restart(struct keel_recovery *r, int64_t now_ns)
{
    if (r->history_size == 0)
        return false;
    int64_t *oldest = &r->history[r->recoveries % r->history_size];
    if (r->recoveries >= r->history_size && now_ns - *oldest < HOUR)
        return false;
    *oldest = now_ns;
    r->recoveries++;
    return true;
}

static void recover(struct keel_recovery *r, int dead, int64_t now_ns, struct keel_actions *act)
{
    /* Ranks that fail together are one recovery. A process that the recovery itself started is another. */
    bool same_incident = r->recovering && r->phase == GATHERING && !r->members[dead].renewed;
    if (!same_incident && !spend_restart(r, now_ns)) {
        conclude(r, KEEL_OUT_OF_RESTARTS, dead, act);
        return;
    }
    if (!r->recovering) {
        r->recovering = true;
        r->fault_ns = now_ns;
    }
    if (!r->together || find_member(r, LEFT) >= 0 || find_member(r, EXITED) >= 0)
        restart_all(r, KEEL_RESTART_OUTSIDE_LOOP, act);
    else if (!r->replaceable)
        restart_all(r, KEEL_RESTART_IRREPLACEABLE, act);
    else
        replace_one(r, dead, now_ns, act);
}

/* A program that fails before it has even joined would fail the same way again. */
static bool worth_recovering(const struct keel_recovery *r, bool from_outside)
{
    return r->policy.max_restarts != KEEL_AUTO || (r->protects && (r->joined || from_outside));
}

/* A kill that finds a rank starting or parked says nothing of the program: only the limit on restarts
 * applies. */
static void count_crash(struct member *member, const struct keel_event *ev)
{
    if (ev->from_outside && ev->step == KEEL_NO_STEP)
        return;
    member->crashes = member->crash_step == ev->step ? member->crashes + 1 : 1;
    member->crash_step = ev->step;
}

static void on_death(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct member *member = &r->members[ev->rank];
    member->state = DEAD;
    count_crash(member, ev);
    act->blame = r->phase != UNDECIDED || ev->from_outside;
    bool others_may_declare = find_member(r, STARTING) >= 0;
    if (r->phase == UNDECIDED) {
        if (!others_may_declare)
            conclude(r, KEEL_UNPROTECTED, r->undecided_rank, act);
    } else if (!r->policy.recover) {
        conclude(r, KEEL_NO_RECOVERY, ev->rank, act);
    } else if (r->protects && member->crashes >= KEEL_CRASHES_AT_A_STEP) {
        conclude(r, KEEL_CRASH_LOOP, ev->rank, act);
    } else if (worth_recovering(r, ev->from_outside)) {
        recover(r, ev->rank, ev->now_ns, act);
    } else if (ev->from_outside && others_may_declare) {
        r->phase = UNDECIDED;
        r->undecided_rank = ev->rank;
        r->wake_at_ns = ev->now_ns + TIME_TO_DECLARE;
    } else {
        conclude(r, KEEL_UNPROTECTED, ev->rank, act);
    }
}

static uint64_t newest_whole_generation(const struct keel_recovery *r)
{
    uint64_t newest = KEEL_NO_STEP;
    for (int slot = 0; slot < 2; slot++) {
        uint64_t generation = r->members[0].held[slot];
        bool whole = generation != KEEL_NO_STEP;
        for (int rank = 1; whole && rank < r->ranks; rank++)
            whole = r->members[rank].held[0] == generation || r->members[rank].held[1] == generation;
        if (whole && (newest == KEEL_NO_STEP || generation > newest))
            newest = generation;
    }
    return newest;
}

/* The choice waits for all: a rank that has not parked may still be overwriting its older generation. */
static void on_ready(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct member *member = &r->members[ev->rank];
    r->drifted |= ev->ready.drifted && r->looped;
    r->replaceable &= ev->ready.replaceable;
    if (ev->epoch != r->epoch || r->phase != GATHERING)
        return;
    if (r->together && !r->replaceable) {
        restart_all(r, KEEL_RESTART_IRREPLACEABLE, act);
        return;
    }
    member->state = PARKED;
    member->held[0] = ev->ready.held[0];
    member->held[1] = ev->ready.held[1];
    r->frontier = KEEL_GREATER(r->frontier, ev->ready.frontier);
    act->absent = find_member(r, EXITED);
    if (!all_members(r, PARKED))
        return;
    for (int rank = 0; rank < r->ranks; rank++)
        r->members[rank].state = LOOPING;
    r->phase = RUNNING;
    r->looped = r->together = r->recorded = true;
    r->wake_at_ns = KEEL_NEVER;
    act->resume = true;
    act->from = r->resume = (struct keel_resume){newest_whole_generation(r), r->frontier, 0};
}

static void finish_recovery(struct keel_recovery *r, uint64_t step, int64_t now_ns, struct keel_actions *act)
{
    if (!r->recovering)
        return;
    uint64_t resumed_at = r->resume.generation == KEEL_NO_STEP ? step : r->resume.generation;
    act->recovered = true;
    act->recovery = (struct keel_recovered){
        .restarted = true,
        .exact = !r->drifted,
        .step = step,
        .steps_repeated = KEEL_GREATER(r->resume.frontier, resumed_at) - resumed_at,
        .took_ns = now_ns - r->fault_ns,
    };
    for (int rank = 0; rank < r->ranks; rank++) {
        struct member *member = &r->members[rank];
        act->recovery.restarted &= member->renewed;
        member->renewed = false;
        if (member->crash_step == KEEL_NO_STEP)
            member->crashes = 0;
    }
    r->recovering = r->drifted = false;
}

static void on_step_done(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    if (ev->epoch != r->epoch)
        return;
    act->running = !r->running;
    r->running = true;
    finish_recovery(r, ev->step, ev->now_ns, act);
}

/* The rank will not come back to the loop, so a gathering that counts on it must start it again. */
static void on_gone_from_loop(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    bool exited = ev->type == KEEL_EV_EXITED, was_starting = r->members[ev->rank].state == STARTING;
    r->members[ev->rank].state = exited ? EXITED : LEFT;
    if (all_members(r, EXITED))
        conclude(r, KEEL_FINISHED, -1, act);
    else if (r->phase == UNDECIDED && find_member(r, STARTING) < 0)
        conclude(r, KEEL_UNPROTECTED, r->undecided_rank, act);
    else if (r->phase == GATHERING && r->together)
        restart_all(r, was_starting ? KEEL_RESTART_DIFFERS : KEEL_RESTART_OUTSIDE_LOOP, act);
    else if (r->phase == GATHERING && exited && find_member(r, PARKED) >= 0)
        act->absent = ev->rank;
}

static void on_timer(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    if (ev->now_ns < r->wake_at_ns)
        return;
    r->wake_at_ns = KEEL_NEVER;
    if (r->phase == UNDECIDED) {
        conclude(r, KEEL_UNPROTECTED, r->undecided_rank, act);
    } else if (ev->now_ns - keel_recovery_patience_ns(r) < ev->busy_until_ns) {
        be_patient(r, KEEL_LESSER(ev->now_ns, ev->busy_until_ns));
    } else if (find_member(r, LOOPING) >= 0) {
        for (int rank = 0; rank < r->ranks; rank++)
            r->members[rank].wedged = r->members[rank].state == LOOPING;
        restart_all(r, KEEL_RESTART_WEDGED, act);
    }
}

static void dispatch(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    switch (ev->type) {
    case KEEL_EV_JOINED:
        r->joined = true;
        break;
    case KEEL_EV_PROTECTS:
        r->protects = true;
        if (r->phase == UNDECIDED)
            recover(r, r->undecided_rank, ev->now_ns, act);
        break;
    case KEEL_EV_TIMEOUT:
        r->job_timeout_ns = KEEL_GREATER(r->job_timeout_ns, ev->timeout_ns);
        break;
    case KEEL_EV_READY:
        on_ready(r, ev, act);
        break;
    case KEEL_EV_STEP_DONE:
        on_step_done(r, ev, act);
        break;
    case KEEL_EV_LEFT:
    case KEEL_EV_EXITED:
        on_gone_from_loop(r, ev, act);
        break;
    case KEEL_EV_DIFFERS:
        r->recorded = false;
        restart_all(r, KEEL_RESTART_DIFFERS, act);
        break;
    case KEEL_EV_DIED:
        on_death(r, ev, act);
        break;
    case KEEL_EV_TIMER:
        on_timer(r, ev, act);
        break;
    case KEEL_EV_END:
        conclude(r, KEEL_ENDED, -1, act);
        break;
    }
}

struct keel_actions keel_recovery_step(struct keel_recovery *r, struct keel_event event)
{
    struct keel_actions act = {.absent = -1, .replace = -1, .culprit = -1};
    if (r->phase != OVER)
        dispatch(r, &event, &act);
    act.wake_at_ns = r->wake_at_ns;
    return act;
}
