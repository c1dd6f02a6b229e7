/* A preloaded library that fails one call of one process, as these variables say:
 *
 *   FAILING_PROCESS        agent, courier, spare, replacement, or a rank's number for its first process
 *   FAILING_CALLS          "allocation", "Jansson allocation", "OpenSSL allocation", "system call", or the
 *                          name of one function
 *   FAILING_AT             which of those fails, counting from 1. With a "+" after it, so do all later ones.
 *   FAILING_SKIPS_REPEATS  if set, a call counts only the first time that Keel makes it with that stack
 *   FAILING_AFTER          if set, a file before whose creation nothing counts
 *   FAILING_RECORD         an empty file. It gets the count in 8 bytes, and then lines of text: the call that
 *                          failed, its error, its file, and the stack.
 *
 * A process's threads count together, as do its children until they run another program. Only calls that are
 * made for Keel count: see `programs` in choice.c. */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>

#define EXPORTED __attribute__((visibility("default")))

static inline void *look_up(void *_Atomic *known, const char *name)
{
    if (!*known)
        *known = dlsym(RTLD_NEXT, name);
    return *known;
}

/* The function that this library's own of that name stands in front of. */
#define NEXT(name)                                                                                           \
    __extension__({                                                                                          \
        static void *_Atomic next;                                                                           \
        (__typeof__(&(name)))look_up(&next, #name);                                                          \
    })

/* Whether the caller must fail now. If so errno is set. */
bool allocation_fails(const char *name);
bool system_call_fails(const char *name, int cause, int fd, const char *path);

/* Whether a call of this name could count. It spares the others a look at their arguments. */
bool system_call_counts(const char *name);
