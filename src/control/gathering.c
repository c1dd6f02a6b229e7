/* The recovery's moves, whatever leads to them: a new epoch, a start of all ranks, a dump, the end. */
#include "control/recovering.h"

#include "base/clock.h"
#include "base/settings.h"

#define DEFAULT_PATIENCE (1800 * KEEL_SECOND)

int64_t keel_policy_patience_ns(struct keel_policy policy, const struct keel_course *course)
{
    if (policy.stuck_after_ns != KEEL_AUTO)
        return policy.stuck_after_ns;
    return course->job_timeout_ns > 0 ? course->job_timeout_ns : DEFAULT_PATIENCE;
}

void keel_recovery_set_state(struct keel_recovery *r, int rank, enum member_state state)
{
    r->in_state[r->members[rank].state]--;
    r->in_state[r->members[rank].state = state]++;
}

void keel_recovery_raise_epoch(struct keel_recovery *r, struct keel_actions *act)
{
    r->phase = GATHERING;
    r->course.offer = 0;
    r->course.halted = false;
    act->epoch = ++r->course.epoch;
}

void keel_custody_end(struct keel_recovery *r, enum keel_verdict verdict, struct keel_actions *act)
{
    r->course.strategy = KEEL_STRATEGY_EXIT;
    keel_recovery_conclude(r, verdict, -1, act);
}

void keel_custody_dump(struct keel_recovery *r, struct keel_actions *act)
{
    if (!keel_custody_can(&r->course, KEEL_STRATEGY_DUMP) ||
        (!r->in_state[LOOPING] && r->course.custody.lacking)) {
        keel_custody_end(r, KEEL_NO_CUSTODIAN, act);
        return;
    }
    r->course.strategy = KEEL_STRATEGY_DUMP;
    keel_recovery_raise_epoch(r, act);
}

static bool dumps_for(const struct keel_recovery *r, enum keel_verdict verdict)
{
    return keel_custody_can(&r->course, KEEL_STRATEGY_DUMP) && verdict != KEEL_FINISHED &&
           verdict != KEEL_ENDED && r->course.strategy != KEEL_STRATEGY_EXIT;
}

void keel_recovery_conclude(struct keel_recovery *r, enum keel_verdict verdict, int culprit,
                            struct keel_actions *act)
{
    act->verdict = verdict;
    act->culprit = culprit;
    if (dumps_for(r, verdict)) {
        keel_custody_dump(r, act);
        return;
    }
    r->phase = OVER;
    r->wake_at_ns = KEEL_NEVER;
    r->course.offer = 0;
}

void keel_recovery_restart_all(struct keel_recovery *r, enum keel_restart why, struct keel_actions *act)
{
    if (r->course.custody.kept) {
        keel_custody_dump(r, act);
        return;
    }
    for (int rank = 0; rank < r->ranks; rank++) {
        keel_recovery_set_state(r, rank, STARTING);
        r->members[rank].renewed = true;
    }
    r->course.starts++;
    r->course.restarted = r->course.recovering;
    r->course.together = false;
    r->course.replaceable = true;
    r->wake_at_ns = KEEL_NEVER;
    act->restart = why;
    if (r->course.strategy == KEEL_STRATEGY_RETRY)
        r->course.strategy = KEEL_STRATEGY_RECOVER;
    keel_recovery_raise_epoch(r, act);
}

void keel_recovery_be_patient(struct keel_recovery *r, int64_t from_ns)
{
    r->wake_at_ns =
        from_ns + KEEL_LESSER(keel_policy_patience_ns(r->policy, &r->course), KEEL_NEVER - from_ns);
}

static void replace_dead(struct keel_recovery *r, int dead, int64_t now_ns, struct keel_actions *act)
{
    for (int rank = 0; rank < r->ranks; rank++) {
        if (r->members[rank].state == PARKED)
            keel_recovery_set_state(r, rank, LOOPING);
        if (r->members[rank].state == DEAD) {
            keel_recovery_set_state(r, rank, STARTING);
            r->members[rank].renewed = true;
        }
    }
    keel_recovery_be_patient(r, now_ns);
    act->replace = dead;
    keel_recovery_raise_epoch(r, act);
}

/* A recovery keeps the name of its first strategy, unless that is a retry and proves too little. */
void keel_recovery_begin(struct keel_recovery *r, enum keel_strategy strategy, int64_t now_ns)
{
    if (!r->course.recovering)
        r->fault_ns = now_ns;
    if (!r->course.recovering || r->course.strategy <= KEEL_STRATEGY_RETRY ||
        strategy > KEEL_STRATEGY_RECOVER)
        r->course.strategy = strategy;
    r->course.recovering = true;
}

void keel_recovery_gather(struct keel_recovery *r, int dead, int64_t now_ns, struct keel_actions *act)
{
    if (!r->course.together || r->in_state[LEFT] || r->in_state[EXITED])
        keel_recovery_restart_all(r, KEEL_RESTART_OUTSIDE_LOOP, act);
    else if (!r->course.replaceable)
        keel_recovery_restart_all(r, KEEL_RESTART_IRREPLACEABLE, act);
    else
        replace_dead(r, dead, now_ns, act);
}
