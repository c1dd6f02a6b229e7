#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log.h"

#define HOW_TO_MOVE_IT "choose another with --log-dir or TTP_LOG_PATH"

/* The kernel follows "link/" and "link/." even under O_NOFOLLOW. */
static void drop_trailing_slashes(char *path)
{
    size_t length = strlen(path);
    while (length > 1 && (path[length - 1] == '/' || strcmp(path + length - 2, "/.") == 0))
        path[--length] = '\0';
}

/* Returns 0 or an errno value. */
static int make_with_parents(char *path)
{
    for (char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        char separator = *end;
        *end = '\0';
        int cause = mkdir(path, 0750) == 0 ? EEXIST : errno;
        bool exists = cause == EEXIST || access(path, F_OK) == 0;
        *end = separator;
        if (!exists)
            return cause;
    }
    return 0;
}

static int refuse(struct keel_error *err, const char *verb, const char *path, int cause)
{
    return keel_fail(err, KEEL_ESYS, "cannot %s the log directory %s: %s; " HOW_TO_MOVE_IT, verb, path,
                     strerror(cause));
}

int keel_log_dir_open(const char *path, int *fd_out, struct keel_error *err)
{
    char dir[PATH_MAX];
    if (snprintf(dir, sizeof dir, "%s", path) >= (int)sizeof dir)
        return keel_fail(err, KEEL_EINVAL, "the log directory's path is too long: %.80s...", path);
    drop_trailing_slashes(dir);
    struct stat status;
    if (lstat(dir, &status) == 0 && S_ISLNK(status.st_mode))
        return keel_fail(err, KEEL_EINVAL, "the log directory %s is a symbolic link; " HOW_TO_MOVE_IT, dir);
    int cause = make_with_parents(dir);
    if (cause != 0)
        return refuse(err, "create", dir, cause);
    int fd = open(dir, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return refuse(err, "open", dir, errno);
    if (faccessat(fd, ".", W_OK | X_OK, AT_EACCESS) != 0) {
        cause = errno;
        close(fd);
        return refuse(err, "write to", dir, cause);
    }
    *fd_out = fd;
    return KEEL_OK;
}
