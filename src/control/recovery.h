/* What to do about a fault: a function from (state, event) to actions, with no clock, socket or thread.
 *
 * A recovery raises the epoch, starts one rank or all, and gathers: once every rank is parked in the new
 * epoch, it picks the newest generation that all hold. Another fault begins the gathering again. The job's
 * first start is the same gathering, with nothing to load.
 *
 * Every strategy is a way into that gathering. A retry starts nobody. With a manager, the ranks first park
 * until it has chosen. What is planned (a pause, a migration, an upgrade) begins with a halt between steps.
 */
#pragma once

#include "board/board.h"
#include "wire/message.h"

#define KEEL_DEFAULT_RESTARTS 10
#define KEEL_CRASHES_AT_A_STEP 3

struct keel_policy {
    bool recover;
    int64_t max_restarts;   /* in any hour, or KEEL_AUTO */
    int64_t stuck_after_ns; /* or KEEL_AUTO */
    bool managed;           /* a manager chooses what is done about each fault */
    int64_t choice_ns;      /* how long it has for that */
    int fewest_places;      /* that a downgrade may leave, or 0 if the job cannot change its size */
    bool elastic;           /* it downgrades and upgrades unasked */
};

enum keel_event_type {
    KEEL_EV_JOINED,
    KEEL_EV_PROTECTS,
    KEEL_EV_TIMEOUT, /* the job has declared its own */
    KEEL_EV_READY,
    KEEL_EV_STEP_DONE,
    KEEL_EV_LEFT,
    KEEL_EV_DIFFERS,
    KEEL_EV_CUSTODY,   /* the rank keeps its own state, and has finished a step; see custody.c */
    KEEL_EV_RESTORED,  /* such ranks go on from `step`, all but `count` of them */
    KEEL_EV_FAILED,    /* they cannot finish what they were doing in `epoch` */
    KEEL_EV_HALTED,    /* all ranks wait between two steps, and every snapshot has its copy */
    KEEL_EV_TROUBLE,   /* the rank lives, but its memory or its link has failed */
    KEEL_EV_LINK_DOWN, /* no rank has failed, but the data path needs a new epoch */
    KEEL_EV_EXITED,    /* with status 0 */
    KEEL_EV_DIED,
    KEEL_EV_LOST,   /* `count` ranks from `rank` on, with their node */
    KEEL_EV_MOVED,  /* the same, as planned */
    KEEL_EV_ATTACH, /* a manager has come */
    KEEL_EV_ORDER,
    KEEL_EV_CLEAR,      /* end all ranks for the errand, and start none until the next event of these: */
    KEEL_EV_RESHAPED,   /* the world has `count` ranks now */
    KEEL_EV_CALLED_OFF, /* the errand cannot be done */
    KEEL_EV_UNPAIRED,   /* the ranks' groups may not match in `epoch` */
    KEEL_EV_TIMER,
    KEEL_EV_END, /* for a reason that the caller has found: a signal, or a fatal error */
};

/* Events come only from each rank's newest process. */
struct keel_event {
    enum keel_event_type type;
    int64_t now_ns;
    int rank, count;
    uint32_t epoch;              /* READY, STEP_DONE, HALTED; ORDER: of the offer that it answers, or 0 */
    uint32_t halt;               /* HALTED: which */
    enum keel_strategy strategy; /* ORDER; `rank` is the node to migrate */
    uint64_t step;               /* STEP_DONE, HALTED; DIED, where it may be KEEL_NO_STEP */
    bool from_outside;           /* DIED: by a signal that programs do not cause themselves */
    bool after_loop;             /* DIED */
    bool drifted;                /* READY, STEP_DONE, RESTORED: the run may differ from an unbroken one */
    uint32_t abilities;          /* CUSTODY: a bit for each strategy */
    int64_t timeout_ns;          /* TIMEOUT; CUSTODY: on one epoch of a recovery */
    int64_t stepping_ns;         /* STEP_DONE: how long the epoch's steps have taken */
    int64_t busy_until_ns;       /* TIMER: until when some rank has declared long work */
    struct {
        uint64_t held[2], frontier;
        bool replaceable;
        uint32_t written_in[2];
        uint64_t first; /* the loop's first step */
    } ready;
};

enum keel_verdict {
    KEEL_GOES_ON,
    KEEL_FINISHED,
    KEEL_ENDED,       /* by KEEL_EV_END */
    KEEL_NO_RECOVERY, /* the policy forbids it */
    KEEL_UNPROTECTED,
    KEEL_CRASH_LOOP,
    KEEL_OUT_OF_RESTARTS,
    KEEL_NO_REPLACEMENT, /* a lost node's place has stayed vacant: the controller's own verdict */
    KEEL_CHOSEN_END,     /* the manager's choice is the course's strategy: dump or exit */
    KEEL_NO_CHOICE,      /* the manager is late */
    KEEL_NO_CUSTODIAN,   /* the application keeps the state, and no rank is there to save it */
};

/* What became of an order. */
enum keel_answer {
    KEEL_OBEYED,
    KEEL_SO_ALREADY,
    KEEL_REFUSED_ENDING,
    KEEL_REFUSED_NO_LOOP,
    KEEL_REFUSED_NOT_ON_OFFER,
    KEEL_REFUSED_OUTDATED,
    KEEL_REFUSED_BUSY,  /* with another errand */
    KEEL_REFUSED_FIXED, /* another launcher places the ranks */
    KEEL_REFUSED_NO_RANKS,
    KEEL_REFUSED_NO_SPARE,
    KEEL_REFUSED_NO_VACANCY,
    KEEL_REFUSED_TOO_FEW,
};

/* Why all ranks start again. */
enum keel_restart {
    KEEL_RESTART_NONE,
    KEEL_RESTART_OUTSIDE_LOOP,
    KEEL_RESTART_IRREPLACEABLE,
    KEEL_RESTART_DIFFERS,
    KEEL_RESTART_WEDGED,
    KEEL_RESTART_NO_SNAPSHOT,
    KEEL_RESTART_ERRAND,
    KEEL_RESTART_UNPAIRED,
};

struct keel_recovered {
    enum keel_strategy strategy;
    bool restarted; /* no process survived */
    bool exact;
    uint64_t step, steps_repeated;
    int64_t took_ns;
    /* From the fault until the survivors had left their step, all ranks were at the loop, and they had their
     * state. */
    int64_t stopped_ns, started_ns, loaded_ns;
};

/* To be carried out in this order. */
struct keel_actions {
    bool blame; /* the rank that died is a culprit, not a bystander */
    int absent; /* this rank has exited but is needed: report that, and feed it back as DIED. Or -1. */
    enum keel_restart restart; /* kill all ranks, then start them again */
    uint32_t epoch;            /* the new epoch, or 0 */
    int replace;               /* start this rank, or -1 */
    bool offer;                /* the course has a new one for the manager */
    enum keel_answer answer;   /* to an order */
    bool paused;               /* the ranks have come to rest, at the event's step */
    bool resume;
    struct keel_resume from;
    bool running;   /* the first step of the job is done */
    bool recovered; /* see `recovery` */
    struct keel_recovered recovery;
    enum keel_verdict verdict;
    int culprit;        /* of the verdict, or -1 */
    int64_t wake_at_ns; /* when to send KEEL_EV_TIMER, or KEEL_NEVER; holds until the next call */
};

struct keel_custody {
    int64_t patience_ns;
    uint32_t since; /* an epoch. Ranks may still be on their way into that one. */
    uint32_t abilities;
    int32_t left_out; /* how many ranks, after a downgrade */
    bool kept;        /* the application has the state, and Keel has no snapshot */
    bool lacking;     /* some rank's process has been lost since the ranks last went on together */
    bool shrunk;      /* from the order to downgrade until the upgrade is through */
};

/* What of a recovery's state all agents hold, so that another controller can go on from it. */
struct keel_course {
    uint32_t epoch;
    uint32_t starts;        /* how often all ranks have been started */
    uint32_t resumed_epoch; /* `resume` is for this epoch */
    uint32_t recent_recoveries;
    struct keel_resume resume;
    int32_t undecided; /* the rank whose death waits for the job to show that it protects state, or -1 */
    uint64_t first_step;
    int64_t job_timeout_ns;
    int64_t recovering_for_ns;   /* when it was last summed up */
    enum keel_strategy strategy; /* of the recovery in progress, or of the end */
    uint32_t offer; /* a bit for each strategy, while the manager chooses; no rank is started meanwhile */
    uint32_t halts, released;  /* the ranks halt between steps while more have been ordered than released */
    enum keel_strategy errand; /* a migration, downgrade or upgrade that has yet to be done */
    int32_t mover;             /* the node to migrate */
    struct keel_custody custody;
    bool managed, paused;
    bool halted;  /* in this epoch */
    bool cleared; /* all ranks are ended for the errand */
    bool joined, protects;
    bool looped;       /* the ranks have all reached the loop once */
    bool together;     /* and have done so since they were last all started */
    bool recorded;     /* their prologues are on record */
    bool inherits;     /* or those of the job that wrote the checkpoint, which has just been loaded */
    bool checkpointed; /* there is one to fall back to */
    bool replaceable, drifted, running, recovering;
    bool restarted; /* the recovery in progress has started all ranks again */
};

struct keel_recovery;

/* The caller starts all ranks, in epoch 1. The world may shrink, but never grow past `ranks`. */
struct keel_recovery *keel_recovery_create(int ranks, struct keel_policy policy);
void keel_recovery_destroy(struct keel_recovery *recovery);

struct keel_actions keel_recovery_step(struct keel_recovery *recovery, struct keel_event event);

/* Go on from where another controller was, in a new machine. Ranks that are parked, have left the loop or
 * have exited must say so again. Returns when to send KEEL_EV_TIMER. */
int64_t keel_recovery_take_over(struct keel_recovery *recovery, const struct keel_course *course, int ranks,
                                int64_t now_ns);

/* The first changes only with an event. The second adds what depends on the time. */
const struct keel_course *keel_recovery_course(const struct keel_recovery *recovery);
struct keel_course keel_recovery_sum_up(const struct keel_recovery *recovery, int64_t now_ns);

static inline bool keel_course_has_snapshots(const struct keel_course *course)
{
    return (course->looped || course->checkpointed) && !course->custody.kept;
}

enum keel_checkpoint_news {
    KEEL_CHECKPOINT_NONE,
    KEEL_CHECKPOINT_SAVED,
    KEEL_CHECKPOINT_LOADED,
    KEEL_CHECKPOINT_LOADED_RESIZED
};
void keel_recovery_note_checkpoint(struct keel_recovery *recovery, enum keel_checkpoint_news news);

/* Whether the rank was one of those that caused the last KEEL_RESTART_WEDGED. */
bool keel_recovery_was_wedged(const struct keel_recovery *recovery, int rank);
bool keel_recovery_have_exited(const struct keel_recovery *recovery, int first, int count);

/* Whether the rank's death now would begin another recovery. Ranks that fail together are one. */
bool keel_recovery_is_news(const struct keel_recovery *recovery, int rank);

/* Whether a snapshot stays in its slot when the loop resumes. A newer one is of steps that need not repeat
 * alike. An older one stays: it may be the only one with a copy at every buddy. */
bool keel_resume_keeps(struct keel_resume from, uint64_t generation, uint32_t written_in);

static inline uint32_t keel_strategy_bit(enum keel_strategy strategy)
{
    return UINT32_C(1) << strategy;
}

/* Whether the application is saving the state that it keeps; and whether dead ranks are to be started now. */
bool keel_course_is_dumping(const struct keel_course *course);
bool keel_course_wants_ranks(const struct keel_course *course);

/* For a process that starts now. */
enum keel_prologue keel_course_prologue(const struct keel_course *course);

int64_t keel_policy_restart_limit(struct keel_policy policy);
int64_t keel_policy_patience_ns(struct keel_policy policy, const struct keel_course *course);
