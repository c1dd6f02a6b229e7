#include "base/log.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "base/log_file.h"
#include "base/text.h"

enum {
    LINE_SIZE = PIPE_BUF, /* the most that a pipe keeps in one piece */
    CLOSED = KEEL_ERROR + 1,
};

struct sink {
    bool to_stdout;
    struct keel_log_file file;
    char host[HOST_NAME_MAX + 1];
    char who[64];
    unsigned long lost_lines;
    bool mid_line; /* the last write was cut short */
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static atomic_int threshold = CLOSED; /* changed only under the mutex */
static struct sink sink;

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

static void replace_sink(const struct sink *next, int level)
{
    lock();
    if (threshold != CLOSED && !sink.to_stdout)
        keel_log_file_close(&sink.file);
    sink = *next;
    threshold = level;
    unlock();
}

int keel_log_open(const struct keel_log_options *options, const char *who, struct keel_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hold_mutex_across_forks);
    struct sink next = {.to_stdout = options->to_stdout};
    if (!next.to_stdout) {
        pid_t owner = options->mode == KEEL_LOG_AUTO ? options->agent : 0;
        int rc = keel_log_file_open(&next.file, options->dir, options->mode != KEEL_LOG_ONLY_ONE, owner, err);
        if (rc != KEEL_OK)
            return rc;
    }
    gethostname(next.host, sizeof next.host - 1);
    snprintf(next.who, sizeof next.who, "%s", who);
    replace_sink(&next, options->level);
    return KEEL_OK;
}

void keel_log_close(void)
{
    replace_sink(&(struct sink){0}, CLOSED);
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
static ssize_t write_without_signals(char *text, size_t length)
{
    sigset_t deadly, before;
    sigemptyset(&deadly);
    sigaddset(&deadly, SIGPIPE);
    sigaddset(&deadly, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &deadly, &before);
    ssize_t written = sink.to_stdout ? write_to_stdout(text, length)
                                     : write(keel_log_file_current(&sink.file), text, length);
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

static bool write_line(enum keel_log_level level, const char *message)
{
    static const char *const level_names[] = {"DEBUG", "INFO", "WARNING", "ERROR"};
    char line[LINE_SIZE] = {sink.mid_line ? '\n' : '\0'};
    append_time(line);
    keel_append(line, sizeof line, " %s %s:%d %s: %s", level_names[level], sink.host, (int)getpid(), sink.who,
                message);
    size_t length = strlen(line);
    if (length == sizeof line - 1)
        memset(line + length - 3, '.', 3);
    line[length++] = '\n';
    ssize_t written = write_without_signals(line, length);
    if (written > 0)
        sink.mid_line = line[written - 1] != '\n';
    return written == (ssize_t)length;
}

static void write_message(enum keel_log_level level, const char *message)
{
    if (sink.lost_lines > 0) {
        char notice[80];
        snprintf(notice, sizeof notice, "lines that could not be written: %lu", sink.lost_lines);
        if (write_line(KEEL_WARNING, notice))
            sink.lost_lines = 0;
    }
    if (sink.lost_lines > 0 || !write_line(level, message))
        sink.lost_lines++;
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
        write_message(level, message);
    unlock();
    errno = saved;
}
