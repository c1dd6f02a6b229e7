/* What the files of checkpoint/ share: names, and the JSON in manifests and safetensors headers. */
#pragma once

#include <inttypes.h>
#include <jansson.h>

#include "checkpoint/output.h"
#include "state/layout.h"

#define KEEL_CHECKPOINT_VERSION 1
#define KEEL_MANIFEST "manifest.json"
#define KEEL_SHARD_NAME "rank-%05d.safetensors"

/* What the safetensors package takes. */
#define KEEL_LARGEST_HEADER 100000000

/* More than any job has, and small enough that sums of such sizes do not overflow. */
#define KEEL_LARGEST_STATE ((uint64_t)1 << 56)

/* ---- format.c ---- */

/* A checksum as 16 hexadecimal digits: JSON's numbers do not hold 64 bits everywhere. */
json_t *keel_checksum_json(uint64_t checksum);
bool keel_checksum_parse(const char *text, uint64_t *checksum);

/* A name as valid UTF-8: '%', and in a name that is not valid all bytes above 127, become %XX. Free both. */
char *keel_name_escape(const char *name);
char *keel_name_unescape(const char *text);

/* List a tensor at `span` of the data, under a number too if its name is taken. Takes `shape`. */
int keel_header_add(json_t *header, const char *name, const char *dtype, json_t *shape,
                    struct keel_byte_span span, struct keel_error *err);

/* Begin a safetensors file that will have `data_size` more bytes. */
int keel_header_write(const json_t *header, const char *path, uint64_t data_size,
                      struct keel_progress *progress, struct keel_output **output_out,
                      struct keel_error *err);

/* ---- manifest.c ---- */

int keel_manifest_write(const char *dir, const struct keel_save *save, const struct keel_shard *shards,
                        const char *job, struct keel_error *err);

/* See that each shard is there, with its size. */
int keel_shards_check(const char *dir, const struct keel_shard *shards, int world, struct keel_error *err);

/* Whether a later release of Keel has written the checkpoint, or that cannot be found out just now. */
bool keel_manifest_may_be_newer(const char *dir);

/* ---- reading.c ---- */

/* What a shard's header says. */
struct keel_contents {
    char path[PATH_MAX];
    int rank;
    struct keel_regions regions; /* with no data */
    struct keel_table table;
    uint64_t data_start;
};

/* Free `contents` also after a failure. */
int keel_contents_read(const struct keel_checkpoint *checkpoint, int rank, struct keel_contents *contents,
                       struct keel_error *err);
void keel_contents_free(struct keel_contents *contents);

/* Where the slice of a pool begins in the file. */
uint64_t keel_contents_offset(const struct keel_contents *contents, const struct keel_snapshot_pool *pool);
