/* A preloaded library that makes the syncing of checkpoints go wrong, as files in the working directory say.
 *
 * Each sync of a shard or a manifest adds the file's name to "synced". It then waits while "hold-NAME"
 * exists, and fails while "full" does. "full-once" fails one sync, and goes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) int fsync(int fd)
{
    char link[32], path[PATH_MAX] = "", hold[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) < 0 || !(strstr(path, ".safetensors") || strstr(path, ".json")))
        return (int)syscall(SYS_fsync, fd);
    char *name = strrchr(path, '/') + 1, *partial = strchr(strchrnul(name, '.') + 1, '.');
    if (partial)
        *partial = '\0';
    int log = open("synced", O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dprintf(log, "%s\n", name);
    close(log);
    snprintf(hold, sizeof hold, "hold-%s", name);
    while (access(hold, F_OK) == 0)
        usleep(5000);
    if (access("full", F_OK) < 0 && unlink("full-once") < 0)
        return (int)syscall(SYS_fsync, fd);
    errno = ENOSPC;
    return -1;
}
