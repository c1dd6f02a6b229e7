#include "base/log_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"

enum { NAME_SIZE = 48, LIVE_MODE = 0640, ROTATED_MODE = 0440 };

/* Age 0 is the live file. Older ones end in ".oldN", as a bare number could be some process's id.
 * The writer's id is looked up each time, so that a forked child moves to a file of its own. */
static const char *name_of(const struct keel_log_file *file, int age, char name[NAME_SIZE])
{
    snprintf(name, NAME_SIZE, "ttp_log.log");
    if (file->per_process)
        keel_append(name, NAME_SIZE, ".%d", (int)(file->owner ? file->owner : getpid()));
    if (age > 0)
        keel_append(name, NAME_SIZE, ".old%d", age);
    return name;
}

static bool look_up(const struct keel_log_file *file, int age, struct stat *status)
{
    char name[NAME_SIZE];
    return fstatat(file->dir_fd, name_of(file, age, name), status, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool holds_live_file(const struct keel_log_file *file, struct stat *held)
{
    struct stat live;
    return file->fd >= 0 && fstat(file->fd, held) == 0 && look_up(file, 0, &live) &&
           live.st_ino == held->st_ino && live.st_dev == held->st_dev;
}

/* Returns 0, or an errno value with the old descriptor still in place. */
static int open_live_file(struct keel_log_file *file)
{
    char name[NAME_SIZE];
    /* O_NONBLOCK: opening a FIFO would otherwise wait for a reader. */
    int flags = O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
    int fd = openat(file->dir_fd, name_of(file, 0, name), flags, LIVE_MODE);
    if (fd < 0)
        return errno;
    struct stat status;
    int cause = fstat(fd, &status) != 0 ? errno : S_ISREG(status.st_mode) ? 0 : ENXIO;
    if (cause != 0) {
        close(fd);
        return cause;
    }
    if (status.st_size == 0)
        fchmod(fd, LIVE_MODE); /* whatever the umask */
    if (file->fd >= 0)
        close(file->fd);
    file->fd = fd;
    return 0;
}

static void age_files(const struct keel_log_file *file)
{
    /* Stop at a gap, which a process killed in here leaves, so that no file is dropped early. */
    struct stat status;
    int age = 1;
    while (age < KEEL_LOG_FILES - 1 && look_up(file, age, &status))
        age++;
    for (; age > 0; age--) {
        char from[NAME_SIZE], to[NAME_SIZE];
        if (renameat(file->dir_fd, name_of(file, age - 1, from), file->dir_fd, name_of(file, age, to)) != 0)
            return;
    }
    fchmod(file->fd, ROTATED_MODE);
}

static void try_to_rotate(const struct keel_log_file *file)
{
    /* A record lock, since a forked child would share an flock. A file system without locks rotates too. */
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    if (fcntl(file->fd, F_SETLK, &lock) != 0 && (errno == EAGAIN || errno == EACCES))
        return;
    struct stat held;
    if (holds_live_file(file, &held))
        age_files(file);
    lock.l_type = F_UNLCK;
    fcntl(file->fd, F_SETLK, &lock);
}

int keel_log_file_current(struct keel_log_file *file)
{
    struct stat held;
    if (!holds_live_file(file, &held)) {
        open_live_file(file);
    } else if (held.st_size >= KEEL_LOG_FILE_BYTES) {
        try_to_rotate(file);
        open_live_file(file);
    }
    return file->fd;
}

static const char *explain_refusal(int cause)
{
    if (cause == ELOOP)
        return "it is a symbolic link; remove it or choose another --log-dir";
    return cause == ENXIO ? "it is not a regular file" : strerror(cause);
}

int keel_log_file_open(struct keel_log_file *file, const char *dir, bool per_process, pid_t owner,
                       struct keel_error *err)
{
    struct keel_log_file opened = {.fd = -1, .per_process = per_process, .owner = owner};
    int rc = keel_log_dir_open(dir, &opened.dir_fd, err);
    if (rc != KEEL_OK)
        return rc;
    int cause = open_live_file(&opened);
    if (cause == EACCES)
        cause = open_live_file(&opened); /* It may have been rotated, and made read-only, just then. */
    /* A full disk must not keep a rank from starting: each line tries again. */
    if (cause != 0 && cause != ENOSPC && cause != EDQUOT) {
        char name[NAME_SIZE];
        close(opened.dir_fd);
        return keel_fail(err, cause == ELOOP ? KEEL_EINVAL : KEEL_ESYS, "cannot open the log file %s/%s: %s",
                         dir, name_of(&opened, 0, name), explain_refusal(cause));
    }
    *file = opened;
    return KEEL_OK;
}

void keel_log_file_close(struct keel_log_file *file)
{
    if (file->fd >= 0)
        close(file->fd);
    close(file->dir_fd);
}
