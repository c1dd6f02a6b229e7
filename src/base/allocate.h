/* Allocation that does not fail, for the `keel` program. libkeel must not use it, as it runs in the user's.
 *
 * When memory runs out the reserve is given up, which leaves an agent enough to save the job. When that is
 * gone too, the program says so and exits. Any thread may call these. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

void *keel_allocate(size_t count, size_t size) __attribute__((returns_nonnull)); /* zeroed */
void *keel_reallocate(void *memory, size_t size) __attribute__((returns_nonnull));
char *keel_copy_text(const char *text);

_Noreturn void keel_out_of_memory(void);
/* It is 1 unless this is called. */
void keel_set_status_out_of_memory(int status);

void keel_reserve_take(void);
void keel_reserve_release(void);

/* Whether memory has run out, as these functions or the caller of keel_note_shortage have found. */
bool keel_is_short_of_memory(void);
void keel_note_shortage(void);
