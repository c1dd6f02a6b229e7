/* A thread's registers and the top of its stack, from which the agent works out its calls. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "base/util.h"

/* By their numbers in DWARF. */
#ifdef __aarch64__
enum { KEEL_FRAME_POINTER = 29, KEEL_LINK_REGISTER = 30, KEEL_STACK_POINTER = 31, KEEL_REGISTERS = 32 };
#else
enum { KEEL_FRAME_POINTER = 6, KEEL_STACK_POINTER = 7, KEEL_REGISTERS = 17 };
#endif

struct keel_sample {
    uint64_t pc, registers[KEEL_REGISTERS];
    uint8_t all_registers; /* or only the stack pointer */
    uint32_t size;         /* of `stack`, which begins at keel_sample_start; 0 if there is none */
    char stack[256 * KEEL_KIB];
    char python[16 * KEEL_KIB]; /* the thread's frames as faulthandler writes them, or "" */
};

/* A function that calls no other may keep things just below the stack pointer. */
static inline uint64_t keel_sample_start(const struct keel_sample *sample)
{
    return sample->registers[KEEL_STACK_POINTER] - 128;
}

/* Read a file of /proc/PID/task/THREAD as text; empty if that fails. */
char *keel_thread_file(pid_t pid, pid_t thread, const char *name, char *text, size_t size);

/* The kernel allows these two to the process itself. Others need the right to trace it. */
bool keel_sample_copy_stack(struct keel_sample *sample, pid_t pid);

/* Sample a thread that is blocked or stopped, without waking it. Fails if it runs. */
bool keel_sample_at_rest(struct keel_sample *sample, pid_t pid, pid_t thread);
