/* What a ward's area holds. The label ends the area, so the copy begins it, and reads as the original does.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

#define KEEL_LABEL_ROOM 4096

/* The agent reads it by a system call, which keeps no order among the fields. So `generation` and
 * `written_in` are both cleared before the copy is overwritten, and either of them tells. */
struct keel_label {
    _Atomic uint64_t generation; /* or KEEL_NO_STEP */
    uint64_t size;
    _Atomic uint64_t written_in; /* or 0; cleared first and set last */
};
