#include "watch/pace.h"

/* Shares of an interval. A rank at half speed costs 0.5. */
#define LEAST_COST 0.15
#define PERCENT 100

/* Evidence is roughly in bits against chance. A step in which the rank alone does not wait is worth one, but
 * one long step can decide a whole interval, so at least 12 intervals are needed. */
#define ENOUGH_EVIDENCE 30
#define MOST_EVIDENCE_AT_ONCE 2.5
/* Where the program marks no steps, an interval may be a small part of one, or of a slow start. */
#define EVIDENCE_WITHOUT_STEPS 0.25
#define TIMES_TO_CATCH_UP 4

static bool is_comparable(const struct keel_standing *now, const struct keel_standing *before)
{
    return now->presence == KEEL_ALIVE && before->presence == KEEL_ALIVE && now->pid == before->pid &&
           now->epoch == before->epoch && now->seen_ns > before->seen_ns &&
           (now->step == KEEL_NO_STEP) == (before->step == KEEL_NO_STEP);
}

static uint64_t progress(const struct keel_standing *now, const struct keel_standing *before)
{
    return now->step == KEEL_NO_STEP ? now->calls - before->calls : now->step - before->step;
}

static double share(int64_t ns, const struct keel_standing *now, const struct keel_standing *before)
{
    double part = (double)ns / (double)(now->seen_ns - before->seen_ns);
    return KEEL_GREATER(KEEL_LESSER(part, 1), 0);
}

static double waiting(const struct keel_standing *now, const struct keel_standing *before)
{
    return share(now->waited_ns - before->waited_ns, now, before);
}

/* The upper median, so that up to half of the ranks can be late. */
static double usual_waiting(const struct keel_standing *ranks, int world, const struct keel_pace *paces)
{
    int counts[PERCENT + 1] = {0}, percent = 0;
    for (int rank = 0; rank < world; rank++)
        counts[(int)(PERCENT * waiting(&ranks[rank], &paces[rank].before) + 0.5)]++;
    for (int below = counts[0]; below <= world / 2;)
        below += counts[++percent];
    return (double)percent / PERCENT;
}

static void weigh(struct keel_pace *pace, const struct keel_standing *now, double usual, uint64_t steps)
{
    const struct keel_standing *before = &pace->before;
    double waited = waiting(now, before), cost = usual - waited;
    double queued = share(now->queued_ns - before->queued_ns, now, before);
    pace->times_on_time = cost < LEAST_COST / 2 ? pace->times_on_time + pace->named : 0;
    if (cost < LEAST_COST || now->section[0] || now->busy_until_ns > before->seen_ns) {
        pace->evidence /= 4;
        return;
    }
    /* It was late, and a busy machine may or may not be why. */
    if (cost - queued < LEAST_COST) {
        pace->evidence *= 0.75;
        return;
    }
    double contrast = cost / (usual + waited);
    double gain = KEEL_LESSER(contrast * contrast * (double)steps,
                              now->step == KEEL_NO_STEP ? EVIDENCE_WITHOUT_STEPS : MOST_EVIDENCE_AT_ONCE);
    pace->cost += (cost - pace->cost) * gain / (pace->evidence + gain);
    pace->evidence = KEEL_LESSER(pace->evidence + gain, ENOUGH_EVIDENCE);
}

/* Ranks that are slow for one reason, such as their node, are named together. */
static void announce(struct keel_pace *paces, int world)
{
    bool ripe = false;
    for (int rank = 0; rank < world; rank++)
        ripe |= !paces[rank].named && paces[rank].evidence >= ENOUGH_EVIDENCE;
    for (struct keel_pace *pace = paces; pace < paces + world; pace++) {
        if (pace->named && pace->times_on_time >= TIMES_TO_CATCH_UP) {
            *pace = (struct keel_pace){.news = KEEL_PACE_CAUGHT_UP, .before = pace->before};
        } else if (ripe && !pace->named && pace->evidence >= ENOUGH_EVIDENCE * 0.75) {
            pace->named = true;
            pace->news = KEEL_PACE_STRAGGLES;
        }
    }
}

/* A rank's agent remembers that it has been named, which another controller goes by. */
static void start_over(const struct keel_standing *ranks, int world, struct keel_pace *paces)
{
    for (int rank = 0; rank < world; rank++)
        paces[rank] = (struct keel_pace){.named = ranks[rank].slow_percent > 0, .before = ranks[rank]};
}

bool keel_judge_pace(const struct keel_standing *ranks, int world, struct keel_pace *paces)
{
    uint64_t steps = UINT64_MAX;
    bool soon = false;
    for (int rank = 0; rank < world; rank++) {
        if (!is_comparable(&ranks[rank], &paces[rank].before)) {
            start_over(ranks, world, paces);
            return false;
        }
        paces[rank].news = KEEL_PACE_NO_NEWS;
        steps = KEEL_LESSER(steps, progress(&ranks[rank], &paces[rank].before));
    }
    /* The interval goes on until it holds a whole step. */
    if (steps < 2)
        return false;
    double usual = usual_waiting(ranks, world, paces);
    for (int rank = 0; rank < world; rank++) {
        weigh(&paces[rank], &ranks[rank], usual, steps);
        paces[rank].before = ranks[rank];
        soon |= paces[rank].named ? paces[rank].times_on_time > 0
                                  : paces[rank].evidence >= EVIDENCE_WITHOUT_STEPS;
    }
    announce(paces, world);
    return soon;
}
