/* Runs plans and verifies their results. A batch holds the operations that are still under way. */
#pragma once

#include "buffers.h"

enum { MOST_OUTSTANDING = 32 };
enum manner { BLOCKING, NON_BLOCKING, EITHER };

struct batch {
    struct trial *trial;
    int outstanding;
    struct operation {
        struct keel_request *request;
        struct buffers buffers;
        char what[160];
    } operations[MOST_OUTSTANDING];
};

/* Does nothing on a rank that has no part in the plan. */
void batch_start(struct batch *batch, const struct plan *plan, enum manner manner);

/* Ends the outstanding operations in any order, by waiting and by polling. */
void batch_finish(struct batch *batch);
