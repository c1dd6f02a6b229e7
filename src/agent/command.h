/* What the words after `keel run`'s flags mean. */
#pragma once

#include "base/settings.h"

struct keel_command {
    char **argv;
    char *program; /* argv[0], found on PATH */
    /* If Python runs a script or a module: the index in argv of the script or of "-m". Otherwise 0. */
    int script;
    char *python;
};

/* Fails with a message that names what is missing. `words` must outlive the result. */
int keel_command_resolve(struct keel_command *command, const struct keel_config *config, char **words,
                         struct keel_error *err);
void keel_command_free(struct keel_command *command);
