#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>

#include "base/util.h"

/* Sets errno. */
static inline bool keel_thread_start_with_stack(pthread_t *thread, size_t stack, void *(*run)(void *),
                                                void *context)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack);
    int cause = pthread_create(thread, &attributes, run, context);
    pthread_attr_destroy(&attributes);
    errno = cause;
    return cause == 0;
}

/* With a small stack: the default is `ulimit -s`, which would count against `ulimit -v`. */
static inline bool keel_thread_start(pthread_t *thread, void *(*run)(void *), void *context)
{
    return keel_thread_start_with_stack(thread, 256 * KEEL_KIB, run, context);
}
