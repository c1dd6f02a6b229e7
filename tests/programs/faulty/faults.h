/* Faults that a rank brings on itself, given as words RANK:PLACE:STEP:ACT[:TIMES].
 * RANK and STEP may be "*". A fault strikes once unless TIMES says more, counted in the working directory. */
#pragma once

#include <stddef.h>
#include <stdint.h>

void faults_set(int count, char **words);

/* The act that is due here, or "". Acts that end the process, and "hang", do not return. */
const char *faults_strike(const char *place, uint64_t step);

/* Damage the middle of this memory, if act says so: "poison" a page as a memory error does, "truncate" the
 * file under three pages, or "flip" a bit. "poison-edge" takes the first page, which holds other things too.
 */
void faults_damage(const char *act, void *memory, size_t size);

/* Die by SIGKILL at the first touch of the page in the middle of this memory, if act is "trap". If it is
 * "snag", hang there. */
void faults_trap(const char *act, void *memory, size_t size);
