/* Which process a set of variables comes from. Variables are inherited, so those of an outer launcher are
 * still there below an inner one; only the chain of processes tells which is which. */
#pragma once

#include <sys/types.h>

struct keel_ancestor {
    pid_t pid;     /* 0 if it is out of sight, as from inside a container */
    pid_t child;   /* the process that it started: this one, or a wrapper around it */
    int depth;     /* 1 for the parent */
    long started;  /* tells it from a later process with its number */
    char name[64]; /* the first word of its command line, which Slurm replaces with a title */
};

/* The nearest ancestor that was not born with this process's values of these variables, or that belongs to
 * another user. The list ends with NULL. */
struct keel_ancestor keel_ancestor_without(const char *const *variables);
