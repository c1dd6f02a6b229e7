#include "job/ancestry.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/proc.h"

static bool was_born_with(pid_t pid, const char *name, const char *value)
{
    char *entry;
    if (asprintf(&entry, "%s=%s", name, value) < 0)
        return false;
    bool found = keel_proc_has_variable(pid, entry);
    free(entry);
    return found;
}

static bool has_our_values(pid_t pid, const char *const *variables)
{
    for (; *variables; variables++) {
        const char *value = getenv(*variables);
        if (value && !was_born_with(pid, *variables, value))
            return false;
    }
    return true;
}

struct keel_ancestor keel_ancestor_without(const char *const *variables)
{
    struct keel_ancestor found = {.pid = getppid(), .child = getpid(), .depth = 1};
    char stat[KEEL_PROC_STAT_SIZE];
    while (keel_proc_read(found.pid, "stat", stat, sizeof stat) && has_our_values(found.pid, variables)) {
        found.child = found.pid;
        found.pid = (pid_t)keel_proc_stat_field(stat, KEEL_STAT_PARENT);
        found.depth++;
    }
    found.started = keel_proc_stat_field(stat, KEEL_STAT_START_TIME);
    keel_proc_read(found.pid, "cmdline", found.name, sizeof found.name);
    return found;
}
