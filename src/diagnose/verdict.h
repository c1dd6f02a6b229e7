/* What reasoning concludes, before it is put into words. */
#pragma once

#include <jansson.h>
#include <stdlib.h>

#include "diagnose/case.h"

struct keel_verdict {
    enum keel_class class;
    const struct keel_rule *rule;              /* has the words for the root cause */
    const struct keel_rule *grounds;           /* why these ranks, where no line of theirs says so; or NULL */
    KEEL_LIST(const struct keel_clue *) chain; /* from the last effect back to the root */
    KEEL_LIST(int32_t) culprits;               /* processes */
    KEEL_LIST(int32_t) hosts;                  /* names, beside those of the culprits */
    KEEL_LIST(struct keel_wait_edge) waits;    /* between processes */
    bool alike;                                /* all ranks failed in the same way */
    bool slow;                                 /* nothing failed, but something lags */
};

void keel_reach_verdict(struct keel_case *c, struct keel_verdict *verdict);

static inline void keel_verdict_free(struct keel_verdict *verdict)
{
    free(verdict->chain.at);
    free(verdict->culprits.at);
    free(verdict->hosts.at);
    free(verdict->waits.at);
}

/* Make a clue the root cause; what was the root becomes its effect. */
void keel_verdict_root(const struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *clue);

/* The live failure of the job's own that came first, or NULL. */
const struct keel_clue *keel_first_cause(const struct keel_case *c);

/* Replace the root by what caused it, for as long as the logs show something. */
void keel_deepen(struct keel_case *c, struct keel_verdict *verdict);

/* Let plain words beside a failure name its class, if nothing else has. */
void keel_hear_complaints(struct keel_case *c, struct keel_verdict *verdict);

/* Faults of the job's set-up hit every rank, though the launcher may stop some before they say so. */
bool keel_is_of_whole_job(enum keel_class class);

/* Set the culprits to the processes in which the root cause shows. */
void keel_blame_root(struct keel_case *c, struct keel_verdict *verdict);

/* Blame those that the others waited for. `first` is the earliest wait, or report of a lost peer. */
void keel_blame_waits(struct keel_case *c, struct keel_verdict *verdict, const struct keel_clue *first);

/* If ranks differ in a setting that they must share, and that explains the root, blame the odd ones. */
void keel_blame_settings(struct keel_case *c, struct keel_verdict *verdict);

/* Turn the metrics that stand out among their peers into notices. Returns the gravest, or NULL. */
const struct keel_clue *keel_find_slow(struct keel_case *c);

/* The verdict in words, as docs/reference/formats.md describes it. */
json_t *keel_tell_story(const struct keel_case *c, const struct keel_verdict *verdict);

/* Add "charts", the data of the page's pictures. */
void keel_add_charts(const struct keel_case *c, const struct keel_verdict *verdict, json_t *story);

/* "rank 3", "pid 12 on gn-1", or a host; for the caller to free. Empty if nothing is known. */
char *keel_name_writer(const struct keel_case *c, int32_t process, int32_t host);
