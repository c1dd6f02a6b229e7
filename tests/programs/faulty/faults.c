#include "faults.h"

#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int fault_count;
static char **fault_words;

void faults_set(int count, char **words)
{
    fault_count = count;
    fault_words = words;
}

static bool matches(const char *pattern, unsigned long long value)
{
    return strcmp(pattern, "*") == 0 || strtoull(pattern, NULL, 10) == value;
}

static bool claim(int fault, int rank, long times)
{
    for (long turn = 0; turn < times; turn++) {
        char name[64];
        snprintf(name, sizeof name, "struck-%d-%d-%ld", fault, rank, turn);
        int fd = open(name, O_WRONLY | O_CREAT | O_EXCL, 0600);
        if (fd >= 0)
            return close(fd) == 0;
    }
    return false;
}

static void perform(const char *act, const char *place, uint64_t step)
{
    printf("%s at %s %llu\n", act, place, (unsigned long long)step);
    fflush(stdout);
    if (strcmp(act, "kill") == 0)
        raise(SIGKILL);
    if (strcmp(act, "abort") == 0)
        abort();
    if (strcmp(act, "fail") == 0 || strcmp(act, "quit") == 0)
        _exit(strcmp(act, "fail") == 0 ? 3 : 0);
    if (strcmp(act, "freeze") == 0)
        raise(SIGSTOP);
    while (strcmp(act, "hang") == 0)
        pause();
    while (strcmp(act, "wait") == 0 && access("go", F_OK) != 0)
        usleep(1000);
}

const char *faults_strike(const char *place, uint64_t step)
{
    static char act[16];
    const char *own_rank = getenv("RANK");
    int rank = own_rank ? (int)strtol(own_rank, NULL, 10) : 0;
    for (int i = 0; i < fault_count; i++) {
        char ranks[16], where[16], steps[16], times[16] = "1";
        if (sscanf(fault_words[i], "%15[^:]:%15[^:]:%15[^:]:%15[^:]:%15s", ranks, where, steps, act, times) <
            4)
            abort();
        if (matches(ranks, (unsigned)rank) && strcmp(where, place) == 0 && matches(steps, step) &&
            claim(i, rank, strtol(times, NULL, 10))) {
            perform(act, place, step);
            return act;
        }
    }
    return "";
}

static void die(int signal)
{
    (void)signal;
    raise(SIGKILL);
}

static void die_at_exit(void)
{
    die(0);
}

static void hang(int signal)
{
    static const char news[] = "snagged\n";
    if (write(STDOUT_FILENO, news, sizeof news - 1) < 0)
        die(signal);
    for (;;)
        pause();
}

void faults_trap(const char *act, void *memory, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *middle = (char *)memory + size / 2;
    bool snags = strcmp(act, "snag") == 0;
    if (strcmp(act, "trap") != 0 && !snags)
        return;
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = snags ? hang : die}, NULL);
    atexit(die_at_exit); /* A system call that touches the page fails, and raises no signal. */
    if (mprotect(middle - (uintptr_t)middle % page, page, PROT_NONE) < 0)
        abort();
}
