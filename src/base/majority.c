#include "base/majority.h"

struct keel_majority keel_find_majority(int count, bool (*same)(const void *items, int a, int b),
                                        const void *items)
{
    struct keel_majority majority = {0};
    /* No camp can match one of more than half, and a large job cannot afford to compare all pairs. */
    for (int item = 0, largest = 0; item < count && largest <= count / 2; item++) {
        int camp = 0;
        for (int other = 0; other < count; other++)
            camp += same(items, item, other);
        if (camp > largest) {
            largest = camp;
            majority = (struct keel_majority){.item = item};
        } else if (camp == largest && !same(items, item, majority.item)) {
            majority.tied = true;
        }
    }
    return majority;
}
