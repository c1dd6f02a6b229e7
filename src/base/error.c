#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

void keel_error_set(struct keel_error *err, int code, const char *format, ...)
{
    if (!err)
        return;
    int saved = errno;
    va_list args;
    va_start(args, format);
    vsnprintf(err->text, sizeof err->text, format, args);
    va_end(args);
    err->code = code;
    errno = saved;
}

int keel_error_copy(struct keel_error *err, const struct keel_error *from)
{
    if (err && err != from)
        *err = *from;
    return from->code;
}
