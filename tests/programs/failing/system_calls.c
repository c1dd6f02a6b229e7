/* The system calls that a shortage or a bad disk can fail, each with an error that Linux gives it.
 *
 * Those that fail only on wrong arguments are not here: waitid, kill, sigaction, epoll_wait, getsockname, a
 * read from a pipe or an eventfd, and so on. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "choice.h"

enum direction { LOOKING, READING, WRITING };

/* The error that such a descriptor can give, or 0. Of the files, only those on a disk have names left. */
static int cause_for(int fd, enum direction direction)
{
    struct stat file;
    int saved = errno, found = NEXT(fstat)(fd, &file);
    errno = saved;
    if (found < 0 || (direction == LOOKING && !(S_ISREG(file.st_mode) && file.st_nlink)))
        return 0;
    if (S_ISREG(file.st_mode))
        return direction == WRITING ? ENOSPC : EIO;
    if (S_ISSOCK(file.st_mode))
        return direction == WRITING ? ENOBUFS : ENOMEM;
    return S_ISFIFO(file.st_mode) && direction == WRITING ? ENOMEM : 0;
}

static bool fails_on(const char *name, int fd, enum direction direction)
{
    int cause = system_call_counts(name) ? cause_for(fd, direction) : 0;
    return cause && system_call_fails(name, cause, fd, NULL);
}

#define WRAP(type, name, parameters, fails, failure, ...)                                                    \
    EXPORTED type name parameters                                                                            \
    {                                                                                                        \
        return (fails) ? (failure) : NEXT(name)(__VA_ARGS__);                                                \
    }
#define PLAIN(cause, name, parameters, ...)                                                                  \
    WRAP(int, name, parameters, system_call_fails(#name, cause, -1, NULL), -1, __VA_ARGS__)
#define ON_PATH(cause, name, parameters, ...)                                                                \
    WRAP(int, name, parameters, system_call_fails(#name, cause, -1, path), -1, __VA_ARGS__)
#define ON_FD(cause, name, parameters, ...)                                                                  \
    WRAP(int, name, parameters, system_call_fails(#name, cause, fd, NULL), -1, __VA_ARGS__)
#define TRANSFER(direction, name, parameters, ...)                                                           \
    WRAP(ssize_t, name, parameters, fails_on(#name, fd, direction), -1, __VA_ARGS__)

/* clang-format off */
ON_PATH(EIO, access, (const char *path, int mode), path, mode)
ON_PATH(EIO, faccessat, (int at, const char *path, int mode, int flags), at, path, mode, flags)
ON_PATH(EIO, stat, (const char *path, struct stat *file), path, file)
ON_PATH(EIO, lstat, (const char *path, struct stat *file), path, file)
ON_PATH(EIO, fstatat, (int at, const char *path, struct stat *file, int flags), at, path, file, flags)
ON_PATH(ENOSPC, mkdir, (const char *path, mode_t mode), path, mode)
ON_PATH(ENOSPC, rename, (const char *path, const char *to), path, to)
ON_PATH(ENOSPC, renameat, (int at, const char *path, int to_at, const char *to), at, path, to_at, to)
ON_PATH(EIO, rmdir, (const char *path), path)
ON_PATH(EIO, unlink, (const char *path), path)
ON_PATH(EIO, unlinkat, (int at, const char *path, int flags), at, path, flags)
ON_PATH(ENOMEM, execve, (const char *path, char *const argv[], char *const variables[]), path, argv, variables)
ON_PATH(ENFILE, memfd_create, (const char *path, unsigned flags), path, flags)
ON_PATH(ENFILE, scandir, (const char *path, struct dirent ***list, int (*filter)(const struct dirent *),
                          int (*order)(const struct dirent **, const struct dirent **)), path, list, filter, order)

ON_FD(EIO, fsync, (int fd), fd)
ON_FD(EIO, fchmod, (int fd, mode_t mode), fd, mode)
ON_FD(EIO, sync_file_range, (int fd, off_t start, off_t size, unsigned flags), fd, start, size, flags)
ON_FD(ENOMEM, fallocate, (int fd, int mode, off_t start, off_t size), fd, mode, start, size)
ON_FD(ENOMEM, ftruncate, (int fd, off_t size), fd, size)
ON_FD(ENOMEM, bind, (int fd, __CONST_SOCKADDR_ARG address, socklen_t size), fd, address, size)
ON_FD(ENOBUFS, connect, (int fd, __CONST_SOCKADDR_ARG address, socklen_t size), fd, address, size)
ON_FD(EADDRINUSE, listen, (int fd, int backlog), fd, backlog)
ON_FD(ENFILE, accept4, (int fd, __SOCKADDR_ARG address, socklen_t *size, int flags), fd, address, size, flags)
ON_FD(ENOMEM, setsockopt, (int fd, int level, int name, const void *value, socklen_t size),
      fd, level, name, value, size)

TRANSFER(READING, read, (int fd, void *data, size_t size), fd, data, size)
TRANSFER(READING, readv, (int fd, const struct iovec *parts, int count), fd, parts, count)
TRANSFER(READING, pread, (int fd, void *data, size_t size, off_t start), fd, data, size, start)
TRANSFER(READING, recv, (int fd, void *data, size_t size, int flags), fd, data, size, flags)
TRANSFER(READING, recvmsg, (int fd, struct msghdr *message, int flags), fd, message, flags)
TRANSFER(WRITING, write, (int fd, const void *data, size_t size), fd, data, size)
TRANSFER(WRITING, writev, (int fd, const struct iovec *parts, int count), fd, parts, count)
TRANSFER(WRITING, pwrite, (int fd, const void *data, size_t size, off_t start), fd, data, size, start)
TRANSFER(WRITING, send, (int fd, const void *data, size_t size, int flags), fd, data, size, flags)
TRANSFER(WRITING, sendmsg, (int fd, const struct msghdr *message, int flags), fd, message, flags)
TRANSFER(WRITING, sendfile, (int fd, int from, off_t *start, size_t size), fd, from, start, size)

PLAIN(EAGAIN, fork, (void), )
PLAIN(ENFILE, pipe2, (int ends[2], int flags), ends, flags)
PLAIN(ENFILE, socket, (int domain, int type, int protocol), domain, type, protocol)
PLAIN(ENFILE, socketpair, (int domain, int type, int protocol, int ends[2]), domain, type, protocol, ends)
PLAIN(ENFILE, eventfd, (unsigned count, int flags), count, flags)
PLAIN(ENFILE, signalfd, (int fd, const sigset_t *set, int flags), fd, set, flags)
PLAIN(ENFILE, timerfd_create, (int clock, int flags), clock, flags)
PLAIN(ENFILE, epoll_create1, (int flags), flags)
PLAIN(EAGAIN, timer_create, (clockid_t clock, struct sigevent *event, timer_t *timer), clock, event, timer)
PLAIN(EAGAIN, madvise, (void *memory, size_t size, int advice), memory, size, advice)
PLAIN(ENOMEM, poll, (struct pollfd *fds, nfds_t count, int wait_ms), fds, count, wait_ms)
PLAIN(ENOMEM, ppoll, (struct pollfd *fds, nfds_t count, const struct timespec *wait, const sigset_t *set),
      fds, count, wait, set)

WRAP(int, fstat, (int fd, struct stat *file), fails_on("fstat", fd, LOOKING), -1, fd, file)
WRAP(int, epoll_ctl, (int set, int change, int fd, struct epoll_event *event),
     change == EPOLL_CTL_ADD && system_call_fails("epoll_ctl", ENOMEM, fd, NULL), -1, set, change, fd, event)
WRAP(int, pthread_create, (pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *context),
     system_call_fails("pthread_create", EAGAIN, -1, NULL), EAGAIN, thread, how, run, context)
WRAP(void *, mmap, (void *at, size_t size, int rights, int flags, int fd, off_t start),
     system_call_fails("mmap", ENOMEM, fd, NULL), MAP_FAILED, at, size, rights, flags, fd, start)
WRAP(ssize_t, getrandom, (void *data, size_t size, unsigned flags),
     system_call_fails("getrandom", ENOSYS, -1, NULL), -1, data, size, flags)
WRAP(ssize_t, readlink, (const char *path, char *text, size_t size),
     system_call_fails("readlink", ENOMEM, -1, path), -1, path, text, size)
WRAP(char *, realpath, (const char *path, char *whole), system_call_fails("realpath", EIO, -1, path), NULL,
     path, whole)
WRAP(char *, getcwd, (char *text, size_t size), system_call_fails("getcwd", ENOMEM, -1, NULL), NULL, text, size)
WRAP(DIR *, opendir, (const char *path), system_call_fails("opendir", ENFILE, -1, path), NULL, path)
/* clang-format on */

static bool opening_fails(const char *name, const char *path, int flags)
{
    return system_call_fails(name, flags & O_CREAT ? ENOSPC : ENFILE, -1, path);
}

EXPORTED int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return opening_fails("open", path, flags) ? -1 : NEXT(open)(path, flags, mode);
}

EXPORTED int openat(int at, const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return opening_fails("openat", path, flags) ? -1 : NEXT(openat)(at, path, flags, mode);
}

/* NFS reports a failed write here. The descriptor is closed all the same. */
EXPORTED int close(int fd)
{
    bool failing = system_call_counts("close") && (NEXT(fcntl)(fd, F_GETFL) & O_ACCMODE) == O_WRONLY &&
                   fails_on("close", fd, LOOKING);
    return NEXT(close)(fd) < 0 || failing ? -1 : 0;
}

EXPORTED int fcntl(int fd, int command, ...)
{
    va_list rest;
    va_start(rest, command);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    bool locks = command == F_SETLK || command == F_OFD_SETLK || command == F_OFD_GETLK;
    int cause = command == F_DUPFD_CLOEXEC ? EMFILE : locks ? ENOLCK : 0;
    return cause && system_call_fails("fcntl", cause, fd, NULL) ? -1 : NEXT(fcntl)(fd, command, argument);
}

/* Loading Debian's libfabric would take most of a run's time: one provider that is not used reads all of the
 * kernel's symbols, and another sleeps 1,600 times to measure the clock. */
EXPORTED FILE *fopen(const char *path, const char *mode)
{
    if (system_call_fails("fopen", ENFILE, -1, path))
        return NULL;
    return NEXT(fopen)(strcmp(path, "/proc/kallsyms") == 0 ? "/dev/null" : path, mode);
}

EXPORTED int nanosleep(const struct timespec *wait, struct timespec *left)
{
    return wait->tv_sec == 0 && wait->tv_nsec == 125000 ? 0 : NEXT(nanosleep)(wait, left);
}
