/* What python/keel/torch needs to put another library, such as NCCL, inside its backend. As private as
 * binding.h. Any thread may call these. */
#pragma once

#include <keel/keel.h>

/* keel_group_create, for a group whose operations move no data and touch no buffer. They are still noted on
 * the board, compared and waited for as what they claim to be. One `of_host` is no twin of a device's. */
KEEL_API int keel_binding_announcer_create(struct keel_job *job, const int *ranks, int size, bool of_host,
                                           struct keel_group **group, struct keel_error *err);

KEEL_API bool keel_binding_is_before_loop(const struct keel_job *job);
KEEL_API bool keel_binding_is_in_step(const struct keel_job *job);

/* keel_binding_check, but outside the loop a fault waits for all ranks to be started again, as in a
 * collective. */
KEEL_API int keel_binding_check_as_collective(struct keel_job *job, struct keel_error *err);

/* The board's epoch, or 0 once the job is ending. Sleeps for up to timeout_ms while that is `seen`. */
KEEL_API uint32_t keel_binding_epoch(const struct keel_job *job, uint32_t seen, int timeout_ms);
