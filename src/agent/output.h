/* Passes the ranks' output on in whole lines, and keeps it in files.
 *
 * Other threads do all the writing, the agent's messages included, so that neither a stalled terminal
 * nor a stalled disk holds up the job. */
#pragma once

#include <keel/keel.h>

#define KEEL_TAIL_SIZE 8192

struct keel_output;

struct keel_stream {
    int pipe;        /* to read from */
    int console;     /* STDOUT_FILENO, STDERR_FILENO or -1 */
    char *path;      /* of a rank's file to write to as well, allocated; or NULL */
    int rank;        /* or -1 */
    int process;     /* its id: a rank's tail is that of its newest process */
    char prefix[80]; /* before each line on the console */
};

int keel_output_start(int ranks, struct keel_output **output, struct keel_error *err);

/* Write what is left, unless its reader or the disk takes nothing for `patience_ns`, and free everything. */
void keel_output_stop(struct keel_output *output, int64_t patience_ns);

/* Takes over the stream's pipe and path, also if it fails. */
int keel_output_add(struct keel_output *output, struct keel_stream stream, struct keel_error *err);

/* Write text to standard error, after whatever the ranks have written so far. */
void keel_output_say(struct keel_output *output, const char *text);

/* Likewise, but to the end of a file, if that exists. */
void keel_output_append(struct keel_output *output, const char *path, const char *text);

/* Wait, but not for longer than `patience_ns`, until all that the ranks have written so far is read.
 * It does not wait while an earlier call is still unanswered. */
void keel_output_catch_up(struct keel_output *output, int64_t patience_ns);

/* Wait likewise until every stream has ended. */
void keel_output_await_ends(struct keel_output *output, int64_t patience_ns);

/* The last lines that a process wrote to either stream, as a string. */
void keel_output_tail(struct keel_output *output, int rank, int process, char tail[KEEL_TAIL_SIZE]);
