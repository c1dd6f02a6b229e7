/* The view's part about checkpoints, and what members report for it. saving.h has the protocol. */
#pragma once

#include "board/board.h"

/* A snapshot, named by the step that follows it and the epoch in which it was written. */
struct keel_generation {
    uint64_t step;
    uint32_t written_in; /* 0 for none */
};

/* A save for a later reason takes the place of one in progress. */
enum keel_save_reason {
    KEEL_SAVE_NONE,
    /* The ranks run on. */
    KEEL_SAVE_DUE, /* by --checkpoint-every */
    KEEL_SAVE_ASKED,
    /* They take no further step until the save is over. */
    KEEL_SAVE_RESIZE,
    /* The job ends. It is worth starting again: always; if it has got anywhere since it was loaded; never. */
    KEEL_SAVE_STOP,
    KEEL_SAVE_CRASH,
    KEEL_SAVE_FAILURE,
};

enum keel_saving_phase {
    KEEL_SAVING_IDLE,
    KEEL_SAVING_SURVEY,     /* holders stop their ranks from overwriting snapshots, and say what they have */
    KEEL_SAVING_WRITING,    /* they write `chosen`, for their own place or as stand-ins for the one before */
    KEEL_SAVING_PUBLISHING, /* the controller's agent does */
    KEEL_SAVING_LOADING,    /* no rank starts; holders load the newest sound checkpoint below `ceiling` */
};

/* The job's last save gets a second try. The node that has failed says where. */
enum keel_save_retry {
    KEEL_RETRY_NONE,
    KEEL_RETRY_THERE,
    KEEL_RETRY_ELSEWHERE, /* where the same command would not find it */
};

struct keel_saving {
    uint32_t round; /* rises with each new task for the members */
    uint8_t phase, why;
    uint8_t was_loaded; /* the job has published nothing since it began */
    uint8_t overtaken;  /* the reason of a save that is still being published ahead of the one for `why` */
    uint32_t concluded; /* counts the saves that are over */
    uint8_t retry;      /* from the second try on */
    /* In a survey, the step that is due. In a load, the epoch by which the loaded snapshot is to go. */
    struct keel_generation chosen;
    struct keel_generation on_disk; /* the last that was published or loaded */
    uint64_t ceiling;               /* of serials, by which checkpoints are ordered */
};

/* What a node has of all ranks of one place. */
struct keel_holding {
    struct keel_generation slots[2];
};

struct keel_loaded {
    uint64_t step;
    int32_t world; /* that wrote it */
};

struct keel_saving_answer {
    uint32_t round;
    uint8_t failed;                /* the text says why */
    uint8_t retry;                 /* what is worth trying after that */
    uint8_t unsettled;             /* a rank is still writing a snapshot, and another answer follows */
    uint8_t misses_checkpoint;     /* what the view has as on disk is no longer there */
    struct keel_holding own, ward; /* the first is empty until a new holder has fetched all */
    uint64_t serial;               /* of the checkpoint that is loaded, or 0 */
    struct keel_loaded loaded;
};

enum keel_save_outcome {
    KEEL_SAVE_PUBLISHED,
    KEEL_SAVE_NEEDLESS, /* the generation is on disk already */
    KEEL_SAVE_NOTHING,  /* no snapshot is whole */
    KEEL_SAVE_FAILED,   /* the text says why */
};

struct keel_save_result {
    uint8_t why, outcome;
    uint8_t resumable;              /* the job ends with KEEL_EXIT_SAVED */
    uint8_t retry;                  /* it has failed, and another result follows */
    uint8_t was_loaded;             /* what is on disk is what the job was started from */
    struct keel_generation on_disk; /* afterwards */
};

/* Notes `written` as on disk, if it was published. */
struct keel_save_result keel_saving_result(struct keel_saving *saving, enum keel_save_outcome outcome,
                                           struct keel_generation written);

/* After a failure, with what the failed node finds worth trying. If there is to be a second try, it is noted,
 * and *result_out tells of the first. */
bool keel_saving_tries_again(struct keel_saving *saving, enum keel_save_retry retry,
                             struct keel_save_result *result_out);

static inline bool keel_same_generation(struct keel_generation a, struct keel_generation b)
{
    return a.written_in && a.written_in == b.written_in && a.step == b.step;
}

static inline bool keel_holding_has(struct keel_holding holding, struct keel_generation generation)
{
    return keel_same_generation(holding.slots[0], generation) ||
           keel_same_generation(holding.slots[1], generation);
}
