/* From the board's records to a trace in Chrome's JSON format, which Perfetto opens. */
#pragma once

#include <stdio.h>

#include <keel/keel.h>

struct keel_trace;

/* Read files of records, and all records-*.jsonl below folders. Of several jobs the latest is kept. */
int keel_trace_read(char *const *paths, size_t count, struct keel_trace **trace, struct keel_error *err);
void keel_trace_write(const struct keel_trace *trace, FILE *out);
void keel_trace_free(struct keel_trace *trace);
