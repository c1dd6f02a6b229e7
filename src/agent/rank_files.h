/* The files that keep the ranks' output. What cannot be written is dropped: no disk may stop the job. */
#pragma once

#include "base/scribe.h"

#define KEEL_RANK_LOG "rank-%d.%d.log" /* a world rank, and how many processes it had before */

/* A scribe for the files of that many local ranks, or NULL with errno set. */
struct keel_scribe *keel_rank_files_start(int ranks);

/* Add to a file of that local rank, and make it if need be. With rank -1, add only to one that exists. */
void keel_rank_files_add(struct keel_scribe *files, int rank, const char *path, const char *text,
                         size_t size);

/* For each world rank, the first number that no file has. Zero-initialised, there are no files. */
struct keel_file_numbers {
    int *next;
    size_t count;
};

/* Forget all numbers, and learn those that an earlier agent of this node has used in `folder`. */
void keel_file_numbers_read(struct keel_file_numbers *numbers, const char *folder);

int keel_file_numbers_take(struct keel_file_numbers *numbers, int world_rank);
