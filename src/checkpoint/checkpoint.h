/* Snapshots on disk (docs/reference/formats.md).
 *
 *     DIR/000007-step-1200/{manifest.json, rank-00000.safetensors, ...}
 *
 * A save is: keel_shard_write for each rank, from any thread or node, then keel_checkpoint_publish once.
 * Until that succeeds the files lie in a hidden draft, which no reader looks at. A save is known by its
 * `draft`: a number on which all its writers agree, and that differs from one attempt to the next.
 *
 * Threads: everything here may block on the disk, and may run in several threads at once.
 * Failure: the text names the file and the cause.
 *   KEEL_EINVAL     the checkpoint is damaged, or of a newer version: try the one before
 *   KEEL_EMISMATCH  it is whole, but cannot serve this job: give up
 *   KEEL_ESYS       the system refused, as for a full disk or a missing permission
 *   KEEL_EENDED     cancelled */
#pragma once

#include <keel/keel.h>
#include <limits.h>
#include <stdatomic.h>

/* Shared with a thread that watches. Any number of calls may use the same one, and each takes NULL. */
struct keel_progress {
    _Atomic uint64_t bytes; /* grows as they are read, or as the disk takes them */
    _Atomic bool cancelled;
};

/* ---- The directory ---- */

/* Make the directory with its parents, and claim it until *fd_out is closed or the process ends. All agents
 * that give the same `job` may hold it together; any other gets KEEL_EMISMATCH, and is told who has it. */
int keel_checkpoints_lock(const char *dir, const char *job, int *fd_out, struct keel_error *err);

struct keel_listed {
    uint64_t serial; /* counts the saves in this directory: the newest need not have the highest step */
    uint64_t step;
    char name[64];
};

/* Newest first, judged by name alone. A missing directory has none. Free *list_out. */
int keel_checkpoints_list(const char *dir, struct keel_listed **list_out, size_t *count_out,
                          struct keel_error *err);

/* Remove what is older than the newest `keep` (1 or more) checkpoints that open, and all drafts. So call it
 * with the lock held and no save under way, and cancel it before the next. What cannot be removed is logged
 * and left. */
void keel_checkpoints_prune(const char *dir, int keep, struct keel_progress *progress);

/* ---- Saving ---- */

struct keel_shard {
    uint64_t size, checksum; /* of the whole file */
};

struct keel_save {
    const char *dir;
    uint64_t draft;
    uint64_t step; /* the snapshot's generation: the next step to run */
    int world;
};

int keel_draft_path(const struct keel_save *save, char path_out[PATH_MAX], struct keel_error *err);

/* Write and sync a rank's shard, making the directories if need be. `slot` is read with pread, and must hold
 * save->step until this returns. A shard that was written before is replaced. */
int keel_shard_write(const struct keel_save *save, int rank, int slot, struct keel_progress *progress,
                     struct keel_shard *shard_out, struct keel_error *err);

/* `shards` has one for each rank. Fails if any of their files is not to be seen from this node. */
int keel_checkpoint_publish(const struct keel_save *save, const struct keel_shard *shards, const char *job,
                            struct keel_progress *progress, char path_out[PATH_MAX], struct keel_error *err);

/* Remove the draft of a save that has failed. */
void keel_checkpoint_discard(const struct keel_save *save);

/* ---- Loading ---- */

struct keel_checkpoint {
    char *path;
    uint64_t step;
    int world; /* in a job of another size, the resume is not exact */
    struct keel_shard shards[];
};

/* Whether `path` is meant as one checkpoint, whole or not, and not as a directory of them. */
bool keel_is_checkpoint(const char *path);

/* Read the manifest, and see that every shard is there with its size. Contents are checked as they are read.
 */
int keel_checkpoint_open(const char *path, struct keel_checkpoint **checkpoint_out, struct keel_error *err);
void keel_checkpoint_close(struct keel_checkpoint *checkpoint);
bool keel_checkpoint_opens(const char *path);

/* The bytes to reserve for the slot of `rank` in a job of `world` ranks. */
int keel_checkpoint_measure(const struct keel_checkpoint *checkpoint, int rank, int world, size_t *size_out,
                            struct keel_error *err);

/* Fill that slot, which then holds generation checkpoint->step; after a failure it holds rubbish. Only the
 * shards that it needs are checked, so the checkpoint is whole once this has succeeded for all ranks.
 * A rank that finds another model's state in its slot ends the job with a KEEL_FAULT_MISMATCH. */
int keel_checkpoint_load(const struct keel_checkpoint *checkpoint, int rank, int world, int slot,
                         struct keel_progress *progress, struct keel_error *err);

/* Check every byte of every shard. */
int keel_checkpoint_verify(const struct keel_checkpoint *checkpoint, struct keel_progress *progress,
                           struct keel_error *err);

/* Check the shards, and join them into one plain safetensors file. It appears whole or not at all. */
int keel_checkpoint_export(const struct keel_checkpoint *checkpoint, const char *file,
                           struct keel_error *err);
