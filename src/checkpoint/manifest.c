/* The manifest: which shards make a checkpoint. Any bytes may be in the file. */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

#define FORMAT "keel-checkpoint"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Of the values and not of the text, so that a tool may change the layout or the ends of lines. */
static bool checksum_of(const json_t *manifest, uint64_t *checksum)
{
    char *text = json_dumps(manifest, JSON_COMPACT | JSON_SORT_KEYS);
    if (!text)
        return false;
    *checksum = XXH3_64bits(text, strlen(text));
    free(text);
    return true;
}

static json_t *describe(const struct keel_save *save, const struct keel_shard *shards, const char *job)
{
    char *name = keel_name_escape(job);
    json_t *manifest = json_pack("{ss si ss sI sI si s[]}", "format", FORMAT, "version",
                                 KEEL_CHECKPOINT_VERSION, "job", name, "time", (json_int_t)time(NULL), "step",
                                 (json_int_t)save->step, "world_size", save->world, "shards");
    free(name);
    bool made = manifest;
    for (int rank = 0; made && rank < save->world; rank++)
        made = json_array_append_new(json_object_get(manifest, "shards"),
                                     json_pack("{so sI so}", "file", json_sprintf(KEEL_SHARD_NAME, rank),
                                               "size", (json_int_t)shards[rank].size, "xxh3",
                                               keel_checksum_json(shards[rank].checksum))) == 0;
    uint64_t checksum;
    if (made && checksum_of(manifest, &checksum) &&
        json_object_set_new(manifest, "xxh3", keel_checksum_json(checksum)) == 0)
        return manifest;
    json_decref(manifest);
    return NULL;
}

int keel_manifest_write(const char *dir, const struct keel_save *save, const struct keel_shard *shards,
                        const char *job, struct keel_error *err)
{
    char path[PATH_MAX];
    struct keel_output *output;
    json_t *manifest = describe(save, shards, job);
    char *text = manifest ? json_dumps(manifest, JSON_INDENT(2)) : NULL;
    int rc = text ? keel_path(path, err, "%s/" KEEL_MANIFEST, dir) : keel_fail_nomem(err);
    if (rc == KEEL_OK && (rc = keel_output_open(path, strlen(text), NULL, &output, err)) == KEEL_OK)
        rc = keel_output_close(output, keel_output_put(output, text, strlen(text), err), NULL, err);
    free(text);
    json_decref(manifest);
    return rc;
}

static int parse(const char *path, const char *text, size_t size, json_t **manifest, struct keel_error *err)
{
    json_error_t why;
    size_t mark = strlen(BYTE_ORDER_MARK);
    mark = size >= mark && memcmp(text, BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
    /* The parser would pass over a NUL after a number. */
    if (memchr(text, '\0', size))
        return keel_fail(err, KEEL_EINVAL, "%s is damaged: it is not UTF-8 text", path);
    if ((*manifest = json_loadb(text + mark, size - mark, JSON_REJECT_DUPLICATES, &why)))
        return KEEL_OK;
    return keel_fail(err, KEEL_EINVAL, "%s is damaged: line %d: %s", path, why.line, why.text);
}

static int read_json(const char *path, json_t **manifest, struct keel_error *err)
{
    uint64_t size;
    char *text = NULL;
    int fd, rc = keel_open_part(path, &fd, &size, err);
    if (rc != KEEL_OK)
        return rc;
    if (size == 0 || size > KEEL_LARGEST_HEADER)
        rc = keel_fail(err, KEEL_EINVAL, "%s is damaged: it is %s", path, size ? "far too large" : "empty");
    else if (!(text = malloc(size)))
        rc = keel_fail_nomem(err);
    else if ((rc = keel_read_part(fd, path, text, size, 0, err)) == KEEL_OK)
        rc = parse(path, text, size, manifest, err);
    free(text);
    keel_close(&fd);
    return rc;
}

static json_int_t version_of(const json_t *manifest)
{
    return json_integer_value(json_object_get(manifest, "version"));
}

bool keel_manifest_may_be_newer(const char *dir)
{
    char path[PATH_MAX];
    json_t *manifest = NULL;
    int rc = keel_path(path, NULL, "%s/" KEEL_MANIFEST, dir);
    if (rc == KEEL_OK)
        rc = read_json(path, &manifest, NULL);
    bool newer = rc == KEEL_OK ? version_of(manifest) > KEEL_CHECKPOINT_VERSION : rc != KEEL_EINVAL;
    json_decref(manifest);
    return newer;
}

static int check_manifest(const char *path, json_t *manifest, struct keel_error *err)
{
    const char *format = json_string_value(json_object_get(manifest, "format"));
    uint64_t stated, found;
    if (!format || strcmp(format, FORMAT) != 0 || version_of(manifest) < 1)
        return keel_fail(err, KEEL_EINVAL,
                         "%s is damaged, or not Keel's: it lacks the format's name or version", path);
    if (version_of(manifest) > KEEL_CHECKPOINT_VERSION)
        return keel_fail(err, KEEL_EINVAL,
                         "%s has version %lld, and this Keel reads version %d; use a newer one", path,
                         version_of(manifest), KEEL_CHECKPOINT_VERSION);
    bool has_checksum = keel_checksum_parse(json_string_value(json_object_get(manifest, "xxh3")), &stated);
    json_object_del(manifest, "xxh3");
    if (!checksum_of(manifest, &found))
        return keel_fail_nomem(err);
    return has_checksum && stated == found
               ? KEEL_OK
               : keel_fail(err, KEEL_EINVAL, "%s is damaged: it does not match its checksum", path);
}

static int check_shard(const char *dir, int rank, uint64_t expected, struct keel_error *err)
{
    char path[PATH_MAX];
    uint64_t size;
    int fd, rc = keel_path(path, err, "%s/" KEEL_SHARD_NAME, dir, rank);
    if (rc != KEEL_OK || (rc = keel_open_part(path, &fd, &size, err)) != KEEL_OK)
        return rc;
    keel_close(&fd);
    return size == expected
               ? KEEL_OK
               : keel_fail(err, KEEL_EINVAL, "%s is damaged: it is %s, with %" PRIu64 " bytes for %" PRIu64,
                           path, size < expected ? "cut short" : "too long", size, expected);
}

int keel_shards_check(const char *dir, const struct keel_shard *shards, int world, struct keel_error *err)
{
    int rc = KEEL_OK;
    for (int rank = 0; rc == KEEL_OK && rank < world; rank++)
        rc = check_shard(dir, rank, shards[rank].size, err);
    return rc;
}

static bool read_shard(json_t *item, struct keel_shard *shard)
{
    json_int_t size;
    const char *digits;
    if (json_unpack(item, "{sI ss}", "size", &size, "xxh3", &digits) < 0)
        return false;
    shard->size = (uint64_t)size;
    return keel_checksum_parse(digits, &shard->checksum);
}

static int understand(const char *dir, json_t *manifest, struct keel_checkpoint **checkpoint_out,
                      struct keel_error *err)
{
    json_int_t step, world;
    json_t *shards;
    if (json_unpack(manifest, "{sI sI so}", "step", &step, "world_size", &world, "shards", &shards) < 0 ||
        step < 0 || world < 1 || (size_t)world != json_array_size(shards))
        return keel_fail(err, KEEL_EINVAL, "%s/" KEEL_MANIFEST " is damaged: bad step, world_size or shards",
                         dir);
    struct keel_checkpoint *checkpoint =
        calloc(1, sizeof *checkpoint + (size_t)world * sizeof(struct keel_shard));
    if (!(*checkpoint_out = checkpoint) || !(checkpoint->path = strdup(dir)))
        return keel_fail_nomem(err);
    checkpoint->step = (uint64_t)step;
    checkpoint->world = (int)world;
    for (int rank = 0; rank < world; rank++)
        if (!read_shard(json_array_get(shards, (size_t)rank), &checkpoint->shards[rank]))
            return keel_fail(err, KEEL_EINVAL, "%s/" KEEL_MANIFEST " is damaged: bad shard %d", dir, rank);
    return keel_shards_check(dir, checkpoint->shards, checkpoint->world, err);
}

int keel_checkpoint_open(const char *dir, struct keel_checkpoint **checkpoint_out, struct keel_error *err)
{
    char path[PATH_MAX];
    struct keel_checkpoint *checkpoint = NULL;
    json_t *manifest = NULL;
    int rc = keel_path(path, err, "%s/" KEEL_MANIFEST, dir);
    if (rc == KEEL_OK && (rc = read_json(path, &manifest, err)) == KEEL_OK &&
        (rc = check_manifest(path, manifest, err)) == KEEL_OK &&
        (rc = understand(dir, manifest, &checkpoint, err)) == KEEL_OK)
        *checkpoint_out = checkpoint;
    else
        keel_checkpoint_close(checkpoint);
    json_decref(manifest);
    return rc;
}

void keel_checkpoint_close(struct keel_checkpoint *checkpoint)
{
    if (checkpoint)
        free(checkpoint->path);
    free(checkpoint);
}
