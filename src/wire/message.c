#include "wire/message.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/memfd.h"
#include "base/util.h"
#include "wire/socket.h"

/* A larger payload might not fit the socket's buffer, and travels in a memory file. */
#define INLINE_PAYLOAD (32 * KEEL_KIB)

struct frame {
    struct keel_header header;
    uint64_t size;
};

struct keel_message keel_message_of(enum keel_message_type type, uint32_t epoch)
{
    struct keel_message message;
    memset(&message, 0, sizeof message);
    message.header.version = KEEL_WIRE_VERSION;
    message.header.type = type;
    message.header.epoch = epoch;
    message.fd = -1;
    return message;
}

static int send_spilled(int socket, struct frame *frame, const void *payload, struct keel_error *err)
{
    struct iovec part = {frame, sizeof *frame};
    int fd = -1, rc = keel_memfd_create("keel-message", &fd, err);
    if (rc == KEEL_OK)
        rc = keel_memfd_reserve(fd, frame->size, err);
    if (rc == KEEL_OK)
        rc = keel_memfd_write(fd, payload, frame->size, 0, err);
    if (rc == KEEL_OK)
        rc = keel_socket_send(socket, &part, 1, &fd, 1, err);
    keel_close(&fd);
    return rc;
}

int keel_message_send(int socket, const struct keel_message *message, struct keel_error *err)
{
    struct frame frame = {message->header, message->size};
    if (message->size > INLINE_PAYLOAD)
        return send_spilled(socket, &frame, message->payload, err);
    struct iovec parts[] = {{&frame, sizeof frame}, {message->payload, message->size}};
    return keel_socket_send(socket, parts, 2, &message->fd, message->fd >= 0, err);
}

static int check_frame(const struct frame *frame, size_t received, int fd, struct keel_error *err)
{
    struct stat spill;
    if (received >= sizeof frame->header.version && frame->header.version != KEEL_WIRE_VERSION)
        return keel_fail(err, KEEL_EINVAL, "`keel run` and the program's libkeel are of different releases");
    if (received >= sizeof *frame) {
        if (frame->size <= INLINE_PAYLOAD && frame->size == received - sizeof *frame)
            return KEEL_OK;
        if (frame->size > INLINE_PAYLOAD && fd >= 0 && fstat(fd, &spill) == 0 &&
            (uint64_t)spill.st_size == frame->size)
            return KEEL_OK;
    }
    return keel_fail(err, KEEL_EINVAL, "malformed message of %zu bytes", received);
}

static int take_payload(struct keel_message *message, const char *inline_payload, struct keel_error *err)
{
    char *payload = message->payload = malloc(message->size + 1);
    if (!payload)
        return keel_fail_nomem(err);
    payload[message->size] = '\0';
    if (message->size <= INLINE_PAYLOAD) {
        memcpy(payload, inline_payload, message->size);
        return KEEL_OK;
    }
    int rc = keel_memfd_read(message->fd, payload, message->size, 0, err);
    keel_close(&message->fd);
    return rc;
}

int keel_message_receive(int socket, struct keel_message *message, struct keel_error *err)
{
    struct {
        struct frame frame;
        char payload[INLINE_PAYLOAD];
    } packet;
    struct keel_message taken = {.fd = -1};
    size_t received;
    int rc = keel_socket_receive(socket, &packet, sizeof packet, &received, &taken.fd, err);
    if (rc != KEEL_OK)
        return rc;
    if ((rc = check_frame(&packet.frame, received, taken.fd, err)) == KEEL_OK) {
        taken.header = packet.frame.header;
        taken.size = packet.frame.size;
        rc = take_payload(&taken, packet.payload, err);
    }
    if (rc == KEEL_OK)
        *message = taken;
    else
        keel_message_clear(&taken);
    return rc;
}

void keel_message_clear(struct keel_message *message)
{
    free(message->payload);
    message->payload = NULL;
    keel_close(&message->fd);
}

const char *keel_fault_kind_name(enum keel_fault_kind kind)
{
    static const char *const names[] = {
        [KEEL_FAULT_KILLED] = "killed",     [KEEL_FAULT_EXITED] = "exited",   [KEEL_FAULT_STUCK] = "stuck",
        [KEEL_FAULT_MISMATCH] = "mismatch", [KEEL_FAULT_MEMORY] = "memory",   [KEEL_FAULT_LINK] = "link",
        [KEEL_FAULT_NODE] = "node",         [KEEL_FAULT_STOPPED] = "stopped", [KEEL_FAULT_ABSENT] = "absent",
        [KEEL_FAULT_SLOW] = "slow",
    };
    return names[kind];
}
