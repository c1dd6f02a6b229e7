#include "diagnose/trace.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/json.h"
#include "base/util.h"
#include "diagnose/containers.h"

#define RECORDS_VERSION 1
#define MOST_TRACKS 33 /* of a rank: all of a record's calls may be in progress at once */

/* Kept as text, which takes a tenth of the room. */
struct record {
    char *line, *job;
    json_int_t rank, first_ns, time_ns;
};

struct keel_trace {
    KEEL_LIST(struct record) records; /* by rank, then time */
    json_int_t origin_ns;
};

/* One rank's part of the trace. */
struct process {
    FILE *out;
    bool *begun; /* an event has been written, by any rank */
    json_int_t id, origin_ns;
    json_int_t busy_until_ns[MOST_TRACKS];
    int tracks;
};

static json_int_t integer_in(const json_t *object, const char *key)
{
    return KEEL_GREATER(json_integer_value(json_object_get(object, key)), 0);
}

static json_int_t time_ns_of(const json_t *record)
{
    double seconds = json_number_value(json_object_get(record, "time"));
    return seconds > 0 && seconds < 9e9 ? (json_int_t)(seconds * 1e9) : 0;
}

static int add_line(struct keel_trace *trace, const char *line, const char *path, long number,
                    struct keel_error *err)
{
    json_t *record = json_loads(line, 0, NULL), *first = json_array_get(json_object_get(record, "calls"), 0);
    int rc = KEEL_OK;
    if (strcmp(keel_text_at(record, "event"), "record") != 0 || integer_in(record, "rank") > INT32_MAX)
        rc = keel_fail(err, KEEL_EINVAL, "%s, line %ld, is not a record of Keel's", path, number);
    else if (integer_in(record, "version") != RECORDS_VERSION)
        rc = keel_fail(err, KEEL_EINVAL, "%s has records of version %lld; this release reads version %d",
                       path, integer_in(record, "version"), RECORDS_VERSION);
    else
        KEEL_PUSH(trace->records,
                  (struct record){keel_format("%s", line), keel_format("%s", keel_text_at(record, "job")),
                                  integer_in(record, "rank"),
                                  first ? integer_in(first, "began_ns") : time_ns_of(record),
                                  time_ns_of(record)});
    json_decref(record);
    return rc;
}

static int add_file(struct keel_trace *trace, const char *path, struct keel_error *err)
{
    FILE *file = fopen(path, "re");
    char *line = NULL;
    size_t room = 0;
    int rc = KEEL_OK;
    for (long number = 1; file && rc == KEEL_OK && getline(&line, &room, file) > 0; number++)
        rc = add_line(trace, line, path, number, err);
    if (!file || ferror(file))
        rc = keel_fail(err, KEEL_ESYS, "cannot read %s: %s", path, strerror(errno));
    if (file)
        fclose(file);
    free(line);
    return rc;
}

static int add_path(struct keel_trace *trace, char *path, struct keel_error *err)
{
    FTS *tree = fts_open((char *[]){path, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    int rc = tree ? KEEL_OK : keel_fail(err, KEEL_ESYS, "cannot read %s: %s", path, strerror(errno));
    for (FTSENT *entry; rc == KEEL_OK && (entry = fts_read(tree));) {
        if (entry->fts_info == FTS_DNR || (entry->fts_errno && entry->fts_level == FTS_ROOTLEVEL))
            rc = keel_fail(err, KEEL_ESYS, "cannot read %s: %s", entry->fts_path, strerror(entry->fts_errno));
        else if (entry->fts_info != FTS_D && entry->fts_info != FTS_DP &&
                 (entry->fts_level == FTS_ROOTLEVEL || fnmatch("records-*.jsonl", entry->fts_name, 0) == 0))
            rc = add_file(trace, entry->fts_path, err);
    }
    if (tree)
        fts_close(tree);
    return rc;
}

static int by_rank_then_time(const void *left, const void *right)
{
    const struct record *a = left, *b = right;
    return a->rank != b->rank ? (a->rank > b->rank ? 1 : -1)
                              : (a->time_ns > b->time_ns) - (a->time_ns < b->time_ns);
}

static void keep_latest_job(struct keel_trace *trace)
{
    struct record latest = trace->records.at[0];
    size_t kept = 0;
    KEEL_EACH (record, trace->records)
        latest = record->time_ns > latest.time_ns ? *record : latest;
    trace->origin_ns = latest.first_ns;
    KEEL_EACH (record, trace->records) {
        if (strcmp(record->job, latest.job) == 0) {
            trace->origin_ns = KEEL_LESSER(trace->origin_ns, record->first_ns);
            trace->records.at[kept++] = *record;
        } else {
            free(record->line);
            free(record->job);
        }
    }
    qsort(trace->records.at, trace->records.count = kept, sizeof latest, by_rank_then_time);
}

int keel_trace_read(char *const *paths, size_t count, struct keel_trace **trace_out, struct keel_error *err)
{
    struct keel_trace *trace = keel_allocate(1, sizeof *trace);
    int rc = KEEL_OK;
    for (size_t i = 0; i < count && rc == KEEL_OK; i++)
        rc = add_path(trace, paths[i], err);
    if (rc == KEEL_OK && trace->records.count > 0) {
        keep_latest_job(trace);
        *trace_out = trace;
        return KEEL_OK;
    }
    keel_trace_free(trace);
    return rc != KEEL_OK ? rc
                         : keel_fail(err, KEEL_EINVAL,
                                     "no records-*.jsonl there: a job writes them on a fault, and on `keel "
                                     "status --records`");
}

void keel_trace_free(struct keel_trace *trace)
{
    KEEL_EACH (record, trace->records) {
        free(record->line);
        free(record->job);
    }
    free(trace->records.at);
    free(trace);
}

/* Takes over the event. Perfetto reserves the id 0, and wants threads' ids to differ among processes. */
static void emit(const struct process *process, int track, json_t *event)
{
    json_object_set_new(event, "pid", json_integer(process->id));
    json_object_set_new(event, "tid", json_integer(process->id * MOST_TRACKS + track));
    fputs(*process->begun ? ",\n" : "", process->out);
    json_dumpf(event, process->out, JSON_COMPACT | JSON_REAL_PRECISION(16));
    json_decref(event);
    *process->begun = true;
}

static void emit_label(const struct process *process, int track, const char *label, json_t *arguments)
{
    emit(process, track, json_pack("{s:s, s:s, s:o}", "ph", "M", "name", label, "args", arguments));
}

static double microseconds(json_int_t ns)
{
    return (double)ns / 1e3;
}

/* Slices on one track must not overlap, and calls that do not block may. */
static int free_track(struct process *process, json_int_t began_ns, json_int_t ended_ns)
{
    int track = 0;
    while (track < MOST_TRACKS - 1 && process->busy_until_ns[track] > began_ns)
        track++;
    if (track == process->tracks) {
        process->tracks++;
        emit_label(process, track, "thread_name", json_pack("{s:s}", "name", "calls"));
    }
    process->busy_until_ns[track] = ended_ns + 1;
    return track;
}

/* One that has not ended lasts until the record was taken. */
static void emit_call(struct process *process, json_t *call, json_int_t taken_ns)
{
    bool ended = json_object_get(call, "ended_ns"),
         finished = json_is_true(json_object_get(call, "finished"));
    json_int_t began_ns = integer_in(call, "began_ns"),
               ended_ns = ended ? integer_in(call, "ended_ns") : taken_ns;
    ended_ns = KEEL_LESSER(KEEL_GREATER(ended_ns, began_ns), INT64_MAX - 1);
    json_object_del(call, "began_ns");
    json_object_del(call, "ended_ns");
    emit(process, free_track(process, began_ns, ended_ns),
         json_pack("{s:s, s:s+, s:s, s:f, s:f, s:O}", "ph", "X", "name", keel_text_at(call, "call"),
                   finished ? ""
                   : ended  ? " (failed)"
                            : " (unfinished)",
                   "cat", "keel", "ts", microseconds(began_ns - process->origin_ns), "dur",
                   microseconds(ended_ns - began_ns), "args", call));
}

/* The index from which a later record of the same process has the calls, and knows more of them. */
static json_int_t superseded_from(const json_t *record, const json_t *next)
{
    const json_t *first = json_array_get(json_object_get(next, "calls"), 0);
    bool same = first && integer_in(record, "pid") == integer_in(next, "pid") &&
                strcmp(keel_text_at(record, "host"), keel_text_at(next, "host")) == 0;
    return same ? integer_in(first, "index") : INT64_MAX;
}

static void emit_record(struct process *process, json_t *record, const json_t *next)
{
    const json_t *calls = json_object_get(record, "calls");
    bool dead = strcmp(keel_text_at(record, "process"), "dead") == 0;
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (integer_in(json_array_get(calls, i), "index") < superseded_from(record, next))
            emit_call(process, json_array_get(calls, i), time_ns_of(record));
    json_object_del(record, "calls");
    emit(process, 0,
         json_pack("{s:s, s:s, s:s, s:s, s:f, s:O}", "ph", "i", "s", "p", "name",
                   dead ? "dead" : keel_text_at(record, "occasion"), "cat", "keel", "ts",
                   microseconds(time_ns_of(record) - process->origin_ns), "args", record));
}

static void emit_rank(struct process *process, const struct record *first, const struct record *end)
{
    json_t *record = json_loads(first->line, 0, NULL);
    emit_label(process, 0, "process_name",
               json_pack("{s:o}", "name", json_sprintf("rank %lld", first->rank)));
    emit_label(process, 0, "process_sort_index", json_pack("{s:I}", "sort_index", first->rank));
    while (record) {
        json_t *next = ++first < end ? json_loads(first->line, 0, NULL) : NULL;
        emit_record(process, record, next);
        json_decref(record);
        record = next;
    }
}

void keel_trace_write(const struct keel_trace *trace, FILE *out)
{
    const struct record *first = trace->records.at, *end = first + trace->records.count;
    bool begun = false;
    /* No displayTimeUnit: some releases of Perfetto take that for the unit of the times. */
    fputs("{\"traceEvents\":[\n", out);
    for (const struct record *next = first; first < end; first = next) {
        while (next < end && next->rank == first->rank)
            next++;
        emit_rank(
            &(struct process){
                .out = out, .begun = &begun, .id = first->rank + 1, .origin_ns = trace->origin_ns},
            first, next);
    }
    fputs("\n]}\n", out);
}
