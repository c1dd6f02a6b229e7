#include "agent/events.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/uio.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/memfd.h"
#include "base/scribe.h"
#include "base/util.h"

#define EVENTS_KEPT 256
#define OPEN_FLAGS (O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY)

/* Only its scribe writes to it. */
struct file {
    int fd;
    int cause;     /* why it could not be opened */
    bool mid_line; /* the last write was cut short */
};

struct keel_events {
    const char *job_id;
    int64_t patience_ns;
    struct writer {
        struct keel_scribe *scribe; /* NULL if the file is not wanted */
        const struct file *file;
    } writers[KEEL_EVENTS_FILES];
    size_t count;
    json_t *latest[EVENTS_KEPT];
};

static void close_file(void *state)
{
    keel_close(&((struct file *)state)->fd);
}

static void open_file(void *state, const struct keel_task *task)
{
    struct file *file = state;
    close_file(file);
    *file = (struct file){.fd = open(task->name, OPEN_FLAGS, (mode_t)task->number)};
    file->cause = errno;
    /* If it is a pipe, a reader that falls behind must not hold up the agent's exit. */
    if (file->fd >= 0)
        fcntl(file->fd, F_SETFL, O_APPEND | O_NONBLOCK);
}

/* Sets errno if it fails. */
static bool start_writer(struct writer *writer)
{
    struct file *file = malloc(sizeof *file);
    if (!file)
        return false;
    *file = (struct file){.fd = -1};
    if ((writer->scribe = keel_scribe_start(file, close_file, true)))
        writer->file = file;
    else
        free(file);
    return writer->scribe != NULL;
}

/* Likewise. */
static bool direct_writer(const struct writer *writer, const char *path, mode_t mode)
{
    if (!keel_scribe_hand(writer->scribe, (struct keel_task){open_file, mode, path, NULL, 0}, KEEL_NEVER))
        return false;
    errno = writer->file->cause;
    return writer->file->fd >= 0;
}

int keel_events_keep_in(struct keel_events *events, const char *folder, struct keel_error *err)
{
    char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/events.jsonl", folder);
    if (!direct_writer(&events->writers[KEEL_EVENTS_OF_LOG_DIR], path, 0640))
        return keel_fail(err, KEEL_ESYS, "cannot write events in the log directory: %s", strerror(errno));
    return KEEL_OK;
}

int keel_events_open(const char *job_id, const char *path, int64_t node_timeout_ns,
                     struct keel_events **events_out, struct keel_error *err)
{
    struct keel_events *events = malloc(sizeof *events);
    if (!events)
        return keel_fail_nomem(err);
    *events = (struct keel_events){.job_id = job_id, .patience_ns = keel_scribe_patience(node_timeout_ns)};
    struct writer *users = &events->writers[KEEL_EVENTS_OF_USER];
    int rc = KEEL_OK;
    if (!start_writer(&events->writers[KEEL_EVENTS_OF_LOG_DIR]) || (*path && !start_writer(users)))
        rc = keel_fail(err, KEEL_ESYS, "cannot start writing events: %s", strerror(errno));
    else if (*path && !direct_writer(users, path, 0666))
        rc = keel_fail(err, KEEL_ESYS, "cannot write events to %s: %s", path, strerror(errno));
    int cause = errno;
    if (rc == KEEL_OK)
        *events_out = events;
    else
        keel_events_close(events, 0, (size_t[KEEL_EVENTS_FILES]){0});
    errno = cause;
    return rc;
}

void keel_events_close(struct keel_events *events, int64_t patience_ns, size_t lost[KEEL_EVENTS_FILES])
{
    if (!events)
        return;
    for (int i = 0; i < KEEL_EVENTS_FILES; i++)
        lost[i] = keel_scribe_stop(events->writers[i].scribe, patience_ns);
    for (size_t i = 0; i < EVENTS_KEPT; i++)
        json_decref(events->latest[i]);
    free(events);
}

static void log_failure(const char *name)
{
    keel_log(KEEL_WARNING, "cannot write a `%s` event: %s", name, strerror(errno));
}

/* What a full disk or pipe has left of one event must not spoil the next. */
static void write_line(void *state, const struct keel_task *task)
{
    struct file *file = state;
    struct iovec parts[] = {{"\n", file->mid_line}, {(char *)task->text, task->size}};
    ssize_t written = file->fd >= 0 ? writev(file->fd, parts, KEEL_COUNT_OF(parts)) : 0;
    if (written > 0)
        file->mid_line =
            (size_t)written > parts[0].iov_len && (size_t)written < parts[0].iov_len + task->size;
    else if (written < 0)
        log_failure(task->name);
}

static void hand_over(struct keel_events *events, const char *name, char *line)
{
    size_t length = strlen(line);
    line[length] = '\n';
    struct keel_task task = {write_line, 0, name, line, length + 1};
    for (int i = 0; i < KEEL_EVENTS_FILES; i++)
        if (events->writers[i].scribe &&
            !keel_scribe_hand(events->writers[i].scribe, task, events->patience_ns))
            log_failure(name);
}

void keel_events_write(struct keel_events *events, const char *name, json_t *fields)
{
    json_t *event = json_pack("{s:i, s:s, s:f, s:s}", "version", KEEL_EVENTS_VERSION, "job", events->job_id,
                              "time", keel_wall_time(), "event", name);
    char *line = json_object_update(event, fields) == 0 ? json_dumps(event, JSON_REAL_PRECISION(16)) : NULL;
    if (line)
        hand_over(events, name, line);
    else
        log_failure(name);
    if (line && strcmp(name, "started") != 0) {
        json_t **oldest = &events->latest[events->count++ % EVENTS_KEPT];
        json_decref(*oldest);
        *oldest = json_incref(event);
    }
    free(line);
    json_decref(event);
    json_decref(fields);
}

json_t *keel_events_after(const struct keel_events *events, size_t after)
{
    json_t *list = json_array();
    for (size_t i = KEEL_GREATER(after, events->count - KEEL_LESSER(events->count, EVENTS_KEPT));
         i < events->count; i++)
        json_array_append(list, events->latest[i % EVENTS_KEPT]);
    return list;
}

size_t keel_events_count(const struct keel_events *events)
{
    return events->count;
}

json_t *keel_json_text(const char *text)
{
    json_t *string = json_string(text);
    char *ascii = string ? NULL : strdup(text);
    if (!ascii)
        return string;
    for (char *next = ascii; *next; next++)
        if ((unsigned char)*next >= 0x80)
            *next = '?';
    string = json_string(ascii);
    free(ascii);
    return string;
}
