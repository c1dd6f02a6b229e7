/* Hosts' clocks disagree. Events that ranks share show by how much:
 * - The members of a group finish setting it up together. That gives an offset to within a second or two.
 * - A failure reaches all hosts within minutes. That gives the whole hours of a wrong time zone. */
#include <stdlib.h>
#include <time.h>

#include "base/util.h"
#include "diagnose/who.h"

#define HOUR (60 * KEEL_MINUTE)
#define DAY (24 * HOUR)
#define NOISE INT64_C(2000)
enum { MOST_NOTES = 3, WIDEST_ZONE_GAP = 26 /* hours */ };

struct clock {
    const struct keel_clue *trouble; /* its earliest */
    int64_t offset;
    bool known;
};

struct clocks {
    struct keel_map index;
    KEEL_LIST(struct clock) all;
};

static struct tm calendar(int64_t time)
{
    time_t seconds = time / 1000;
    struct tm date = {0};
    gmtime_r(&seconds, &date);
    return date;
}

/* Give a time without a year the one that puts it nearest to `near`. */
static int64_t with_year(int64_t time, int64_t near)
{
    struct tm date = calendar(time);
    int64_t best = time;
    for (int year = calendar(near).tm_year + 1900 - 1, last = year + 2; year <= last; year++) {
        int64_t candidate = keel_day_start(year, date.tm_mon + 1, date.tm_mday) + time % DAY;
        if (llabs(candidate - near) < llabs(best - near))
            best = candidate;
    }
    return best;
}

/* A traceback has no time of its own, so it takes that of the nearest line that has. */
static void guess_times(struct keel_clue **clues, size_t count)
{
    const struct keel_clue *before = NULL;
    for (size_t i = 0, next = 0; i < count; i++) {
        if (clues[i]->time) {
            before = clues[i];
            continue;
        }
        for (next = KEEL_GREATER(next, i); next < count && !clues[next]->time;)
            next++;
        /* What follows a failure comes soon; what went before may be hours old. */
        const struct keel_clue *near = next < count ? clues[next] : before;
        if (near && (near->word[W_HOST] == clues[i]->word[W_HOST] || !clues[i]->word[W_HOST])) {
            clues[i]->time = near->time;
            clues[i]->flags |= LINE_GUESSED_TIME;
        }
    }
}

void keel_complete_times(struct keel_case *c)
{
    int64_t dated = keel_day_start(KEEL_NO_YEAR + 1, 1, 1), latest[2] = {0};
    KEEL_EACH_CLUE (clue, c)
        latest[keel_is_system(clue)] = KEEL_GREATER(latest[keel_is_system(clue)], clue->time);
    int64_t near = latest[0] >= dated ? latest[0] : latest[1];
    KEEL_EACH_CLUE (clue, c)
        if (clue->time && clue->time < dated && near >= dated)
            clue->time = with_year(clue->time, near);
    for (size_t start = 0, end; start < c->clues.count; start = end) {
        end = keel_stream_end(c, start);
        guess_times(c->clues.at + start, end - start);
    }
}

static struct clock *clock_of(struct clocks *clocks, const struct keel_case *c, const struct keel_clue *clue)
{
    int32_t host = keel_host_of(c, clue);
    int32_t *index =
        keel_map_at(&clocks->index, host ? keel_mix(0, (uint64_t)host) : keel_who_machine(c, clue));
    if (*index == KEEL_NONE) {
        *index = (int32_t)clocks->all.count;
        KEEL_PUSH(clocks->all, (struct clock){0});
    }
    return &clocks->all.at[*index];
}

static bool is_shared_event(const struct keel_clue *clue)
{
    return clue->rule->role == ROLE_FACT && clue->rule->firm && clue->word[W_GROUP] && clue->time &&
           !(clue->flags & LINE_GUESSED_TIME);
}

/* Each group's first line sets the time of its event; a clock that is still free is set by that. */
static void align_by_groups(struct clocks *clocks, const struct keel_case *c)
{
    struct keel_map first = {0};
    bool anchored = false;
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < c->clues.count; i++) {
            const struct keel_clue *clue = c->clues.at[i];
            if (!is_shared_event(clue))
                continue;
            int32_t *event =
                keel_map_at(&first, keel_mix((uintptr_t)clue->rule, (uint64_t)clue->word[W_GROUP]));
            const struct keel_clue *model = *event >= 0 ? c->clues.at[*event] : NULL;
            int64_t moment = model ? model->time - clock_of(clocks, c, model)->offset : 0;
            struct clock *clock = clock_of(clocks, c, clue);
            if (!clock->known && (model || !anchored)) {
                clock->offset = model && llabs(clue->time - moment) > NOISE ? clue->time - moment : 0;
                clock->known = anchored = true;
            }
            if (clock->known && !model)
                *event = (int32_t)i;
        }
    }
    keel_map_free(&first);
}

/* A rank that gave up had been in trouble for as long as it waited. */
static int64_t onset(const struct keel_clue *clue)
{
    return clue->time - INT64_C(1000) * KEEL_GREATER(clue->number[F_TIMEOUT], 0);
}

static void align_by_failure(struct clocks *clocks, const struct keel_case *c)
{
    const struct clock *model = NULL;
    KEEL_EACH_CLUE (clue, c) {
        if (!clue->time || keel_is_system(clue) || !keel_tells_of_failure(clue))
            continue;
        struct clock *clock = clock_of(clocks, c, clue);
        if (!clock->trouble || onset(clue) < onset(clock->trouble))
            clock->trouble = clue;
    }
    KEEL_EACH (clock, clocks->all)
        if (clock->trouble && (!model || (clock->known && !model->known)))
            model = clock;
    KEEL_EACH (clock, clocks->all) {
        if (!model || !clock->trouble || clock == model)
            continue;
        int64_t ahead = onset(clock->trouble) - onset(model->trouble);
        int64_t hours = (ahead + (ahead < 0 ? -HOUR : HOUR) / 2) / HOUR;
        /* Failing within the same seconds is no accident, whatever the start-up lines suggest. */
        if (llabs(hours) <= WIDEST_ZONE_GAP && (!clock->known || llabs(ahead - hours * HOUR) <= NOISE))
            clock->offset = model->offset + hours * HOUR;
    }
}

void keel_align_clocks(struct keel_case *c)
{
    struct clocks clocks = {0};
    int notes = 0;
    align_by_groups(&clocks, c);
    align_by_failure(&clocks, c);
    KEEL_EACH_CLUE (clue, c) {
        struct clock *clock = clock_of(&clocks, c, clue);
        int32_t host = keel_host_of(c, clue);
        if (!clue->time || !clock->offset || (clue->flags & LINE_KEEL))
            continue;
        clue->time -= clock->offset;
        if (clock->trouble && notes++ < MOST_NOTES)
            KEEL_PUSH(c->notes,
                      keel_format("The clock of %s seems to be off by %+jd s; its times were corrected.",
                                  host ? keel_names_text(&c->logs->names, host)
                                       : c->logs->sources.at[clue->source].name,
                                  (intmax_t)clock->offset / 1000));
        clock->trouble = NULL; /* one note for each clock */
    }
    keel_map_free(&clocks.index);
    free(clocks.all.at);
}
