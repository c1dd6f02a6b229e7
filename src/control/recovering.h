/* The recovery's state, shared by recovery.c (faults), orders.c (managers and operators) and custody.c. */
#pragma once

#include "control/recovery.h"

enum member_state { STARTING, PARKED, LOOPING, LEFT, EXITED, DEAD, MEMBER_STATES };

struct member {
    enum member_state state;
    bool renewed; /* its process was started by the recovery in progress */
    bool wedged;
    uint64_t held[2];
    uint32_t written_in[2];
    uint64_t crash_step;
    int crashes;
};

enum phase { GATHERING, RUNNING, UNDECIDED, CHOOSING, OVER };

struct keel_recovery {
    struct keel_policy policy;
    enum phase phase;
    struct keel_course course;
    int64_t wake_at_ns, fault_ns, halted_ns;
    int64_t survivor_ready_ns, ready_ns; /* when the last survivor parked, and the last rank */
    uint64_t frontier;

    int64_t *history; /* a ring: when the last recoveries began */
    size_t history_size, recoveries;

    int ranks, in_state[MEMBER_STATES];
    struct member members[];
};

static inline bool keel_custody_can(const struct keel_course *course, enum keel_strategy strategy)
{
    return course->custody.abilities & keel_strategy_bit(strategy);
}

/* gathering.c */
void keel_recovery_set_state(struct keel_recovery *r, int rank, enum member_state state);
void keel_recovery_raise_epoch(struct keel_recovery *r, struct keel_actions *act);
void keel_recovery_conclude(struct keel_recovery *r, enum keel_verdict verdict, int culprit,
                            struct keel_actions *act);
void keel_recovery_restart_all(struct keel_recovery *r, enum keel_restart why, struct keel_actions *act);
void keel_recovery_begin(struct keel_recovery *r, enum keel_strategy strategy, int64_t now_ns);
void keel_recovery_be_patient(struct keel_recovery *r, int64_t from_ns);
void keel_custody_dump(struct keel_recovery *r, struct keel_actions *act);
void keel_custody_end(struct keel_recovery *r, enum keel_verdict verdict, struct keel_actions *act);

/* Raise the epoch, and start the dead or, if that will not do, all ranks. */
void keel_recovery_gather(struct keel_recovery *r, int dead, int64_t now_ns, struct keel_actions *act);

/* orders.c */
void keel_recovery_offer(struct keel_recovery *r, int64_t now_ns, struct keel_actions *act);
void keel_recovery_end_errand(struct keel_recovery *r, int64_t now_ns);

/* For the events from KEEL_EV_ATTACH to KEEL_EV_CALLED_OFF, and KEEL_EV_HALTED. */
void keel_recovery_obey(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act);

/* custody.c. The first returns false for an event that is to be treated as in any job. */
bool keel_custody_step(struct keel_recovery *r, const struct keel_event *ev, struct keel_actions *act);
void keel_custody_set_timer(struct keel_recovery *r, int64_t now_ns);
uint32_t keel_custody_offer(const struct keel_course *course);
