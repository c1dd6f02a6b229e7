/* The saver's state, shared by the files agent/sav*.c. */
#pragma once

#include "agent/internal.h"
#include "agent/saving.h"

/* The two places of which a node has snapshots. */
enum keel_side { KEEL_OWN_SIDE, KEEL_WARD_SIDE, KEEL_SIDES };

/* A checkpoint in the making, as far as this node knows it. */
struct keel_making {
    char dir[PATH_MAX], job[48];
    struct keel_save save;
    struct keel_generation generation;
    uint32_t number;       /* of saves before it */
    int keep;              /* checkpoints, after the pruning */
    uint64_t older_serial; /* checkpoints up to this one are of earlier jobs */
    int places;
    int32_t *first_ranks;
    struct keel_shard *shards; /* by world rank; of size 0 unless written here */
};

struct keel_saver {
    char dir[PATH_MAX];     /* absolute */
    char log_dir[PATH_MAX]; /* the job's own for checkpoints, which is `dir` without --checkpoint-dir */
    char dir_job[48];       /* for which job */
    int lock;
    bool lock_tried;
    uint64_t older_serial;

    int bell;
    struct event *ringing, *timer;
    struct keel_chore *chore;
    uint32_t chore_round;
    bool disk_hangs; /* the last chore has stalled */

    struct keel_saving seen; /* the round that it is working on */
    int64_t seen_ns;         /* since when */
    bool answered;
    struct keel_saving_answer surveyed;
    uint32_t checked_in, missed_in; /* the last rounds in which `path` was looked for, and not found */
    uint32_t stood_in[KEEL_SIDES];  /* the last round in which each place was to be written from its copies */
    struct keel_making making;

    struct {
        enum keel_save_reason why;
        uint64_t step;
        uint32_t round; /* one more than the last for which it was reported */
    } wish;
    uint64_t due_step; /* or KEEL_NO_STEP */
    uint32_t due_epoch;
    int64_t due_ns;

    struct {
        uint64_t below;  /* serials that have not been found damaged here */
        uint64_t serial; /* that is in the slots, or 0 */
        uint64_t step;
        int world;
        const struct keel_board *board;
        char path[PATH_MAX];
    } loaded;

    enum keel_save_reason owed;
    bool concluded, alone;      /* the job's last save is over; it is this agent's own */
    enum keel_save_retry retry; /* once it has failed */
    uint64_t final_step;
    struct keel_generation told;
    char path[PATH_MAX]; /* of the last checkpoint that was published or loaded */
    struct keel_caller *callers[8];
};

/* saver.c */
void keel_saver_make_absolute(char path[PATH_MAX], const char *given);
const char *keel_saver_destination(const struct keel_saver *saver);
/* What is worth trying if the job's last save has just failed with `rc`. */
enum keel_save_retry keel_saver_retry(const struct keel_agent *agent, int rc);
bool keel_saver_is_forsaken(const struct keel_agent *agent);
void keel_saver_start(struct keel_agent *agent, struct keel_chore *chore, const struct keel_chore_kind *kind);
void keel_saver_answer(struct keel_agent *agent, struct keel_saving_answer answer, const char *text);

/* saving_shelves.c */

/* A rank's snapshot and record, with descriptors of their own. */
struct keel_piece {
    int rank;
    int slot_fd, record_fd;
    const struct keel_page *page; /* NULL for a ward's */
    int slot;
    struct keel_generation generation;
};

int keel_side_place(const struct keel_agent *agent, enum keel_side side);
struct keel_holding keel_side_holding(struct keel_agent *agent, enum keel_side side);
bool keel_ranks_are_writing(const struct keel_agent *agent);

/* Adds the side's ranks to `pieces`, which has room. Drop each also after a failure. */
int keel_side_pieces(struct keel_agent *agent, enum keel_side side, struct keel_generation generation,
                     struct keel_piece *pieces, int *count, struct keel_error *err);
void keel_piece_drop(struct keel_piece *piece);

/* These are for any thread. The first fails if the snapshot is no longer in its slot. */
int keel_piece_check(const struct keel_piece *piece, struct keel_error *err);
uint32_t keel_piece_recorded_in(const struct keel_piece *piece);

/* saving_record.c, for any thread. */
int keel_record_save(const struct keel_save *save, const struct keel_piece *piece, struct keel_error *err);

/* Free *record_out, which is NULL if the checkpoint has none. */
int keel_record_load(const char *checkpoint, int rank, void **record_out, size_t *size_out,
                     struct keel_error *err);

/* saving_making.c */
void keel_making_begin(struct keel_agent *agent, struct keel_making *making,
                       struct keel_generation generation);
void keel_making_clear(struct keel_making *making);

/* saving_alone.c */
void keel_saver_save_alone(struct keel_agent *agent);

/* saving_check.c */

/* What a checkpoint must be seen to be before the job lets go of its snapshots. */
enum keel_proof { KEEL_IS_THERE, KEEL_READS_BACK, KEEL_LOADS_RESIZED };

enum keel_proof keel_saver_proof_needed(const struct keel_agent *agent);

/* For any thread. */
int keel_saver_prove(const char *path, enum keel_proof proof, struct keel_progress *progress,
                     struct keel_error *err);

/* Returns whether the survey's answer must wait for a look at the last checkpoint. */
bool keel_saver_check(struct keel_agent *agent, struct keel_holding own);

/* saving_write.c */

/* Write what is not yet written of the chosen generation, or answer that all is. */
void keel_saver_write(struct keel_agent *agent);
void keel_saver_publish(struct keel_agent *agent);
void keel_saver_discard(struct keel_agent *agent);

/* Whether the chore writes this generation; and whether it still reads the ranks' slots. */
bool keel_chore_writes(const struct keel_chore *chore, struct keel_generation generation);
bool keel_chore_reads_slots(const struct keel_chore *chore);

/* saving_load.c */
void keel_saver_lock(struct keel_agent *agent);
void keel_saver_load(struct keel_agent *agent);

/* saving_news.c. `text` is the path that was published, or why the save failed. `news` is NULL for an agent
 * that saves alone. */
void keel_saver_tell_result(struct keel_agent *agent, const struct keel_item *news,
                            struct keel_save_result result, const char *text);
