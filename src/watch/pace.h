/* Which ranks are persistently last to arrive, given one survey after another. Pure: no clock, no allocation.
 *
 * Between two surveys, a rank is late if it has waited much less than the median rank, even with its waits
 * for a processor added. Evidence builds up while it stays late, and is all but lost when it is not. */
#pragma once

#include "watch/standing.h"

enum keel_pace_news { KEEL_PACE_NO_NEWS, KEEL_PACE_STRAGGLES, KEEL_PACE_CAUGHT_UP };

/* Of one rank. All zero at first. */
struct keel_pace {
    enum keel_pace_news news; /* of the last survey */
    double cost;              /* the share of the time for which the others have lately waited for it */
    double evidence;
    bool named;
    int times_on_time;
    struct keel_standing before; /* when the current interval began */
};

/* Returns whether a rank is about to be named, so that the next survey should come sooner. */
bool keel_judge_pace(const struct keel_standing *ranks, int world, struct keel_pace *paces);
