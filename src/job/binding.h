/* What the Python package needs beyond keel.h. Exported, but private: it may change in any release. */
#pragma once

#include <keel/keel.h>

/* ---- The loop, for state whose shape changes from step to step ---- */

enum {
    KEEL_BINDING_SAVE = 3, /* call keel_binding_set_regions, then advance again */
    KEEL_BINDING_LOAD =
        4, /* take the state back with keel_binding_read, then advance again, also after KEEL_EPEER */
};

/* keel_next_step, but it leaves saving and loading to the caller. */
KEEL_API int keel_binding_advance(struct keel_job *job, uint64_t first, uint64_t end, uint64_t *step,
                                  struct keel_error *err);

/* Replace all regions. `names` holds their names, each ended by a NUL; `regions` has three numbers for
 * each: its address, its size and its scope. */
KEEL_API int keel_binding_set_regions(struct keel_job *job, size_t count, const char *names,
                                      const uintptr_t *regions, struct keel_error *err);

/* The scope of regions that these ranks hold. */
KEEL_API int keel_binding_scope(struct keel_job *job, const int *holders, int count, uint32_t *scope,
                                struct keel_error *err);

/* The snapshot, after KEEL_BINDING_LOAD. A scope that this process has not asked for is UINT32_MAX. */
KEEL_API size_t keel_binding_saved_count(struct keel_job *job);
KEEL_API size_t keel_binding_saved_size(struct keel_job *job, size_t region);
KEEL_API uint32_t keel_binding_saved_scope(struct keel_job *job, size_t region);

/* The path of the checkpoint that it was loaded from, or "". */
KEEL_API const char *keel_binding_saved_origin(struct keel_job *job);

/* Whether its own regions are those of a rank in a job of another size. */
KEEL_API bool keel_binding_saved_is_borrowed(struct keel_job *job);

/* Read saved region i to places[i], unless that is NULL. The holders of a region read it together. */
KEEL_API int keel_binding_read(struct keel_job *job, void *const *places, struct keel_error *err);

/* Fail because the snapshot does not fit the program. If it is from a checkpoint, the job ends. */
KEEL_API int keel_binding_refuse_saved(struct keel_job *job, const char *difference, struct keel_error *err);

/* Leave the loop early, through the barrier that ends it. Does nothing outside the loop. */
KEEL_API int keel_binding_break(struct keel_job *job, struct keel_error *err);

/* Leave the loop in the middle of a step, because of an error that will most likely end the process. */
KEEL_API void keel_binding_abandon(struct keel_job *job);

/* KEEL_OK, or the error that an operation would get now because of a fault. */
KEEL_API int keel_binding_check(struct keel_job *job, struct keel_error *err);

/* Call no more callbacks, once those that are due have run. */
KEEL_API void keel_binding_end_callbacks(struct keel_job *job);

/* ---- What the agent should know ---- */

/* Whether the process has an agent, or will have one once it joins. */
KEEL_API bool keel_binding_has_agent(void);

KEEL_API void keel_binding_will_protect(struct keel_job *job);
KEEL_API void keel_binding_set_timeout(struct keel_job *job, int64_t timeout_ns);

/* Declare long work, which may last until a time on the monotonic clock. End it with "" and the present. */
KEEL_API void keel_binding_set_section(struct keel_job *job, const char *name, int64_t until_ns);

/* faulthandler has been registered for `signal`, to write all threads to the memory file `fd`. Keel calls
 * its handler directly when it wants Python's stack, and leaves the signal to its default again. */
KEEL_API void keel_binding_use_faulthandler(struct keel_job *job, int signal, int fd);

/* From any thread: this process cannot go on. Returns once the agent, which will kill it, has heard. */
KEEL_API void keel_binding_report_stuck(struct keel_job *job, const char *text);

/* The job also communicates through something that a replacement cannot rejoin. */
KEEL_API void keel_binding_set_foreign(struct keel_job *job);

/* A repeated step has taken another course than at first, so the recovery is not exact. */
KEEL_API void keel_binding_set_drifted(struct keel_job *job);

/* Note that this process's code is no newer than a time on the wall clock. Returns what the rank's last
 * process on this node noted, or 0. */
KEEL_API int64_t keel_binding_date_code(struct keel_job *job, int64_t time_ns);

/* How many operations this process has started. */
KEEL_API uint64_t keel_binding_calls(const struct keel_job *job);

/* Whether collectives now give recorded results. */
KEEL_API bool keel_binding_replaying(const struct keel_job *job);

/* ---- The agent's key-value store ---- */

/* Run an enum keel_store_op. *value_out is NULL or to be freed with keel_binding_free. */
KEEL_API int keel_binding_store(struct keel_job *job, int op, const char *key, const void *operand,
                                size_t size, int64_t *number, void **value_out, size_t *size_out,
                                struct keel_error *err);
KEEL_API void keel_binding_free(void *value);

/* Wait for the store's count of changes to differ from *seen, and update *seen. Or KEEL_PENDING. */
KEEL_API int keel_binding_store_await(struct keel_job *job, uint32_t *seen, int timeout_ms,
                                      struct keel_error *err);
