/* Local packet sockets with abstract names, which leave no file behind. Both ends must be the same user. */
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <keel/keel.h>

#define KEEL_SOCKET_MAX_FDS 4

/* Listening and accepted sockets do not block; a connected one does. */
int keel_socket_listen(const char *name, int *fd_out, struct keel_error *err);
int keel_socket_connect(const char *name, int *fd_out, struct keel_error *err);

/* The same for a stream of bytes, of which neither end blocks. */
int keel_stream_listen(const char *name, int *fd_out, struct keel_error *err);
int keel_stream_connect(const char *name, int *fd_out, struct keel_error *err);

/* KEEL_PENDING if nobody is calling; KEEL_EINVAL if another user was, and has been sent away. */
int keel_socket_accept(int listener, int *fd_out, pid_t *pid_out, struct keel_error *err);

int keel_socket_send(int socket, struct iovec *parts, int part_count, const int *fds, int fd_count,
                     struct keel_error *err);

/* One packet, and the descriptor with it or -1. KEEL_PENDING: nothing yet. KEEL_EENDED: closed. */
int keel_socket_receive(int socket, void *data, size_t capacity, size_t *size_out, int *fd_out,
                        struct keel_error *err);
