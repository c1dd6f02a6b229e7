/* A rank's side of the loop over steps.
 *
 * A step ends with: write the next generation beside the last, then vote. Passing the vote proves the new
 * generation whole on every rank, so the one before it may be overwritten. A fault anywhere leads to
 * `park`, from which the agent's decision leads back.
 *
 * On several nodes the courier copies the new generation during the next step, and the one before it is
 * overwritten only after a barrier has proved all copies whole.
 *
 * The last step is never saved. A fault after it repeats that step, so the code after the loop always
 * finds the variables that a step sets. */
#include <inttypes.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/error.h"
#include "job/binding.h"
#include "job/comparing.h"

static void close_saved(struct keel_loop *loop)
{
    keel_saved_close(loop->saved);
    loop->saved = NULL;
}

static int begin_step(struct keel_job *job)
{
    struct keel_loop *loop = &job->loop;
    keel_engine_stamp(job->engine, keel_stamp_of_step(loop->next));
    job->page->step = loop->next;
    job->page->frontier = KEEL_GREATER(job->page->frontier, loop->next + 1);
    job->page->phase = KEEL_PHASE_STEP;
    loop->state = KEEL_LOOP_IN_STEP;
    keel_job_guard(job);
    if (!loop->stepped)
        loop->stepping_from_ns = keel_now();
    loop->stepped = true;
    loop->stop = false;
    loop->next++;
    return KEEL_OK;
}

static void report_step(struct keel_job *job)
{
    struct keel_loop *loop = &job->loop;
    if (loop->settled || !loop->stepped || loop->next < loop->frontier)
        return;
    struct keel_message notice = keel_message_of(KEEL_MSG_STEP_DONE, job->epoch);
    notice.header.done.step = loop->next - 1;
    notice.header.done.stepping_ns = keel_now() - loop->stepping_from_ns;
    notice.header.done.drifted = loop->drifted;
    keel_client_tell(job->client, &notice);
    loop->settled = true;
    loop->drifted = false;
}

/* The barrier at the end of the loop. It is given up if `give_up` is set. */
static int leave(struct keel_job *job, const _Atomic bool *give_up, struct keel_error *err)
{
    struct keel_request *barrier;
    int rc = keel_job_await_copy(job, err);
    if (rc != KEEL_OK)
        return rc;
    keel_engine_stamp(job->engine, KEEL_STAMP_EPILOGUE);
    job->page->phase = KEEL_PHASE_LEAVING;
    rc = keel_op_start(job->loop.exit, &(struct keel_op){.kind = KEEL_CALL_BARRIER}, &barrier, err);
    if (rc != KEEL_OK || (rc = keel_request_wait(barrier, KEEL_NEVER, give_up, err)) < 0)
        return rc;
    if (rc == KEEL_PENDING) {
        keel_group_destroy(job->loop.exit);
        keel_request_wait(barrier, 0, NULL, NULL);
    } else {
        report_step(job); /* after a break, which skips the vote */
    }
    job->loop.state = KEEL_LOOP_AFTER;
    job->page->phase = KEEL_PHASE_EPILOGUE;
    keel_job_tell(job, KEEL_MSG_LEFT, NULL);
    return KEEL_DONE;
}

static bool is_released(void *context)
{
    const struct keel_job *job = context;
    return job->board->released >= job->loop.halt;
}

/* Any node may be taken away during a halt, so it begins once every snapshot has its copy. */
static int begin_step_when_free(struct keel_job *job, struct keel_error *err)
{
    if (!job->loop.halt)
        return begin_step(job);
    int rc = keel_job_await_all_copies(job, err);
    if (rc != KEEL_OK)
        return rc;
    struct keel_message notice = keel_message_of(KEEL_MSG_HALTED, job->epoch);
    notice.header.halted.step = job->loop.next;
    notice.header.halted.halt = job->loop.halt;
    job->page->phase = KEEL_PHASE_RECOVERY;
    keel_client_tell(job->client, &notice);
    rc = keel_engine_await(job->engine, KEEL_WAIT_LOOP, is_released, job, KEEL_NEVER, err);
    job->loop.halt = 0;
    return rc == KEEL_OK ? begin_step(job) : rc;
}

static uint64_t own_wish(const struct keel_job *job)
{
    uint32_t halts = job->board->halts;
    return job->loop.stop ? KEEL_WISH_TO_STOP : halts > job->board->released ? halts : job->loop.halt;
}

static bool snapshot_is_due(const struct keel_job *job)
{
    const struct keel_loop *loop = &job->loop;
    return job->client && loop->next < loop->end &&
           (!loop->stepped || loop->halt ||
            loop->next - loop->generation >= (uint64_t)job->config.snapshot_every);
}

/* Until the first step, or the interrupted one, is behind it, a job compares every replicated byte. */
static bool needs_state(const struct keel_job *job)
{
    return job->client && (snapshot_is_due(job) || !job->loop.settled);
}

static bool is_to_verify(const struct keel_job *job)
{
    const struct keel_loop *loop = &job->loop;
    uint64_t every = (uint64_t)job->config.verify_every;
    return !loop->settled || (every && loop->next - loop->verified >= every);
}

/* A difference right after a start or a recovery is the program's doing. */
static int vote(struct keel_job *job, struct keel_ballot ballot, uint64_t *wish, struct keel_error *err)
{
    int rc = keel_job_agree(job, ballot, wish, err);
    if (rc == KEEL_EMISMATCH || rc == KEEL_REPLICAS_DIFFER)
        keel_snapshot_retract(&job->snapshots, job->loop.next);
    if (rc != KEEL_REPLICAS_DIFFER)
        return rc;
    return job->loop.settled && job->config.verify_every && *wish != KEEL_WISH_TO_STOP
               ? keel_job_mend(job, err)
               : keel_job_compare_regions(job, err);
}

static int commit(struct keel_job *job, struct keel_error *err)
{
    struct keel_loop *loop = &job->loop;
    uint64_t plan[] = {loop->next, loop->end};
    struct keel_ballot ballot = {.wish = own_wish(job), .plan = XXH3_64bits(plan, sizeof plan)};
    uint64_t wish;
    bool saving = snapshot_is_due(job) && !loop->stop;
    if (needs_state(job))
        keel_job_digest(job, is_to_verify(job), &ballot);
    /* Also before the agent hears of a step: it will then say that any node may be lost. */
    int rc = needs_state(job) ? keel_job_await_all_copies(job, err) : KEEL_OK;
    if (rc == KEEL_OK && saving && (rc = keel_job_claim_slot(job, err)) == KEEL_OK)
        rc = keel_snapshot_write(&job->snapshots, &job->regions, loop->next, job->epoch, loop->generation,
                                 err);
    job->page->overwriting = 0;
    if (rc != KEEL_OK || (rc = vote(job, ballot, &wish, err)) != KEEL_OK)
        return rc;
    bool stop = wish == KEEL_WISH_TO_STOP || loop->next >= loop->end;
    loop->halt = stop ? 0 : (uint32_t)wish;
    if (loop->halt && !saving)
        return KEEL_BINDING_SAVE;
    if (saving && !stop) {
        loop->verified = is_to_verify(job) ? loop->next : loop->verified;
        loop->generation = loop->next;
        keel_job_order_copy(job);
        keel_job_offer_snapshot(job);
    }
    /* Once a step has begun, nothing but a copy has the initial state of a lost node. */
    if (!loop->stepped && (rc = keel_job_await_all_copies(job, err)) != KEEL_OK)
        return rc;
    report_step(job);
    return stop ? leave(job, NULL, err) : begin_step_when_free(job, err);
}

static int end_step(struct keel_job *job, struct keel_error *err)
{
    keel_engine_close_stamp(job->engine);
    /* An operation fails only once the epoch is over. So if it is not, the step's results are sound. */
    int rc = keel_engine_check(job->engine, err);
    if (rc != KEEL_OK)
        return rc;
    job->page->phase = job->loop.stepped ? KEEL_PHASE_SNAPSHOT : KEEL_PHASE_RECOVERY;
    job->loop.state = KEEL_LOOP_SAVING;
    if ((rc = keel_rma_settle(job->rma, err)) != KEEL_OK)
        return rc;
    return needs_state(job) ? KEEL_BINDING_SAVE : commit(job, err);
}

static bool is_resumed(void *context)
{
    const struct keel_job *job = context;
    return !job->client || job->board->resumed_epoch == job->epoch;
}

static int await_decision(struct keel_job *job, struct keel_resume *resume, struct keel_error *err)
{
    job->loop.troubled = false;
    keel_job_enter(job, job->board->epoch);
    job->page->phase = KEEL_PHASE_RECOVERY;
    struct keel_message ready = keel_message_of(KEEL_MSG_READY, job->epoch);
    ready.header.ready.replaceable = job->loop.record.whole && !job->foreign;
    ready.header.ready.first = job->loop.first;
    ready.header.ready.drifted = job->loop.drifted;
    job->loop.drifted = false;
    keel_client_tell(job->client, &ready);
    int rc = keel_engine_await(job->engine, KEEL_WAIT_LOOP, is_resumed, job, KEEL_NEVER, err);
    /* No later decision can have replaced this one, as it would need this rank to be ready again. */
    *resume = job->client ? (struct keel_resume){.generation = job->board->resume_generation,
                                                 .frontier = job->board->resume_frontier,
                                                 .halt = job->board->resume_halt}
                          : (struct keel_resume){.generation = KEEL_NO_STEP};
    return rc;
}

static int park(struct keel_job *job, struct keel_error *err)
{
    struct keel_loop *loop = &job->loop;
    struct keel_resume resume;
    close_saved(loop);
    keel_job_find_bad_pages(job);
    keel_callbacks_before_gathering(job);
    int rc = await_decision(job, &resume, err);
    if (rc != KEEL_OK)
        return rc;
    loop->generation = loop->verified = resume.generation;
    loop->frontier = resume.frontier;
    loop->halt = resume.halt;
    loop->stepped = loop->settled = loop->copying = loop->stop = false;
    if (resume.generation == KEEL_NO_STEP) {
        loop->next = loop->first;
        return (rc = keel_callbacks_before_loading(job, err)) == KEEL_OK ? end_step(job, err) : rc;
    }
    loop->next = resume.generation;
    keel_log(KEEL_INFO, "goes on from step %" PRIu64 " in epoch %" PRIu32, loop->next, job->epoch);
    loop->state = KEEL_LOOP_LOADING;
    keel_job_order_copy(job);
    keel_engine_stamp(job->engine, KEEL_STAMP_BETWEEN);
    if ((rc = keel_callbacks_before_loading(job, err)) == KEEL_OK)
        rc = keel_job_open_saved(job, resume.generation, err);
    return rc == KEEL_OK ? KEEL_BINDING_LOAD : rc;
}

static int seal_record(struct keel_job *job, struct keel_record *record, struct keel_error *err)
{
    bool writes = keel_prologue_records(job->prologue);
    if (writes)
        job->page->recorded_in = 0;
    atomic_thread_fence(memory_order_release); /* as for a snapshot's slot */
    int rc = keel_record_seal(record, &job->loop.record, err);
    job->loop.drifted |= job->loop.record.drifted;
    if (writes && rc == KEEL_OK)
        job->page->recorded_in = job->epoch;
    return rc;
}

/* A fault may have left the state half loaded. */
static int end_loading(struct keel_job *job, struct keel_error *err)
{
    close_saved(&job->loop);
    int rc = job->board->nodes > 1 ? keel_engine_check(job->engine, err) : KEEL_OK;
    if (rc != KEEL_OK || (rc = keel_rma_settle(job->rma, err)) != KEEL_OK ||
        (rc = keel_callbacks_after_loading(job, err)) != KEEL_OK)
        return rc;
    /* A checkpoint may be from a run that had more steps to do. */
    return job->loop.next >= job->loop.end ? leave(job, NULL, err) : begin_step_when_free(job, err);
}

static int enter(struct keel_job *job, uint64_t first, uint64_t end, struct keel_error *err)
{
    struct keel_record *record = job->record;
    job->loop.first = first;
    job->loop.end = end;
    keel_engine_close_stamp(job->engine);
    keel_binding_will_protect(job);
    int rc = record ? seal_record(job, record, err) : KEEL_OK;
    job->record = NULL;
    keel_record_close(record);
    if (rc == KEEL_EMISMATCH) {
        keel_job_tell(job, KEEL_MSG_DIFFERS, err->text);
        return keel_job_await_end(job, err);
    }
    job->loop.state = KEEL_LOOP_SAVING;
    /* What is still in flight would land on the state that is about to be loaded. */
    if (rc == KEEL_OK && job->rma)
        rc = keel_rma_complete(job->rma, KEEL_ALL_RANKS, err);
    return rc == KEEL_OK ? park(job, err) : rc;
}

static int proceed(struct keel_job *job, uint64_t first, uint64_t end, struct keel_error *err)
{
    switch (atomic_load(&job->loop.state)) {
    case KEEL_LOOP_BEFORE:
        return enter(job, first, end, err);
    case KEEL_LOOP_IN_STEP:
        return end_step(job, err);
    case KEEL_LOOP_SAVING:
        return commit(job, err);
    case KEEL_LOOP_LOADING:
        return end_loading(job, err);
    default:
        return keel_fail(
            err, KEEL_EINVAL,
            "a job has one loop over steps, and it is over; count epochs from the step's number");
    }
}

int keel_binding_advance(struct keel_job *job, uint64_t first, uint64_t end, uint64_t *step,
                         struct keel_error *err)
{
    struct keel_error failure;
    int rc = proceed(job, first, end, &failure);
    while (rc == KEEL_EPEER)
        rc = park(job, &failure);
    if (rc == KEEL_OK)
        *step = job->loop.next - 1;
    if (rc >= 0)
        return rc;
    keel_callbacks_await_last(job);
    keel_binding_abandon(job);
    if (rc == KEEL_ENOMEM && job->client) {
        keel_client_fatal(job->client, job->epoch, KEEL_FAULT_MEMORY, &job->rank, 1, failure.text);
        keel_job_await_end(job, NULL);
    }
    keel_log(KEEL_ERROR, "%s", failure.text);
    return keel_error_copy(err, &failure);
}

int keel_next_step(struct keel_job *job, uint64_t first, uint64_t end, uint64_t *step, struct keel_error *err)
{
    if (!job || !step)
        return keel_fail(err, KEEL_EINVAL, "keel_next_step: the job or the place for the step is NULL");
    int rc;
    while ((rc = keel_binding_advance(job, first, end, step, err)) >= KEEL_BINDING_SAVE) {
        if (rc == KEEL_BINDING_LOAD && (rc = keel_job_restore(job, err)) < 0 && rc != KEEL_EPEER) {
            keel_callbacks_await_last(job);
            keel_binding_abandon(job);
            break;
        }
    }
    return rc;
}

int keel_binding_break(struct keel_job *job, struct keel_error *err)
{
    if (job->loop.state != KEEL_LOOP_IN_STEP)
        return KEEL_OK;
    /* A peer that still waits for this rank sets `missed`: the barrier would never end. */
    int rc = leave(job, &job->page->missed, err);
    keel_binding_abandon(job);
    return rc == KEEL_DONE ? KEEL_OK : keel_job_result(job, rc, err);
}

/* The agent is not told. If the process now dies, it can be replaced alone, as can others that fail alike. */
void keel_binding_abandon(struct keel_job *job)
{
    close_saved(&job->loop);
    keel_engine_stamp(job->engine, KEEL_STAMP_EPILOGUE);
    job->loop.state = KEEL_LOOP_AFTER;
}

bool keel_step_repeated(const struct keel_job *job)
{
    return job->loop.stepped && job->loop.next <= job->loop.frontier;
}

void keel_stop(struct keel_job *job)
{
    job->loop.stop = job->loop.state == KEEL_LOOP_IN_STEP;
}
