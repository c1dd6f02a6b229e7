/* What is kept of the logs: their sources, and the lines that a rule knows. */
#pragma once

#include <stdatomic.h>
#include <stdio.h>

#include "diagnose/rules.h"

#define KEEL_CLUE_TEXT 400 /* the most bytes kept of a line */

/* A line that matters. Of lines that repeat, a log keeps the first and the last. */
struct keel_clue {
    const struct keel_rule *rule;
    char *text;
    int64_t line; /* from 1 */
    int64_t time; /* as in struct keel_fields */
    int32_t number[F_COUNT];
    int32_t word[W_COUNT]; /* names */
    uint32_t count;        /* of the lines that it stands for */
    int32_t source;
    uint16_t focus; /* where in `text` the match starts */
    uint16_t flags; /* enum keel_line_flag */
    /* The rest is filled in by reasoning. */
    uint8_t standing; /* enum keel_standing */
    int32_t process;
};

struct keel_source {
    char *name;    /* a path; an archive counts as a folder */
    char *problem; /* why some or all of it was not read, or NULL */
    int32_t host;  /* a name, where `keel parse` was given one */
    int64_t lines, bytes;
    bool continues; /* it is a further piece of the source before it */
    KEEL_LIST(struct keel_clue) clues;
};

struct keel_sources {
    struct keel_source *at;
    size_t count, room;
};

struct keel_logs {
    const struct keel_rules *rules;
    struct keel_names names;
    struct keel_sources sources;
    int64_t budget; /* bytes for clues */
    atomic_int_fast64_t spent;
    atomic_bool overflowed; /* clues were left out, so a rank's silence proves nothing */
};

struct keel_read_options {
    int threads;    /* 0: one for each core */
    FILE *progress; /* a terminal for the progress bar, or NULL */
};

/* Read files, folders and "-" into logs that are zeroed but for `rules`. Fails if a path does not exist;
 * other trouble is noted in the source's `problem`. Free the logs afterwards, after a failure too. */
int keel_logs_read(struct keel_logs *logs, char *const *paths, size_t count,
                   const struct keel_read_options *options, struct keel_error *err);
void keel_logs_free(struct keel_logs *logs);

/* Add a source; the pointer holds until the next is added. */
struct keel_source *keel_sources_add(struct keel_sources *sources, const char *name);

#define KEEL_TOO_NEW "in a format that this Keel does not read" /* in a problem */

/* Note why a source was not read in full. The first reason stays. */
void keel_source_problem(struct keel_source *source, const char *reason);

/* Ask for the memory of one more clue. Past the budget, only one that is `rare` gets it. */
bool keel_logs_afford(struct keel_logs *logs, size_t bytes, bool rare);

/* A clue with these fields, no text and a count of 1. */
struct keel_clue keel_clue_make(struct keel_logs *logs, const struct keel_rule *rule,
                                const struct keel_fields *fields);

/* What it means that a job of Keel's ended with this status. */
const struct keel_rule *keel_rule_of_status(const struct keel_rules *rules, int32_t status);

/* Write the logs in the form that `keel parse` leaves and keel_logs_read takes. `host` may be NULL. */
void keel_digest_write(const struct keel_logs *logs, const char *host, FILE *out);
