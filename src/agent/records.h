/* The board's records in the log directory: one file for each occasion (docs/reference/formats.md). */
#pragma once

#include <jansson.h>

#define KEEL_RECORDS_VERSION 1

struct keel_agent;
struct keel_caller;
struct keel_packet;

/* records.c: copy the pages now, and have a thread write them out. */
void keel_records_save(struct keel_agent *agent, const json_t *fault);

/* The same for a KEEL_PACKET_RECORD, which is answered when the file is whole. `file` is NULL on a failure.
 */
typedef void keel_records_answer(struct keel_agent *agent, const struct keel_packet *request,
                                 const char *file);
void keel_records_save_on_request(struct keel_agent *agent, const struct keel_packet *request,
                                  keel_records_answer *answer);

/* When the agent ends: give what is still being written a moment. */
void keel_records_finish(struct keel_agent *agent);

/* records_request.c: a user's request, which every node with ranks answers. */
void keel_records_serve(struct keel_agent *agent, struct keel_caller *caller, const json_t *request);
void keel_records_on_packet(struct keel_agent *agent, const struct keel_packet *packet);
void keel_records_end_requests(struct keel_agent *agent);
