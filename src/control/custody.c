/* The recovery of a job whose state is in the application's custody, as with keel.tft.
 *
 * There is no snapshot, so the survivors must live: wherever another job would start all ranks again or
 * end, this one raises the epoch with the strategy "dump". Its ranks gather among themselves, and say when
 * they are through. A downgrade leaves the dead ranks' places empty until the upgrade. */
#include "base/clock.h"
#include "control/recovering.h"

bool keel_course_is_dumping(const struct keel_course *course)
{
    return course->custody.kept && course->strategy == KEEL_STRATEGY_DUMP;
}

bool keel_course_wants_ranks(const struct keel_course *course)
{
    return !course->offer && !keel_course_is_dumping(course) &&
           (!course->custody.shrunk || course->strategy == KEEL_STRATEGY_UPGRADE);
}

uint32_t keel_custody_offer(const struct keel_course *course)
{
    const struct keel_custody *custody = &course->custody;
    uint32_t offer = keel_strategy_bit(KEEL_STRATEGY_DUMP) | keel_strategy_bit(KEEL_STRATEGY_EXIT);
    offer |= keel_strategy_bit(custody->shrunk ? KEEL_STRATEGY_UPGRADE : KEEL_STRATEGY_RECOVER);
    if (custody->lacking || custody->shrunk)
        offer |= keel_strategy_bit(KEEL_STRATEGY_DOWNGRADE);
    else
        offer |= keel_strategy_bit(KEEL_STRATEGY_RETRY);
    return offer & custody->abilities;
}

/* With the first finished step. What some rank cannot do, the job cannot. */
static void take_custody(struct keel_recovery *r, const struct keel_event *ev)
{
    struct keel_course *course = &r->course;
    if (course->custody.kept) {
        course->custody.abilities &= ev->abilities;
    } else if (ev->epoch == course->epoch && r->phase == GATHERING) {
        course->custody = (struct keel_custody){
            .patience_ns = ev->timeout_ns, .since = ev->epoch, .abilities = ev->abilities, .kept = true};
        course->looped = course->together = true;
        course->resumed_epoch = course->epoch;
        r->phase = RUNNING;
        for (int rank = 0; rank < r->ranks; rank++)
            if (r->members[rank].state == STARTING)
                keel_recovery_set_state(r, rank, LOOPING);
    }
}

static void on_restored(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct keel_course *course = &r->course;
    if (ev->epoch != course->epoch || r->phase != GATHERING || keel_course_is_dumping(course))
        return;
    course->custody.lacking = course->custody.shrunk = course->strategy == KEEL_STRATEGY_DOWNGRADE;
    for (int rank = 0; rank < r->ranks && !course->custody.shrunk; rank++)
        if (r->members[rank].state == STARTING)
            keel_recovery_set_state(r, rank, LOOPING);
    course->custody.left_out = ev->count;
    r->phase = RUNNING;
    r->wake_at_ns = KEEL_NEVER;
    course->resumed_epoch = course->epoch;
    course->drifted = ev->drifted;
    act->resume = true;
    act->from = course->resume = (struct keel_resume){.generation = ev->step, .frontier = ev->ready.frontier};
}

static enum keel_answer resize(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct keel_course *course = &r->course;
    bool grows = ev->strategy == KEEL_STRATEGY_UPGRADE;
    if (grows && !course->custody.shrunk)
        return KEEL_SO_ALREADY;
    if (!(keel_custody_offer(course) & keel_strategy_bit(ev->strategy)))
        return KEEL_REFUSED_NOT_ON_OFFER;
    if (grows ? course->strategy == ev->strategy : r->phase == RUNNING || course->strategy == ev->strategy)
        return KEEL_SO_ALREADY;
    keel_recovery_begin(r, ev->strategy, ev->now_ns);
    course->custody.shrunk = true;
    if (grows)
        keel_recovery_gather(r, -1, ev->now_ns, act);
    else
        keel_recovery_raise_epoch(r, act);
    return KEEL_OBEYED;
}

/* Returns false for the orders that mean the same as in any job. */
static bool on_order(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct keel_course *course = &r->course;
    if (ev->epoch && ev->epoch != course->epoch)
        return false;
    if (ev->strategy == KEEL_STRATEGY_EXIT) {
        keel_custody_end(r, KEEL_CHOSEN_END, act);
    } else if (keel_course_is_dumping(course)) {
        act->answer = ev->strategy == KEEL_STRATEGY_DUMP ? KEEL_SO_ALREADY : KEEL_REFUSED_ENDING;
    } else if (ev->strategy == KEEL_STRATEGY_DUMP) {
        course->custody.abilities |= keel_strategy_bit(KEEL_STRATEGY_DUMP); /* whatever --on-fault is */
        keel_custody_dump(r, act);
    } else if (ev->strategy == KEEL_STRATEGY_DOWNGRADE || ev->strategy == KEEL_STRATEGY_UPGRADE) {
        act->answer = resize(r, ev, act);
    } else if (ev->strategy == KEEL_STRATEGY_MIGRATE &&
               (!keel_custody_can(course, KEEL_STRATEGY_RECOVER) || course->custody.shrunk)) {
        act->answer = KEEL_REFUSED_NOT_ON_OFFER;
    } else {
        return false;
    }
    return true;
}

/* Another fault only changes who saves. */
static void during_dump(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    bool exited = ev->type == KEEL_EV_EXITED, left = exited || ev->type == KEEL_EV_LEFT;
    bool fails = ev->type == KEEL_EV_DIED || ev->type == KEEL_EV_LOST;
    for (int i = 0; (left || fails) && i < (ev->type == KEEL_EV_LOST ? ev->count : 1); i++)
        keel_recovery_set_state(r, ev->rank + i, exited ? EXITED : left ? LEFT : DEAD);
    act->blame = fails || ev->type == KEEL_EV_TROUBLE;
    if (r->in_state[EXITED] == r->ranks)
        keel_custody_end(r, KEEL_FINISHED, act);
    else if (act->blame || (left && !r->in_state[LOOPING] && r->course.custody.lacking))
        keel_custody_dump(r, act);
}

/* The ranks keep their own time limits. This is for when none of them is able to. */
static void on_timer(struct keel_recovery *r, struct keel_actions *act)
{
    if (keel_course_is_dumping(&r->course))
        keel_custody_end(r, KEEL_NO_CUSTODIAN, act);
    else
        keel_custody_dump(r, act);
}

/* Those whom a downgrade has left out do not exit, whether they are dead or wait for the upgrade. */
static bool exits_shrunk(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    if (ev->type != KEEL_EV_EXITED || !r->course.custody.shrunk || r->phase != RUNNING)
        return false;
    keel_recovery_set_state(r, ev->rank, EXITED);
    if (r->ranks - r->in_state[EXITED] <= r->course.custody.left_out)
        keel_custody_end(r, KEEL_FINISHED, act);
    return true;
}

bool keel_custody_step(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act)
{
    struct keel_course *course = &r->course;
    if (ev->type == KEEL_EV_CUSTODY)
        take_custody(r, ev);
    if (!course->custody.kept)
        return false;
    course->custody.lacking |=
        ev->type == KEEL_EV_DIED || ev->type == KEEL_EV_LOST || ev->type == KEEL_EV_MOVED;
    if (ev->type == KEEL_EV_END)
        return false;
    if (ev->type == KEEL_EV_ORDER)
        return on_order(r, ev, act);
    if (ev->type == KEEL_EV_RESTORED) {
        on_restored(r, ev, act);
    } else if (ev->type == KEEL_EV_FAILED) {
        if ((act->blame = ev->epoch == course->epoch))
            keel_custody_dump(r, act);
    } else if (ev->type == KEEL_EV_TIMER && r->phase == GATHERING) {
        if (ev->now_ns >= r->wake_at_ns)
            on_timer(r, act);
    } else if (keel_course_is_dumping(course)) {
        during_dump(r, ev, act);
    } else {
        return exits_shrunk(r, ev, act);
    }
    return true;
}

void keel_custody_set_timer(struct keel_recovery *r, int64_t now_ns)
{
    if (r->course.custody.kept && r->phase == GATHERING)
        r->wake_at_ns = now_ns + KEEL_LESSER(r->course.custody.patience_ns, KEEL_NEVER - now_ns);
}
