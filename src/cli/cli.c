#include "cli/cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int keel_cli_fail(int status, const char *format, ...)
{
    char message[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    fprintf(stderr, "keel: %s\n", message);
    return status;
}

int keel_cli_finish_output(void)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        return keel_cli_fail(KEEL_CLI_FAILED, "cannot write to standard output: %s", strerror(errno));
    return 0;
}
