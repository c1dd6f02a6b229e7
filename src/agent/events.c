#include "agent/events.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/memfd.h"
#include "base/util.h"

#define EVENTS_KEPT 256
#define OPEN_FLAGS (O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY)

struct keel_events {
    const char *job_id;
    int files[2];
    bool mid_line[2]; /* the last write was cut short */
    size_t count;
    json_t *latest[EVENTS_KEPT];
};

int keel_events_keep_in(struct keel_events *events, int job_dir, struct keel_error *err)
{
    keel_close(&events->files[0]);
    events->mid_line[0] = false;
    if ((events->files[0] = openat(job_dir, "events.jsonl", OPEN_FLAGS, 0640)) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot write events in the log directory: %s", strerror(errno));
    return KEEL_OK;
}

static int open_users_file(struct keel_events *events, const char *path, struct keel_error *err)
{
    if (!*path)
        return KEEL_OK;
    if ((events->files[1] = open(path, OPEN_FLAGS, 0666)) < 0)
        return keel_fail(err, KEEL_ESYS, "cannot write events to %s: %s", path, strerror(errno));
    /* If it is a pipe, a reader that falls behind must not hold up a recovery. */
    fcntl(events->files[1], F_SETFL, O_APPEND | O_NONBLOCK);
    return KEEL_OK;
}

int keel_events_open(const char *job_id, const char *path, struct keel_events **events_out,
                     struct keel_error *err)
{
    struct keel_events *events = malloc(sizeof *events);
    if (!events)
        return keel_fail_nomem(err);
    *events = (struct keel_events){.job_id = job_id, .files = {-1, -1}};
    int rc = open_users_file(events, path, err);
    if (rc == KEEL_OK)
        *events_out = events;
    else
        keel_events_close(events);
    return rc;
}

void keel_events_close(struct keel_events *events)
{
    if (!events)
        return;
    keel_close(&events->files[0]);
    keel_close(&events->files[1]);
    for (size_t i = 0; i < EVENTS_KEPT; i++)
        json_decref(events->latest[i]);
    free(events);
}

/* What a full disk or pipe has left of one event must not spoil the next. */
static bool write_line(int fd, bool *mid_line, char *line)
{
    struct iovec parts[] = {{"\n", *mid_line}, {line, strlen(line)}, {"\n", 1}};
    ssize_t written = writev(fd, parts, KEEL_COUNT_OF(parts));
    if (written > 0)
        *mid_line =
            (size_t)written > parts[0].iov_len && (size_t)written <= parts[0].iov_len + parts[1].iov_len;
    return written >= 0;
}

void keel_events_write(struct keel_events *events, const char *name, json_t *fields)
{
    json_t *event = json_pack("{s:i, s:s, s:f, s:s}", "version", KEEL_EVENTS_VERSION, "job", events->job_id,
                              "time", keel_wall_time(), "event", name);
    char *line = json_object_update(event, fields) == 0 ? json_dumps(event, JSON_REAL_PRECISION(16)) : NULL;
    for (int i = 0; i < 2; i++)
        if (events->files[i] >= 0 && (!line || !write_line(events->files[i], &events->mid_line[i], line)))
            keel_log(KEEL_WARNING, "cannot write a `%s` event: %s", name, strerror(errno));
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
