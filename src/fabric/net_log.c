/* The data path's lines on standard error. */
#include "fabric/net_internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

void keel_net_print(enum keel_net_level level, const char *format, ...)
{
    static const char *const names[] = {"error", "warning", "info", "debug", "trace"};
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "keel: libfabric %s (process %d): %s\n", names[level], (int)getpid(), text);
}

void keel_net_inform(const struct keel_net *net, const char *text)
{
    keel_net_say(net, KEEL_NET_INFO, "%s", text);
}
