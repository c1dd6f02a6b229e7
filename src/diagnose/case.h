/* The state of one diagnosis. These steps fill it, in this order:
 *   places    which host, rank and attempt each file belongs to
 *   attempts  leave out all but the last attempt, of the last of Keel's jobs (jobs.c)
 *   identity  which process wrote each clue
 *   clocks    put all times on one clock
 *   standing  which clues are consequences, were survived, or are from another time
 *   verdict   the root cause and the culprits, through causes.c, waits.c and slow.c */
#pragma once

#include "diagnose/logs.h"
#include "watch/blame.h"

#define KEEL_MOST_RANKS (1 << 18)
#define KEEL_MINUTE INT64_C(60000) /* clues count milliseconds */

enum keel_standing {
    STANDING_LIVE,
    STANDING_SECONDARY, /* follows from trouble that came before it */
    STANDING_OUTLIVED,  /* the job went on after it */
    STANDING_STALE,     /* a system's report from well before or after the failure */
    STANDING_DROPPED,   /* of an earlier attempt, or taken back */
};

/* What a source's path tells. */
struct keel_place {
    int32_t stream;   /* shared by a log and its rotations */
    int32_t rotation; /* larger is older */
    int32_t folder;   /* a number for the folder of one host's logs, or KEEL_NONE */
    int32_t host;     /* a name, or 0 */
    bool host_from_folder;
    int32_t rank, local, pid, device;
    int32_t worker; /* as in "worker_3.log": a node's number or a rank */
    bool master;
    bool before_job, after_job; /* npu_info_before.txt, npu_info_after.txt */
    uint64_t series;            /* sources of one series replace each other; 0 for none */
    int32_t attempt;
    bool superseded;
};

struct keel_process {
    int32_t rank, local, pid, device, host;
    bool seen, cann;
    /* Its first clue of each kind, or NULL. */
    const struct keel_clue *gave_up, *stop, *exit;
    const struct keel_clue *named_by; /* the line that tied it to its rank */
    const struct keel_clue *last;
};

struct keel_case {
    struct keel_logs *logs;
    const struct keel_rules *rules;
    struct keel_place *places;           /* one for each source */
    KEEL_LIST(struct keel_clue *) clues; /* stream by stream, in the order written */
    KEEL_LIST(struct keel_process) processes;
    struct keel_map who; /* from every kind of identity to a process */
    int32_t world;       /* at least so many ranks ran */
    bool sized;          /* a line states the size, so there is no rank beyond it */
    bool finished;       /* something says that the job ended well */
    KEEL_LIST(char *) notes;
};

#define KEEL_EACH_CLUE(clue, c)                                                                              \
    for (struct keel_clue **at_##clue = (c)->clues.at, *(clue);                                              \
         at_##clue && at_##clue < (c)->clues.at + (c)->clues.count && ((clue) = *at_##clue, true);           \
         at_##clue++)

static inline int32_t keel_stream_of(const struct keel_case *c, const struct keel_clue *clue)
{
    return c->places[clue->source].stream;
}

static inline bool keel_is_system(const struct keel_clue *clue)
{
    return clue->rule->system || (clue->flags & LINE_SYSTEM);
}

static inline int32_t keel_rank_of(const struct keel_case *c, const struct keel_clue *clue)
{
    return clue->process < 0 ? KEEL_NONE : c->processes.at[clue->process].rank;
}

static inline int32_t keel_host_of(const struct keel_case *c, const struct keel_clue *clue)
{
    return clue->word[W_HOST] || clue->process < 0 ? clue->word[W_HOST] : c->processes.at[clue->process].host;
}

/* The rule's role, as this line changes it: a warning is no failure, and an exit depends on its signal. */
enum keel_role keel_role_of(const struct keel_clue *clue);

/* The clue's rule or, for a death by signal, that signal's. */
const struct keel_rule *keel_meaning_of(const struct keel_case *c, const struct keel_clue *clue);

/* Whether a is known to have come before b: by their order in one log, else by their times. */
bool keel_precedes(const struct keel_case *c, const struct keel_clue *a, const struct keel_clue *b);

/* Whether a stands above b in one log. */
bool keel_stands_above(const struct keel_case *c, const struct keel_clue *a, const struct keel_clue *b);

/* Whether a log shows the job advancing above this clue. */
bool keel_had_advanced(const struct keel_case *c, const struct keel_clue *later);

/* PyTorch puts "[rank3]: " only before an exception that nothing caught. */
bool keel_is_uncaught(const struct keel_clue *clue);

/* The index after the last clue of the stream that starts at `start`. */
size_t keel_stream_end(const struct keel_case *c, size_t start);

/* Take the dropped clues off the list; returns how many of them told of a failure. */
size_t keel_case_sweep(struct keel_case *c);

bool keel_tells_of_failure(const struct keel_clue *clue);

void keel_case_free(struct keel_case *c);

void keel_read_paths(struct keel_case *c);
void keel_settle_places(struct keel_case *c);
void keel_complete_times(struct keel_case *c);
void keel_keep_last_job(struct keel_case *c);
void keel_keep_last_attempt(struct keel_case *c);
void keel_compare_npu_info(struct keel_case *c);
void keel_identify(struct keel_case *c);
void keel_align_clocks(struct keel_case *c);
void keel_settle_standing(struct keel_case *c);

/* The process with this rank, added if it is new. Pointers to processes go stale. */
int32_t keel_process_of_rank(struct keel_case *c, int32_t rank);

/* The process that a clue's host would give this local rank, or KEEL_NONE. May add one. */
int32_t keel_process_of_local(struct keel_case *c, const struct keel_clue *clue, int32_t local);

/* The process that a clue waits for or accuses, or KEEL_NONE. `group` stands in if the clue names none. */
int32_t keel_peer_of(struct keel_case *c, const struct keel_clue *clue, int32_t group);

/* The host that owns an address, or 0. */
int32_t keel_host_of_address(const struct keel_case *c, int32_t address);
