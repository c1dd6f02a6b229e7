#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>

#include "base/util.h"

/* With a small stack: the default is `ulimit -s`, which would count against `ulimit -v`. Sets errno. */
static inline bool keel_thread_start(pthread_t *thread, void *(*run)(void *), void *context)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 * KEEL_KIB);
    int cause = pthread_create(thread, &attributes, run, context);
    pthread_attr_destroy(&attributes);
    errno = cause;
    return cause == 0;
}
