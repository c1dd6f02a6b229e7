/* A preloaded library under which calls on some files wait while the file "hung" exists in the working
 * directory. They are those whose path contains HUNG_PART. */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static const char *part;

__attribute__((constructor)) static void start(void)
{
    part = getenv("HUNG_PART");
}

static void await_disk(int fd, const char *path)
{
    char link[40], file[PATH_MAX] = "";
    int saved = errno;
    snprintf(link, sizeof link, "/proc/thread-self/fd/%d", fd);
    if (part && (strstr(path, part) || (readlink(link, file, sizeof file - 1) > 0 && strstr(file, part))))
        while (access("hung", F_OK) == 0)
            usleep(5000);
    errno = saved;
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define WRAP(type, name, parameters, fd, path, ...)                                                          \
    EXPORTED type name parameters                                                                            \
    {                                                                                                        \
        await_disk(fd, path);                                                                                \
        return NEXT(name)(__VA_ARGS__);                                                                      \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
WRAP(ssize_t, write, (int fd, const void *data, size_t size), fd, "", fd, data, size)
WRAP(ssize_t, writev, (int fd, const struct iovec *parts, int count), fd, "", fd, parts, count)
WRAP(int, fstat, (int fd, struct stat *file), fd, "", fd, file)
WRAP(int, fstatat, (int at, const char *path, struct stat *file, int flags), at, path, at, path, file, flags)
WRAP(int, faccessat, (int at, const char *path, int mode, int flags), at, path, at, path, mode, flags)
WRAP(int, stat, (const char *path, struct stat *file), -1, path, path, file)
WRAP(int, lstat, (const char *path, struct stat *file), -1, path, path, file)
/* clang-format on */

static int open_late(int at, const char *path, int flags, va_list rest)
{
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    await_disk(at, path);
    return NEXT(openat)(at, path, flags, mode);
}

EXPORTED int openat(int at, const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int fd = open_late(at, path, flags, rest);
    va_end(rest);
    return fd;
}

EXPORTED int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int fd = open_late(AT_FDCWD, path, flags, rest);
    va_end(rest);
    return fd;
}
