/* The arguments that `keel diagnose` and `keel parse` share. */
#pragma once

#include "cli/cli.h"
#include "diagnose/diagnose.h"

#define KEEL_INQUIRY_HELP                                                                                    \
    "  --rules FILE    add rules, in Keel's format or FaultDiag's JSON; may be repeated\n"                   \
    "  --ignore FILE   pass over lines that hold one of the file's lines, or that a\n"                       \
    "                  FaultDiag blacklist names; may be repeated\n"                                         \
    "  --threads N     read with N threads (default: one for each core)\n"

/* Call `run` with the inquiry that the words describe, or print `help`, or refuse. Returns the exit status.
 */
int keel_cli_inquire(int argc, char **argv, const char *help, const struct keel_cli_flag *flags,
                     int (*run)(struct keel_inquiry *inquiry, void *context), void *context);

/* How wide a stream is, and whether it takes colour. */
struct keel_screen keel_cli_screen(FILE *stream);
