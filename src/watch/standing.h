/* How a rank stands, as its agent sees it from outside. Plain bytes: agents send these to each other.
 * Times are durations, in which the agent's own pauses do not count. */
#pragma once

#include "board/board.h"
#include "board/ledger.h"

enum keel_presence {
    KEEL_UNHEARD,    /* its node has not answered, or its place is vacant: nothing else is known */
    KEEL_NO_PROCESS, /* it is about to be started or replaced */
    KEEL_ALIVE,
    KEEL_STOPPED,
    KEEL_EXITED, /* with status 0 */
};

enum keel_reach {
    KEEL_REACHED, /* or on the same node */
    KEEL_PINGED,
    KEEL_UNREACHED,
    KEEL_BROKEN, /* a transfer has failed */
};

/* Of a process that has ended, but whose end has yet to be told. */
enum keel_fate {
    KEEL_FATE_NONE,
    KEEL_FATE_BYSTANDER, /* it has lost a peer, whose own end may be on its way */
    KEEL_FATE_DONE,      /* these two wait for the controller */
    KEEL_FATE_FAILED,
};

struct keel_standing {
    uint8_t presence;
    uint8_t phase;     /* enum keel_phase */
    uint8_t wait;      /* enum keel_wait */
    uint8_t for_world; /* it waits in a collective of all ranks */
    uint8_t reach;     /* of the awaited rank, on the data path */
    uint8_t in_call;   /* `call` is in progress; else it is the last one, if `calls` is not 0 */
    uint8_t unmet;     /* it has yet to give its address in this epoch */
    uint8_t overdue;   /* its section has outlasted its timeout */
    uint32_t epoch;
    int32_t node, pid; /* the node is a --node-rank */
    int32_t awaited;   /* a world rank, in KEEL_WAIT_PEER */
    uint64_t step, calls;
    struct keel_call call;
    uint64_t changes; /* how often it has been seen to get somewhere, to stop or to begin a wait */
    int64_t still_ns; /* since the last of those */
    int64_t step_ns;  /* what a step usually takes, or 0 */
    /* For its pace. The two instants are on its own node's clock, and the totals are of its process. */
    int64_t seen_ns, busy_until_ns;
    int64_t waited_ns, queued_ns; /* for other ranks, and for a processor */
    uint8_t suspected;            /* the enum keel_fault_kind of a suspicion that still holds, or 0 */
    uint8_t slow_percent;         /* of the job's time that it costs, while it is a named straggler */
    uint8_t refilling;            /* it cannot start until its snapshot has come from the next node */
    char section[64];             /* the long work that it has declared, or "" */
    /* From its ledger. */
    uint8_t has_ledger;
    uint8_t blocked;         /* a thread sleeps for `call` */
    uint8_t fate;            /* enum keel_fate */
    int64_t ended_ns;        /* since its process has */
    int64_t behind_ns;       /* for how long members that are ahead of it in a group have waited */
    int64_t failed_after_ns; /* how long a wait had lasted that has failed, or 0 */
    struct keel_block failed_block;
};

void keel_standing_set_block(struct keel_standing *standing, struct keel_block block);

/* Append where the rank is, as in "in step 17, outside any collective". */
void keel_standing_describe(const struct keel_standing *standing, char *text, size_t size);
