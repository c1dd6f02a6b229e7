/* Checks of what came over a link: sizes, ranges, flags, and the ends of strings. */
#pragma once

#include "control/view.h"

bool keel_seat_is_sound(const struct keel_seat *seat);
bool keel_roster_is_sound(const struct keel_blob *blob);

/* The roster is the founding's. */
bool keel_item_is_sound(const struct keel_roster *roster, const struct keel_item *item);
bool keel_view_is_sound(const struct keel_roster *roster, const struct keel_blob *blob);
