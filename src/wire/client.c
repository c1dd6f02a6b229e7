#include "wire/client.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "wire/socket.h"

#define TIME_TO_BE_KILLED_MS 10000

struct keel_client {
    int socket;
    pthread_mutex_t asking; /* answers carry no number, so there is one request at a time */
    _Atomic int broken_by;  /* an errno value, or 0 */
};

int keel_client_open(const char *socket_name, struct keel_client **client_out, struct keel_error *err)
{
    struct keel_client *client = calloc(1, sizeof *client);
    if (!client)
        return keel_fail_nomem(err);
    int rc = keel_socket_connect(socket_name, &client->socket, err);
    if (rc != KEEL_OK) {
        free(client);
        return rc;
    }
    pthread_mutex_init(&client->asking, NULL);
    *client_out = client;
    return KEEL_OK;
}

void keel_client_close(struct keel_client *client)
{
    if (!client)
        return;
    close(client->socket);
    pthread_mutex_destroy(&client->asking);
    free(client);
}

/* After a lost notice the job would wait for ever, and after an unread answer each request would get the
 * answer to the one before. So the connection ends, and with it this process's part in the job. */
static void break_off(struct keel_client *client)
{
    atomic_compare_exchange_strong(&client->broken_by, &(int){0}, errno ? errno : EIO);
    shutdown(client->socket, SHUT_RDWR);
}

int keel_client_fail_lost(const struct keel_client *client, struct keel_error *err)
{
    if (client && client->broken_by)
        return keel_fail(err, KEEL_ESYS, "cannot use the job's socket: %s", strerror(client->broken_by));
    return keel_fail(err, KEEL_EENDED, "the job is over: its agent is gone");
}

int keel_client_ask(struct keel_client *client, const struct keel_message *request,
                    struct keel_message *answer, struct keel_error *err)
{
    pthread_mutex_lock(&client->asking);
    int rc = keel_message_send(client->socket, request, err);
    if (rc == KEEL_OK && (rc = keel_message_receive(client->socket, answer, err)) == KEEL_ESYS)
        break_off(client);
    pthread_mutex_unlock(&client->asking);
    if (rc == KEEL_EENDED && client->broken_by)
        return keel_client_fail_lost(client, err);
    if (rc == KEEL_OK && answer->header.code < 0) {
        rc = keel_fail(err, answer->header.code, "%s", (const char *)answer->payload);
        keel_message_clear(answer);
    }
    return rc;
}

void keel_client_tell(struct keel_client *client, const struct keel_message *notice)
{
    int rc = client ? keel_message_send(client->socket, notice, NULL) : KEEL_OK;
    if (rc != KEEL_OK && rc != KEEL_EENDED)
        break_off(client);
}

void keel_client_fatal(struct keel_client *client, uint32_t epoch, enum keel_fault_kind kind,
                       const int *culprits, int count, const char *text)
{
    struct keel_message notice = keel_message_of(KEEL_MSG_FATAL, epoch);
    size_t list_size = (size_t)count * sizeof *culprits, text_size = strlen(text) + 1;
    char *payload = malloc(list_size + text_size);
    notice.header.fatal.kind = kind;
    if (payload) {
        if (count > 0)
            memcpy(payload, culprits, list_size);
        memcpy(payload + list_size, text, text_size);
        notice.header.fatal.culprits = count;
        notice.payload = payload;
        notice.size = list_size + text_size;
    } else {
        notice.payload = (void *)text;
        notice.size = text_size;
    }
    keel_client_tell(client, &notice);
    free(payload);
    if (client && kind == KEEL_FAULT_MEMORY)
        TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = client->socket}, 1, TIME_TO_BE_KILLED_MS));
}

bool keel_client_lost(const struct keel_client *client)
{
    struct pollfd hangup = {.fd = client ? client->socket : -1};
    return poll(&hangup, 1, 0) > 0;
}
