#include "job/binding.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "job/job.h"

int keel_binding_set_regions(struct keel_job *job, size_t count, const char *names, const uintptr_t *regions,
                             struct keel_error *err)
{
    int rc = KEEL_OK;
    job->regions_in_flux = true;
    keel_regions_empty(&job->regions);
    for (size_t i = 0; rc == KEEL_OK && i < count; i++, regions += 3, names += strlen(names) + 1) {
        void *data;
        memcpy(&data, &regions[0], sizeof data);
        rc = keel_regions_add(&job->regions, names, data, regions[1], (uint32_t)regions[2], err);
    }
    job->regions_in_flux = false;
    return rc;
}

size_t keel_binding_saved_count(struct keel_job *job)
{
    return keel_saved_table(job->loop.saved)->header.regions;
}

size_t keel_binding_saved_size(struct keel_job *job, size_t region)
{
    return keel_saved_table(job->loop.saved)->entries[region].span.size;
}

uint32_t keel_binding_saved_scope(struct keel_job *job, size_t region)
{
    const struct keel_table *table = keel_saved_table(job->loop.saved);
    uint64_t key = table->pools[table->entries[region].scope].key;
    for (uint32_t scope = 0; scope < keel_regions_scopes(&job->regions); scope++)
        if (keel_regions_holders(&job->regions, scope, job->rank, job->board->world).key == key)
            return scope;
    return UINT32_MAX;
}

bool keel_binding_saved_is_borrowed(struct keel_job *job)
{
    return keel_saved_table(job->loop.saved)->header.borrowed;
}

int keel_binding_read(struct keel_job *job, void *const *places, struct keel_error *err)
{
    return keel_saved_read_all(job->loop.saved, places, err);
}

int keel_binding_check(struct keel_job *job, struct keel_error *err)
{
    return keel_engine_check(job->engine, err);
}

void keel_binding_will_protect(struct keel_job *job)
{
    keel_record_expect_loop(job->record);
    keel_job_tell(job, KEEL_MSG_PROTECTS, NULL);
}

void keel_binding_set_timeout(struct keel_job *job, int64_t timeout_ns)
{
    struct keel_message notice = keel_message_of(KEEL_MSG_TIMEOUT, 0);
    notice.header.timeout_ns = timeout_ns;
    keel_client_tell(job->client, &notice);
}

void keel_binding_use_faulthandler(struct keel_job *job, int signal, int fd)
{
    struct sigaction registered;
    if (sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, &registered) == 0)
        keel_witness_use_python(job->witness, registered.sa_handler, signal, fd);
}

void keel_binding_set_foreign(struct keel_job *job)
{
    job->foreign = true;
}

void keel_binding_set_drifted(struct keel_job *job)
{
    job->loop.drifted = true;
}

int64_t keel_binding_date_code(struct keel_job *job, int64_t time_ns)
{
    return atomic_exchange(&job->page->code_dated_ns, time_ns);
}

uint64_t keel_binding_calls(const struct keel_job *job)
{
    return job->page->calls;
}

bool keel_binding_replaying(const struct keel_job *job)
{
    return job->record && job->prologue != KEEL_PROLOGUE_RECORD;
}

int keel_binding_store(struct keel_job *job, int op, const char *key, const void *operand, size_t size,
                       int64_t *number, void **value_out, size_t *size_out, struct keel_error *err)
{
    if (!job->client)
        return keel_fail(err, KEEL_EINVAL, "a job of one has no agent to hold a store");
    struct keel_message answer, request = keel_message_of(KEEL_MSG_STORE, 0);
    size_t key_size = strlen(key) + 1;
    request.header.store.op = op;
    request.header.store.number = *number;
    request.size = key_size + size;
    if (!(request.payload = malloc(request.size)))
        return keel_fail_nomem(err);
    memcpy(mempcpy(request.payload, key, key_size), operand, size);
    int rc = keel_client_ask(job->client, &request, &answer, err);
    free(request.payload);
    if (rc == KEEL_OK) {
        *number = answer.header.store.number;
        *value_out = answer.payload;
        *size_out = answer.size;
    }
    return rc;
}

void keel_binding_free(void *value)
{
    free(value);
}

struct store_watch {
    const struct keel_board *board;
    uint32_t seen;
};

static bool store_changed(void *context)
{
    const struct store_watch *watch = context;
    return watch->board->store_changes != watch->seen;
}

int keel_binding_store_await(struct keel_job *job, uint32_t *seen, int timeout_ms, struct keel_error *err)
{
    struct store_watch watch = {job->board, *seen};
    /* A replacement has no part in any epoch until it reaches the loop. */
    if (job->record && job->prologue == KEEL_PROLOGUE_REPLAY)
        keel_job_enter(job, job->board->epoch);
    int rc = keel_engine_await(job->engine, KEEL_WAIT_STORE, store_changed, &watch,
                               keel_now() + timeout_ms * KEEL_MS, err);
    if (rc == KEEL_EPEER && job->record)
        return KEEL_PENDING;
    if (rc == KEEL_OK)
        *seen = job->board->store_changes;
    return keel_job_result(job, rc, err);
}
