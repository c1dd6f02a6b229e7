/* Starting a library that reads the environment and sets signal handlers, and leaving both as they were. */
#pragma once

#include <signal.h>
#include <stddef.h>
#include <stdint.h>

struct keel_surroundings {
    const char *const (*presets)[2];
    size_t count;
    uint64_t set; /* a bit for each preset */
    struct sigaction actions[SIGSYS + 1];
};

/* Sets each of at most 64 variables, given as name and value, unless the user has. Returns a bit for each
 * that it has set. Other threads may read the environment meanwhile, but not change it. */
uint64_t keel_surroundings_add(const char *const presets[][2], size_t count);

/* The same, until the surroundings are restored. */
void keel_surroundings_prepare(struct keel_surroundings *before, const char *const presets[][2],
                               size_t count);
void keel_surroundings_restore(const struct keel_surroundings *before);
