/* Loading settings in a made-up world: its files are the input's parts, and no name is looked up. */
#pragma once

#include "base/settings_mpi.h"
#include "harness/fuzz.h"

/* Between these, `variables` is the environment. The part "scontrol" is what that program prints. */
void world_enter(const struct input *input, char **variables);
void world_leave(void);

/* Every value must be in its range, and read back the same from the text that `keel config` shows. */
void check_values(const struct keel_config *config);
