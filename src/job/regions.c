/* Protecting memory, and filling it again from a snapshot. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "job/binding.h"
#include "job/job.h"

/* Of the groups in which holders pass their slices round. The program's own count up from 0. */
#define ORDINAL_HOLDERS UINT64_MAX

static int protect(struct keel_job *job, const char *name, void *data, size_t size, uint32_t scope,
                   struct keel_error *err)
{
    if ((!data && size > 0) || size > PTRDIFF_MAX)
        return keel_fail(err, KEEL_EINVAL, "cannot protect \"%s\": bad address or size", name);
    struct keel_region *region = keel_regions_find(&job->regions, name);
    if (job->loop.state != KEEL_LOOP_BEFORE && (!region || region->size != size || region->scope != scope))
        return keel_fail(
            err, KEEL_EINVAL,
            "cannot add or change \"%s\" once the loop has begun: a replacement would not have it", name);
    if (region) {
        *region = (struct keel_region){region->name, data, size, scope};
        return KEEL_OK;
    }
    if (job->regions.count == 0)
        keel_binding_will_protect(job);
    return keel_regions_add(&job->regions, name, data, size, scope, err);
}

int keel_protect(struct keel_job *job, const char *name, void *data, size_t size, enum keel_scope scope,
                 struct keel_error *err)
{
    if (!job || !name || !*name)
        return keel_fail(err, KEEL_EINVAL, "keel_protect needs a job and a name");
    if (scope != KEEL_OWN && scope != KEEL_REPLICATED)
        return keel_fail(err, KEEL_EINVAL, "cannot protect \"%s\": bad scope", name);
    return protect(job, name, data, size, scope, err);
}

int keel_binding_scope(struct keel_job *job, const int *holders, int count, uint32_t *scope,
                       struct keel_error *err)
{
    return keel_regions_scope(&job->regions, holders, count, job->rank, job->board->world, scope, err);
}

int keel_protect_among(struct keel_job *job, const char *name, void *data, size_t size, const int *holders,
                       int count, struct keel_error *err)
{
    struct keel_error why;
    uint32_t scope;
    if (!job || !name || !*name)
        return keel_fail(err, KEEL_EINVAL, "keel_protect_among needs a job and a name");
    if (keel_binding_scope(job, holders, count, &scope, &why) != KEEL_OK)
        return keel_fail(err, why.code, "cannot protect \"%.300s\": %.300s", name, why.text);
    return protect(job, name, data, size, scope, err);
}

static int group_of(struct keel_job *job, const int *holders, int count, struct keel_group **group,
                    struct keel_error *err)
{
    struct keel_pool_group *holding = job->holdings;
    size_t list_size = (size_t)count * sizeof *holders;
    while (holding && (keel_size(holding->group) != count || memcmp(holding->ranks, holders, list_size) != 0))
        holding = holding->next;
    if (!holding) {
        if (!(holding = malloc(sizeof *holding + list_size)))
            return keel_fail_nomem(err);
        int rc = keel_group_open(job->engine, holders, count, ORDINAL_HOLDERS, KEEL_SLOT_CAPACITY,
                                 &holding->group, err);
        if (rc != KEEL_OK) {
            free(holding);
            return rc;
        }
        memcpy(holding->ranks, holders, list_size);
        holding->next = job->holdings;
        job->holdings = holding;
    }
    *group = holding->group;
    return KEEL_OK;
}

int keel_job_share(void *context, const int *holders, int count, int place, void *data, size_t size,
                   struct keel_error *err)
{
    struct keel_job *job = context;
    struct keel_group *group = job->world;
    struct keel_op op = {.kind = KEEL_CALL_BROADCAST,
                         .type = KEEL_UINT8,
                         .root = place,
                         .in = data,
                         .out = data,
                         .count = size};
    int rc = holders ? group_of(job, holders, count, &group, err) : KEEL_OK;
    return rc == KEEL_OK ? keel_op_start(group, &op, NULL, err) : rc;
}

int keel_job_open_saved(struct keel_job *job, uint64_t generation, struct keel_error *err)
{
    return keel_saved_open(job->client, job->board, job->rank, generation,
                           (struct keel_sharing){keel_job_share, job}, &job->loop.saved, err);
}

void keel_job_forget_regions(struct keel_job *job)
{
    for (struct keel_pool_group *holding; (holding = job->holdings); free(holding))
        job->holdings = holding->next;
    keel_regions_clear(&job->regions);
}

const char *keel_binding_saved_origin(struct keel_job *job)
{
    return keel_table_origin(keel_saved_table(job->loop.saved));
}

int keel_binding_refuse_saved(struct keel_job *job, const char *difference, struct keel_error *err)
{
    struct keel_error why;
    const char *origin = keel_binding_saved_origin(job);
    if (!*origin) {
        keel_error_set(&why, KEEL_EMISMATCH, "the snapshot does not fit: %.900s", difference);
    } else {
        keel_error_set(
            &why, KEEL_EMISMATCH,
            "checkpoint %.300s is refused, as it does not fit this model: %.550s; to start afresh, give "
            "another --checkpoint-dir, or --resume never",
            origin, difference);
        keel_client_fatal(job->client, job->epoch, KEEL_FAULT_MISMATCH, NULL, 0, why.text);
        /* The agent prints all that once. Every rank may print its own error. */
        keel_error_set(&why, KEEL_EMISMATCH, "the checkpoint does not fit: %.900s", difference);
    }
    return keel_error_copy(err, &why);
}

int keel_job_restore(struct keel_job *job, struct keel_error *err)
{
    struct keel_error why;
    int rc = keel_saved_restore(job->loop.saved, &job->regions, &why);
    if (rc == KEEL_EMISMATCH)
        return keel_binding_refuse_saved(job, why.text, err);
    return rc == KEEL_OK ? rc : keel_error_copy(err, &why);
}
