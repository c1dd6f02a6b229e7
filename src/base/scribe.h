/* A thread that does its owner's writing, in order, so that a disk that hangs holds up nobody.
 *
 * The owner waits for each task, so on a healthy disk it has been done when the call returns. Behind a task
 * that is overdue, up to 8 MiB queue without a wait. Beyond that the owner waits for a disk that is slow, and
 * drops tasks for one that hangs. Where there is no thread, as in a forked child, the caller does the task
 * itself. One thread at a time may call. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/clock.h"
#include "base/util.h"

/* A disk that has finished nothing for this long hangs. */
#define KEEL_SCRIBE_STALLED_AFTER (2 * KEEL_SECOND)

/* For an owner that others take for lost after `timeout_ns`, if that is positive. It may have several
 * scribes. */
static inline int64_t keel_scribe_patience(int64_t timeout_ns)
{
    return timeout_ns > 0 ? KEEL_LESSER(timeout_ns / 10, KEEL_SCRIBE_STALLED_AFTER)
                          : KEEL_SCRIBE_STALLED_AFTER;
}

struct keel_scribe;

struct keel_task {
    void (*work)(void *state, const struct keel_task *task);
    long number;
    const char *name; /* of a file, or of what is written; may be NULL */
    const char *text;
    size_t size;
};

/* Takes over `state`, which is allocated, unless this returns NULL and sets errno. `clear` closes what it
 * holds.
 *
 * With `apart`, tasks share no descriptor with the process, not even the standard three. A child then
 * inherits none of their files. That matters on NFS, where any close, also exec's, waits for the server. */
struct keel_scribe *keel_scribe_start(void *state, void (*clear)(void *state), bool apart);

/* Copies the task, and waits until it is done or the oldest task has waited for `patience_ns`, which may be
 * KEEL_NEVER. Returns false, and sets errno, if it was dropped. */
bool keel_scribe_hand(struct keel_scribe *scribe, struct keel_task task, int64_t patience_ns);

/* Wait for the remaining tasks, until the disk has hung for `patience_ns`, and free everything. Returns how
 * many lines of text a disk that hung has cost. */
size_t keel_scribe_stop(struct keel_scribe *scribe, int64_t patience_ns);
