/* Runs a rank's collectives, sends and receives. It has no thread: whoever waits advances everything. */
#pragma once

#include "base/settings.h"
#include "board/awaiting.h"
#include "board/board.h"
#include "fabric/ring.h"
#include "wire/client.h"

/* Every operation is stamped with its place in the program, so that one from another step never passes
 * for its counterpart. */
#define KEEL_STAMP_PROLOGUE 0u
#define KEEL_STAMP_BETWEEN (UINT32_MAX - 1) /* between steps: saving, voting, loading */
#define KEEL_STAMP_EPILOGUE UINT32_MAX

static inline uint32_t keel_stamp_of_step(uint64_t step)
{
    return (uint32_t)(step % (KEEL_STAMP_BETWEEN - 1)) + 1;
}

/* An operation, with the arguments that keel.h describes. */
struct keel_op {
    enum keel_call_kind kind;
    enum keel_type type;
    enum keel_reduction reduction;
    int root; /* the tag, in a send or receive */
    int peer;
    const void *in;
    void *out;
    size_t count;
    const size_t *in_counts, *out_counts;
    /* If set, called with the engine locked once the operation has succeeded. */
    void (*on_success)(void *context, void *out);
    void *context;
};

struct keel_engine;

/* `owner` is what keel_group_owner and keel_request_owner return. */
struct keel_engine *keel_engine_create(struct keel_board *board, int rank, struct keel_client *client,
                                       uint32_t epoch, struct keel_check_options checks, void *owner);

/* In a job of several nodes: open the net. From then on the engine meets the other ranks in every epoch. */
int keel_engine_connect(struct keel_engine *engine, const struct keel_net_options *options,
                        struct keel_error *err);

/* Also frees the groups that are left. */
void keel_engine_destroy(struct keel_engine *engine);

/* Fail what is left of the old epoch and drop its memory. Groups attach again on their next use. */
void keel_engine_enter(struct keel_engine *engine, uint32_t epoch);

void keel_engine_stamp(struct keel_engine *engine, uint32_t stamp);

/* End the prologue or a step: wait until no operation is in progress, and show the peers that no more will
 * come under this stamp. Each request keeps its own result. The stamp becomes KEEL_STAMP_BETWEEN. */
void keel_engine_close_stamp(struct keel_engine *engine);

/* KEEL_OK while the engine's epoch is the board's; otherwise the error that operations get. */
int keel_engine_check(struct keel_engine *engine, struct keel_error *err);

/* Wait for a change on the board: `done` is asked at first and after every ring of this rank's bell.
 * Advances operations meanwhile, fails as one would, and gives KEEL_PENDING at the deadline. */
int keel_engine_await(struct keel_engine *engine, enum keel_wait kind, bool (*done)(void *context),
                      void *context, int64_t deadline, struct keel_error *err);

/* Wait for one rank, and advance operations and the net meanwhile. `done` is called with the engine locked.
 * After a failure the net has been stopped. */
int keel_engine_await_rank(struct keel_engine *engine, struct keel_awaiting *awaiting,
                           struct keel_error *err);

/* NULL in a job of one node. */
struct keel_net *keel_engine_net(const struct keel_engine *engine);

/* Groups of the same ranks are told apart by `ordinal`, and else by the order of their opening.
 * `capacity` is the size of a staging slot. */
int keel_group_open(struct keel_engine *engine, const int *ranks, int size, uint64_t ordinal, size_t capacity,
                    struct keel_group **group, struct keel_error *err);

/* Name and map a new group now. One that shares its ranks and ordinal with another needs this. */
int keel_group_attach(struct keel_group *group, struct keel_error *err);

/* Have the group compare and await its operations, but move none of their data: another library does. */
void keel_group_only_announce(struct keel_group *group);

void *keel_group_owner(const struct keel_group *group);
/* Stands for the group in the record of the prologue, and so in checkpoints. Another group may have it too.
 */
uint64_t keel_group_mark(const struct keel_group *group);
const int *keel_group_members(const struct keel_group *group); /* world ranks */

/* Check an operation's arguments. The next three take checked operations only. */
int keel_op_check(const struct keel_group *group, const struct keel_op *op, struct keel_error *err);

struct keel_call keel_op_call(const struct keel_group *group, const struct keel_op *op);

/* The bytes at op->out that hold this rank's result. */
size_t keel_op_result_size(const struct keel_group *group, const struct keel_op *op);

/* Start an operation; with request NULL, also wait for it. */
int keel_op_start(struct keel_group *group, const struct keel_op *op, struct keel_request **request,
                  struct keel_error *err);

/* A request that has succeeded already. */
int keel_request_done(struct keel_group *group, struct keel_request **request, struct keel_error *err);

/* Like keel_wait. A deadline of 0 only looks. Also gives KEEL_PENDING once *give_up, if there is one, is
 * set and the bell rung. */
int keel_request_wait(struct keel_request *request, int64_t deadline, const _Atomic bool *give_up,
                      struct keel_error *err);

void *keel_request_owner(const struct keel_request *request);

/* As in "all-reduce (sum) of 8 float32". */
void keel_call_describe(struct keel_call call, char *text, size_t size);
