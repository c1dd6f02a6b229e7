#include "base/proc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_file(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    return fopen(path, "re");
}

bool keel_proc_read(pid_t pid, const char *name, char *text, size_t size)
{
    FILE *file = open_file(pid, name);
    size_t length = file ? fread(text, 1, size - 1, file) : 0;
    if (file)
        fclose(file);
    text[length] = '\0';
    return length > 0;
}

/* The second field, the name, may hold spaces. */
long keel_proc_stat_field(const char *stat, enum keel_stat_field field)
{
    const char *at = strrchr(stat, ')');
    for (int i = 2; at && i < (int)field; i++)
        at = strchr(at + 1, ' ');
    return at ? strtol(at, NULL, 10) : 0;
}

bool keel_proc_has_variable(pid_t pid, const char *variable)
{
    FILE *environment = open_file(pid, "environ");
    if (!environment)
        return false;
    char *entry = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getdelim(&entry, &capacity, '\0', environment) > 0)
        found = strcmp(entry, variable) == 0;
    free(entry);
    fclose(environment);
    return found;
}
