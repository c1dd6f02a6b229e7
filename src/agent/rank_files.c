#include "agent/rank_files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/allocate.h"
#include "base/log.h"
#include "base/memfd.h"
#include "base/settings.h"
#include "base/util.h"

#define OPEN_FLAGS (O_WRONLY | O_APPEND | O_CLOEXEC)

/* The one that each rank wrote to last. */
struct open_files {
    int ranks;
    struct open_file {
        uint64_t path_hash; /* or 0 */
        int fd;
    } of[];
};

static void write_all(int fd, const char *data, size_t size)
{
    for (ssize_t written; fd >= 0 && size > 0 && (written = TEMP_FAILURE_RETRY(write(fd, data, size))) > 0;) {
        data += written;
        size -= (size_t)written;
    }
}

static void close_file(struct open_file *file)
{
    if (file->path_hash)
        keel_close(&file->fd);
}

static void close_all(void *state)
{
    struct open_files *files = state;
    for (int rank = 0; rank < files->ranks; rank++)
        close_file(&files->of[rank]);
}

static void add_output(void *state, const struct keel_task *task)
{
    struct open_file *file = &((struct open_files *)state)->of[task->number];
    uint64_t path_hash = XXH3_64bits(task->name, strlen(task->name)) | 1;
    if (file->path_hash != path_hash) {
        close_file(file);
        *file = (struct open_file){path_hash, open(task->name, OPEN_FLAGS | O_CREAT, 0640)};
        if (file->fd < 0)
            keel_log(KEEL_WARNING, "cannot keep output in %s: %s", task->name, strerror(errno));
    }
    write_all(file->fd, task->text, task->size);
}

static void add_remark(void *state, const struct keel_task *task)
{
    (void)state;
    int fd = open(task->name, OPEN_FLAGS | O_NOFOLLOW);
    write_all(fd, task->text, task->size);
    keel_close(&fd);
}

struct keel_scribe *keel_rank_files_start(int ranks)
{
    struct open_files *files = calloc(1, sizeof *files + (size_t)ranks * sizeof *files->of);
    if (!files)
        return NULL;
    files->ranks = ranks;
    struct keel_scribe *scribe = keel_scribe_start(files, close_all, true);
    if (!scribe)
        free(files);
    return scribe;
}

void keel_rank_files_add(struct keel_scribe *files, int rank, const char *path, const char *text, size_t size)
{
    keel_scribe_hand(files, (struct keel_task){rank < 0 ? add_remark : add_output, rank, path, text, size},
                     KEEL_SCRIBE_STALLED_AFTER);
}

static int *next_of(struct keel_file_numbers *numbers, size_t world_rank)
{
    if (world_rank >= numbers->count) {
        int *larger = keel_allocate(2 * world_rank + 1, sizeof *larger);
        if (numbers->next)
            memcpy(larger, numbers->next, numbers->count * sizeof *larger);
        free(numbers->next);
        *numbers = (struct keel_file_numbers){larger, 2 * world_rank + 1};
    }
    return &numbers->next[world_rank];
}

static void note_name(struct keel_file_numbers *numbers, const char *name)
{
    char *rest;
    if (strncmp(name, "rank-", strlen("rank-")) != 0)
        return;
    unsigned long rank = strtoul(name + strlen("rank-"), &rest, 10);
    unsigned long number = *rest == '.' ? strtoul(rest + 1, &rest, 10) : ULONG_MAX;
    if (rank >= (size_t)KEEL_MAX_NODES * KEEL_MAX_LOCAL_RANKS || number >= INT_MAX / 2 ||
        strcmp(rest, ".log") != 0)
        return;
    int *next = next_of(numbers, rank);
    *next = KEEL_GREATER(*next, (int)number + 1);
}

void keel_file_numbers_read(struct keel_file_numbers *numbers, const char *folder)
{
    free(numbers->next);
    *numbers = (struct keel_file_numbers){0};
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    for (struct dirent *entry; (entry = readdir(listing));)
        note_name(numbers, entry->d_name);
    closedir(listing);
}

int keel_file_numbers_take(struct keel_file_numbers *numbers, int world_rank)
{
    return (*next_of(numbers, (size_t)world_rank))++;
}
