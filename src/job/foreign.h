/* Noting on the board the calls that another library carries, such as Gloo or NCCL. Exported for the Python
 * package, but private.
 *
 * The agents compare the notes of a group's members, a few times a second and when a rank ends. A difference
 * ends the job with a `mismatch` fault: no call fails here. A rank with a collective in progress counts as
 * waiting for the members that have not come to it.
 *
 * Threads: any. After the join, nothing blocks or fails. */
#pragma once

#include <keel/keel.h>

/* keel_join, for a program that knows nothing of Keel: it opens no network, and keel_join, before or
 * after, gives the same job. Fails unless `keel run` has started it as this rank of so many. */
KEEL_API int keel_binding_foreign_join(int rank, int world, struct keel_job **job, struct keel_error *err);

/* Add to the count of default groups that this rank's processes have made since it started, and return it. */
KEEL_API uint32_t keel_binding_foreign_worlds(struct keel_job *job, uint32_t more);

/* A handle for a group of these world ranks. All members give it the same name, which no
 * other group of these ranks has. Of a rank's groups, the 256 that it used last are watched. All members
 * get the same handle, but for its lowest byte. */
KEEL_API uint64_t keel_binding_foreign_group(struct keel_job *job, const char *name, const int *ranks,
                                             int size);

/* Note a call that the library has accepted, and return a ticket for keel_binding_foreign_end.
 *   kind:      an enum keel_call_kind. KEEL_CALL_SETUP is the making of the group.
 *   type:      an enum keel_type, or any other number below 256 for one that Keel lacks
 *   reduction: an enum keel_reduction; 0 if the kind has none; -1 if it is not known, or if this is an
 *              all-to-all in which the rank has no elements, so that its type says nothing
 *   root:      0 if the kind has none; of a send or receive, the peer's world rank, or -1 for any
 *   count:     anything on which all members must agree; of a send or receive, the elements
 * Sends and receives are recorded, and not compared. */
KEEL_API uint64_t keel_binding_foreign_begin(struct keel_job *job, uint64_t group, int kind, int type,
                                             int reduction, int root, uint64_t count, int tag);
KEEL_API void keel_binding_foreign_end(struct keel_job *job, uint64_t ticket, bool failed);

/* Optional, before a collective goes to a library that may block or crash before it returns. The group's next
 * keel_binding_foreign_begin supersedes it, and a negative kind withdraws it. */
KEEL_API void keel_binding_foreign_intend(struct keel_job *job, uint64_t group, int kind, int type,
                                          int reduction, int root, uint64_t count);

/* The program sleeps for a call, until keel_binding_foreign_unblock. Only this makes a send or receive a wait
 * for its peer, and only such time tells a straggler from the rest. One thread's blocks should be noted, not
 * all. */
KEEL_API void keel_binding_foreign_block(struct keel_job *job, int kind, int peer, int tag);
KEEL_API void keel_binding_foreign_unblock(struct keel_job *job, bool failed);
