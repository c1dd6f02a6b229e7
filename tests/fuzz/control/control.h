/* The three kinds of input. Each returns whether the product has taken it. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "harness/fuzz.h"

bool fuzz_cluster(const struct input *input);
bool fuzz_fences(const struct input *input);
bool fuzz_messages(const struct input *input);

static inline uint8_t byte_at(const struct part *part, size_t index)
{
    return index < part->size ? (uint8_t)part->text[index] : 0;
}
