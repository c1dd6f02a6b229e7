/* The desk's requests for cluster managers and `keel ctl`. docs/reference/formats.md has the protocol. */
#pragma once

#include <jansson.h>

#include "control/view.h"

struct keel_agent;
struct keel_caller;

/* Zero-initialised, it is idle. */
struct keel_manager {
    struct keel_waiter *waiters;
    json_t *faults; /* since the last recovery, or NULL */
};

void keel_manager_serve_events(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);
void keel_manager_serve_attach(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);
void keel_manager_serve_order(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);
void keel_manager_serve_fault(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);

void keel_manager_on_fault(struct keel_agent *agent, json_t *fault);
void keel_manager_on_news(struct keel_agent *agent, const struct keel_item *news);

/* Between events: answer those who wait for the job's events, if there are new ones. */
void keel_manager_tell(struct keel_agent *agent);

/* Answer all who still wait. */
void keel_manager_stop(struct keel_agent *agent);
