/* The job's events, as JSON lines. Once open, no disk stops the job, whether it fails or hangs. */
#pragma once

#include <jansson.h>

#include <keel/keel.h>

#define KEEL_EVENTS_VERSION 1

struct keel_events;

/* Add to `path`, unless that is empty. job_id must outlive the events, and may change. */
int keel_events_open(const char *job_id, const char *path, int64_t node_timeout_ns,
                     struct keel_events **events, struct keel_error *err);

/* From now on, also write to events.jsonl in this folder. */
int keel_events_keep_in(struct keel_events *events, const char *folder, struct keel_error *err);

enum keel_events_file { KEEL_EVENTS_OF_LOG_DIR, KEEL_EVENTS_OF_USER, KEEL_EVENTS_FILES };

/* Waits until a disk has hung for `patience_ns`, and tells how many events that has cost each file. */
void keel_events_close(struct keel_events *events, int64_t patience_ns, size_t lost[KEEL_EVENTS_FILES]);

/* Takes over `fields`, an object, or NULL if making it failed. */
void keel_events_write(struct keel_events *events, const char *name, json_t *fields);

/* The events written so far, as a new array, without the first `after`. Only the latest are kept, and
 * `started` events are neither kept nor counted. */
json_t *keel_events_after(const struct keel_events *events, size_t after);
size_t keel_events_count(const struct keel_events *events);

/* A JSON string from text that may be cut short or not be UTF-8. */
json_t *keel_json_text(const char *text);
