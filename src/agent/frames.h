/* From a sample of a thread to its frames: lines of text, the innermost first. Safe on any thread. */
#pragma once

#include <jansson.h>

#include "wire/sample.h"

/* The process must still be there. Source lines take long in a large program. */
json_t *keel_c_frames(pid_t pid, const struct keel_sample *sample, bool with_lines);
json_t *keel_python_frames(const struct keel_sample *sample);
