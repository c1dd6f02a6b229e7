/* The commands of `keel`, one a file. Each gets the words after its name and returns the exit status. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

enum { KEEL_CLI_FAILED = 1, KEEL_CLI_BAD_USAGE = 2 };

int keel_cli_run(int argc, char **argv);
int keel_cli_adopt(int argc, char **argv);
int keel_cli_ctl(int argc, char **argv);
int keel_cli_status(int argc, char **argv);
int keel_cli_config(int argc, char **argv);
int keel_cli_courier(int argc, char **argv);
int keel_cli_diagnose(int argc, char **argv);
int keel_cli_export(int argc, char **argv);
int keel_cli_parse(int argc, char **argv);
int keel_cli_pmi(int argc, char **argv);
int keel_cli_trace(int argc, char **argv);

/* Diagnose a failed job's logs, and say on standard error what that adds to the agent's words. */
void keel_cli_explain_failure(char *log_folder);

/* Print "keel: MESSAGE" on standard error and return status. */
int keel_cli_fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The exit status of a command that has printed its result: 0 only if all of it was written. */
int keel_cli_finish_output(void);

/* Open a file to write, or standard output for "-"; and close it. Both report a failure. */
FILE *keel_cli_open_output(const char *path);
bool keel_cli_close_output(FILE *out, const char *path);

/* A flag of one command. *value becomes the word after it or, if it takes none, its name. */
struct keel_cli_flag {
    const char *name; /* NULL ends a table */
    bool takes_value;
    const char **value;
};

/* Take the flag at argv[*at], with its value, from either table. Returns 0 or the exit status. */
int keel_cli_read_flag(int argc, char **argv, int *at, const struct keel_cli_flag *own,
                       const struct keel_cli_flag *shared);
