/* A transfer is carried out by operations, each of which is one call of libfabric.
 *
 * Messages are matched here and not by the provider, because TCP's stop reading a connection at a message
 * that nobody expects, and close it at one that is too long. Packets go to buffers that are always posted.
 * A packet holds a short message or offers a long one. The receiver posts a tagged receive for each piece of
 * a long message, and only then grants that piece. So the provider need keep no order and know no sources. */
#pragma once

#include <pthread.h>
#include <rdma/fi_domain.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "fabric/net.h"
#include "fabric/net_provider.h"

enum keel_net_level { KEEL_NET_ERROR, KEEL_NET_WARNING, KEEL_NET_INFO, KEEL_NET_DEBUG, KEEL_NET_TRACE };

enum keel_packet_kind {
    KEEL_PACKET_MESSAGE,
    KEEL_PACKET_OFFER,
    KEEL_PACKET_GRANT,
    KEEL_PACKET_CALL,
    KEEL_PACKET_ANSWER, /* its tag is the number of the call's packet */
};

/* The bytes of a message, a call or an answer follow it. */
struct keel_packet {
    uint32_t epoch, kind;
    int32_t from;
    uint32_t number;    /* counts the packets from one peer to another */
    uint64_t consumed;  /* the cost of all short messages that the sender has received from this peer */
    uint64_t tag, size; /* of the message; in a grant, of the piece */
    struct {
        uint64_t offer;  /* its number */
        uint64_t offset; /* of the piece */
        uint64_t wanted; /* in all pieces */
    } grant;
};

/* What a transfer's `inner` holds. */
struct keel_errand {
    LIST_ENTRY(keel_errand) pending;
    TAILQ_ENTRY(keel_errand) waiting; /* for a message, for grants, or for an answer */
    struct keel_transfer *transfer;
    struct keel_peer *peer;
    char *data;
    size_t size, granted, moved; /* it ends once `size` bytes have moved, or failed to */
    uint64_t tag;
    uint32_t offer;
    int outcome;
};

enum keel_net_op_kind {
    KEEL_NET_PACKET_IN,
    KEEL_NET_PACKET_OUT,
    KEEL_NET_PIECE_IN,
    KEEL_NET_PIECE_OUT,
    KEEL_NET_PUT,
    KEEL_NET_GET,
    KEEL_NET_ATOMIC,
};

struct keel_net_op {
    struct fi_context2 context; /* first, as completions point to it */
    LIST_ENTRY(keel_net_op) all;
    TAILQ_ENTRY(keel_net_op) queued; /* in a backlog, or unused */
    enum keel_net_op_kind kind;
    struct keel_peer *peer;
    struct keel_errand *errand; /* or NULL */
    char *data;
    size_t size;
    uint64_t tag, key, address;
    enum keel_net_atomic_kind atomic_kind;
    enum keel_type atomic_type;
    bool roomy;    /* a short message fits behind its packet */
    size_t filled; /* so many of its bytes, at most, are there; the rest is at `data` */
    struct fid_mr *data_region, *packet_region; /* where the provider wants local memory registered */
    struct keel_packet packet;                  /* last, as room for a short message may follow */
};

/* Operations for which the provider had no room, in order. */
struct keel_backlog {
    TAILQ_HEAD(, keel_net_op) ops;
    LIST_ENTRY(keel_backlog) stalled;
    int64_t since, retry_at;
};

/* A packet that came before its turn, or before its receive. */
struct keel_arrival {
    TAILQ_ENTRY(keel_arrival) link;
    struct keel_packet packet; /* last, as above */
};

struct keel_peer {
    int index;
    fi_addr_t address;
    bool broken; /* a packet was lost, so no later one may count */
    struct keel_backlog backlog;
    uint32_t packets_out, packets_in;
    uint64_t spent, refunded, consumed; /* costs of short messages: sent, known to be received, received */
    TAILQ_HEAD(, keel_errand) receives, offers, calls;
    TAILQ_HEAD(, keel_arrival) early, unexpected;
};

struct keel_window {
    LIST_ENTRY(keel_window) link;
    struct fid_mr *region;
};

/* All that lasts for one epoch. */
struct keel_endpoint {
    uint32_t epoch;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_ep *ep;
    struct fid_wait *wait_set; /* or NULL */
    int wait_fd;               /* or -1 */
    struct keel_address own;
    const struct keel_address *addresses;
    struct keel_peer **peers; /* NULL until they are set; each NULL until it is used */
    int count, self;
    _Atomic bool failed; /* any operation has */
    _Atomic bool starved;
    uint64_t pieces;
    size_t unexpected; /* messages, of all peers */
    struct keel_backlog receives;
    LIST_HEAD(, keel_backlog) stalled;
    LIST_HEAD(, keel_errand) pending;
    LIST_HEAD(, keel_net_op) ops;
    TAILQ_HEAD(, keel_net_op) unused[2]; /* by whether they are roomy */
    LIST_HEAD(, keel_window) windows;
};

struct keel_net_thread {
    pthread_t id;
    int kick_fd; /* or -1, without a thread */
    bool stopping;
    bool napping;          /* it does not watch the endpoint */
    _Atomic bool polled;   /* by the caller, since the thread last looked and since the caller last rested */
    _Atomic bool relieved; /* the caller has rested, and not polled since: its processor is free */
    int64_t sleeps_until;
    int64_t looked_at, may_linger_at;
    int64_t lingers_until; /* it polls, though nothing has come */
};

struct keel_net {
    struct keel_provider provider;
    int log_level;
    size_t eager_size, piece_size;
    uint64_t tag_mask;
    bool registers; /* local memory */
    bool copies;    /* short messages into their packets */
    _Atomic uint32_t *bell;
    keel_net_server *server;
    void *server_context;
    pthread_mutex_t lock;
    struct keel_endpoint end;
    uint64_t endings, endings_told;
    int64_t active_at; /* when a sleeper last found that something had happened */
    uint64_t completions, completions_seen;
    struct keel_net_thread thread;
    size_t batch;
    struct fi_cq_msg_entry entries[];
};

static inline size_t keel_packet_size(const struct keel_packet *packet)
{
    bool carries = packet->kind != KEEL_PACKET_OFFER && packet->kind != KEEL_PACKET_GRANT;
    return sizeof *packet + (carries ? packet->size : 0);
}

/* For want of memory, something has been dropped that a peer may wait for. */
void keel_net_starve(struct keel_net *net);

#define keel_net_say(net, level, ...)                                                                        \
    ((int)(level) <= (net)->log_level ? keel_net_print(level, __VA_ARGS__) : (void)0)
void keel_net_print(enum keel_net_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* net_endpoint.c. These and the following are called with the lock held. */
int keel_endpoint_open(struct keel_net *net, uint32_t epoch, struct keel_error *err);
void keel_endpoint_close(struct keel_net *net);
/* Whether all that happens from now on will show on wait_fd. It may end transfers. */
bool keel_endpoint_may_sleep(struct keel_net *net);

/* net_registry.c. The first returns 0 or libfabric's negative code. */
int keel_endpoint_register(struct keel_net *net, void *memory, size_t size, uint64_t access,
                           struct fid_mr **region);
/* NULL if there is no such peer, or it cannot be reached. */
struct keel_peer *keel_endpoint_peer(struct keel_net *net, int index);

/* net_ops.c */
/* NULL, and logged, for lack of memory. */
struct keel_net_op *keel_net_op_new(struct keel_net *net, enum keel_net_op_kind kind, struct keel_peer *peer);
/* The same for a packet whose bytes are to be written behind it. */
struct keel_net_op *keel_net_op_new_filled(struct keel_net *net, struct keel_peer *peer);
void keel_net_op_submit(struct keel_net *net, struct keel_net_op *op);
/* Cover the errand's bytes with operations like `model`, whose address is that of the first. */
void keel_errand_split(struct keel_net *net, struct keel_errand *errand, const struct keel_net_op *model);
/* Count `size` more bytes as done, which may end the transfer. */
void keel_errand_advance(struct keel_net *net, struct keel_errand *errand, size_t size, bool failed);
void keel_errand_end(struct keel_net *net, struct keel_errand *errand, int status);
/* `cause` is 0 or libfabric's positive code. */
void keel_net_op_finish(struct keel_net *net, struct keel_net_op *op, int cause);
void keel_packet_submit(struct keel_net *net, struct keel_net_op *op, struct keel_packet packet);
/* Only a message has an errand that ends with its packet. */
void keel_packet_send(struct keel_net *net, struct keel_peer *peer, struct keel_packet packet,
                      const void *bytes, struct keel_errand *errand);
void keel_piece_grant(struct keel_net *net, const struct keel_net_op *piece);
void keel_net_retry_due(struct keel_net *net);
/* When a backlog is next due, or KEEL_NEVER. */
int64_t keel_net_next_retry(const struct keel_net *net);

/* net_messages.c */
void keel_errand_send(struct keel_net *net, struct keel_errand *errand);
struct keel_arrival *keel_peer_find_unexpected(const struct keel_peer *peer, uint64_t tag);
void keel_errand_receive(struct keel_net *net, struct keel_errand *errand);
void keel_errand_call(struct keel_net *net, struct keel_errand *errand, struct keel_net_request request);
void keel_packet_take(struct keel_net *net, const struct keel_packet *packet, size_t size);

/* net_poll.c. Returns whether anything has completed. */
bool keel_net_poll(struct keel_net *net);
/* After polling, ring if a transfer has ended: its owner may be another thread, and asleep. */
void keel_net_announce(struct keel_net *net, uint64_t endings_before);

/* net_atomics.c */
ssize_t keel_net_post_atomic(struct keel_net *net, struct keel_net_op *op, void *descriptor);

/* net_thread.c. Stopping takes the lock itself. */
void keel_net_thread_stop(struct keel_net *net);
void keel_net_thread_kick(struct keel_net *net);
/* Wake the thread if it would sleep past a retry. */
void keel_net_thread_remind(struct keel_net *net);
