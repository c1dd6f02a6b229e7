/* The data path between nodes: a reliable datagram endpoint of libfabric, which is loaded on first use.
 *
 * libfabric does not report a dead peer reliably, so nothing here waits: a transfer to one may stay pending
 * for ever. The caller leaves by entering the next epoch, which has a new endpoint and new memory keys.
 * One thread at a time may call these. */
#pragma once

#include "base/settings.h"
#include "wire/message.h"

/* Over TCP a message of up to this size leaves at once. A longer one first waits for its receive, which takes
 * a round trip, and is then not copied. */
#define KEEL_NET_EAGER_SIZE (129 * 1024)

struct keel_net;
struct keel_window;

/* The caller's, and untouched by it from the post until `status` is no longer KEEL_PENDING. */
struct keel_transfer {
    /* KEEL_PENDING, KEEL_OK, KEEL_EPEER, or KEEL_EMISMATCH if only a message's beginning had room. */
    _Atomic int status;
    size_t size; /* of a received message, as it was sent */
    void *inner[24];
};

/* What a peer needs to reach a window. It may be copied as bytes. */
struct keel_window_key {
    uint64_t key, base, size, epoch;
};

/* `host_address` is a numeric IP address of this machine, and picks the interface where that applies.
 * Whichever thread polls rings `bell` when a transfer has ended. */
int keel_net_open(const struct keel_net_options *options, const char *host_address, _Atomic uint32_t *bell,
                  struct keel_net **net, struct keel_error *err);
void keel_net_close(struct keel_net *net);

/* End the last epoch, and open this one's endpoint. */
int keel_net_enter(struct keel_net *net, uint32_t epoch, struct keel_address *own, struct keel_error *err);

/* End the epoch: pending transfers fail with KEEL_EPEER, their buffers are free, and windows are gone. */
void keel_net_leave(struct keel_net *net);

/* Peers are indexes into this table, which must hold the own address and outlive the epoch. A peer costs
 * nothing until it is used. Before this call, transfers fail with KEEL_EPEER. */
void keel_net_set_peers(struct keel_net *net, const struct keel_address *peers, int count);

/* Posts cannot fail, and take any size and any memory. Messages from one peer with one tag are received in
 * the order of their sending, and never hold up those with other tags. Any send may wait for its receive.
 * A send that has ended reaches its peer even if this process then exits, unless it leaves messages unread.
 */
void keel_net_send(struct keel_net *net, int peer, uint64_t tag, const void *data, size_t size,
                   struct keel_transfer *transfer);
void keel_net_receive(struct keel_net *net, int peer, uint64_t tag, void *data, size_t capacity,
                      struct keel_transfer *transfer);

/* A peer whose message with this tag waits for its receive, or -1. No bell rings when one comes. */
int keel_net_find_sender(struct keel_net *net, uint64_t tag);

/* Let peers put to and get from this memory. Conceal it only when none is doing so, and before the next
 * epoch is entered. */
int keel_net_expose(struct keel_net *net, void *memory, size_t size, struct keel_window **window,
                    struct keel_window_key *key, struct keel_error *err);
void keel_net_conceal(struct keel_net *net, struct keel_window *window);

/* A put ends once its bytes are in the peer's memory. */
void keel_net_put(struct keel_net *net, int peer, struct keel_window_key key, size_t offset, const void *data,
                  size_t size, struct keel_transfer *transfer);
void keel_net_get(struct keel_net *net, int peer, struct keel_window_key key, size_t offset, void *data,
                  size_t size, struct keel_transfer *transfer);

/* Answers a call, in whichever thread moves the net, and must not use the net. Returns the answer's size. */
typedef size_t keel_net_server(void *context, const void *request, size_t size, void *answer);

/* The server stays for all epochs. Without one, answers are empty. */
void keel_net_serve(struct keel_net *net, keel_net_server *server, void *context);

/* The most bytes in a request or an answer. The server finds both aligned to 8 bytes. */
size_t keel_net_call_size(const struct keel_net *net);

/* The server finds the two parts joined. A head that has a tail is copied, so keep that one short. */
struct keel_net_request {
    const void *head, *tail;
    size_t head_size, tail_size;
};

/* A call ends once its answer has come, and the transfer has that one's size. */
void keel_net_call(struct keel_net *net, int peer, struct keel_net_request request, void *answer,
                   size_t capacity, struct keel_transfer *transfer);

/* The provider's name if it crashes under puts and gets that cross each other, else NULL. */
const char *keel_net_fragile_provider(const struct keel_net *net);

enum keel_net_atomic_kind { KEEL_NET_SUM, KEEL_NET_FETCH_SUM, KEEL_NET_SWAP, KEEL_NET_COMPARE_SWAP };

/* Each member begins with one number of the operation's type. */
struct keel_net_operands {
    uint64_t operand, expected, before;
};

struct keel_net_atomic {
    enum keel_net_atomic_kind kind;
    enum keel_type type; /* a signed integer or a float, of 32 or 64 bits */
    void *data;          /* the numbers of a sum; for the others, a struct keel_net_operands */
    size_t size;         /* in the window */
};

/* The most bytes that the provider takes in one such operation: 0 if it lacks it, or outside an epoch. */
size_t keel_net_atomic_limit(struct keel_net *net, enum keel_net_atomic_kind kind, enum keel_type type);

/* Whether the provider's atomics are also atomic with those of the target's processors. */
bool keel_net_atomics_are_coherent(const struct keel_net *net);

/* It ends once the peer's memory has changed. */
void keel_net_atomic(struct keel_net *net, int peer, struct keel_window_key key, size_t offset,
                     struct keel_net_atomic atomic, struct keel_transfer *transfer);

/* Start the progress thread that the options have not asked for. */
int keel_net_start_thread(struct keel_net *net, struct keel_error *err);

/* Print a line, if the log level is at least that of information. */
void keel_net_inform(const struct keel_net *net, const char *text);

/* Whether libfabric has reported any failure in this epoch. */
bool keel_net_has_failed(const struct keel_net *net);
/* Whether memory has run out in this epoch. Some transfers, here or at a peer, may then never end. */
bool keel_net_has_starved(const struct keel_net *net);

/* Returns whether any transfer has ended since the last call. */
bool keel_net_progress(struct keel_net *net);

/* The caller has armed the bell and will not poll for a while. Returns how long it may sleep on the bell:
 * KEEL_NEVER if the progress thread takes over. */
int64_t keel_net_rest(struct keel_net *net);
