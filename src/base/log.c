#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "base/log_file.h"
#include "base/memfd.h"
#include "base/scribe.h"
#include "base/text.h"

enum {
    LINE_SIZE = PIPE_BUF, /* the most that a pipe keeps in one piece */
    CLOSED = KEEL_ERROR + 1,
};

struct author {
    char host[HOST_NAME_MAX + 1];
    char who[64];
};

/* Only the scribe writes to it. */
struct sink {
    struct author author;
    struct keel_log_options options; /* its `dir` may be gone */
    bool has_file;
    struct keel_log_file file;
    int reserve;               /* a descriptor that leaves room for the file's, or -1 */
    struct keel_error refusal; /* without a file: why, and the errno value */
    int cause;
    long lost_lines;
    bool mid_line; /* the last write was cut short */
};

struct log {
    struct author author;
    struct keel_scribe *scribe;
    int64_t patience_ns;
    long dropped_lines; /* that the sink has not been told of */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int threshold = CLOSED; /* changed only under the mutex */
static struct log current;

static void lock(void)
{
    pthread_mutex_lock(&mutex);
}

static void unlock(void)
{
    pthread_mutex_unlock(&mutex);
}

/* A child must not inherit the mutex from a thread that it does not have. */
static void hold_mutex_across_forks(void)
{
    pthread_atfork(lock, unlock, unlock);
}

/* A process cannot end while it has a file open on a mount that hangs, so a rank has none between lines. */
static void put_file_down(struct sink *sink)
{
    if (!sink->has_file || sink->options.supervises)
        return;
    keel_close(&sink->file.fd);
    sink->reserve = fcntl(sink->file.dir_fd, F_DUPFD_CLOEXEC, 0);
}

/* Ahead of the line, since only a file that is open already is rotated. */
static void pick_file_up(struct sink *sink)
{
    keel_close(&sink->reserve);
    if (sink->has_file && sink->file.fd < 0)
        keel_log_file_current(&sink->file);
}

static void open_file(void *state, const struct keel_task *task)
{
    struct sink *sink = state;
    const struct keel_log_options *options = &sink->options;
    pid_t owner = options->mode == KEEL_LOG_AUTO ? options->agent : 0;
    sink->has_file = keel_log_file_open(&sink->file, task->name, options->mode != KEEL_LOG_ONLY_ONE, owner,
                                        &sink->refusal) == KEEL_OK;
    sink->cause = errno;
    put_file_down(sink);
}

static void close_file(void *state)
{
    struct sink *sink = state;
    keel_close(&sink->reserve);
    if (sink->has_file)
        keel_log_file_close(&sink->file);
}

static int await_file(const struct log *log, const struct sink *sink, const char *dir, struct keel_error *err)
{
    if (!keel_scribe_hand(log->scribe, (struct keel_task){.work = open_file, .name = dir},
                          err ? KEEL_NEVER : log->patience_ns))
        return keel_fail_nomem(err);
    if (!err || sink->has_file)
        return KEEL_OK;
    errno = sink->cause;
    return keel_error_copy(err, &sink->refusal);
}

static void replace_log(const struct log *next, int level)
{
    lock();
    struct keel_scribe *last = current.scribe;
    current = *next;
    threshold = level;
    unlock();
    keel_scribe_stop(last, 0);
}

int keel_log_open(const struct keel_log_options *options, const char *who, struct keel_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hold_mutex_across_forks);
    struct log next = {.patience_ns = keel_scribe_patience(options->timeout_ns)};
    gethostname(next.author.host, sizeof next.author.host - 1);
    snprintf(next.author.who, sizeof next.author.who, "%s", who);
    struct sink *sink = malloc(sizeof *sink);
    if (!sink)
        return keel_fail_nomem(err);
    *sink = (struct sink){.author = next.author, .options = *options, .reserve = -1};
    if (!(next.scribe = keel_scribe_start(sink, close_file, options->supervises && !options->to_stdout))) {
        free(sink);
        return keel_fail(err, KEEL_ESYS, "cannot start the log: %s", strerror(errno));
    }
    int rc = options->to_stdout ? KEEL_OK : await_file(&next, sink, options->dir, err), cause = errno;
    if (rc == KEEL_OK)
        replace_log(&next, options->level);
    else
        keel_scribe_stop(next.scribe, 0);
    errno = cause;
    return rc;
}

void keel_log_close(void)
{
    replace_log(&(struct log){0}, CLOSED);
}

/* Write unless that means waiting for a reader. O_NONBLOCK would change the stream for all who share it. */
static ssize_t write_to_stdout(char *text, size_t length)
{
    struct stat status;
    if (fstat(STDOUT_FILENO, &status) == 0 && (S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode))) {
        ssize_t written = pwritev2(STDOUT_FILENO, &(struct iovec){text, length}, 1, -1, RWF_NOWAIT);
        if (written >= 0 || errno == EAGAIN || errno == EPIPE)
            return written;
    }
    /* Terminals, and pipes before Linux 6.4, do not know RWF_NOWAIT. */
    struct pollfd stream = {.fd = STDOUT_FILENO, .events = POLLOUT};
    return poll(&stream, 1, 0) == 1 ? write(STDOUT_FILENO, text, length) : -1;
}

/* A closed pipe and the limit on file size each raise a signal that would kill the process. */
static ssize_t write_without_signals(struct sink *sink, char *text, size_t length)
{
    sigset_t deadly, before;
    sigemptyset(&deadly);
    sigaddset(&deadly, SIGPIPE);
    sigaddset(&deadly, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &deadly, &before);
    ssize_t written = sink->has_file ? write(keel_log_file_current(&sink->file), text, length)
                                     : write_to_stdout(text, length);
    if (written < (ssize_t)length && (errno == EPIPE || errno == EFBIG))
        sigtimedwait(&deadly, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return written;
}

static void append_time(char line[LINE_SIZE])
{
    struct timespec now;
    struct tm utc;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    keel_append(line, LINE_SIZE, "%s.%06ldZ", seconds, now.tv_nsec / 1000);
}

/* Returns the length, with the newline. */
static size_t format_line(char line[LINE_SIZE], const struct author *author, enum keel_log_level level,
                          const char *message)
{
    static const char *const level_names[] = {"DEBUG", "INFO", "WARNING", "ERROR"};
    *line = '\0';
    append_time(line);
    keel_append(line, LINE_SIZE, " %s %s:%d %s: %s", level_names[level], author->host, (int)getpid(),
                author->who, message);
    size_t length = strlen(line);
    if (length == LINE_SIZE - 1)
        memset(line + length - 3, '.', 3);
    line[length] = '\n';
    return length + 1;
}

static bool write_line(struct sink *sink, const char *line, size_t length)
{
    char text[1 + LINE_SIZE] = "\n";
    memcpy(text + sink->mid_line, line, length);
    length += sink->mid_line;
    ssize_t written = write_without_signals(sink, text, length);
    if (written > 0)
        sink->mid_line = text[written - 1] != '\n';
    return written == (ssize_t)length;
}

/* The task's number tells how many lines were dropped before it. */
static void write_message(void *state, const struct keel_task *task)
{
    struct sink *sink = state;
    if (!sink->has_file && !sink->options.to_stdout)
        return;
    pick_file_up(sink);
    if ((sink->lost_lines += task->number) > 0) {
        char notice[80], line[LINE_SIZE];
        snprintf(notice, sizeof notice, "lines that could not be written: %ld", sink->lost_lines);
        if (write_line(sink, line, format_line(line, &sink->author, KEEL_WARNING, notice)))
            sink->lost_lines = 0;
    }
    if (sink->lost_lines > 0 || !write_line(sink, task->text, task->size))
        sink->lost_lines++;
    put_file_down(sink);
}

static void hand_over(enum keel_log_level level, const char *message)
{
    char line[LINE_SIZE];
    size_t length = format_line(line, &current.author, level, message);
    struct keel_task task = {write_message, current.dropped_lines, NULL, line, length};
    current.dropped_lines = keel_scribe_hand(current.scribe, task, current.patience_ns) ? 0 : task.number + 1;
}

void keel_log(enum keel_log_level level, const char *format, ...)
{
    if ((int)level < threshold)
        return;
    int saved = errno;
    char message[LINE_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    for (char *line_end = message; (line_end = strpbrk(line_end, "\r\n"));)
        *line_end = ' ';
    lock();
    if (threshold != CLOSED)
        hand_over(level, message);
    unlock();
    errno = saved;
}
