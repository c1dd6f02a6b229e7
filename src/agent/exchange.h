/* What the agents that hold places exchange for their ranks: fences, and questions with answers.
 *
 * All of it belongs to one start of all ranks (agent->course.starts): the next start, or the loss of the
 * place, drops it. Lost packets are sent again. A job of one node takes the same path, and sends nothing.
 *
 * For the agent's main thread, while it holds a place. Arguments are copied. Every fence and question ends in
 * exactly one call of its `on_end`: from the event loop, never from inside the call that began it, and with
 * KEEL_EXCHANGE_DROPPED from inside keel_place_enter or keel_place_drop. Handlers may call any of these. */
#pragma once

#include "control/view.h"

struct keel_agent;

enum keel_exchange_status { KEEL_EXCHANGE_DONE, KEEL_EXCHANGE_TIMED_OUT, KEEL_EXCHANGE_DROPPED };

/* Valid during the call. Keep `data` with keel_blob_share, and drop it on the main thread. */
struct keel_exchange_end {
    enum keel_exchange_status status;
    struct keel_blob *data; /* if done: all parts end to end in the order of the places, or the answer */
};

struct keel_exchange_call {
    const void *data; /* this place's part, or the question; of any size */
    size_t size;
    int64_t timeout_ns; /* 0: PMIxTimeout */
    void (*on_end)(void *context, const struct keel_exchange_end *end);
    void *context;
};

/* Fences with the same name and places are matched in the order in which each place enters them. Others run
 * side by side. The first timeout ends a fence on all its places, even those that enter later. */
struct keel_exchange_fence {
    const void *name; /* any bytes */
    size_t name_size;
    const int *places; /* in any order, repeats allowed, with this one among them; NULL for all */
    int place_count;
    bool barrier;   /* the ranks asked for no data: PMIxFenceBarrier applies. A part is still carried. */
    bool for_epoch; /* Keel's own: dropped with the epoch, never timed out, never sent unencrypted */
};

void keel_exchange_enter(struct keel_agent *agent, struct keel_exchange_fence fence,
                         struct keel_exchange_call call);

/* Put a question to the server of a place, which may be this one. */
void keel_exchange_ask(struct keel_agent *agent, int place, struct keel_exchange_call call);

/* Returns true if it has answered or will, or false to get the question again a little later. */
typedef bool keel_exchange_server(void *context, uint64_t ticket, int place, const void *question,
                                  size_t size);

/* Holds across starts. With NULL, questions wait. */
void keel_exchange_serve(struct keel_agent *agent, keel_exchange_server *server, void *context);

/* A ticket of an earlier start is ignored. */
void keel_exchange_answer(struct keel_agent *agent, uint64_t ticket, const void *answer, size_t size);

/* For the agent itself. The first is due in each epoch, and the second when the place is dropped. */
void keel_exchange_advance(struct keel_agent *agent);
void keel_exchange_forget(struct keel_agent *agent);
void keel_exchange_reconfigure(struct keel_agent *agent);
void keel_exchange_on_packet(struct keel_agent *agent, const struct keel_packet *packet);
void keel_exchange_close(struct keel_agent *agent);
