#pragma once

#include <errno.h>
#include <keel/keel.h>

/* Describe a failure in err, which may be NULL. Keeps errno. */
void keel_error_set(struct keel_error *err, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The same, as an expression worth `code`. A macro, so that analysers see the value. */
#define keel_fail(err, code, ...) (keel_error_set(err, code, __VA_ARGS__), (code))

#define keel_fail_nomem(err) keel_fail(err, KEEL_ENOMEM, "out of memory")

/* Hand a stored failure on to err, which may be NULL, and return its code. */
int keel_error_copy(struct keel_error *err, const struct keel_error *from);

/* Whether an errno value is the machine's trouble, and so no mistake of the user's. */
static inline bool keel_is_shortage(int cause)
{
    return cause == ENOMEM || cause == ENOBUFS || cause == ENFILE || cause == EMFILE;
}
