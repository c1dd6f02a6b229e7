#include "agent/console.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "base/util.h"

#define QUEUE_LIMIT (8 * KEEL_MIB)
/* A reader that has taken nothing for this long has stopped reading. */
#define STALLED_AFTER (2 * KEEL_SECOND)

struct chunk {
    struct chunk *next;
    size_t size;
    char text[];
};

struct keel_console {
    int fd;
    pthread_t thread;
    _Atomic int64_t moved_ns; /* when the reader last took something, or had nothing to take */
    pthread_mutex_t lock;     /* over everything below */
    pthread_cond_t changed;
    struct chunk *first, *last;
    size_t queued;
    bool closing;
    bool in_bar; /* the last text ended with a carriage return, as a progress bar's does */
};

/* Up to PIPE_BUF bytes reach a pipe in one piece, so other writers get in only between lines. */
static size_t next_piece(const char *text, size_t size)
{
    if (size <= PIPE_BUF)
        return size;
    const char *line_end = memrchr(text, '\n', PIPE_BUF);
    return line_end ? (size_t)(line_end + 1 - text) : PIPE_BUF;
}

/* What a closed pipe or a full disk refuses is dropped. */
static void write_chunk(struct keel_console *console, const struct chunk *chunk)
{
    for (size_t done = 0; done < chunk->size;) {
        const char *rest = chunk->text + done;
        ssize_t written = write(console->fd, rest, next_piece(rest, chunk->size - done));
        if (written >= 0) {
            done += (size_t)written;
            console->moved_ns = keel_now();
        } else if (errno == EAGAIN) {
            poll(&(struct pollfd){.fd = console->fd, .events = POLLOUT}, 1, -1);
        } else if (errno != EINTR) {
            return;
        }
    }
}

static void *run(void *context)
{
    struct keel_console *console = context;
    pthread_mutex_lock(&console->lock);
    for (struct chunk *chunk; (chunk = console->first) || !console->closing;) {
        if (!chunk) {
            pthread_cond_wait(&console->changed, &console->lock);
            continue;
        }
        pthread_mutex_unlock(&console->lock);
        write_chunk(console, chunk);
        pthread_mutex_lock(&console->lock);
        console->first = chunk->next;
        console->queued -= sizeof *chunk + chunk->size;
        free(chunk);
        pthread_cond_broadcast(&console->changed);
    }
    pthread_mutex_unlock(&console->lock);
    return NULL;
}

struct keel_console *keel_console_open(int fd)
{
    struct keel_console *console = calloc(1, sizeof *console);
    if (!console)
        return NULL;
    console->fd = fd;
    pthread_mutex_init(&console->lock, NULL);
    pthread_cond_init(&console->changed, NULL);
    if (keel_thread_start(&console->thread, run, console))
        return console;
    free(console);
    return NULL;
}

/* Returns false if the reader stalls before the queue is down to `most` bytes. */
static bool await_queue(struct keel_console *console, size_t most, int64_t patience_ns)
{
    pthread_mutex_lock(&console->lock);
    for (int64_t until; console->queued > most && (until = console->moved_ns + patience_ns) > keel_now();)
        pthread_cond_clockwait(&console->changed, &console->lock, CLOCK_MONOTONIC,
                               &(struct timespec){until / KEEL_SECOND, until % KEEL_SECOND});
    bool reached = console->queued <= most;
    pthread_mutex_unlock(&console->lock);
    return reached;
}

static const char *after_line(const char *line, const char *end)
{
    const char *newline = memchr(line, '\n', (size_t)(end - line));
    return newline ? newline + 1 : end;
}

static struct chunk *make_chunk(const char *prefix, const char *lines, size_t size)
{
    const char *end = lines + size;
    size_t prefix_size = strlen(prefix);
    for (const char *line = lines; prefix_size > 0 && line < end; line = after_line(line, end))
        size += prefix_size;
    struct chunk *chunk = malloc(sizeof *chunk + size);
    if (!chunk)
        return NULL;
    chunk->next = NULL;
    chunk->size = size;
    char *to = chunk->text;
    for (const char *next; lines < end; lines = next) {
        next = prefix_size > 0 ? after_line(lines, end) : end;
        to = mempcpy(mempcpy(to, prefix, prefix_size), lines, (size_t)(next - lines));
    }
    return chunk;
}

static bool enqueue(struct keel_console *console, struct chunk *chunk)
{
    if (!chunk)
        return false;
    pthread_mutex_lock(&console->lock);
    if (!console->first)
        console->moved_ns = keel_now();
    *(console->first ? &console->last->next : &console->first) = chunk;
    console->last = chunk;
    console->in_bar = chunk->size > 0 && chunk->text[chunk->size - 1] == '\r';
    console->queued += sizeof *chunk + chunk->size;
    pthread_cond_broadcast(&console->changed);
    pthread_mutex_unlock(&console->lock);
    return true;
}

bool keel_console_write(struct keel_console *console, const char *prefix, const char *lines, size_t size)
{
    return await_queue(console, QUEUE_LIMIT, STALLED_AFTER) &&
           enqueue(console, make_chunk(prefix, lines, size));
}

void keel_console_insist(struct keel_console *console, const char *text)
{
    pthread_mutex_lock(&console->lock);
    bool in_bar = console->in_bar;
    pthread_mutex_unlock(&console->lock);
    if (in_bar)
        enqueue(console, make_chunk("", "\n", 1));
    enqueue(console, make_chunk("", text, strlen(text)));
}

bool keel_console_close(struct keel_console *console, int64_t patience_ns)
{
    if (!console)
        return true;
    if (!await_queue(console, 0, KEEL_GREATER(patience_ns, STALLED_AFTER))) {
        pthread_detach(console->thread); /* It is stuck in a write, and ends with the process. */
        return false;
    }
    pthread_mutex_lock(&console->lock);
    console->closing = true;
    pthread_cond_broadcast(&console->changed);
    pthread_mutex_unlock(&console->lock);
    pthread_join(console->thread, NULL);
    free(console);
    return true;
}
