/* The table from pids, devices, addresses and ranks of all kinds to processes. For identity.c. */
#pragma once

#include "diagnose/case.h"

int32_t keel_who_add(struct keel_case *c);

/* The process that a clue's pid, local rank, device or bus is known to be, or KEEL_NONE. */
int32_t keel_who_find(const struct keel_case *c, const struct keel_clue *clue);

/* The same by one number alone. */
int32_t keel_who_find_by(const struct keel_case *c, const struct keel_clue *clue, enum keel_number field);

/* Give a clue to a process, and learn every other name that the clue has for it. */
void keel_who_assign(struct keel_case *c, struct keel_clue *clue, int32_t process);

void keel_who_set_rank(struct keel_case *c, int32_t process, int32_t rank);
bool keel_who_has_rank(const struct keel_case *c, int32_t rank);

/* A key for the machine that a clue is from: its host, else its Slurm task, else its log. */
uint64_t keel_who_machine(const struct keel_case *c, const struct keel_clue *clue);

/* Learn a machine's first rank, and which host has which address. */
void keel_who_survey_machines(struct keel_case *c);
