/* The board's records in the log directory: one file for each occasion. docs/records.md has the format. */
#pragma once

#include <jansson.h>

#define KEEL_RECORDS_VERSION 1

struct keel_agent;

/* Copy the pages now; a thread writes them out. `fault` is the event's fields, or NULL on a request. */
void keel_records_save(struct keel_agent *agent, const json_t *fault);

/* Have every node save its records. For members only. */
void keel_records_request(struct keel_agent *agent);

/* When the agent ends: give what is still being written a moment. */
void keel_records_finish(struct keel_agent *agent);
