/* Takes the steps of a large collective's rounds, a few rounds at once. */
#include "coll/spanning.h"

#include <stdlib.h>

static bool has_parcel(const struct keel_step *step)
{
    return step->kind == KEEL_STEP_SEND || step->kind == KEEL_STEP_RECEIVE;
}

static char *locate(const struct keel_task *task, const struct keel_round *round, struct keel_place place)
{
    char *scratch = round->scratch + -(uintptr_t)round->scratch % KEEL_CACHE_LINE;
    char *buffers[] = {[KEEL_IN] = (char *)task->in, [KEEL_OUT] = task->out, [KEEL_SCRATCH] = scratch};
    return buffers[place.buffer] + place.offset;
}

static uint64_t tag_of(const struct keel_task *task, size_t number)
{
    return task->group->name + KEEL_CHANNEL_ROUNDS + number % KEEL_ROUNDS_AT_ONCE;
}

/* The contents are not kept. Returns NULL, with *room 0, for lack of memory.
 * There is a cache line to spare, for alignment. glibc's aligned_alloc needs a larger hole than the same call
 * has left before, so with it the heap could grow by these buffers in every epoch. */
static void *enlarge(void *memory, size_t *room, size_t size)
{
    if (memory && size <= *room)
        return memory;
    free(memory);
    memory = malloc(size + KEEL_CACHE_LINE);
    *room = memory ? size : 0;
    return memory;
}

static bool begin_round(struct keel_round *round, const struct keel_task *task, size_t number)
{
    const struct keel_group *group = task->group;
    struct keel_schedule *schedule = &round->schedule;
    if (!keel_schedule_round(schedule, &task->shape, number))
        return false;
    size_t parcels = 0;
    for (size_t i = 0; i < schedule->count; i++)
        parcels += has_parcel(&schedule->steps[i]);
    round->parcels = enlarge(round->parcels, &round->parcel_room, parcels * sizeof *round->parcels);
    round->scratch = enlarge(round->scratch, &round->scratch_room, schedule->scratch);
    if (!round->parcels || !round->scratch)
        return false;
    round->taken = round->passed = 0;
    struct keel_parcel *parcel = round->parcels;
    for (size_t i = 0; i < schedule->count; i++) {
        const struct keel_step *step = &schedule->steps[i];
        if (step->kind == KEEL_STEP_RECEIVE)
            keel_post_receive(group->lane.engine->post, group->members[step->peer], tag_of(task, number),
                              locate(task, round, step->to), step->size, parcel);
        parcel += has_parcel(step);
    }
    return true;
}

/* The first peer that has yet to take a send of the steps so far, or -1. */
static int find_laggard(const struct keel_round *round)
{
    const struct keel_parcel *parcel = round->parcels;
    for (size_t i = 0; i < round->taken; i++)
        if (has_parcel(&round->schedule.steps[i]) && !keel_parcel_arrived(parcel++))
            return round->schedule.steps[i].peer;
    return -1;
}

/* Returns the member for which the step must wait, or -1 once it is taken. */
static int take_step(struct keel_round *round, const struct keel_task *task, size_t number)
{
    const struct keel_step *step = &round->schedule.steps[round->taken];
    const struct keel_group *group = task->group;
    struct keel_parcel *parcel = &round->parcels[round->passed];
    char *to = locate(task, round, step->to), *from = locate(task, round, step->from);
    switch (step->kind) {
    case KEEL_STEP_SEND:
        keel_post_send(group->lane.engine->post, group->members[step->peer], tag_of(task, number), from,
                       step->size, parcel);
        break;
    case KEEL_STEP_RECEIVE:
        return keel_parcel_arrived(parcel) ? -1 : step->peer;
    case KEEL_STEP_DRAIN:
        return find_laggard(round);
    case KEEL_STEP_COPY:
        keel_task_convert(task, NULL, to, from, step->size);
        break;
    case KEEL_STEP_WIDEN:
        keel_task_convert(task, task->stages.widen, to, from, step->size);
        break;
    case KEEL_STEP_COMBINE:
        keel_task_combine(task, to, from, locate(task, round, step->right), step->size);
        break;
    case KEEL_STEP_FINISH:
        keel_task_convert(task, task->stages.finish, to, from, step->size);
        break;
    }
    return -1;
}

/* Returns the member for which the round waits, or -1 at its end. */
static int advance_round(struct keel_round *round, const struct keel_task *task, size_t number, bool *moved)
{
    for (; round->taken < round->schedule.count; round->taken++) {
        int awaited = take_step(round, task, number);
        if (awaited >= 0)
            return awaited;
        round->passed += has_parcel(&round->schedule.steps[round->taken]);
        *moved = true;
    }
    return find_laggard(round);
}

void keel_rounds_begin(struct keel_rounds *rounds, const struct keel_task *task)
{
    rounds->count = keel_schedule_rounds(&task->shape);
    rounds->begun = rounds->ended = 0;
}

int keel_rounds_advance(struct keel_rounds *rounds, const struct keel_task *task, bool *moved)
{
    for (size_t number = rounds->ended;
         number < KEEL_LESSER(rounds->ended + KEEL_ROUNDS_AT_ONCE, rounds->count); number++) {
        struct keel_round *round = &rounds->running[number % KEEL_ROUNDS_AT_ONCE];
        if (number == rounds->begun && !begin_round(round, task, rounds->begun++))
            return KEEL_ENOMEM;
        int awaited = advance_round(round, task, number, moved);
        if (number > rounds->ended)
            continue;
        if (awaited >= 0) {
            task->group->lane.awaited = task->group->members[awaited];
        } else {
            rounds->ended++;
            *moved = true;
        }
    }
    return rounds->ended == rounds->count ? KEEL_DONE : KEEL_PENDING;
}

void keel_rounds_free(struct keel_rounds *rounds)
{
    for (struct keel_round *round = rounds->running; round < rounds->running + KEEL_ROUNDS_AT_ONCE; round++) {
        free(round->schedule.steps);
        free(round->parcels);
        free(round->scratch);
    }
}
