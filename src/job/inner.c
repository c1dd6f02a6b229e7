#include "job/inner.h"

#include "job/custody.h"
#include "job/job.h"

bool keel_binding_is_before_loop(const struct keel_job *job)
{
    return job->loop.state == KEEL_LOOP_BEFORE;
}

bool keel_binding_is_in_step(const struct keel_job *job)
{
    return job->loop.state == KEEL_LOOP_IN_STEP;
}

int keel_binding_check_as_collective(struct keel_job *job, struct keel_error *err)
{
    return keel_job_result(job, keel_engine_check(job->engine, err), err);
}

uint32_t keel_binding_epoch(const struct keel_job *job, uint32_t seen, int timeout_ms)
{
    struct keel_outlook outlook;
    keel_binding_look(job, &outlook);
    if (outlook.epoch == seen && timeout_ms > 0)
        keel_binding_await_change(job, &outlook, timeout_ms);
    return outlook.epoch;
}
