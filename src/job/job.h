/* A process's place in its job. Shared by the files of job/. */
#pragma once

#include "base/settings.h"
#include "board/ledger.h"
#include "coll/engine.h"
#include "job/callbacks.h"
#include "job/record.h"
#include "job/witness.h"
#include "rma/rma.h"
#include "state/saved.h"
#include "state/snapshot.h"

enum keel_loop_state {
    KEEL_LOOP_BEFORE,
    KEEL_LOOP_SAVING,  /* the caller is bringing the regions up to date */
    KEEL_LOOP_LOADING, /* the caller is reading `saved` */
    KEEL_LOOP_IN_STEP,
    KEEL_LOOP_AFTER,
};

struct keel_loop {
    _Atomic enum keel_loop_state state;
    uint64_t first, end;
    uint64_t next;            /* the step to begin next */
    uint64_t generation;      /* the newest that is known to be whole on every rank */
    uint64_t verified;        /* the newest of which every replicated byte was compared */
    uint64_t frontier;        /* steps below this are repeats */
    int64_t stepping_from_ns; /* when the first step of the epoch began */
    bool stepped;             /* a step has been begun since the start or the last recovery */
    bool settled;             /* the agent knows that the interrupted step, or else the first, is finished */
    bool copying;             /* `generation` is not yet known to be at every buddy */
    bool drifted;             /* the run may differ from an unbroken one, and the agent has yet to hear */
    bool stop;
    _Atomic bool troubled; /* it has reported an error, and has yet to load a snapshot */
    uint32_t halt;         /* that all ranks keep before the next step, or 0 */
    struct keel_record_verdict record;
    struct keel_group *vote, *exit;
    struct keel_saved *saved;
};

/* The group of the ranks that hold a pool of regions. */
struct keel_pool_group {
    struct keel_pool_group *next;
    struct keel_group *group;
    int ranks[];
};

struct keel_job {
    pid_t pid;
    int rank;
    uint32_t epoch;
    bool replacement;
    bool foreign; /* it also communicates outside Keel, so no rank can be replaced alone */
    bool logging;
    bool unclaimed; /* only keel_binding_foreign_join has it */
    bool connected; /* to the network, if it needs one */
    enum keel_prologue prologue;
    struct keel_config config;
    struct keel_client *client; /* NULL in a job of one */
    struct keel_board *board;
    struct keel_page *page;
    struct keel_ledger *ledger;       /* or NULL; with one, the job lasts as long as the process */
    int64_t blocked_ns;               /* since when that shows a block */
    struct keel_witness *witness;     /* or NULL */
    struct keel_callbacks *callbacks; /* or NULL */
    struct keel_engine *engine;
    struct keel_rma *rma; /* NULL until the first one-sided call */
    struct keel_group *world;
    uint64_t *made_groups; /* a digest of the ranks of each group made before the loop */
    size_t made_count;
    struct keel_record *_Atomic record; /* until the loop */
    struct keel_regions regions;
    _Atomic bool regions_in_flux; /* a signal handler must not read them */
    struct keel_pool_group *holdings;
    struct keel_snapshots snapshots;
    struct keel_loop loop;
};

/* job.c */
/* The process's job, which it joins first if need be, with no network. */
int keel_job_join_quietly(int rank, int world, struct keel_job **job, struct keel_error *err);

/* standing.c */
void keel_job_tell(struct keel_job *job, enum keel_message_type type, const char *text);
void keel_job_enter(struct keel_job *job, uint32_t epoch);
int keel_job_await_next_epoch(struct keel_job *job, struct keel_error *err); /* always fails */

/* Wait for the agent, which has been told why, to kill this process. Returns only if the job is ending. */
int keel_job_await_end(struct keel_job *job, struct keel_error *err);

/* communicate.c */
/* Pass on an operation's result. Outside the loop there is no going back to a snapshot, so a fault
 * there waits for all ranks to be started again. A program may exit on KEEL_EENDED, so that waits for the
 * last callbacks. */
int keel_job_result(struct keel_job *job, int rc, struct keel_error *err);

/* regions.c */
/* Sets loop.saved. */
int keel_job_open_saved(struct keel_job *job, uint64_t generation, struct keel_error *err);

/* A broadcast among holders: see struct keel_sharing. */
int keel_job_share(void *job, const int *holders, int count, int place, void *data, size_t size,
                   struct keel_error *err);

/* Fill the regions from loop.saved. */
int keel_job_restore(struct keel_job *job, struct keel_error *err);
void keel_job_forget_regions(struct keel_job *job);

/* copies.c */
/* Have the courier copy loop.generation, and in a new epoch the record, unless the buddy has them. */
void keel_job_order_copy(struct keel_job *job);
int keel_job_await_copy(struct keel_job *job, struct keel_error *err);

/* All ranks call this together. */
int keel_job_await_all_copies(struct keel_job *job, struct keel_error *err);

/* trouble.c */
/* Report a KEEL_FAULT_MEMORY or KEEL_FAULT_LINK, and wait for the epoch to end. */
void keel_job_trouble(struct keel_job *job, enum keel_fault_kind kind, const char *text);

/* Begin and end handling SIGBUS. */
void keel_job_guard(struct keel_job *job);
void keel_job_unguard(struct keel_job *job);
void keel_job_find_bad_pages(struct keel_job *job);

/* keeping.c */
/* Wait until the older slot may be overwritten. Clear page->overwriting when it has been. */
int keel_job_claim_slot(struct keel_job *job, struct keel_error *err);

/* Tell the agent of loop.generation, if it waits for that. */
void keel_job_offer_snapshot(struct keel_job *job);

/* agree.c */
#define KEEL_WISH_TO_STOP UINT64_MAX
#define KEEL_REPLICAS_DIFFER 1

struct keel_ballot {
    uint64_t wish;            /* 0 to go on, a halt's number, or KEEL_WISH_TO_STOP */
    uint64_t plan;            /* a digest of the loop's bounds and position */
    struct keel_digest state; /* of what all ranks hold */
    uint64_t listed;          /* of what some hold: summed over all ranks, it is 0 if the holders agree */
};

/* Put digests of the regions on the ballot: of all their bytes if `whole`, else of a sample. */
void keel_job_digest(const struct keel_job *job, bool whole, struct keel_ballot *ballot);

/* The vote that ends a step. Sets *wish to the greatest of all ranks'. A difference in replicated bytes gives
 * KEEL_REPLICAS_DIFFER, and any other ends the job. */
int keel_job_agree(struct keel_job *job, struct keel_ballot ballot, uint64_t *wish, struct keel_error *err);

/* corruption.c. After KEEL_REPLICAS_DIFFER, on all ranks: KEEL_EPEER leads to a snapshot in which they do
 * not. */
int keel_job_mend(struct keel_job *job, struct keel_error *err);
