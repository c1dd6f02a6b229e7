/* The arguments that `keel diagnose` and `keel parse` share. */
#pragma once

#include "diagnose/diagnose.h"

#define KEEL_INQUIRY_HELP                                                                                    \
    "  --rules FILE    add rules, in Keel's format or FaultDiag's JSON; may be repeated\n"                   \
    "  --ignore FILE   pass over lines that hold one of the file's lines, or that a\n"                       \
    "                  FaultDiag blacklist names; may be repeated\n"                                         \
    "  --threads N     read with N threads (default: one for each core)\n"

/* A flag of one command. *value becomes the word after it or, if it takes none, its name. */
struct keel_cli_flag {
    const char *name; /* NULL ends a table */
    bool takes_value;
    const char **value;
};

/* Take the flag at argv[*at], with its value, from either table. Returns 0 or the exit status. */
int keel_cli_read_flag(int argc, char **argv, int *at, const struct keel_cli_flag *own,
                       const struct keel_cli_flag *shared);

/* Call `run` with the inquiry that the words describe, or print `help`, or refuse. Returns the exit status.
 */
int keel_cli_inquire(int argc, char **argv, const char *help, const struct keel_cli_flag *flags,
                     int (*run)(struct keel_inquiry *inquiry, void *context), void *context);

/* How wide a stream is, and whether it takes colour. */
struct keel_screen keel_cli_screen(FILE *stream);

/* Open a file to write, or standard output for "-"; and close it. Both report a failure. */
FILE *keel_cli_open_output(const char *path);
bool keel_cli_close_output(FILE *out, const char *path);
