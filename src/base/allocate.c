#include "base/allocate.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"

/* For the threads of a save and their buffers. It is never touched, so it counts only against what makes
 * malloc fail: `ulimit -v`, `ulimit -d`, and the limit of a machine that does not overcommit. */
#define RESERVE_SIZE (32 * KEEL_MIB)

static void *_Atomic reserve;
static _Atomic bool is_short;
static int exit_status = 1;

void keel_reserve_take(void)
{
    void *memory = mmap(NULL, RESERVE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    reserve = memory == MAP_FAILED ? NULL : memory;
}

void keel_reserve_release(void)
{
    void *memory = atomic_exchange(&reserve, NULL);
    if (memory)
        munmap(memory, RESERVE_SIZE);
}

void keel_note_shortage(void)
{
    is_short = true;
    keel_reserve_release();
}

bool keel_is_short_of_memory(void)
{
    return is_short;
}

void keel_set_status_out_of_memory(int status)
{
    exit_status = status;
}

/* Other threads still run, so no exit handler may. */
void keel_out_of_memory(void)
{
    fputs("keel: out of memory\n", stderr);
    _exit(exit_status);
}

void *keel_allocate(size_t count, size_t size)
{
    void *memory = calloc(KEEL_GREATER(count, 1), KEEL_GREATER(size, 1));
    if (memory)
        return memory;
    keel_note_shortage();
    if (!(memory = calloc(KEEL_GREATER(count, 1), KEEL_GREATER(size, 1))))
        keel_out_of_memory();
    return memory;
}

void *keel_reallocate(void *memory, size_t size)
{
    void *moved = realloc(memory, KEEL_GREATER(size, 1));
    if (moved)
        return moved;
    keel_note_shortage();
    if (!(moved = realloc(memory, KEEL_GREATER(size, 1))))
        keel_out_of_memory();
    return moved;
}

char *keel_copy_text(const char *text)
{
    size_t size = strlen(text) + 1;
    return memcpy(keel_allocate(size, 1), text, size);
}
