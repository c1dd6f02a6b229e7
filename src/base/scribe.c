#include "base/scribe.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/thread.h"

#define QUEUE_LIMIT (8 * KEEL_MIB)
#define STACK_SIZE (2 * KEEL_MIB) /* A program's thread-local variables come out of it. */
#define UNSHARE_FIRST (1U << 1)   /* CLOSE_RANGE_UNSHARE */

struct entry {
    struct entry *next;
    struct keel_task task;
    int64_t handed_ns;
    size_t span;
    char bytes[];
};

struct keel_scribe {
    void *state, (*clear)(void *state);
    bool apart;
    pid_t process; /* that has the thread, or 0 */
    pthread_t thread;
    size_t lines_dropped;
    pthread_mutex_t lock; /* over everything below */
    pthread_cond_t changed;
    struct entry *first, *due, *last; /* those before `due` are done */
    size_t queued;
    int64_t moved_ns; /* when the thread last finished a task, or had none */
    bool stopping, stopped, abandoned;
};

/* Not in the thread, for which malloc would reserve another 64 MiB of addresses. */
static void free_done(struct keel_scribe *scribe)
{
    for (struct entry *entry; (entry = scribe->first) != scribe->due; free(entry))
        scribe->first = entry->next;
}

static void destroy(struct keel_scribe *scribe)
{
    free_done(scribe);
    free(scribe->state);
    free(scribe);
}

/* Before Linux 5.9 they stay shared. ThreadSanitizer would mix up two files that have one number. */
static void part_descriptors(void)
{
#ifndef __SANITIZE_THREAD__
    syscall(SYS_close_range, 0, ~0U, UNSHARE_FIRST);
#endif
}

static void *run(void *context)
{
    struct keel_scribe *scribe = context;
    pthread_setname_np(pthread_self(), "keel-scribe");
    if (scribe->apart)
        part_descriptors();
    pthread_mutex_lock(&scribe->lock);
    for (struct entry *entry; (entry = scribe->due) || !scribe->stopping;) {
        if (!entry) {
            pthread_cond_wait(&scribe->changed, &scribe->lock);
            continue;
        }
        pthread_mutex_unlock(&scribe->lock);
        entry->task.work(scribe->state, &entry->task);
        pthread_mutex_lock(&scribe->lock);
        scribe->due = entry->next;
        scribe->queued -= entry->span;
        scribe->moved_ns = keel_now();
        pthread_cond_broadcast(&scribe->changed);
    }
    pthread_mutex_unlock(&scribe->lock);
    scribe->clear(scribe->state);
    pthread_mutex_lock(&scribe->lock);
    bool abandoned = scribe->abandoned;
    scribe->stopped = true;
    pthread_cond_broadcast(&scribe->changed);
    pthread_mutex_unlock(&scribe->lock);
    if (abandoned)
        destroy(scribe);
    return NULL;
}

struct keel_scribe *keel_scribe_start(void *state, void (*clear)(void *state), bool apart)
{
    struct keel_scribe *scribe = malloc(sizeof *scribe);
    sigset_t all, before;
    if (!scribe)
        return NULL;
    *scribe = (struct keel_scribe){.state = state, .clear = clear, .apart = apart};
    pthread_mutex_init(&scribe->lock, NULL);
    pthread_cond_init(&scribe->changed, NULL);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (keel_thread_start_with_stack(&scribe->thread, STACK_SIZE, run, scribe))
        scribe->process = getpid();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (scribe->process || !apart)
        return scribe;
    free(scribe);
    return NULL;
}

static size_t count_lines(const struct keel_task *task)
{
    size_t lines = 0, done = 0;
    for (const char *end; done < task->size && (end = memchr(task->text + done, '\n', task->size - done));
         lines++)
        done = (size_t)(end - task->text) + 1;
    return lines;
}

static struct entry *make_entry(struct keel_task task)
{
    size_t name_size = task.name ? strlen(task.name) + 1 : 0;
    size_t span = sizeof(struct entry) + task.size + name_size;
    struct entry *entry = malloc(span);
    if (!entry)
        return NULL;
    *entry = (struct entry){.task = task, .handed_ns = keel_now(), .span = span};
    if (task.size)
        entry->task.text = memcpy(entry->bytes, task.text, task.size);
    if (task.name)
        entry->task.name = memcpy(entry->bytes + task.size, task.name, name_size);
    return entry;
}

/* With the lock held. Returns false, without waiting, once `patience_ns` have passed `since_ns`. */
static bool await_change(struct keel_scribe *scribe, int64_t since_ns, int64_t patience_ns)
{
    int64_t now = keel_now(), left_ns = patience_ns - (now - since_ns);
    int64_t until = now + KEEL_LESSER(left_ns, 3600 * KEEL_SECOND);
    if (left_ns > 0)
        pthread_cond_clockwait(&scribe->changed, &scribe->lock, CLOCK_MONOTONIC,
                               &(struct timespec){until / KEEL_SECOND, until % KEEL_SECOND});
    return left_ns > 0;
}

static void enqueue(struct keel_scribe *scribe, struct entry *entry)
{
    *(scribe->first ? &scribe->last->next : &scribe->first) = entry;
    scribe->last = entry;
    scribe->queued += entry->span;
    if (!scribe->due) {
        scribe->due = entry;
        scribe->moved_ns = entry->handed_ns;
    }
    pthread_cond_broadcast(&scribe->changed);
}

bool keel_scribe_hand(struct keel_scribe *scribe, struct keel_task task, int64_t patience_ns)
{
    if (scribe->process != getpid()) {
        task.work(scribe->state, &task);
        return true;
    }
    struct entry *entry = NULL;
    pthread_mutex_lock(&scribe->lock);
    while (scribe->queued > QUEUE_LIMIT && await_change(scribe, scribe->moved_ns, KEEL_SCRIBE_STALLED_AFTER))
        continue;
    if (scribe->queued > QUEUE_LIMIT) {
        scribe->lines_dropped += count_lines(&task);
        errno = ENOBUFS;
    } else if ((entry = make_entry(task))) {
        enqueue(scribe, entry);
    }
    bool taken = entry != NULL;
    while (taken && scribe->due && await_change(scribe, scribe->due->handed_ns, patience_ns))
        continue;
    free_done(scribe);
    pthread_mutex_unlock(&scribe->lock);
    return taken;
}

size_t keel_scribe_stop(struct keel_scribe *scribe, int64_t patience_ns)
{
    if (!scribe)
        return 0;
    if (scribe->process != getpid()) {
        scribe->clear(scribe->state);
        destroy(scribe);
        return 0;
    }
    pthread_mutex_lock(&scribe->lock);
    scribe->stopping = true;
    patience_ns = KEEL_GREATER(scribe->due ? patience_ns : 0, KEEL_SCRIBE_STALLED_AFTER);
    if (!scribe->due)
        scribe->moved_ns = keel_now();
    pthread_cond_broadcast(&scribe->changed);
    while (!scribe->stopped && await_change(scribe, scribe->moved_ns, patience_ns))
        continue;
    size_t lost = scribe->lines_dropped;
    for (const struct entry *entry = scribe->due; entry; entry = entry->next)
        lost += count_lines(&entry->task);
    bool stopped = scribe->stopped;
    pthread_t thread = scribe->thread;
    scribe->abandoned = !stopped;
    pthread_mutex_unlock(&scribe->lock);
    if (stopped) {
        pthread_join(thread, NULL);
        destroy(scribe);
    } else {
        pthread_detach(thread);
    }
    return lost;
}
