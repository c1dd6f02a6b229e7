/* The sum of an element does not depend on how a buffer is cut into calls. */
#include <stdlib.h>

#include "trial.h"

enum { MOST_BYTES = 6 * SLOT_BYTES };

static void sum(struct trial *trial, const struct team *team, enum keel_type type, const char *in, char *out,
                size_t count)
{
    expect_ok(trial, keel_allreduce(team->group, in, out, count, type, KEEL_SUM, NULL, &trial->err),
              "allreduce");
}

/* The pieces range from one element to many slots, so that they take every algorithm. */
static void sum_in_pieces(struct trial *trial, const struct team *team, enum keel_type type, char *data,
                          size_t count)
{
    while (count > 0) {
        size_t limit = MOST_BYTES / size_of(type) >> random_below(&trial->shared, 17);
        size_t piece = 1 + random_below(&trial->shared, limit < count ? limit : count);
        sum(trial, team, type, data, data, piece);
        data += piece * size_of(type);
        count -= piece;
    }
}

static void compare_cuts(struct trial *trial, const struct team *team)
{
    enum keel_type type = (enum keel_type)random_below(&trial->shared, KEEL_FLOAT64 + 1);
    size_t count = 1 + random_below(&trial->shared, MOST_BYTES / size_of(type));
    char *pieces = allocate(count * size_of(type)), *whole = allocate(count * size_of(type));
    random_fill(type, pieces, count, team->size, &trial->own);
    sum(trial, team, type, pieces, whole, count);
    sum_in_pieces(trial, team, type, pieces, count);
    for (size_t i = 0; i < count; i++)
        if (get_element(type, pieces, i) != get_element(type, whole, i))
            fail(trial, "the %s sum of element %zu of %zu over %d ranks changed with the cut",
                 formats[type].name, i, count, team->size);
    free(pieces);
    free(whole);
}

void check_cutting(struct trial *trial)
{
    struct team team = team_random(trial);
    if (team.group)
        compare_cuts(trial, &team);
    team_destroy(trial, &team);
}
