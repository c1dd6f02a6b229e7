#include "job/foreign.h"

#include <string.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/memfd.h"
#include "coll/notes.h"
#include "job/job.h"

/* A handle is the group's id with its index in the ledger. A ticket has that index too. */
#define INDEX_MASK ((uint64_t)KEEL_LEDGER_GROUPS - 1)

union ticket {
    uint64_t word;
    struct {
        uint64_t index : 8, is_collective : 1, is_noted : 1, note : 53;
    };
};

static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;

static struct keel_ledger *lock(struct keel_job *job)
{
    pthread_mutex_lock(&writing);
    return job->ledger;
}

static void unlock(void)
{
    pthread_mutex_unlock(&writing);
}

/* NULL if another group has taken its place. */
static struct keel_ledger_group *group_of(struct keel_ledger *ledger, uint64_t handle)
{
    struct keel_ledger_group *group = &ledger->groups[handle & INDEX_MASK];
    return handle && group->id == (handle & ~INDEX_MASK) ? group : NULL;
}

static struct keel_call call_of(int kind, int type, int reduction, int root, uint64_t count)
{
    return (struct keel_call){(uint8_t)kind, (uint8_t)type, (uint16_t)reduction, root, count};
}

int keel_binding_foreign_join(int rank, int world, struct keel_job **job_out, struct keel_error *err)
{
    struct keel_message answer, request = keel_message_of(KEEL_MSG_LEDGER, 0);
    struct keel_job *job;
    int rc = keel_job_join_quietly(rank, world, &job, err);
    if (rc != KEEL_OK || (rc = keel_client_ask(job->client, &request, &answer, err)) != KEEL_OK)
        return rc;
    rc = job->ledger ? KEEL_OK : keel_memfd_map(answer.fd, sizeof *job->ledger, (void **)&job->ledger, err);
    keel_message_clear(&answer);
    if (rc != KEEL_OK)
        return rc;
    keel_ledger_enter(job->ledger, job->epoch, !job->page->has_ledger);
    job->page->has_ledger = true;
    *job_out = job;
    return KEEL_OK;
}

uint32_t keel_binding_foreign_worlds(struct keel_job *job, uint32_t more)
{
    uint32_t worlds = atomic_fetch_add(&lock(job)->worlds, more) + more;
    unlock();
    return worlds;
}

uint64_t keel_binding_foreign_group(struct keel_job *job, const char *name, const int *ranks, int size)
{
    if (size <= 0)
        return 0;
    uint64_t id = XXH3_64bits_withSeed(ranks, (size_t)size * sizeof *ranks, XXH3_64bits(name, strlen(name)));
    id = (id & ~INDEX_MASK) | KEEL_LEDGER_GROUPS;
    int index = keel_ledger_open(lock(job), id, keel_members_of(ranks, size));
    unlock();
    return id | (uint64_t)index;
}

void keel_binding_foreign_intend(struct keel_job *job, uint64_t handle, int kind, int type, int reduction,
                                 int root, uint64_t count)
{
    struct keel_ledger_group *group = group_of(lock(job), handle);
    if (group) {
        group->intent = call_of(kind, type, reduction, root, count);
        group->intends = kind >= 0;
        if (group->open == 0)
            group->open_since_ns = keel_now();
    }
    unlock();
}

/* The intent goes last: in between, the rank must not seem to have fallen behind. */
static void open_collective(struct keel_ledger *ledger, struct keel_ledger_group *group,
                            struct keel_call call)
{
    group->setting_up = call.kind == KEEL_CALL_SETUP;
    if (!group->setting_up)
        keel_ledger_append(ledger, group, call);
    if (group->open++ == 0 && !group->intends)
        group->open_since_ns = group->used_ns;
    group->intends = false;
}

uint64_t keel_binding_foreign_begin(struct keel_job *job, uint64_t handle, int kind, int type, int reduction,
                                    int root, uint64_t count, int tag)
{
    struct keel_ledger *ledger = lock(job);
    struct keel_ledger_group *group = group_of(ledger, handle);
    bool is_message = kind == KEEL_CALL_SEND || kind == KEEL_CALL_RECV;
    struct keel_call call = call_of(kind, type, reduction, is_message ? tag : root, count);
    union ticket ticket = {0};
    if (group) {
        group->used_ns = keel_now();
        if (!is_message)
            open_collective(ledger, group, call);
        ticket.index = handle & INDEX_MASK;
        ticket.is_collective = !is_message;
        ticket.is_noted = true;
        ticket.note = keel_engine_note_call(job->engine, (struct keel_call_note){
                                                             .group = group->id,
                                                             .call = call,
                                                             .epoch = job->epoch,
                                                             .number = (uint32_t)group->begun,
                                                             .peer = root,
                                                         });
    }
    unlock();
    return ticket.word;
}

static void note_failure(struct keel_ledger *ledger, int64_t after_ns, struct keel_block block)
{
    if (after_ns <= ledger->failed_after_ns)
        return;
    ledger->failed_block = block;
    ledger->failed_after_ns = after_ns;
}

static void close_collective(struct keel_ledger *ledger, struct keel_ledger_group *group, bool failed)
{
    int64_t now = keel_now();
    int kind = group->setting_up ? KEEL_CALL_SETUP : group->last.call.kind;
    if (failed)
        note_failure(ledger, now - group->open_since_ns, (struct keel_block){kind, -1, 0});
    else
        group->open_since_ns = now;
    group->failed = failed;
    group->open--;
}

void keel_binding_foreign_end(struct keel_job *job, uint64_t word, bool failed)
{
    union ticket ticket = {word};
    if (!ticket.is_noted)
        return;
    struct keel_ledger *ledger = lock(job);
    struct keel_ledger_group *group = &ledger->groups[ticket.index];
    keel_engine_note_finish(job->engine, ticket.note, failed);
    if (ticket.is_collective && group->open > 0)
        close_collective(ledger, group, failed);
    if (!failed)
        ledger->failed_after_ns = 0;
    job->page->wait.ended++;
    unlock();
}

void keel_binding_foreign_block(struct keel_job *job, int kind, int peer, int tag)
{
    struct keel_ledger *ledger = lock(job);
    ledger->block = (struct keel_block){kind, peer, tag};
    if (!ledger->blocked) {
        job->blocked_ns = keel_now();
        ledger->tally_ns -= job->blocked_ns;
    }
    ledger->blocked = true;
    unlock();
}

void keel_binding_foreign_unblock(struct keel_job *job, bool failed)
{
    struct keel_ledger *ledger = lock(job);
    if (ledger->blocked) {
        int64_t now = keel_now();
        if (failed)
            note_failure(ledger, now - job->blocked_ns, ledger->block);
        ledger->tally_ns += now;
        ledger->blocked = false;
    }
    unlock();
}
