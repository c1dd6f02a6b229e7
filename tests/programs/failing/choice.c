/* Which call fails, and the record of it. */
#include "choice.h"

#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

enum { MOST_MODULES = 64, TELLING_FRAMES = 4, MOST_FRAMES = 32, MOST_STACKS = 8192 };

enum author { STRANGER, GO_BETWEEN, KEEL, LIBRARY, JANSSON, OPENSSL, PYTHON };

/* A call belongs to the first caller that is no go-between. That leaves out the rank's program, the loader,
 * and all that is loaded later, such as libfabric and PMIx. */
static const struct {
    const char *prefix;
    enum author author;
} programs[] = {
    {"libc.", GO_BETWEEN},  {"libfailing", GO_BETWEEN}, {"libasan", GO_BETWEEN}, {"libtsan", GO_BETWEEN},
    {"keel", KEEL},         {"libkeel", KEEL},          {"libjansson", JANSSON}, {"libevent", LIBRARY},
    {"libxxhash", LIBRARY}, {"libssl", OPENSSL},        {"libcrypto", OPENSSL},  {"python", PYTHON},
    {"libpython", PYTHON}};

static struct module {
    const char *path;
    uintptr_t base, end;
    enum author author;
} modules[MOST_MODULES];
static int module_count;
static char own_path[256];

static struct record {
    _Atomic uint64_t count;
    char text[4088];
    _Atomic uint64_t stacks[MOST_STACKS];
} * record;

static const char *calls;
static const char *_Atomic after;
static uint64_t at;
static bool lasts, skips_repeats;
static pid_t pid;
static _Thread_local bool is_inside __attribute__((tls_model("initial-exec")));

static int note_module(struct dl_phdr_info *info, size_t size, void *context)
{
    (void)size, (void)context;
    struct module *module = &modules[module_count++];
    *module = (struct module){*info->dlpi_name ? info->dlpi_name : own_path, info->dlpi_addr, 0, STRANGER};
    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD)
            module->end = module->base + part->p_vaddr + part->p_memsz;
    for (size_t i = 0; i < sizeof programs / sizeof *programs; i++)
        if (strncmp(basename(module->path), programs[i].prefix, strlen(programs[i].prefix)) == 0)
            module->author = programs[i].author;
    return module_count == MOST_MODULES;
}

/* The program comes first, and starts at 0 if it is not position-independent. */
static const struct module *module_at(uintptr_t address)
{
    for (int i = 0; i < module_count; i++)
        if (address >= modules[i].base && address < modules[i].end)
            return &modules[i];
    return NULL;
}

static const char *role_of(int argc, char **argv)
{
    const char *restarts = getenv("TORCHELASTIC_RESTART_COUNT"), *rank = getenv("RANK");
    if (argc > 1 && strcmp(basename(own_path), "keel") == 0)
        return strcmp(argv[1], "run") == 0 ? "agent" : argv[1];
    if (argc > 2 && strstr(argv[2], "keel._spare"))
        return "spare";
    return !rank || !restarts ? "" : strcmp(restarts, "0") == 0 ? rank : "replacement";
}

__attribute__((constructor)) static void start(int argc, char **argv)
{
    const char *process = getenv("FAILING_PROCESS"), *number = getenv("FAILING_AT");
    const char *path = getenv("FAILING_RECORD");
    if (!process || !number || !path || readlink("/proc/self/exe", own_path, sizeof own_path - 1) < 0 ||
        strcmp(process, role_of(argc, argv)) != 0)
        return;
    dl_iterate_phdr(note_module, NULL);
    calls = getenv("FAILING_CALLS");
    after = getenv("FAILING_AFTER");
    at = strtoull(number, NULL, 10);
    lasts = strchr(number, '+');
    skips_repeats = getenv("FAILING_SKIPS_REPEATS");
    pid = getpid();
    int fd = open(path, O_RDWR);
    void *memory = mmap(NULL, sizeof *record, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED || ftruncate(fd, sizeof *record) < 0 || !calls)
        abort();
    close(fd);
    record = memory;
}

struct stack {
    int frames;
    enum author author;
    uint64_t digest; /* of the frames that are Keel's */
};

/* Jansson and OpenSSL allocate through functions of Keel's, so the frames behind those have a say. */
static _Unwind_Reason_Code study_frame(struct _Unwind_Context *frame, void *context)
{
    struct stack *stack = context;
    const struct module *module = module_at(_Unwind_GetIP(frame));
    enum author author = module ? module->author : STRANGER;
    if (author == GO_BETWEEN)
        return _URC_NO_REASON;
    if (++stack->frames == 1 || (stack->frames <= TELLING_FRAMES && (author == JANSSON || author == OPENSSL)))
        stack->author = author;
    if (author == KEEL || author == PYTHON)
        stack->digest = (stack->digest ^ (_Unwind_GetIP(frame) - module->base)) * 1099511628211U;
    bool enough =
        stack->author == STRANGER || stack->frames >= (skips_repeats ? MOST_FRAMES : TELLING_FRAMES);
    return enough ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static bool is_repeat(uint64_t digest)
{
    if (at && record->count >= at)
        return false;
    for (uint64_t i = digest;; i++) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&record->stacks[i % MOST_STACKS], &found, digest) ||
            found == digest)
            return found == digest;
    }
}

static void write_down(const char *first, const char *second)
{
    size_t used = strlen(record->text);
    snprintf(record->text + used, sizeof record->text - used, "%s%s\n", first, second);
}

static _Unwind_Reason_Code write_frame(struct _Unwind_Context *frame, void *context)
{
    int *frames = context;
    char offset[24];
    const struct module *module = module_at(_Unwind_GetIP(frame));
    if (module && module->author != GO_BETWEEN) {
        snprintf(offset, sizeof offset, " %#lx", (unsigned long)(_Unwind_GetIP(frame) - module->base - 1));
        write_down(module->path, offset);
    }
    return ++*frames < MOST_FRAMES ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void write_record(const char *name, int cause, int fd, const char *path)
{
    char link[32], file[512] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    write_down(name, "");
    write_down(strerror(cause), "");
    write_down(readlink(link, file, sizeof file - 1) > 0 ? file : "", path ? path : "");
    _Unwind_Backtrace(write_frame, &(int){0});
}

static bool is_counting(void)
{
    const char *awaited = after;
    if (!record || is_inside || (awaited && syscall(SYS_faccessat, AT_FDCWD, awaited, F_OK) < 0))
        return false;
    after = NULL;
    return lasts || !at || record->count < at;
}

/* `authors` is a mask of those whose calls count. */
static bool fails(unsigned authors, const char *name, int cause, int fd, const char *path)
{
    struct stack stack = {.digest = 1};
    int saved = errno;
    uint64_t number = 0;
    if (authors && is_counting()) {
        is_inside = true;
        _Unwind_Backtrace(study_frame, &stack);
        if (authors & 1U << stack.author && !(skips_repeats && is_repeat(stack.digest)) &&
            (number = ++record->count) == at)
            write_record(name, cause, fd, path);
        is_inside = false;
    }
    bool failing = at && (number == at || (lasts && number > at));
    errno = failing ? cause : saved;
    return failing;
}

/* The only child that allocates is `keel diagnose`, after a job that has failed. */
bool allocation_fails(const char *name)
{
    if (!record || getpid() != pid)
        return false;
    unsigned authors = strcmp(calls, "allocation") == 0 || strcmp(calls, name) == 0
                           ? 1U << KEEL | 1U << LIBRARY
                       : strcmp(calls, "Jansson allocation") == 0 ? 1U << JANSSON
                       : strcmp(calls, "OpenSSL allocation") == 0 ? 1U << OPENSSL
                                                                  : 0;
    return fails(authors, name, ENOMEM, -1, NULL);
}

bool system_call_counts(const char *name)
{
    return record && !is_inside && (strcmp(calls, "system call") == 0 || strcmp(calls, name) == 0);
}

bool system_call_fails(const char *name, int cause, int fd, const char *path)
{
    return system_call_counts(name) && fails(~(1U << STRANGER), name, cause, fd, path);
}
