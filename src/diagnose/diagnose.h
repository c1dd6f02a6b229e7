/* Logs in, verdict out. For the command only: lack of memory ends the process, with status 2. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

#include <keel/keel.h>

struct keel_inquiry {
    char *const *paths; /* files, folders, archives, or "-" */
    size_t path_count;
    char *const *rule_files, *const *ignore_files; /* each ends with NULL, or is NULL */
    int threads;                                   /* 0: one for each core */
    FILE *progress;                                /* a terminal for the progress bar, or NULL */
    bool charts;                                   /* for keel_print_page */
};

/* The diagnosis, as docs/reference/formats.md describes it, for the caller to release.
 * Fails on a bad rule file or path, and when there was nothing to read. */
int keel_diagnose(const struct keel_inquiry *inquiry, json_t **diagnosis, struct keel_error *err);

/* Write a small file that stands for the logs, and to `messages` what was not read. `host` may be NULL. */
int keel_parse(const struct keel_inquiry *inquiry, const char *host, FILE *out, FILE *messages,
               struct keel_error *err);

struct keel_screen {
    int width; /* 0: do not wrap or crop */
    bool colour;
};

void keel_print_verdict(const json_t *diagnosis, struct keel_screen screen, FILE *out);

/* One HTML page, with no script and nothing to fetch. */
void keel_print_page(const json_t *diagnosis, FILE *out);
