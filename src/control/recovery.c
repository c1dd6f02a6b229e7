/* The recovery's answers to faults, and to the ranks' reports. */
#include "control/recovering.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/settings.h"

#define HOUR (3600 * KEEL_SECOND)
/* How long the others get to show that the job protects state, when a rank is killed before any has. */
#define TIME_TO_DECLARE (2 * KEEL_SECOND)
/* No hour has room for more recoveries. */
#define LONGEST_HISTORY (1 << 20)

int64_t keel_policy_restart_limit(struct keel_policy policy)
{
    return policy.max_restarts == KEEL_AUTO ? KEEL_DEFAULT_RESTARTS : policy.max_restarts;
}

bool keel_resume_keeps(struct keel_resume from, uint64_t generation, uint32_t written_in)
{
    return from.generation != KEEL_NO_STEP &&
           (generation < from.generation || (generation == from.generation && written_in == from.written_in));
}

enum keel_prologue keel_course_prologue(const struct keel_course *course)
{
    if (course->together)
        return course->custody.kept ? KEEL_PROLOGUE_RECORD : KEEL_PROLOGUE_REPLAY;
    if (course->inherits)
        return KEEL_PROLOGUE_INHERIT;
    return course->recorded ? KEEL_PROLOGUE_CONFIRM : KEEL_PROLOGUE_RECORD;
}

struct keel_recovery *keel_recovery_create(int ranks, struct keel_policy policy)
{
    struct keel_recovery *r = calloc(1, sizeof *r + (size_t)ranks * sizeof *r->members);
    if (!r)
        return NULL;
    r->policy = policy;
    r->course = (struct keel_course){
        .epoch = 1, .starts = 1, .undecided = -1, .managed = policy.managed, .replaceable = true};
    r->wake_at_ns = KEEL_NEVER;
    r->ranks = r->in_state[STARTING] = ranks;
    r->history_size = (size_t)KEEL_LESSER(keel_policy_restart_limit(policy), LONGEST_HISTORY);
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

const struct keel_course *keel_recovery_course(const struct keel_recovery *r)
{
    return &r->course;
}

struct keel_course keel_recovery_sum_up(const struct keel_recovery *r, int64_t now_ns)
{
    struct keel_course course = r->course;
    course.recovering_for_ns = course.recovering ? now_ns - r->fault_ns : 0;
    course.recent_recoveries = 0;
    for (size_t i = 0; i < KEEL_LESSER(r->recoveries, r->history_size); i++)
        course.recent_recoveries += now_ns - r->history[i] < HOUR;
    return course;
}

bool keel_recovery_have_exited(const struct keel_recovery *r, int first, int count)
{
    for (int rank = first; rank < first + count; rank++)
        if (r->members[rank].state != EXITED)
            return false;
    return true;
}

/* The death of a process that the recovery itself started begins another. */
bool keel_recovery_is_news(const struct keel_recovery *r, int rank)
{
    return !r->course.recovering || (r->phase != GATHERING && r->phase != CHOOSING) ||
           r->members[rank].renewed;
}

void keel_recovery_note_checkpoint(struct keel_recovery *r, enum keel_checkpoint_news news)
{
    r->course.checkpointed = news != KEEL_CHECKPOINT_NONE;
    if (news != KEEL_CHECKPOINT_SAVED)
        r->course.inherits = news != KEEL_CHECKPOINT_NONE;
    /* What the ranks drew in an earlier start of this recovery no longer matters. */
    if (news >= KEEL_CHECKPOINT_LOADED)
        r->course.drifted = news == KEEL_CHECKPOINT_LOADED_RESIZED && r->course.looped;
}

bool keel_recovery_was_wedged(const struct keel_recovery *r, int rank)
{
    return r->members[rank].wedged;
}

static int find_member(const struct keel_recovery *r, enum member_state state)
{
    for (int rank = 0; r->in_state[state] && rank < r->ranks; rank++)
        if (r->members[rank].state == state)
            return rank;
    return -1;
}

static bool all_members(const struct keel_recovery *r, enum member_state state)
{
    return r->in_state[state] == r->ranks;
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
    r->course.undecided = -1;
    if (keel_recovery_is_news(r, dead) && !spend_restart(r, now_ns)) {
        keel_recovery_conclude(r, KEEL_OUT_OF_RESTARTS, dead, act);
        return;
    }
    if (r->course.managed && r->course.protects && !r->course.cleared) {
        keel_recovery_offer(r, now_ns, act);
        return;
    }
    if (r->course.custody.lacking) {
        keel_custody_dump(r, act);
        return;
    }
    keel_recovery_begin(r, r->in_state[DEAD] ? KEEL_STRATEGY_RECOVER : KEEL_STRATEGY_RETRY, now_ns);
    keel_recovery_gather(r, dead, now_ns, act);
}

/* A program that fails before it has even joined would fail the same way again. */
static bool worth_recovering(const struct keel_recovery *r, bool from_outside)
{
    return r->policy.max_restarts != KEEL_AUTO || (r->course.protects && (r->course.joined || from_outside));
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
    keel_recovery_set_state(r, ev->rank, DEAD);
    count_crash(member, ev);
    act->blame = r->phase != UNDECIDED || ev->from_outside;
    bool others_may_declare = r->in_state[STARTING];
    if (r->phase == UNDECIDED) {
        if (!others_may_declare)
            keel_recovery_conclude(r, KEEL_UNPROTECTED, r->course.undecided, act);
    } else if (!r->policy.recover) {
        keel_recovery_conclude(r, KEEL_NO_RECOVERY, ev->rank, act);
    } else if (r->course.protects && member->crashes >= KEEL_CRASHES_AT_A_STEP) {
        keel_recovery_conclude(r, KEEL_CRASH_LOOP, ev->rank, act);
    } else if (worth_recovering(r, ev->from_outside)) {
        recover(r, ev->rank, ev->now_ns, act);
    } else if (ev->from_outside && others_may_declare) {
        r->phase = UNDECIDED;
        r->course.undecided = ev->rank;
        r->wake_at_ns = ev->now_ns + TIME_TO_DECLARE;
    } else {
        keel_recovery_conclude(r, KEEL_UNPROTECTED, ev->rank, act);
    }
}

static void on_loss(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    for (int rank = ev->rank; rank < ev->rank + ev->count; rank++)
        keel_recovery_set_state(r, rank, DEAD);
    /* A node that has all ranks has no buddy, so its snapshots and records go with it. */
    bool all_lost = ev->count == r->ranks && r->course.looped;
    if (all_lost)
        r->course.together = r->course.recorded = false;
    if (ev->type == KEEL_EV_MOVED) {
        keel_recovery_begin(r, KEEL_STRATEGY_MIGRATE, ev->now_ns);
        keel_recovery_gather(r, ev->rank, ev->now_ns, act);
        if (r->course.cleared)
            act->restart = KEEL_RESTART_NONE; /* told already */
        keel_recovery_end_errand(r, ev->now_ns);
        return;
    }
    on_death(r,
             &(struct keel_event){
                 .now_ns = ev->now_ns, .rank = ev->rank, .step = KEEL_NO_STEP, .from_outside = true},
             act);
    if (all_lost && act->restart)
        act->restart = KEEL_RESTART_NO_SNAPSHOT;
}

static bool holds(const struct member *member, struct keel_resume snapshot)
{
    for (int slot = 0; slot < 2; slot++)
        if (member->held[slot] == snapshot.generation && member->written_in[slot] == snapshot.written_in)
            return true;
    return false;
}

static struct keel_resume newest_whole_generation(const struct keel_recovery *r)
{
    struct keel_resume newest = {.generation = KEEL_NO_STEP, .frontier = r->frontier};
    for (int slot = 0; slot < 2; slot++) {
        struct keel_resume snapshot = {.generation = r->members[0].held[slot],
                                       .frontier = r->frontier,
                                       .written_in = r->members[0].written_in[slot]};
        bool whole = snapshot.generation != KEEL_NO_STEP;
        for (int rank = 1; whole && rank < r->ranks; rank++)
            whole = holds(&r->members[rank], snapshot);
        if (whole && (newest.generation == KEEL_NO_STEP || snapshot.generation > newest.generation))
            newest = snapshot;
    }
    return newest;
}

static void resume(struct keel_recovery *r, struct keel_actions *act)
{
    struct keel_resume from = newest_whole_generation(r);
    /* The state at hand is the initial one only in a process that has taken no step. */
    bool stepped = from.frontier > 0 && r->course.together;
    if (from.generation == KEEL_NO_STEP && (stepped || r->course.checkpointed)) {
        keel_recovery_restart_all(r, KEEL_RESTART_NO_SNAPSHOT, act);
        return;
    }
    for (int rank = 0; rank < r->ranks; rank++)
        keel_recovery_set_state(r, rank, LOOPING);
    r->phase = RUNNING;
    r->course.looped = r->course.together = r->course.recorded = true;
    r->course.inherits = false;
    r->course.resumed_epoch = r->course.epoch;
    r->wake_at_ns = KEEL_NEVER;
    from.halt = r->course.halts > r->course.released ? r->course.halts : 0;
    act->resume = true;
    act->from = r->course.resume = from;
}

/* The choice waits for all: a rank that has not parked may still be overwriting its older generation. */
static void on_ready(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct member *member = &r->members[ev->rank];
    r->course.drifted |= ev->drifted && r->course.looped;
    r->course.replaceable &= ev->ready.replaceable;
    if (ev->epoch != r->course.epoch || r->phase != GATHERING)
        return;
    if (r->course.together && !r->course.replaceable) {
        keel_recovery_restart_all(r, KEEL_RESTART_IRREPLACEABLE, act);
        return;
    }
    keel_recovery_set_state(r, ev->rank, PARKED);
    r->ready_ns = ev->now_ns;
    if (!member->renewed)
        r->survivor_ready_ns = ev->now_ns;
    memcpy(member->held, ev->ready.held, sizeof member->held);
    memcpy(member->written_in, ev->ready.written_in, sizeof member->written_in);
    r->frontier = KEEL_GREATER(r->frontier, ev->ready.frontier);
    act->absent = find_member(r, EXITED);
    if (all_members(r, PARKED)) {
        r->course.first_step = ev->ready.first;
        resume(r, act);
    }
}

static void finish_recovery(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    if (!r->course.recovering)
        return;
    uint64_t resumed_at =
        r->course.resume.generation == KEEL_NO_STEP ? r->course.first_step : r->course.resume.generation;
    act->recovered = true;
    act->recovery = (struct keel_recovered){
        .strategy = r->course.strategy,
        .restarted = true,
        .exact = !r->course.drifted,
        .step = ev->step,
        .steps_repeated = KEEL_GREATER(r->course.resume.frontier, resumed_at) - resumed_at,
        .took_ns = ev->now_ns - r->fault_ns,
    };
    /* A phase that had nothing to do, or that ended under another controller, takes no time. */
    struct keel_recovered *done = &act->recovery;
    done->stopped_ns = KEEL_GREATER(r->survivor_ready_ns - r->fault_ns, 0);
    done->started_ns = KEEL_GREATER(r->ready_ns - r->fault_ns, 0);
    done->loaded_ns = KEEL_GREATER(done->took_ns - ev->stepping_ns, done->started_ns);
    for (int rank = 0; rank < r->ranks; rank++) {
        struct member *member = &r->members[rank];
        act->recovery.restarted &= member->renewed;
        member->renewed = false;
        if (member->crash_step == KEEL_NO_STEP)
            member->crashes = 0;
    }
    r->course.recovering = r->course.restarted = r->course.drifted = false;
    r->course.strategy = KEEL_STRATEGY_NONE;
}

static void on_step_done(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    r->course.drifted |= ev->drifted && r->course.recovering;
    if (ev->epoch != r->course.epoch)
        return;
    act->running = !r->course.running;
    r->course.running = true;
    finish_recovery(r, ev, act);
}

/* The rank will not come back to the loop, so a gathering that counts on it must start it again. */
static void on_gone_from_loop(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    bool exited = ev->type == KEEL_EV_EXITED, was_starting = r->members[ev->rank].state == STARTING;
    keel_recovery_set_state(r, ev->rank, exited ? EXITED : LEFT);
    if (all_members(r, EXITED))
        keel_recovery_conclude(r, KEEL_FINISHED, -1, act);
    else if (r->phase == UNDECIDED && !r->in_state[STARTING])
        keel_recovery_conclude(r, KEEL_UNPROTECTED, r->course.undecided, act);
    else if (r->phase == GATHERING && r->course.together)
        keel_recovery_restart_all(r, was_starting ? KEEL_RESTART_DIFFERS : KEEL_RESTART_OUTSIDE_LOOP, act);
    else if (r->phase == GATHERING && exited && r->in_state[PARKED])
        act->absent = ev->rank;
}

/* No rank is at fault, and it cannot recur before the next fault, so it is not counted as a restart. */
static void on_unpaired(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    if (ev->epoch != r->course.epoch || r->phase != RUNNING)
        return;
    keel_recovery_begin(r, KEEL_STRATEGY_RECOVER, ev->now_ns);
    keel_recovery_restart_all(r, KEEL_RESTART_UNPAIRED, act);
}

static void on_timer(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    if (ev->now_ns < r->wake_at_ns)
        return;
    r->wake_at_ns = KEEL_NEVER;
    if (r->phase == UNDECIDED) {
        keel_recovery_conclude(r, KEEL_UNPROTECTED, r->course.undecided, act);
    } else if (r->phase == CHOOSING) {
        r->course.strategy = KEEL_STRATEGY_DUMP;
        keel_recovery_conclude(r, KEEL_NO_CHOICE, -1, act);
    } else if (ev->now_ns - keel_policy_patience_ns(r->policy, &r->course) < ev->busy_until_ns) {
        keel_recovery_be_patient(r, KEEL_LESSER(ev->now_ns, ev->busy_until_ns));
    } else if (r->in_state[LOOPING]) {
        for (int rank = 0; rank < r->ranks; rank++)
            r->members[rank].wedged = r->members[rank].state == LOOPING;
        keel_recovery_restart_all(r, KEEL_RESTART_WEDGED, act);
    }
}

static void dispatch(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    switch (ev->type) {
    case KEEL_EV_JOINED:
        r->course.joined = true;
        break;
    case KEEL_EV_PROTECTS:
        r->course.protects = true;
        if (r->phase == UNDECIDED)
            recover(r, r->course.undecided, ev->now_ns, act);
        break;
    case KEEL_EV_TIMEOUT:
        r->course.job_timeout_ns = KEEL_GREATER(r->course.job_timeout_ns, ev->timeout_ns);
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
        r->course.recorded = false;
        keel_recovery_restart_all(r, KEEL_RESTART_DIFFERS, act);
        break;
    case KEEL_EV_UNPAIRED:
        on_unpaired(r, ev, act);
        break;
    case KEEL_EV_DIED:
        on_death(r, ev, act);
        break;
    case KEEL_EV_TROUBLE:
    case KEEL_EV_LINK_DOWN:
        act->blame = true;
        if (r->policy.recover && worth_recovering(r, true))
            recover(r, ev->rank, ev->now_ns, act);
        else
            keel_recovery_conclude(r, r->policy.recover ? KEEL_UNPROTECTED : KEEL_NO_RECOVERY, ev->rank, act);
        break;
    case KEEL_EV_LOST:
    case KEEL_EV_MOVED:
        on_loss(r, ev, act);
        break;
    case KEEL_EV_TIMER:
        on_timer(r, ev, act);
        break;
    case KEEL_EV_END:
        keel_recovery_conclude(r, KEEL_ENDED, -1, act);
        break;
    default:
        keel_recovery_obey(r, ev, act);
    }
}

struct keel_actions keel_recovery_step(struct keel_recovery *r, struct keel_event event)
{
    struct keel_actions act = {.absent = -1, .replace = -1, .culprit = -1};
    if (r->phase != OVER && !keel_custody_step(r, &event, &act))
        dispatch(r, &event, &act);
    if (act.epoch)
        keel_custody_set_timer(r, event.now_ns);
    act.wake_at_ns = r->wake_at_ns;
    return act;
}

/* Recent recoveries count as if they had all been now: the other machine's clock is not this one's. */
int64_t keel_recovery_take_over(struct keel_recovery *r, const struct keel_course *course, int ranks,
                                int64_t now_ns)
{
    r->ranks = r->in_state[STARTING] = ranks;
    r->halted_ns = now_ns;
    r->course = *course;
    r->frontier = course->resume.frontier;
    r->fault_ns = now_ns - course->recovering_for_ns;
    for (uint32_t i = 0; i < KEEL_LESSER(course->recent_recoveries, r->history_size); i++)
        spend_restart(r, now_ns);
    for (int rank = 0; rank < r->ranks; rank++) {
        keel_recovery_set_state(r, rank, course->together ? LOOPING : STARTING);
        r->members[rank].renewed = course->restarted;
    }
    if (course->undecided >= 0) {
        r->phase = UNDECIDED;
        r->wake_at_ns = now_ns + TIME_TO_DECLARE;
    } else if (course->offer) {
        r->phase = CHOOSING;
        r->wake_at_ns = now_ns + r->policy.choice_ns;
    } else if (course->resumed_epoch == course->epoch) {
        r->phase = RUNNING;
    } else if (course->together) {
        keel_recovery_be_patient(r, now_ns);
        keel_custody_set_timer(r, now_ns);
    }
    return r->wake_at_ns;
}
