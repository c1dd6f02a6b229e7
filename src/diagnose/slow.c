/* A slow job logs no error. Its cause is the device or process whose metrics stand out among their peers. */
#include <stdlib.h>

#include "base/util.h"
#include "diagnose/verdict.h"

enum { FEWEST_PEERS = 3, OVERHEATED = 105, MANY_PAUSES = 10000 /* in a million */ };

struct peers {
    size_t count;
    int64_t low_median, high_median;
};

static int compare_values(const void *left, const void *right)
{
    int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    return (a > b) - (a < b);
}

static struct peers survey_peers(const struct keel_case *c, const struct keel_rule *metric)
{
    KEEL_LIST(int32_t) values = {0};
    struct peers peers = {0};
    KEEL_EACH_CLUE (clue, c)
        if (clue->rule == metric)
            KEEL_PUSH(values, clue->number[F_SEQ]);
    if (values.count) {
        qsort(values.at, values.count, sizeof *values.at, compare_values);
        peers = (struct peers){values.count, values.at[(values.count - 1) / 2], values.at[values.count / 2]};
    }
    free(values.at);
    return peers;
}

/* All devices slow down together when the job idles, so only heat counts without a comparison. */
static const char *judge_clock(const struct keel_clue *clue, struct peers peers)
{
    int64_t clock = clue->number[F_SEQ], peak = clue->number[F_DONE];
    bool below_peak = 100 * clock < 95 * peak, below_peers = 100 * clock < 95 * peers.high_median;
    if ((below_peak || below_peers) && clue->number[F_STATUS] >= OVERHEATED)
        return "slow.overheated";
    return below_peers || (below_peak && peers.count < FEWEST_PEERS) ? "slow.throttled" : NULL;
}

static const char *judge_pauses(const struct keel_clue *clue, struct peers peers)
{
    int64_t pauses = clue->number[F_SEQ];
    return pauses >= MANY_PAUSES && pauses > 4 * peers.low_median ? "slow.congested" : NULL;
}

static const char *judge_cpu(const struct keel_clue *clue, struct peers peers)
{
    bool starved = 10 * (int64_t)clue->number[F_SEQ] < 6 * peers.high_median;
    return peers.count >= FEWEST_PEERS && starved ? "slow.starved" : NULL;
}

const struct keel_clue *keel_find_slow(struct keel_case *c)
{
    static const struct {
        const char *metric;
        const char *(*judge)(const struct keel_clue *clue, struct peers peers);
    } tests[] = {{"metric.clock", judge_clock}, {"metric.pauses", judge_pauses}, {"metric.cpu", judge_cpu}};
    const struct keel_clue *gravest = NULL;
    for (size_t i = 0; i < KEEL_COUNT_OF(tests); i++) {
        const struct keel_rule *metric = keel_rules_find(c->rules, tests[i].metric);
        struct peers peers = survey_peers(c, metric);
        KEEL_EACH_CLUE (clue, c) {
            const char *finding = clue->rule == metric ? tests[i].judge(clue, peers) : NULL;
            if (!finding)
                continue;
            char *text = keel_format("%s (its peers' median: %jd)", clue->text, (intmax_t)peers.high_median);
            free(clue->text);
            clue->text = text;
            clue->rule = keel_rules_find(c->rules, finding);
            clue->standing = STANDING_LIVE;
            gravest = gravest ? gravest : clue;
        }
    }
    return gravest;
}
