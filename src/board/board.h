/* The board: memory that an agent shares with its ranks.
 *
 * Each rank tells what it is doing on its own page, so the agent can say so of a rank that is dead.
 * The agent ends every wait by raising the epoch and ringing the ranks' bells.
 *
 * An atomic field is sequentially consistent unless its access says otherwise, so it publishes what was
 * written before it. Fields that are read one by one from a running rank may be of different moments; the
 * agent acts only on what stays the same for long. */
#pragma once

#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>

#include <keel/keel.h>

#include "base/ticks.h"
#include "base/util.h"
#include "board/call.h"

/* Not in keel.h, where a count would keep the enum from growing. */
enum { KEEL_OCCASIONS = KEEL_ON_EXIT + 1 };

#define KEEL_RECENT_CALLS 32
#define KEEL_NO_STEP UINT64_MAX

enum keel_phase {
    KEEL_PHASE_STARTING, /* has not joined, and may know nothing of Keel */
    KEEL_PHASE_PROLOGUE,
    KEEL_PHASE_RECOVERY, /* waits for the loop to begin or go on, or loads a snapshot */
    KEEL_PHASE_STEP,
    KEEL_PHASE_SNAPSHOT,
    KEEL_PHASE_LEAVING, /* in the barrier that ends the loop */
    KEEL_PHASE_EPILOGUE,
};

/* What a rank sleeps for. */
enum keel_wait {
    KEEL_WAIT_NONE,
    KEEL_WAIT_PEER,
    KEEL_WAIT_ADDRESSES, /* of all ranks */
    KEEL_WAIT_LOOP,      /* for all ranks to come to it */
    KEEL_WAIT_STORE,
    KEEL_WAIT_COURIER,
    KEEL_WAIT_LIBRARY, /* inside another one, for no rank that is known */
};

struct keel_call_note {
    uint64_t group;
    struct keel_call call;
    uint64_t began, ended; /* in ticks */
    uint64_t step;
    uint32_t epoch;
    uint32_t number; /* of a collective among its group's in the epoch, from 1 */
    int32_t peer;    /* of a send or receive: a world rank */
    bool failed;
    _Atomic bool finished; /* publishes `ended` and `failed` */
};

struct keel_page {
    /* Peers read the bell after every message, so it has its lines to itself. */
    alignas(2 * KEEL_CACHE_LINE) _Atomic uint32_t bell;

    /* Held by the rank. The kernel releases it long before a large process can be reaped. */
    alignas(2 * KEEL_CACHE_LINE) pthread_mutex_t life;
    bool has_life;       /* not without robust futexes, as under qemu-user */
    _Atomic bool exited; /* by the agent: ended with status 0, so waiting for it is in vain */
    _Atomic bool missed; /* by a peer: it waits for this rank, which should not sit in the last barrier */
    _Atomic bool sample_wanted; /* by the agent, which then rings the next */
    _Atomic uint32_t witness_bell;
    _Atomic int summons; /* by the agent: one of the last callbacks to run, or KEEL_OCCASIONS after them */

    /* The epoch and the stamp under which it has last declared that it will start no more operations. */
    _Atomic uint64_t closed;

    _Atomic bool has_ledger; /* another library carries its calls; see ledger.h */
    _Atomic int phase;
    _Atomic uint64_t step;
    char section[64];              /* the long work that the rank has declared, or "" */
    _Atomic int64_t busy_until_ns; /* when declared work may end, or when the last did */
    /* These, down to `copied`, outlive the rank's process. A generation is named by the step that follows it.
     */
    _Atomic uint64_t frontier; /* one past the highest step ever begun */
    /* The whole generation in each snapshot slot, or KEEL_NO_STEP. Writer: clear it, release fence, fill, set
     * it. A reader that may be overtaken: read it, copy, acquire fence, read it again. */
    _Atomic uint64_t held[2];
    /* The epoch in which each was written. A step that runs again need not give the same bytes. */
    _Atomic uint32_t written_in[2];
    _Atomic uint32_t recorded_in;  /* the epoch of the prologue's record, or 0 unless that is whole */
    _Atomic int64_t code_dated_ns; /* see keel_binding_date_code */
    _Atomic int overwriting;       /* one more than the slot that the rank is writing, or 0 */
    /* The rank's last order to the courier, and the last one that the courier has carried out. */
    _Atomic uint64_t to_copy, copied;

    /* Written only by a wait that has gone on for a while, so a collective that flows pays nothing. */
    struct {
        _Atomic int kind, awaited; /* an enum keel_wait, and a world rank */
        _Atomic bool for_world;    /* it is in a collective of all ranks */
        _Atomic bool broken;       /* a transfer has failed in this epoch, perhaps the awaited one */
        _Atomic int64_t looked_ns; /* when it last found nothing */
        _Atomic int64_t pinged_ns; /* since when the awaited rank owes an answer on the data path, or 0 */
        _Atomic uint64_t ended;    /* how many such waits have got somewhere */
        /* All the time that it has spent in waits. While it sleeps, that less the clock: a negative number.
         */
        _Atomic int64_t tally_ns;
    } wait;

    _Atomic uint64_t calls;  /* started so far; the newest is in recent[(calls - 1) % KEEL_RECENT_CALLS] */
    _Atomic uint64_t noting; /* the same, but raised before a note takes the place of the oldest */
    struct keel_call_note recent[KEEL_RECENT_CALLS];
};

/* An order to copy a slot to the next node: the epoch, a count that tells it from the last, and the slot. */
static inline uint64_t keel_order_after(uint64_t last, uint32_t epoch, int slot)
{
    return (uint64_t)epoch << 32 | (uint32_t)((last | 1) + 1) | (uint64_t)slot;
}

static inline uint32_t keel_order_epoch(uint64_t order)
{
    return (uint32_t)(order >> 32);
}

static inline int keel_order_slot(uint64_t order)
{
    return (int)(order & 1);
}

/* What can be done about a fault, or be ordered. */
enum keel_strategy {
    KEEL_STRATEGY_NONE,
    KEEL_STRATEGY_RETRY, /* every process lives on, and goes back to the snapshot */
    KEEL_STRATEGY_RECOVER,
    KEEL_STRATEGY_MIGRATE,
    KEEL_STRATEGY_DOWNGRADE,
    KEEL_STRATEGY_UPGRADE,
    KEEL_STRATEGY_DUMP,
    KEEL_STRATEGY_EXIT,
    KEEL_STRATEGY_PAUSE,
    KEEL_STRATEGY_RESUME,
    KEEL_STRATEGIES,
};

const char *keel_strategy_name(enum keel_strategy strategy);

/* How the loop goes on in an epoch. */
struct keel_resume {
    uint64_t generation; /* to load, or KEEL_NO_STEP to begin from the state at hand */
    uint64_t frontier;   /* steps below this were begun before */
    uint32_t written_in; /* the generation's epoch */
    uint32_t halt;       /* to keep before the next step, or 0 */
};

/* Those who exchange their addresses in every epoch: all ranks, and the one courier of each node. */
enum keel_party { KEEL_PARTY_RANKS, KEEL_PARTY_COURIERS, KEEL_PARTIES };

/* Which ranks are where. A node here is a place in the job, whichever machine holds it now. */
struct keel_layout {
    int node, nodes;
    const int32_t *first_ranks; /* of each node, then the size of the world */
};

struct keel_board {
    int ranks; /* on this node: they have the pages */
    int first_rank, world;
    int node, nodes;
    pid_t agent;      /* the process that set the board up */
    char address[64]; /* the numeric IP address by which the other nodes' agents reach this one */
    bool crowded;     /* more ranks than processors: a spinning rank would hold up the one it waits for */
    struct keel_moment born;
    _Atomic uint32_t epoch;
    _Atomic bool ending;
    char last_words[512];           /* why, if the ranks are to say it; set before `ending` */
    _Atomic uint32_t resumed_epoch; /* `resume` is for this epoch */
    _Atomic uint64_t resume_generation, resume_frontier;
    _Atomic uint32_t resume_halt;
    /* The enum keel_strategy for the fault that raised the epoch, and set before it. While a manager chooses
     * it is KEEL_STRATEGY_NONE, and the choice raises the epoch again. */
    _Atomic int strategy;
    _Atomic uint32_t halts, released; /* ranks halt between steps while the first is the greater */
    /* No rank overwrites a snapshot from this step on, as it is to be saved. At 0, none is written. */
    _Atomic uint64_t keep_from;
    _Atomic uint64_t saved_step; /* for the last callbacks */
    _Atomic uint32_t store_changes;
    _Atomic uint32_t met_in[KEEL_PARTIES]; /* the epoch for which the agent has the party's addresses */
    _Atomic uint32_t courier_bell;         /* rings whenever all ranks' bells do */
    /* Odd while `root` holds the fault that the job has yet to get over. The text changes only after every
     * rank has parked or been told to end, so nobody reads it twice. */
    _Atomic uint32_t root_serial;
    char root[900];
    struct keel_page pages[]; /* by local rank; the layout's first ranks follow */
};

size_t keel_board_size(int ranks, int nodes);

/* Set up zeroed memory of keel_board_size bytes. The first epoch is 1. */
void keel_board_init(struct keel_board *board, struct keel_layout layout, bool crowded);

static inline const int32_t *keel_board_first_ranks(const struct keel_board *board)
{
    return (const int32_t *)(board->pages + board->ranks);
}

/* The node of a world rank. */
int keel_node_of(const int32_t *first_ranks, int nodes, int rank);

/* A world rank's page, or NULL if it is on another node. */
static inline struct keel_page *keel_board_page(struct keel_board *board, int rank)
{
    int local = rank - board->first_rank;
    return local >= 0 && local < board->ranks ? &board->pages[local] : NULL;
}

/* Fail every operation of the current epoch, on every rank. */
void keel_board_set_epoch(struct keel_board *board, uint32_t epoch);

/* End all waits for good. The epoch becomes 0, in which nothing runs. */
void keel_board_end(struct keel_board *board);

/* Keeps the first fault until the loop resumes or the root is cleared: later ones follow from it. */
void keel_board_set_root(struct keel_board *board, const char *message);
void keel_board_clear_root(struct keel_board *board);

/* The error of an operation whose epoch is over: KEEL_EENDED or KEEL_EPEER, with the root if it is known. */
int keel_board_fail(const struct keel_board *board, struct keel_error *err);

void keel_board_resume(struct keel_board *board, struct keel_resume resume);
void keel_board_ring_all(struct keel_board *board);

/* The latest busy_until_ns of any rank. */
int64_t keel_board_busy_until(const struct keel_board *board);

/* Clear what the last process left on a page, but for what outlives it. */
void keel_page_reset(struct keel_page *page);

/* Take the page's life mutex, whoever died with it. */
void keel_page_hold(struct keel_page *page);
void keel_page_release(struct keel_page *page);

/* Of a rank that may be running, stopped or dead. */
void keel_page_copy(struct keel_page *copy, const struct keel_page *page);

/* The number of the oldest call whose note is whole. */
uint64_t keel_page_oldest_call(const struct keel_page *page);

/* The call that it is in, or NULL. */
const struct keel_call *keel_page_open_call(const struct keel_page *page);

/* Where the rank is, as in "in step 17, inside all-reduce". Empty if it never joined. */
void keel_page_describe(const struct keel_page *page, char *text, size_t size);

static inline uint64_t keel_page_note_call(struct keel_page *page, struct keel_call_note note)
{
    note.began = keel_ticks();
    note.step = atomic_load_explicit(&page->step, memory_order_relaxed);
    uint64_t number = atomic_load_explicit(&page->calls, memory_order_relaxed);
    atomic_store_explicit(&page->noting, number + 1, memory_order_relaxed);
    atomic_thread_fence(memory_order_release);
    page->recent[number % KEEL_RECENT_CALLS] = note;
    atomic_store_explicit(&page->calls, number + 1, memory_order_release);
    return number;
}

/* Reading the counter is most of what a note costs, so a call that is known to have been `brief` is given no
 * duration. */
static inline void keel_page_note_finish(struct keel_page *page, uint64_t number, bool failed, bool brief)
{
    struct keel_call_note *note = &page->recent[number % KEEL_RECENT_CALLS];
    if (atomic_load_explicit(&page->calls, memory_order_relaxed) - number > KEEL_RECENT_CALLS)
        return;
    note->ended = brief ? note->began : keel_ticks();
    note->failed = failed;
    atomic_store_explicit(&note->finished, true, memory_order_release);
}
