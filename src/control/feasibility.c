/* What the nodes at hand allow. */
#include "control/controller.h"

bool keel_steering_is_spare(const struct keel_controller *k, int node)
{
    const struct keel_seat *seat = keel_draft_seat(&k->draft, node);
    return seat->member && seat->place == KEEL_NO_PLACE && !seat->retired && !k->peers[node].absence;
}

int keel_steering_find_spare(const struct keel_controller *k)
{
    for (int node = k->draft.roster->nodes - 1; node >= 0; node--)
        if (keel_steering_is_spare(k, node))
            return node;
    return -1;
}

int keel_steering_count_vacant(const struct keel_controller *k)
{
    int vacant = 0;
    for (int place = 0; place < k->draft.roster->places; place++)
        vacant += k->holders[place] < 0;
    return vacant;
}

static enum keel_answer check_downgrade(const struct keel_cluster *c)
{
    const struct keel_controller *k = c->controller;
    int vacant = keel_steering_count_vacant(k);
    if (!vacant)
        return KEEL_REFUSED_NO_VACANCY;
    return k->draft.roster->places - vacant < c->options.policy.fewest_places ||
                   k->draft.head.shape.count + vacant > KEEL_MOST_LEFT_OUT
               ? KEEL_REFUSED_TOO_FEW
               : KEEL_OBEYED;
}

/* Ranks that keep their own state change their number in place, and migrate from replicas on other nodes. */
static enum keel_answer check_custodial(const struct keel_cluster *c, enum keel_strategy strategy)
{
    if (strategy == KEEL_STRATEGY_MIGRATE)
        return KEEL_REFUSED_TOO_FEW;
    bool needs_spare = strategy == KEEL_STRATEGY_UPGRADE && keel_steering_count_vacant(c->controller);
    return needs_spare && keel_steering_find_spare(c->controller) < 0 ? KEEL_REFUSED_NO_SPARE : KEEL_OBEYED;
}

enum keel_answer keel_errands_check(const struct keel_cluster *c, enum keel_strategy strategy, int node)
{
    const struct keel_controller *k = c->controller;
    if (k->draft.head.ending.begun)
        return KEEL_REFUSED_ENDING;
    if (strategy < KEEL_STRATEGY_MIGRATE || strategy > KEEL_STRATEGY_UPGRADE)
        return (unsigned)strategy < KEEL_STRATEGIES ? KEEL_OBEYED : KEEL_REFUSED_NOT_ON_OFFER;
    if (keel_course_of(c)->custody.kept &&
        (strategy != KEEL_STRATEGY_MIGRATE || k->draft.roster->places == 1))
        return check_custodial(c, strategy);
    if (!c->options.policy.fewest_places)
        return KEEL_REFUSED_FIXED;
    if (strategy == KEEL_STRATEGY_DOWNGRADE)
        return check_downgrade(c);
    if (strategy == KEEL_STRATEGY_UPGRADE && !k->draft.head.shape.count)
        return KEEL_SO_ALREADY;
    if (strategy == KEEL_STRATEGY_MIGRATE && (node < 0 || node >= k->draft.roster->nodes ||
                                              keel_draft_seat(&k->draft, node)->place == KEEL_NO_PLACE))
        return KEEL_REFUSED_NO_RANKS;
    return keel_steering_find_spare(k) < 0 ? KEEL_REFUSED_NO_SPARE : KEEL_OBEYED;
}

uint32_t keel_errands_offer(const struct keel_cluster *c)
{
    bool may_downgrade =
        !keel_course_of(c)->custody.kept && keel_errands_check(c, KEEL_STRATEGY_DOWNGRADE, -1) == KEEL_OBEYED;
    return keel_course_of(c)->offer | (uint32_t)may_downgrade << KEEL_STRATEGY_DOWNGRADE;
}
