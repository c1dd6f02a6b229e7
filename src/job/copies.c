/* A rank's part in having its snapshots copied to the next node. On one node there is never a copy to await.
 */
#include "base/clock.h"
#include "board/bell.h"
#include "job/job.h"

void keel_job_order_copy(struct keel_job *job)
{
    struct keel_page *page = job->page;
    if (job->board->nodes == 1)
        return;
    job->loop.copying = true;
    page->to_copy = keel_order_after(page->to_copy, job->epoch, page->held[0] != job->loop.generation);
    keel_bell_fence();
    keel_bell_ring(&job->board->courier_bell);
}

static bool is_copied(void *context)
{
    const struct keel_page *page = context;
    return page->copied == page->to_copy;
}

int keel_job_await_copy(struct keel_job *job, struct keel_error *err)
{
    return job->loop.copying
               ? keel_engine_await(job->engine, KEEL_WAIT_COURIER, is_copied, job->page, KEEL_NEVER, err)
               : KEEL_OK;
}

int keel_job_await_all_copies(struct keel_job *job, struct keel_error *err)
{
    int rc = keel_job_await_copy(job, err);
    if (rc != KEEL_OK || !job->loop.copying)
        return rc;
    job->loop.copying = false;
    return keel_op_start(job->loop.vote, &(struct keel_op){.kind = KEEL_CALL_BARRIER}, NULL, err);
}
