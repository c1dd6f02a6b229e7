/* What a rank tells its agent of itself, and how it waits for the agent's word. */
#include "job/job.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "job/binding.h"

void keel_job_tell(struct keel_job *job, enum keel_message_type type, const char *text)
{
    struct keel_message notice = keel_message_of(type, job->epoch);
    notice.payload = (void *)text;
    notice.size = text ? strlen(text) : 0;
    keel_client_tell(job->client, &notice);
}

void keel_binding_set_section(struct keel_job *job, const char *name, int64_t until_ns)
{
    snprintf(job->page->section, sizeof job->page->section, "%s", name);
    job->page->busy_until_ns = until_ns;
}

void keel_section(struct keel_job *job, const char *name, int timeout_ms)
{
    if (!name)
        keel_binding_set_section(job, "", keel_now());
    else
        keel_binding_set_section(job, *name ? name : "unnamed",
                                 timeout_ms > 0 ? keel_now() + timeout_ms * KEEL_MS : KEEL_NEVER);
}

void keel_job_enter(struct keel_job *job, uint32_t epoch)
{
    job->epoch = epoch;
    keel_engine_enter(job->engine, epoch);
    keel_rma_enter(job->rma, epoch);
}

static bool never(void *context)
{
    (void)context;
    return false;
}

int keel_job_await_next_epoch(struct keel_job *job, struct keel_error *err)
{
    return keel_engine_await(job->engine, KEEL_WAIT_NONE, never, NULL, KEEL_NEVER, err);
}

int keel_job_await_end(struct keel_job *job, struct keel_error *err)
{
    int rc;
    do {
        keel_engine_enter(job->engine, job->board->epoch);
        rc = keel_job_await_next_epoch(job, err);
    } while (rc == KEEL_EPEER);
    return rc;
}
