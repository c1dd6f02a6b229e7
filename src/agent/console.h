/* Standard output or standard error, behind a queue and a thread of its own.
 *
 * A slow reader holds up the writer, as with any pipe. One that has stopped reading only loses lines. */
#pragma once

#include <keel/keel.h>

struct keel_console;

/* NULL, with errno set, on failure. */
struct keel_console *keel_console_open(int fd);

/* Queue the lines, each with `prefix` before it. Returns false if they were dropped. */
bool keel_console_write(struct keel_console *console, const char *prefix, const char *lines, size_t size);

/* Queue the text on a line of its own, however full the queue is. */
void keel_console_insist(struct keel_console *console, const char *text);

/* Wait until all is written, or the reader has taken nothing for `patience_ns`: then this returns false. */
bool keel_console_close(struct keel_console *console, int64_t patience_ns);
