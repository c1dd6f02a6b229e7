/* Direct links, and the greeting by which two agents learn what more they have in common than a TLS link: an
 * architecture, for PMIxDirectSameArch, and UCX. Each side decides by its own settings how it sends, and
 * reads whatever comes. */
#include "agent/exchange_internal.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "link/ucx.h"

struct held {
    struct keel_letter letter;
    struct keel_blob *data;
};

/* The architecture, and then the address of the UCX port, if there is one. */
static void send_greeting(struct keel_exchange *exchange, struct keel_way *way, bool wants_one)
{
    struct iovec address = exchange->ucx ? keel_ucx_address(exchange->ucx) : (struct iovec){"", 0};
    struct keel_blob *data = keel_blob_create(KEEL_ARCHITECTURE_SIZE + address.iov_len);
    keel_letter_architecture(data->data);
    memcpy(data->data + KEEL_ARCHITECTURE_SIZE, address.iov_base, address.iov_len);
    keel_parcel_send(exchange, way, true,
                     &(struct keel_letter){.kind = KEEL_LETTER_GREETING, .type = wants_one}, data);
    keel_blob_drop(data);
    way->greeted = true;
}

void keel_direct_greet(struct keel_exchange *exchange, struct keel_way *way)
{
    send_greeting(exchange, way, true);
}

static void release_blob(void *blob)
{
    keel_blob_drop(blob);
}

/* Until the other's greeting has come, one more goes with each letter: the last may have been lost. */
void keel_direct_send(struct keel_exchange *exchange, struct keel_way *way, struct keel_letter letter,
                      struct keel_blob *data)
{
    const struct keel_mpi_options *mpi = &exchange->agent->config->mpi;
    bool for_ucx = exchange->ucx && letter.kind == KEEL_LETTER_FENCE;
    if (!way->heard && (for_ucx || mpi->direct_same_arch))
        keel_direct_greet(exchange, way);
    if (!way->heard && for_ucx) {
        keel_bytes_append(&way->held, &(struct held){letter, keel_blob_share(data)}, sizeof(struct held));
        return;
    }
    letter.native = mpi->direct_same_arch && way->same_architecture;
    if (!for_ucx || !way->ucx) {
        keel_parcel_send(exchange, way, true, &letter, data);
        return;
    }
    char head[KEEL_LETTER_SIZE];
    keel_letter_write(&letter, head);
    keel_ucx_send(way->ucx, (struct iovec){head, sizeof head},
                  data ? (struct iovec){data->data, data->size} : (struct iovec){0}, release_blob,
                  keel_blob_share(data));
}

/* With no exchange, they are only dropped. */
static void release_held(struct keel_exchange *exchange, struct keel_way *way)
{
    struct keel_bytes list = way->held;
    way->held = (struct keel_bytes){0};
    for (size_t i = 0; i < list.size / sizeof(struct held); i++) {
        const struct held *held = (const struct held *)list.data + i;
        if (exchange)
            keel_direct_send(exchange, way, held->letter, held->data);
        keel_blob_drop(held->data);
    }
    keel_bytes_free(&list);
}

static void compare_architectures(struct keel_exchange *exchange, struct keel_way *way, const char *other)
{
    struct keel_agent *agent = exchange->agent;
    char own[KEEL_ARCHITECTURE_SIZE];
    keel_letter_architecture(own);
    way->same_architecture = strncmp(own, other, sizeof own) == 0;
    if (way->same_architecture || !agent->config->mpi.direct_same_arch || exchange->told_architecture)
        return;
    exchange->told_architecture = true;
    keel_agent_say(agent, KEEL_WARNING,
                   "PMIxDirectSameArch is set, but node %d is %.*s, and node %d is %s: headers between them "
                   "stay portable",
                   way->seat.node, (int)sizeof own, other, (int)agent->config->node_rank, own);
}

static void drop_ucx(struct keel_way *way)
{
    keel_ucx_disconnect(way->ucx);
    way->ucx = NULL;
}

static void on_ucx_failure(void *owner, void *tag, const char *why)
{
    struct keel_exchange *exchange = owner;
    struct keel_way *way = tag;
    /* The end of a link that had nothing to deliver is that of its agent, which is told otherwise. */
    if (why)
        keel_agent_say(exchange->agent, KEEL_WARNING,
                       "UCX does not reach node %d, so fences take the TLS link to it: %s", way->seat.node,
                       why);
    drop_ucx(way);
}

void keel_direct_on_greeting(struct keel_exchange *exchange, struct keel_way *way,
                             const struct keel_letter *letter, const struct keel_blob *data)
{
    struct keel_error err;
    if (data->size < KEEL_ARCHITECTURE_SIZE)
        return;
    struct iovec address = {(char *)data->data + KEEL_ARCHITECTURE_SIZE, data->size - KEEL_ARCHITECTURE_SIZE};
    keel_direct_follow_settings(exchange);
    compare_architectures(exchange, way, data->data);
    if (letter->type)
        send_greeting(exchange, way, false);
    if (way->ucx && !keel_ucx_is_at(way->ucx, address))
        drop_ucx(way);
    if (exchange->ucx && !way->ucx && address.iov_len &&
        keel_ucx_connect(exchange->ucx, address, way, &way->ucx, &err) != KEEL_OK)
        on_ucx_failure(exchange, way, err.text);
    way->heard = true;
    release_held(exchange, way);
}

void keel_direct_forget(struct keel_way *way)
{
    drop_ucx(way);
    release_held(NULL, way);
    way->greeted = way->heard = way->same_architecture = false;
}

/* UCX proves nothing about a sender, so it brings the ranks' fences and nothing else. */
static void on_ucx_message(void *context, struct iovec head, struct iovec body)
{
    struct keel_exchange *exchange = context;
    struct keel_letter letter;
    if (!keel_letter_read(head.iov_base, head.iov_len, &letter) || letter.kind != KEEL_LETTER_FENCE)
        return;
    struct keel_blob *data = keel_blob_of(body.iov_base, body.iov_len);
    keel_exchange_note_arrival(exchange, &letter, data->size, "UCX");
    exchange->hear(exchange, &letter, data);
    keel_blob_drop(data);
}

void keel_direct_close(struct keel_exchange *exchange)
{
    for (struct keel_way *way = exchange->ways; way; way = way->next)
        drop_ucx(way);
    keel_ucx_close(exchange->ucx);
    free(exchange->ucx_settings);
    exchange->ucx = NULL;
    exchange->ucx_settings = NULL;
}

static void open_ucx(struct keel_exchange *exchange)
{
    struct keel_agent *agent = exchange->agent;
    const struct keel_mpi_options *mpi = &agent->config->mpi;
    struct keel_ucx_options options = {.devices = mpi->net_devices_ucx,
                                       .transports = mpi->tls_ucx,
                                       .patience_ns =
                                           KEEL_GREATER(agent->config->node_timeout_ns, 5 * KEEL_SECOND),
                                       .on_message = on_ucx_message,
                                       .on_failure = on_ucx_failure,
                                       .owner = exchange};
    struct keel_error err;
    if (keel_ucx_open(agent->base, &options, &exchange->ucx, &err) != KEEL_OK)
        keel_agent_say(
            agent, KEEL_WARNING,
            "PMIxDirectConnUCX is set (PMIxNetDevicesUCX=%s, PMIxTlsUCX=%s), but %s; fences of node %d "
            "take TLS links",
            mpi->net_devices_ucx, mpi->tls_ucx, err.text, (int)agent->config->node_rank);
}

/* Those who knew the old address, or that there was none, are told. */
void keel_direct_follow_settings(struct keel_exchange *exchange)
{
    const struct keel_mpi_options *mpi = &exchange->agent->config->mpi;
    char *settings = NULL;
    if (mpi->direct_conn && mpi->direct_conn_ucx &&
        asprintf(&settings, "%s\n%s", mpi->net_devices_ucx, mpi->tls_ucx) < 0)
        return;
    if (strcmp(settings ? settings : "", exchange->ucx_settings ? exchange->ucx_settings : "") == 0) {
        free(settings);
        return;
    }
    keel_direct_close(exchange);
    if ((exchange->ucx_settings = settings))
        open_ucx(exchange);
    for (struct keel_way *way = exchange->ways; way; way = way->next) {
        way->heard = false;
        if (way->greeted)
            keel_direct_greet(exchange, way);
    }
}
