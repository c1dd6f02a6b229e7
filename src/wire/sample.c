#include "wire/sample.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memfd.h"

static size_t read_proc(pid_t pid, pid_t thread, const char *name, void *data, size_t size, uint64_t offset)
{
    char path[80];
    snprintf(path, sizeof path, "/proc/%d/task/%d/%s", (int)pid, (int)thread, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? 0 : pread(fd, data, size, (off_t)offset);
    keel_close(&fd);
    return got < 0 ? 0 : (size_t)got;
}

char *keel_thread_file(pid_t pid, pid_t thread, const char *name, char *text, size_t size)
{
    text[read_proc(pid, thread, name, text, size - 1, 0)] = '\0';
    return text;
}

/* The read ends by itself where the stack does. */
bool keel_sample_copy_stack(struct keel_sample *sample, pid_t pid)
{
    sample->size =
        (uint32_t)read_proc(pid, pid, "mem", sample->stack, sizeof sample->stack, keel_sample_start(sample));
    return sample->size > 0;
}

/* The file says "running", or ends with the stack pointer and the program counter. */
bool keel_sample_at_rest(struct keel_sample *sample, pid_t pid, pid_t thread)
{
    char before[256], after[256];
    const char *pc = strrchr(keel_thread_file(pid, thread, "syscall", before, sizeof before), ' ');
    const char *sp = pc ? memrchr(before, ' ', (size_t)(pc - before)) : NULL;
    if (!sp)
        return false;
    sample->pc = strtoull(pc, NULL, 16);
    sample->registers[KEEL_STACK_POINTER] = strtoull(sp, NULL, 16);
    sample->all_registers = false;
    if (keel_sample_copy_stack(sample, pid) &&
        strcmp(before, keel_thread_file(pid, thread, "syscall", after, sizeof after)) != 0)
        sample->size = 0;
    return sample->size > 0;
}
