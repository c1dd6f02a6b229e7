/* A directory of checkpoints: listing, publishing and pruning. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/memfd.h"
#include "checkpoint/files.h"
#include "checkpoint/format.h"

#define DRAFT_PREFIX ".draft-"
#define STEP_MARK "-step-"
#define LISTED_NAME "%06" PRIu64 STEP_MARK "%" PRIu64
#define RANKS_FILES "rank-+([0-9]).@(safetensors|prologue|receipt)"
#define PARTIAL_FILES "@(" KEEL_MANIFEST "|" RANKS_FILES ").+([-0-9])" KEEL_PARTIAL

/* Only a name that Keel would have given: a copy such as "000007-step-1200.bak" is the user's. */
static bool parse_name(const char *name, struct keel_listed *listed)
{
    char *end;
    listed->serial = strtoull(name, &end, 10);
    if (listed->serial > INT64_MAX || strncmp(end, STEP_MARK, strlen(STEP_MARK)) != 0)
        return false;
    listed->step = strtoull(end + strlen(STEP_MARK), NULL, 10);
    snprintf(listed->name, sizeof listed->name, LISTED_NAME, listed->serial, listed->step);
    return strcmp(listed->name, name) == 0;
}

static int newest_first(const void *left, const void *right)
{
    const struct keel_listed *a = left, *b = right;
    if (a->serial != b->serial)
        return a->serial < b->serial ? 1 : -1;
    return (a->step < b->step) - (a->step > b->step);
}

int keel_checkpoints_list(const char *dir, struct keel_listed **list_out, size_t *count_out,
                          struct keel_error *err)
{
    struct dirent **entries = NULL;
    int found = scandir(dir, &entries, NULL, NULL);
    if (found < 0 && errno != ENOENT && errno != ENOTDIR)
        return keel_fail_file(err, "list", dir);
    struct keel_listed *list = calloc((size_t)KEEL_GREATER(found, 1), sizeof *list);
    size_t count = 0;
    for (int i = 0; i < found; i++) {
        count += list && parse_name(entries[i]->d_name, &list[count]);
        free(entries[i]);
    }
    free(entries);
    if (!list)
        return keel_fail_nomem(err);
    qsort(list, count, sizeof *list, newest_first);
    *list_out = list;
    *count_out = count;
    return KEEL_OK;
}

/* A directory of checkpoints may well have a manifest.json of the user's. */
bool keel_is_checkpoint(const char *path)
{
    char part[PATH_MAX];
    struct keel_listed *list;
    size_t count = 0;
    if (keel_checkpoints_list(path, &list, &count, NULL) == KEEL_OK)
        free(list);
    if (count > 0)
        return false;
    return (keel_path(part, NULL, "%s/" KEEL_MANIFEST, path) == KEEL_OK && access(part, F_OK) == 0) ||
           (keel_path(part, NULL, "%s/" KEEL_SHARD_NAME, path, 0) == KEEL_OK && access(part, F_OK) == 0);
}

int keel_draft_path(const struct keel_save *save, char path_out[PATH_MAX], struct keel_error *err)
{
    return keel_path(path_out, err, "%s/" DRAFT_PREFIX "%016" PRIx64, save->dir, save->draft);
}

static int choose_path(const struct keel_save *save, char path[PATH_MAX], struct keel_error *err)
{
    struct keel_listed *list;
    size_t count;
    int rc = keel_checkpoints_list(save->dir, &list, &count, err);
    if (rc != KEEL_OK)
        return rc;
    uint64_t serial = count > 0 ? list[0].serial + 1 : 1;
    free(list);
    size_t length = strlen(save->dir);
    bool has_slash = length > 0 && save->dir[length - 1] == '/';
    return keel_path(path, err, "%s%s" LISTED_NAME, save->dir, has_slash ? "" : "/", serial, save->step);
}

/* The manifest goes first, so that what is left after a kill never opens. What the user has put there stays.
 * Returns false if `path` is no folder that can be read. */
static bool remove_files(const char *path, bool whole_ones_too)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *dir = fd >= 0 ? fdopendir(fd) : NULL;
    if (!dir) {
        keel_close(&fd);
        return false;
    }
    if (whole_ones_too)
        unlinkat(fd, KEEL_MANIFEST, 0);
    for (const struct dirent *entry; (entry = readdir(dir));)
        if (fnmatch(whole_ones_too ? "@(" RANKS_FILES "|" PARTIAL_FILES ")" : PARTIAL_FILES, entry->d_name,
                    FNM_EXTMATCH) == 0)
            unlinkat(fd, entry->d_name, 0);
    closedir(dir);
    return true;
}

int keel_checkpoint_publish(const struct keel_save *save, const struct keel_shard *shards, const char *job,
                            struct keel_progress *progress, char path_out[PATH_MAX], struct keel_error *err)
{
    char draft[PATH_MAX];
    struct keel_error why;
    int rc = keel_draft_path(save, draft, err);
    if (rc == KEEL_OK && (rc = keel_shards_check(draft, shards, save->world, &why)) != KEEL_OK)
        return keel_fail(err, KEEL_ESYS, "%.900s%s", why.text,
                         rc == KEEL_EINVAL ? "; all nodes must share the checkpoint directory" : "");
    if (rc != KEEL_OK || (rc = keel_manifest_write(draft, save, shards, job, err)) != KEEL_OK ||
        (rc = keel_sync_dir(draft, err)) != KEEL_OK || (rc = choose_path(save, path_out, err)) != KEEL_OK)
        return rc;
    /* One that was given up for hung would now rank above the saves that came after it. */
    if ((rc = keel_progress_add(progress, 1, draft, err)) != KEEL_OK)
        return rc;
    if (rename(draft, path_out) < 0)
        return keel_fail_file(err, "publish", path_out);
    rc = keel_sync_dir(save->dir, err);
    remove_files(path_out, false); /* of writers that were lost or overtaken */
    return rc;
}

static void remove_checkpoint(const char *path)
{
    if (remove_files(path, true) && rmdir(path) < 0 && errno != ENOENT)
        keel_log(KEEL_WARNING, "cannot remove %s: %s", path, strerror(errno));
}

void keel_checkpoint_discard(const struct keel_save *save)
{
    char draft[PATH_MAX];
    if (keel_draft_path(save, draft, NULL) == KEEL_OK)
        remove_checkpoint(draft);
}

static void remove_drafts(const char *path, struct keel_progress *progress)
{
    DIR *dir = opendir(path);
    for (const struct dirent *entry; dir && (entry = readdir(dir));) {
        struct keel_save save = {.dir = path};
        if (strncmp(entry->d_name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0 &&
            keel_checksum_parse(entry->d_name + strlen(DRAFT_PREFIX), &save.draft) &&
            keel_progress_add(progress, 1, path, NULL) == KEEL_OK)
            keel_checkpoint_discard(&save);
    }
    if (dir)
        closedir(dir);
}

bool keel_checkpoint_opens(const char *path)
{
    struct keel_checkpoint *checkpoint = NULL;
    int rc = keel_checkpoint_open(path, &checkpoint, NULL);
    keel_checkpoint_close(checkpoint);
    return rc == KEEL_OK;
}

void keel_checkpoints_prune(const char *dir, int keep, struct keel_progress *progress)
{
    char path[PATH_MAX];
    struct keel_listed *list;
    size_t count;
    remove_drafts(dir, progress);
    if (keep < 1 || keel_checkpoints_list(dir, &list, &count, NULL) != KEEL_OK)
        return;
    for (size_t i = 0; i < count && keel_path(path, NULL, "%s/%s", dir, list[i].name) == KEEL_OK; i++) {
        if (keep > 0)
            keep -= keel_checkpoint_opens(path);
        else if (keel_progress_add(progress, 1, path, NULL) == KEEL_OK && !keel_manifest_may_be_newer(path))
            remove_checkpoint(path);
    }
    free(list);
}
