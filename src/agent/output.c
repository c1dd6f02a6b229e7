#include "agent/output.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/console.h"
#include "agent/rank_files.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/memfd.h"
#include "base/thread.h"
#include "base/util.h"

#define READ_SIZE (64 * KEEL_KIB)
/* A line that never ends is broken here rather than kept without bound. */
#define LONGEST_LINE (16 * KEEL_MIB)

struct source {
    struct source *next;
    struct keel_stream stream;
    char *pending; /* the beginning of a line */
    size_t size, capacity;
};

struct remark {
    struct remark *next;
    int rank;         /* whose file it makes, or -1 */
    const char *path; /* behind the text; "" for standard error */
    char text[];
};

struct tail {
    int process;
    size_t size;
    char text[KEEL_TAIL_SIZE - 1];
};

struct keel_output {
    pthread_t thread;
    int epoll, wake;
    struct keel_console *out, *err; /* the same if they lead to one place, so that lines do not mix */
    struct keel_scribe *files;
    bool told_of_loss;
    pthread_mutex_t lock; /* over everything below */
    pthread_cond_t changed;
    struct source *sources; /* only the thread removes any */
    struct remark *remarks, **last_remark;
    uint64_t asked, served; /* requests to catch up */
    bool stopping;
    struct tail tails[];
};

static void tell_of_loss(struct keel_output *output)
{
    if (!output->told_of_loss)
        keel_console_insist(output->err, "keel: the job's output is not being read, so lines are left out; "
                                         "the ranks' files in the log directory have them all\n");
    output->told_of_loss = true;
}

static void write_console(struct keel_output *output, const struct keel_stream *stream, const char *lines,
                          size_t size)
{
    struct keel_console *console = stream->console == STDOUT_FILENO ? output->out : output->err;
    if (stream->console >= 0 && !keel_console_write(console, stream->prefix, lines, size))
        tell_of_loss(output);
}

static void remember(struct keel_output *output, const struct keel_stream *stream, const char *lines,
                     size_t size)
{
    struct tail *tail = &output->tails[stream->rank];
    size_t added = KEEL_LESSER(size, sizeof tail->text);
    pthread_mutex_lock(&output->lock);
    if (stream->process >= tail->process) {
        size_t kept =
            stream->process > tail->process ? 0 : KEEL_LESSER(tail->size, sizeof tail->text - added);
        memmove(tail->text, tail->text + tail->size - kept, kept);
        memcpy(tail->text + kept, lines + size - added, added);
        tail->size = kept + added;
        tail->process = stream->process;
    }
    pthread_mutex_unlock(&output->lock);
}

static void emit(struct keel_output *output, struct source *source, size_t size)
{
    if (source->stream.rank >= 0)
        remember(output, &source->stream, source->pending, size);
    if (source->stream.path)
        keel_rank_files_add(output->files, source->stream.rank, source->stream.path, source->pending, size);
    write_console(output, &source->stream, source->pending, size);
    source->size -= size;
    memmove(source->pending, source->pending + size, source->size);
}

static void emit_unfinished(struct keel_output *output, struct source *source)
{
    if (source->size == 0)
        return;
    source->pending[source->size++] = '\n';
    emit(output, source, source->size);
}

/* A carriage return ends a line too, so that progress bars move. */
static void emit_lines(struct keel_output *output, struct source *source, size_t fresh)
{
    size_t end = source->size;
    while (end > source->size - fresh && source->pending[end - 1] != '\n' && source->pending[end - 1] != '\r')
        end--;
    if (end > source->size - fresh)
        emit(output, source, end);
    else if (source->size >= LONGEST_LINE)
        emit_unfinished(output, source);
}

static void remove_source(struct keel_output *output, struct source *source)
{
    emit_unfinished(output, source);
    pthread_mutex_lock(&output->lock);
    struct source **link = &output->sources;
    while (*link != source)
        link = &(*link)->next;
    *link = source->next;
    pthread_cond_signal(&output->changed);
    pthread_mutex_unlock(&output->lock);
    epoll_ctl(output->epoll, EPOLL_CTL_DEL, source->stream.pipe, NULL);
    keel_close(&source->stream.pipe);
    free(source->stream.path);
    free(source->pending);
    free(source);
}

/* Read once. Returns how much came: 0 if nothing, in which case the source may be gone. */
static size_t pump(struct keel_output *output, struct source *source)
{
    if (source->capacity - source->size <= READ_SIZE / 2) {
        char *larger = realloc(source->pending, 2 * source->capacity);
        source->pending = larger ? larger : source->pending;
        source->capacity *= larger ? 2 : 1;
        if (!larger)
            emit_unfinished(output, source);
    }
    ssize_t got =
        read(source->stream.pipe, source->pending + source->size, source->capacity - source->size - 1);
    if (got > 0) {
        source->size += (size_t)got;
        emit_lines(output, source, (size_t)got);
    } else if (got == 0 || (errno != EAGAIN && errno != EINTR)) {
        remove_source(output, source);
    }
    return got > 0 ? (size_t)got : 0;
}

/* Reads one pipe's worth and once more, to see an end. A rank that never stops writing cannot keep us. */
static void pump_backlog(struct keel_output *output, struct source *source)
{
    int backlog = 0;
    ioctl(source->stream.pipe, FIONREAD, &backlog);
    for (size_t total = 0, got; total <= (size_t)backlog && (got = pump(output, source)) > 0;)
        total += got;
}

static void write_remark(struct keel_output *output, const struct remark *remark)
{
    if (*remark->path)
        keel_rank_files_add(output->files, remark->rank, remark->path, remark->text, strlen(remark->text));
    else
        keel_console_insist(output->err, remark->text);
}

/* Serve what the main thread has asked for. Returns false when it is time to stop. */
static bool serve(struct keel_output *output)
{
    eventfd_t ignored;
    eventfd_read(output->wake, &ignored);
    pthread_mutex_lock(&output->lock);
    struct source *source = output->sources;
    struct remark *remark = output->remarks;
    uint64_t asked = output->asked;
    bool stopping = output->stopping;
    output->remarks = NULL;
    pthread_mutex_unlock(&output->lock);
    for (struct source *next; source; source = next) {
        next = source->next;
        pump_backlog(output, source);
    }
    while (stopping && output->sources)
        remove_source(output, output->sources);
    for (struct remark *next; remark; remark = next) {
        next = remark->next;
        write_remark(output, remark);
        free(remark);
    }
    pthread_mutex_lock(&output->lock);
    output->served = asked;
    pthread_cond_signal(&output->changed);
    pthread_mutex_unlock(&output->lock);
    return !stopping;
}

static void *run(void *context)
{
    struct keel_output *output = context;
    for (struct epoll_event ready;;) {
        if (epoll_wait(output->epoll, &ready, 1, -1) < 1)
            continue;
        if (ready.data.ptr)
            pump(output, ready.data.ptr);
        else if (!serve(output))
            return NULL;
    }
}

static bool open_consoles(struct keel_output *output)
{
    struct stat out, err;
    bool same = fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
                out.st_dev == err.st_dev && out.st_ino == err.st_ino;
    return (output->err = keel_console_open(STDERR_FILENO)) &&
           (output->out = same ? output->err : keel_console_open(STDOUT_FILENO));
}

static void close_files(struct keel_output *output, int64_t patience_ns)
{
    char text[120];
    size_t lost = keel_scribe_stop(output->files, patience_ns);
    snprintf(text, sizeof text,
             "keel: the log directory has stalled; lines missing from the ranks' files: %zu\n", lost);
    if (lost > 0)
        keel_console_insist(output->err, text);
}

static void destroy(struct keel_output *output, int64_t patience_ns)
{
    close_files(output, patience_ns);
    if (output->out != output->err && !keel_console_close(output->out, patience_ns))
        tell_of_loss(output);
    keel_console_close(output->err, patience_ns);
    keel_close(&output->epoll);
    keel_close(&output->wake);
    free(output);
}

int keel_output_start(int ranks, struct keel_output **output_out, struct keel_error *err)
{
    struct keel_output *output = calloc(1, sizeof *output + (size_t)ranks * sizeof *output->tails);
    if (!output)
        return keel_fail_nomem(err);
    pthread_mutex_init(&output->lock, NULL);
    pthread_cond_init(&output->changed, NULL);
    output->epoll = epoll_create1(EPOLL_CLOEXEC);
    output->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (output->epoll < 0 || output->wake < 0 || !open_consoles(output) ||
        !(output->files = keel_rank_files_start(ranks)) ||
        epoll_ctl(output->epoll, EPOLL_CTL_ADD, output->wake, &(struct epoll_event){.events = EPOLLIN}) < 0 ||
        !keel_thread_start(&output->thread, run, output)) {
        keel_error_set(err, KEEL_ESYS, "cannot set up the ranks' output: %s", strerror(errno));
        destroy(output, 0);
        return KEEL_ESYS;
    }
    *output_out = output;
    return KEEL_OK;
}

void keel_output_stop(struct keel_output *output, int64_t patience_ns)
{
    if (!output)
        return;
    pthread_mutex_lock(&output->lock);
    output->stopping = true;
    pthread_mutex_unlock(&output->lock);
    eventfd_write(output->wake, 1);
    pthread_join(output->thread, NULL);
    destroy(output, patience_ns);
}

static void add_remark(struct keel_output *output, int rank, const char *path, const char *text)
{
    size_t size = strlen(text) + 1, path_size = strlen(path) + 1;
    struct remark *remark = malloc(sizeof *remark + size + path_size);
    if (!remark)
        return;
    remark->next = NULL;
    remark->rank = rank;
    memcpy(remark->text, text, size);
    remark->path = memcpy(remark->text + size, path, path_size);
    pthread_mutex_lock(&output->lock);
    *(output->remarks ? output->last_remark : &output->remarks) = remark;
    output->last_remark = &remark->next;
    pthread_mutex_unlock(&output->lock);
    eventfd_write(output->wake, 1);
}

int keel_output_add(struct keel_output *output, struct keel_stream stream, struct keel_error *err)
{
    struct source *source = malloc(sizeof *source);
    char *pending = malloc(READ_SIZE);
    struct epoll_event readable = {.events = EPOLLIN, .data.ptr = source};
    if (stream.path)
        add_remark(output, stream.rank, stream.path, "");
    if (source && pending) {
        pthread_mutex_lock(&output->lock);
        *source = (struct source){output->sources, stream, pending, 0, READ_SIZE};
        bool added = epoll_ctl(output->epoll, EPOLL_CTL_ADD, stream.pipe, &readable) == 0;
        if (added)
            output->sources = source;
        pthread_mutex_unlock(&output->lock);
        if (added)
            return KEEL_OK;
    }
    keel_close(&stream.pipe);
    free(stream.path);
    free(pending);
    free(source);
    return keel_fail(err, KEEL_ESYS, "cannot follow a process's output: %s", strerror(errno));
}

void keel_output_say(struct keel_output *output, const char *text)
{
    add_remark(output, -1, "", text);
}

void keel_output_append(struct keel_output *output, const char *path, const char *text)
{
    add_remark(output, -1, path, text);
}

/* With the lock held. Returns false at the deadline. */
static bool await_change(struct keel_output *output, int64_t deadline)
{
    struct timespec until = {deadline / KEEL_SECOND, deadline % KEEL_SECOND};
    return pthread_cond_clockwait(&output->changed, &output->lock, CLOCK_MONOTONIC, &until) == 0;
}

void keel_output_catch_up(struct keel_output *output, int64_t patience_ns)
{
    int64_t deadline = keel_now() + patience_ns;
    pthread_mutex_lock(&output->lock);
    bool behind = output->served < output->asked; /* The last wait was in vain, and so would this be. */
    uint64_t ticket = ++output->asked;
    eventfd_write(output->wake, 1);
    while (!behind && output->served < ticket && await_change(output, deadline))
        continue;
    pthread_mutex_unlock(&output->lock);
}

void keel_output_await_ends(struct keel_output *output, int64_t patience_ns)
{
    int64_t deadline = keel_now() + patience_ns;
    pthread_mutex_lock(&output->lock);
    while (output->sources && await_change(output, deadline))
        continue;
    pthread_mutex_unlock(&output->lock);
}

void keel_output_tail(struct keel_output *output, int rank, int process, char text[KEEL_TAIL_SIZE])
{
    const struct tail *tail = &output->tails[rank];
    pthread_mutex_lock(&output->lock);
    size_t size = tail->process == process ? tail->size : 0;
    for (size_t i = 0; i < size; i++)
        text[i] = (char)(tail->text[i] ? tail->text[i] : ' ');
    text[size] = '\0';
    pthread_mutex_unlock(&output->lock);
}
