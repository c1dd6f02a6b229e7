/* Memory that the agent holds for a rank, and that so outlives the rank's process. */
#pragma once

#include "wire/client.h"

/* A descriptor of any rank's area, for reading. */
int keel_area_open(struct keel_client *client, int rank, enum keel_area which, int *fd_out,
                   struct keel_error *err);

/* A descriptor of the caller's own area, with `size` bytes reserved. What it held stays.
 * If memory is short, the agent ends the job, unless the area is `optional`. */
int keel_area_reserve(struct keel_client *client, int rank, enum keel_area which, size_t size, bool optional,
                      int *fd_out, struct keel_error *err);
