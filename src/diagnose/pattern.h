/* The patterns of rule files; docs/reference/rules.md describes their syntax. */
#pragma once

#include "base/error.h"
#include "diagnose/containers.h"
#include "diagnose/fields.h"

struct keel_token;

struct keel_pattern {
    struct keel_token *tokens;
    char *storage;
    struct keel_span anchor; /* its longest fixed text: a line without it cannot match */
    size_t weight;           /* all its fixed text: of two patterns that match, the heavier says more */
    bool caseless, digits_in_anchor, digits_outside_anchor;
    int32_t rule;
};

struct keel_patterns {
    struct keel_pattern *at;
    size_t count, room;
};

/* Add one pattern for each choice among the alternatives in `source`. */
int keel_patterns_add(struct keel_patterns *patterns, const char *source, bool caseless, int32_t rule,
                      struct keel_error *err);
void keel_patterns_free(struct keel_patterns *patterns);

/* Where the pattern matches in the line, or NULL. On a match, its captures go into `fields`, if given. */
const char *keel_pattern_match(const struct keel_pattern *pattern, const struct keel_line *line,
                               struct keel_fields *fields);
