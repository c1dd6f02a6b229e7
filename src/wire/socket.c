#include "wire/socket.h"

#include <errno.h>
#include <stdalign.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memfd.h"

static socklen_t abstract_address(const char *name, struct sockaddr_un *address)
{
    size_t length = strnlen(name, sizeof address->sun_path - 1);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

/* An abstract name has no permissions, so each end checks the other. */
static int check_peer(int fd, pid_t *pid_out, struct keel_error *err)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return keel_fail(err, KEEL_EINVAL, "cannot tell who is on the job's socket: %s", strerror(errno));
    if (peer.uid != geteuid())
        return keel_fail(err, KEEL_EINVAL, "process %d on the job's socket is user %u's, not ours",
                         (int)peer.pid, (unsigned)peer.uid);
    *pid_out = peer.pid;
    return KEEL_OK;
}

static int listen_as(int type, const char *name, int *fd_out, struct keel_error *err)
{
    struct sockaddr_un address;
    socklen_t size = abstract_address(name, &address);
    int fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, SOMAXCONN) < 0) {
        keel_close(&fd);
        return keel_fail(err, KEEL_ESYS, "cannot listen on local socket %s: %s", name, strerror(errno));
    }
    *fd_out = fd;
    return KEEL_OK;
}

static int connect_as(int type, const char *name, int *fd_out, struct keel_error *err)
{
    struct sockaddr_un address;
    socklen_t size = abstract_address(name, &address);
    pid_t agent;
    int rc, fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
    if (fd < 0 || TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, size)) < 0)
        rc = keel_fail(err, KEEL_ESYS, "cannot reach `keel run` on local socket %s: %s", name,
                       strerror(errno));
    else
        rc = check_peer(fd, &agent, err);
    if (rc == KEEL_OK)
        *fd_out = fd;
    else
        keel_close(&fd);
    return rc;
}

int keel_socket_listen(const char *name, int *fd_out, struct keel_error *err)
{
    return listen_as(SOCK_SEQPACKET, name, fd_out, err);
}

int keel_socket_connect(const char *name, int *fd_out, struct keel_error *err)
{
    return connect_as(SOCK_SEQPACKET, name, fd_out, err);
}

int keel_stream_listen(const char *name, int *fd_out, struct keel_error *err)
{
    return listen_as(SOCK_STREAM, name, fd_out, err);
}

int keel_stream_connect(const char *name, int *fd_out, struct keel_error *err)
{
    return connect_as(SOCK_STREAM | SOCK_NONBLOCK, name, fd_out, err);
}

int keel_socket_accept(int listener, int *fd_out, pid_t *pid_out, struct keel_error *err)
{
    int fd = (int)TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED))
        return KEEL_PENDING;
    if (fd < 0)
        return keel_fail(err, KEEL_ESYS, "cannot accept a rank's connection: %s", strerror(errno));
    int rc = check_peer(fd, pid_out, err);
    if (rc == KEEL_OK)
        *fd_out = fd;
    else
        close(fd);
    return rc;
}

static int socket_failure(struct keel_error *err)
{
    if (errno == EPIPE || errno == ECONNRESET)
        return keel_fail(err, KEEL_EENDED, "the job's socket was closed");
    return keel_fail(err, KEEL_ESYS, "cannot use the job's socket: %s", strerror(errno));
}

int keel_socket_send(int socket, struct iovec *parts, int part_count, const int *fds, int fd_count,
                     struct keel_error *err)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(KEEL_SOCKET_MAX_FDS * sizeof(int))] = {0};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = (size_t)part_count};
    if (fd_count > 0) {
        size_t size = (size_t)fd_count * sizeof(int);
        struct cmsghdr *rights = (struct cmsghdr *)control;
        packet.msg_control = control;
        packet.msg_controllen = CMSG_SPACE(size);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(size);
        memcpy(CMSG_DATA(rights), fds, size);
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &packet, MSG_NOSIGNAL)) < 0 ? socket_failure(err) : KEEL_OK;
}

int keel_socket_receive(int socket, void *data, size_t capacity, size_t *size_out, int *fd_out,
                        struct keel_error *err)
{
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec part = {data, capacity};
    struct msghdr packet = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = CMSG_LEN(sizeof(int))};
    ssize_t size;
    /* A peer that closed with an answer unread causes one ECONNRESET, ahead of the packets that it sent. */
    while ((size = recvmsg(socket, &packet, MSG_CMSG_CLOEXEC)) < 0 && (errno == EINTR || errno == ECONNRESET))
        continue;
    if (size < 0 && errno == EAGAIN)
        return KEEL_PENDING;
    if (size == 0)
        errno = EPIPE;
    if (size <= 0)
        return socket_failure(err);
    int fd = -1;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&packet);
    if (rights && rights->cmsg_level == SOL_SOCKET && rights->cmsg_type == SCM_RIGHTS)
        memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    if (packet.msg_flags & (MSG_TRUNC | MSG_CTRUNC)) {
        keel_close(&fd);
        errno = packet.msg_flags & MSG_TRUNC ? EMSGSIZE : EMFILE;
        return keel_fail(err, KEEL_ESYS, "%s",
                         packet.msg_flags & MSG_TRUNC ? "oversized message on the job's socket"
                                                      : "out of file descriptors; raise `ulimit -n`");
    }
    *size_out = (size_t)size;
    *fd_out = fd;
    return KEEL_OK;
}
