#include "trial.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void fail(const struct trial *trial, const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", trial->name, message);
    _Exit(1);
}

void expect_ok(const struct trial *trial, int rc, const char *what)
{
    if (rc != KEEL_OK)
        fail(trial, "%s returned %d: %s", what, rc, trial->err.text);
}

void *allocate(size_t size)
{
    void *memory = malloc(size ? size : 1);
    if (!memory) {
        perror("malloc");
        _Exit(1);
    }
    return memory;
}

void shuffle(int *order, int count, struct random *random)
{
    for (int i = 0; i < count; i++) {
        size_t other = random_below(random, (size_t)i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
}

struct team team_twin(struct trial *trial, const struct team *team)
{
    struct team twin = *team;
    if (twin.rank < 0)
        return twin;
    expect_ok(trial, keel_group_create(trial->job, team->world_ranks, team->size, &twin.group, &trial->err),
              "keel_group_create");
    if (keel_rank(twin.group) != twin.rank || keel_size(twin.group) != twin.size)
        fail(trial, "a new group has rank %d of %d, not %d of %d", keel_rank(twin.group),
             keel_size(twin.group), twin.rank, twin.size);
    return twin;
}

struct team team_random(struct trial *trial)
{
    struct keel_group *world = keel_world(trial->job);
    struct team team = {world, keel_rank(world), keel_size(world), {0}};
    for (int rank = 0; rank < team.size; rank++)
        team.world_ranks[rank] = rank;
    if (one_in(3, &trial->shared))
        return team;

    struct team part = {.rank = -1, .size = team.size};
    shuffle(part.world_ranks, team.size, &trial->shared);
    if (!one_in(3, &trial->shared))
        part.size -= (int)random_below(&trial->shared, team.size);
    for (int rank = 0; rank < part.size; rank++)
        if (part.world_ranks[rank] == team.rank)
            part.rank = rank;
    return team_twin(trial, &part);
}

void team_destroy(struct trial *trial, struct team *team)
{
    if (team->group && team->group != keel_world(trial->job))
        keel_group_destroy(team->group);
}
