/* Who is the odd one out, among items that should all be the same. */
#pragma once

#include <stdbool.h>

struct keel_majority {
    int item;  /* the first of the largest camp */
    bool tied; /* another camp is as large */
};

/* `same` must be an equivalence. */
struct keel_majority keel_find_majority(int count, bool (*same)(const void *items, int a, int b),
                                        const void *items);
