/* What the files for groups that span nodes share. Everything here is used with the engine locked. */
#pragma once

#include "coll/internal.h"
#include "coll/schedule.h"

#define KEEL_ROUNDS_AT_ONCE 4

/* A tag is a group's name in the epoch, plus one of these. */
enum {
    KEEL_CHANNEL_SUMMARIES,
    KEEL_CHANNEL_PIPES,
    KEEL_CHANNEL_ROUNDS, /* one for each of the rounds that run at once */
    KEEL_CHANNELS = 16,
};
static_assert(KEEL_CHANNEL_ROUNDS + KEEL_ROUNDS_AT_ONCE < KEEL_CHANNELS,
              "the last channel has the notices' tag");

/* A collective that the members run: a request's, or one by which they find out how they disagree. */
struct keel_task {
    struct keel_group *group;
    struct keel_label label;
    struct keel_shape shape;
    struct keel_stages stages; /* if it reduces */
    const char *in;
    char *out;
    bool parting; /* the job ends after it, so a member may be gone before it is told the result */
};

static inline void keel_task_combine(const struct keel_task *task, void *to, const void *left,
                                     const void *right, size_t size)
{
    task->stages.combine(to, (const void *[]){left, right}, 2, size / keel_type_size(task->label.call.type));
}

/* Widen or finish `size` bytes of the task's type. With no conversion, copy them. */
static inline void keel_task_convert(const struct keel_task *task, keel_conversion *conversion, void *to,
                                     const void *from, size_t size)
{
    if (conversion)
        conversion(to, from, size / keel_type_size(task->label.call.type), task->shape.size);
    else if (to != from)
        memcpy(to, from, size);
}

/* summary.c: the phase with which every collective begins. */
struct keel_summit;
struct keel_summit *keel_summit_create(const struct keel_group *group);
void keel_summit_destroy(struct keel_summit *summit, struct keel_post *post);
void keel_summit_begin(struct keel_summit *summit, const struct keel_task *task);

/* KEEL_PENDING; KEEL_EMISMATCH; KEEL_DONE if the task was small enough to be over; else KEEL_OK. */
int keel_summit_advance(struct keel_summit *summit, const struct keel_task *task, bool *moved);

/* steps.c: the rounds of a large collective. Zero-initialised, they are ready. */
struct keel_rounds {
    size_t count, begun, ended;
    struct keel_round {
        struct keel_schedule schedule;
        struct keel_parcel *parcels; /* one for each send or receive, in order */
        char *scratch;
        size_t parcel_room, scratch_room;
        size_t taken, passed; /* steps taken, and parcels among them */
    } running[KEEL_ROUNDS_AT_ONCE];
};

void keel_rounds_begin(struct keel_rounds *rounds, const struct keel_task *task);

/* KEEL_PENDING, KEEL_DONE or KEEL_ENOMEM. */
int keel_rounds_advance(struct keel_rounds *rounds, const struct keel_task *task, bool *moved);

/* If they have not ended, stop the post first. */
void keel_rounds_free(struct keel_rounds *rounds);
