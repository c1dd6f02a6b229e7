/* One rank's buffers for a plan, and what every byte of them must hold afterwards. */
#pragma once

#include "plan.h"

struct guarded {
    size_t size, start; /* of all the bytes, and of those between the guards */
    unsigned char *actual, *expected;
};

struct buffers {
    void *in, *out; /* for the call; a broadcast takes out */
    bool in_place;
    struct guarded input, output; /* in place, the input is empty and both lie in the output */
};

/* Alignment, the in-place form and NULL for what is not needed are each rank's own random choice. */
struct buffers buffers_create(const struct plan *plan, struct random *own);
void buffers_verify_and_destroy(struct buffers *buffers, const struct trial *trial, const char *what);
