/* What the scenes share. */
#pragma once

#include <keel/keel.h>

enum { MOST_RANKS = 16 };

struct scene {
    const char *name;
    void (*play)(void);
};

extern struct keel_job *job;
extern struct keel_group *world;
extern struct keel_error err;
extern int rank, size, last;

/* These two end the process if they fail. */
int check(int rc);
void expect(bool condition, const char *what);

bool next_step(uint64_t steps);
struct keel_group *twin_of_world(void);

/* twins.c. The last has no name. */
extern const struct scene twin_scenes[];
