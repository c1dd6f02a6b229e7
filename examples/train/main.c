/* keel-train: data-parallel training that ends with the same weights whichever ranks are killed.
 *
 *     keel run -n 4 -- keel-train FILE [--steps N]
 *
 * Everything that concerns Keel is in this file: join the job, protect the state, loop over the steps. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include <keel/keel.h>

#include "input.h"
#include "model.h"

enum { BATCH = 16, REPORT_EVERY = 250 };

/* Whatever one step leaves for the next has to be protected, and nothing else. */
static struct {
    union parameters weights;
    struct adam adam;
} replicated;

static struct {
    uint64_t random; /* picks this rank's samples */
    double loss;     /* a running average over them */
} own;

/* A replacement starts from the top like any rank. Its first keel_next_step overwrites these values. */
static int set_up(struct keel_job *job, struct keel_error *err)
{
    model_init(&replicated.weights);
    own.random = (uint64_t)keel_rank(keel_world(job));
    int rc = keel_protect(job, "model", &replicated, sizeof replicated, KEEL_REPLICATED, err);
    if (rc != KEEL_OK)
        return rc;
    return keel_protect(job, "sampler", &own, sizeof own, KEEL_OWN, err);
}

static int train_step(struct keel_group *world, const struct input *input, uint64_t step,
                      struct keel_error *err)
{
    static union parameters gradient;
    memset(&gradient, 0, sizeof gradient);
    double loss = 0;
    for (int sample = 0; sample < BATCH; sample++) {
        const uint8_t *window = input->text + next_random(&own.random) % (input->size - CONTEXT);
        loss += model_learn(&replicated.weights.layers, window, 1.0F / BATCH, &gradient.layers) / BATCH;
    }
    own.loss = step == 0 ? loss : 0.98 * own.loss + 0.02 * loss;

    int rc = keel_allreduce(world, gradient.flat, gradient.flat, PARAMETERS, KEEL_FLOAT32, KEEL_AVERAGE, NULL,
                            err);
    if (rc == KEEL_OK)
        adam_update(&replicated.adam, &replicated.weights, &gradient);
    return rc;
}

static int train(struct keel_job *job, const struct input *input, struct keel_error *err)
{
    struct keel_group *world = keel_world(job);
    uint64_t step;
    int rc;
    while ((rc = keel_next_step(job, 0, input->steps, &step, err)) == KEEL_OK) {
        rc = train_step(world, input, step, err);
        if (rc == KEEL_EPEER)
            continue; /* A rank died. keel_next_step waits for its replacement and undoes this step. */
        if (rc != KEEL_OK)
            return rc;
        if (keel_rank(world) == 0 && step % REPORT_EVERY == 0)
            printf("step %" PRIu64 " of %" PRIu64 ": loss %.4f\n", step, input->steps, own.loss);
    }
    if (rc != KEEL_DONE)
        return rc;
    printf("rank %d step %" PRIu64 " loss %.4f weights %016" PRIx64 "\n", keel_rank(world),
           replicated.adam.steps, own.loss, model_hash(&replicated.weights));
    return KEEL_OK;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0); /* Under `keel run` it is a pipe, which would hold lines back. */
    struct input input = input_read(argc, argv);
    struct keel_job *job;
    struct keel_error err;
    int rc = keel_join(&job, &err);
    if (rc == KEEL_OK) {
        rc = set_up(job, &err);
        if (rc == KEEL_OK)
            rc = train(job, &input, &err);
        keel_leave(job);
    }
    if (rc != KEEL_OK)
        fprintf(stderr, "keel-train: %s\n", err.text);
    return rc == KEEL_OK ? 0 : 1;
}
