#include "agent/records.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/internal.h"
#include "base/thread.h"
#include "kernels/kernels.h"

#define TIME_TO_FINISH_S 2
#define MOST_UNWRITTEN 64 /* They pile up while the disk hangs. */
#define USUAL_LONG_WAIT (10 * KEEL_SECOND)

/* All that the writing thread needs. */
struct keel_capture {
    struct keel_capture *next;
    pthread_t thread;
    struct keel_packet request; /* or zeroed, on a fault */
    keel_records_answer *answer;
    char name[48];
    int folder, number, first_rank, ranks;
    json_t *heading; /* the fields that all lines share */
    int64_t wall_ns, long_wait_ns;
    uint64_t ticks;
    double ns_per_tick;
    struct captured_rank {
        struct keel_page page;
        pid_t pid;
        bool alive;
    } of[];
};

/* A rank that crashed may have scribbled on its page, so every number in it is checked. */
#define NAME_IN(names, value) ((size_t)(value) < KEEL_COUNT_OF(names) ? (names)[(size_t)(value)] : "unknown")

static json_int_t age_ns(const struct keel_capture *capture, uint64_t ticks)
{
    double age = ticks < capture->ticks ? (double)(capture->ticks - ticks) * capture->ns_per_tick : 0;
    return age < (double)capture->wall_ns ? (json_int_t)age : capture->wall_ns;
}

static json_t *step_or_null(uint64_t step)
{
    return step > INT64_MAX ? json_null() : json_integer((json_int_t)step);
}

static void add_arguments(json_t *fields, const struct keel_call_note *note)
{
    struct keel_call call = note->call;
    if (call.kind == KEEL_CALL_BARRIER || call.kind >= KEEL_CALL_SETUP)
        return;
    if (call.type < KEEL_TYPE_COUNT)
        json_object_set_new(fields, "type", json_string(keel_type_name(call.type)));
    if (!keel_call_traits[call.kind].varies)
        json_object_set_new(fields, "count", json_integer((json_int_t)call.count));
    if (keel_call_traits[call.kind].reduces && call.reduction < KEEL_REDUCTION_COUNT)
        json_object_set_new(fields, "reduction", json_string(keel_reduction_name(call.reduction)));
    if (keel_call_traits[call.kind].rooted)
        json_object_set_new(fields, "root", json_integer(call.root));
    if (call.kind >= KEEL_CALL_SEND)
        json_object_set_new(fields, "peer", json_integer(note->peer));
    if (call.kind == KEEL_CALL_SEND || call.kind == KEEL_CALL_RECV)
        json_object_set_new(fields, "tag", json_integer(call.root));
    if (call.kind == KEEL_CALL_LOCK || call.kind == KEEL_CALL_UNLOCK)
        json_object_set_new(fields, "mutex", json_integer(call.root));
}

static json_t *describe_call(const struct keel_capture *capture, const struct keel_call_note *note,
                             uint64_t index)
{
    char group[20];
    snprintf(group, sizeof group, "%016" PRIx64, note->group);
    json_t *fields =
        json_pack("{s:I, s:s, s:s, s:I, s:o, s:b, s:I}", "index", (json_int_t)index, "call",
                  keel_call_name(note->call.kind), "group", group, "epoch", (json_int_t)note->epoch, "step",
                  step_or_null(note->step), "finished", note->finished && !note->failed, "began_ns",
                  capture->wall_ns - age_ns(capture, note->began));
    if (note->finished)
        json_object_set_new(fields, "ended_ns",
                            json_integer(capture->wall_ns - age_ns(capture, note->ended)));
    if (note->call.kind < KEEL_CALL_SEND)
        json_object_set_new(fields, "number", json_integer(note->number));
    add_arguments(fields, note);
    return fields;
}

static json_t *describe_wait(const struct keel_capture *capture, const struct keel_page *page,
                             const struct keel_call_note *open)
{
    static const char *const kinds[] = {
        [KEEL_WAIT_NONE] = "call", [KEEL_WAIT_PEER] = "peer",   [KEEL_WAIT_ADDRESSES] = "addresses",
        [KEEL_WAIT_LOOP] = "loop", [KEEL_WAIT_STORE] = "store", [KEEL_WAIT_COURIER] = "courier"};
    if (!open && page->wait.kind == KEEL_WAIT_NONE)
        return json_null();
    json_t *wait = json_pack("{s:s}", "for", NAME_IN(kinds, page->wait.kind));
    if (page->wait.kind == KEEL_WAIT_PEER)
        json_object_set_new(wait, "rank", json_integer(page->wait.awaited));
    if (open) {
        json_int_t waited_ns = age_ns(capture, open->began);
        json_object_update_new(wait, json_pack("{s:s, s:f, s:b}", "call", keel_call_name(open->call.kind),
                                               "seconds", (double)waited_ns / 1e9, "long",
                                               waited_ns >= capture->long_wait_ns));
    }
    return wait;
}

static json_t *describe_rank(const struct keel_capture *capture, int rank)
{
    static const char *const phases[] = {
        [KEEL_PHASE_STARTING] = "starting", [KEEL_PHASE_PROLOGUE] = "prologue",
        [KEEL_PHASE_RECOVERY] = "recovery", [KEEL_PHASE_STEP] = "step",
        [KEEL_PHASE_SNAPSHOT] = "snapshot", [KEEL_PHASE_LEAVING] = "leaving",
        [KEEL_PHASE_EPILOGUE] = "epilogue"};
    const struct captured_rank *captured = &capture->of[rank];
    const struct keel_page *page = &captured->page;
    const struct keel_call_note *open = NULL; /* the oldest in progress */
    char section[sizeof page->section + 1];
    json_t *record = json_copy(capture->heading), *calls = json_array();
    snprintf(section, sizeof section, "%.*s", (int)sizeof page->section, page->section);
    for (uint64_t index = keel_page_oldest_call(page); index < page->calls; index++) {
        const struct keel_call_note *note = &page->recent[index % KEEL_RECENT_CALLS];
        json_array_append_new(calls, describe_call(capture, note, index));
        open = open || note->finished ? open : note;
    }
    json_object_update_new(record,
                           json_pack("{s:i, s:i, s:s, s:s, s:o, s:o, s:o, s:o}", "rank",
                                     capture->first_rank + rank, "pid", (int)captured->pid, "process",
                                     captured->alive ? "alive"
                                     : page->exited  ? "exited"
                                                     : "dead",
                                     "phase", NAME_IN(phases, page->phase), "step", step_or_null(page->step),
                                     "section", *section ? keel_json_text(section) : json_null(), "wait",
                                     describe_wait(capture, page, open), "calls", calls));
    return record;
}

static bool write_lines(const struct keel_capture *capture, int fd)
{
    FILE *file = fdopen(fd, "w");
    if (!file) {
        close(fd);
        return false;
    }
    for (int rank = 0; rank < capture->ranks; rank++) {
        json_t *record = describe_rank(capture, rank);
        json_dumpf(record, file, JSON_COMPACT | JSON_REAL_PRECISION(16));
        fputc('\n', file);
        json_decref(record);
    }
    bool failed = ferror(file);
    return fclose(file) == 0 && !failed;
}

/* A file has its name only once it is whole. An earlier agent of this node may have taken some numbers.
 * Returns the name, or NULL. */
static void *write_capture(void *context)
{
    struct keel_capture *capture = context;
    char *name = capture->name, draft[sizeof capture->name];
    int number = capture->number, fd = -1;
    do {
        snprintf(name, sizeof capture->name, "records-%d.jsonl", number);
        snprintf(draft, sizeof draft, ".records-%d.part", number++);
        errno = EEXIST;
        if (faccessat(capture->folder, name, F_OK, 0) < 0)
            fd = openat(capture->folder, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0640);
    } while (fd < 0 && errno == EEXIST);
    if (fd >= 0 && write_lines(capture, fd) && renameat(capture->folder, draft, capture->folder, name) == 0)
        return name;
    keel_log(KEEL_WARNING, "cannot write %s in the log directory: %s", name, strerror(errno));
    unlinkat(capture->folder, draft, 0);
    return NULL;
}

static void drop(struct keel_capture *capture)
{
    close(capture->folder);
    json_decref(capture->heading);
    free(capture);
}

/* Free those that are written by then, on the wall clock. */
static void collect(struct keel_agent *agent, struct timespec until)
{
    for (struct keel_capture **link = &agent->captures, *capture; (capture = *link);) {
        void *name;
        if (pthread_timedjoin_np(capture->thread, &name, &until) == 0) {
            *link = capture->next;
            if (capture->request.type == KEEL_PACKET_RECORD)
                capture->answer(agent, &capture->request, name);
            drop(capture);
        } else {
            link = &capture->next;
        }
    }
}

static void read_clocks(struct keel_capture *capture, struct keel_moment origin)
{
    struct timespec wall;
    struct keel_moment now = keel_moment_now();
    clock_gettime(CLOCK_REALTIME, &wall);
    capture->wall_ns = wall.tv_sec * KEEL_SECOND + wall.tv_nsec - (keel_now() - now.ns);
    capture->ticks = now.ticks;
    if (now.ticks > origin.ticks && now.ns > origin.ns)
        capture->ns_per_tick = (double)(now.ns - origin.ns) / (double)(now.ticks - origin.ticks);
}

static json_t *heading_of(const struct keel_agent *agent, int64_t wall_ns, const json_t *fault)
{
    return json_pack("{s:i, s:s, s:f, s:s, s:s, s:o*, s:o, s:i, s:i}", "version", KEEL_RECORDS_VERSION, "job",
                     agent->job_id, "time", (double)wall_ns / 1e9, "event", "record", "occasion",
                     fault ? "fault" : "request", "message",
                     json_deep_copy(json_object_get(fault, "message")), "host", keel_json_text(agent->host),
                     "node", (int)agent->config->node_rank, "world", agent->board->world);
}

static bool start_capture(struct keel_agent *agent, const json_t *fault)
{
    size_t size = sizeof(struct keel_capture) + (size_t)agent->size * sizeof(struct captured_rank);
    int64_t patience_ns = agent->config->suspect_after_ns;
    int unwritten = 0;
    collect(agent, (struct timespec){0});
    for (const struct keel_capture *other = agent->captures; other; other = other->next)
        unwritten++;
    struct keel_capture *capture = agent->board && agent->job_dir >= 0 && unwritten < MOST_UNWRITTEN
                                       ? aligned_alloc(alignof(struct keel_capture), size)
                                       : NULL;
    if (!capture)
        return false;
    *capture = (struct keel_capture){.next = agent->captures,
                                     .folder = fcntl(agent->job_dir, F_DUPFD_CLOEXEC, 0),
                                     .number = ++agent->captures_made,
                                     .first_rank = agent->board->first_rank,
                                     .ranks = agent->size,
                                     .long_wait_ns = patience_ns == KEEL_AUTO || patience_ns == KEEL_NEVER
                                                         ? USUAL_LONG_WAIT
                                                         : patience_ns};
    for (int rank = 0; rank < agent->size; rank++) {
        keel_page_copy(&capture->of[rank].page, &agent->board->pages[rank]);
        capture->of[rank].pid = agent->ranks[rank].last_pid;
        capture->of[rank].alive = agent->ranks[rank].process != NULL;
    }
    read_clocks(capture, agent->board->born);
    capture->heading = heading_of(agent, capture->wall_ns, fault);
    if (!keel_thread_start(&capture->thread, write_capture, capture)) {
        drop(capture);
        return false;
    }
    agent->captures = capture;
    return true;
}

static void look_for_written(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_agent *agent = context;
    collect(agent, (struct timespec){0});
    if (agent->captures)
        event_base_once(agent->base, -1, EV_TIMEOUT, look_for_written, agent, &(struct timeval){0, 10000});
}

void keel_records_save(struct keel_agent *agent, const json_t *fault)
{
    if (start_capture(agent, fault))
        look_for_written(-1, 0, agent);
}

void keel_records_save_on_request(struct keel_agent *agent, const struct keel_packet *request,
                                  keel_records_answer *answer)
{
    if (!start_capture(agent, NULL)) {
        answer(agent, request, NULL);
        return;
    }
    agent->captures->request = *request;
    agent->captures->answer = answer;
    look_for_written(-1, 0, agent);
}

void keel_records_finish(struct keel_agent *agent)
{
    collect(agent, (struct timespec){.tv_sec = time(NULL) + 1 + TIME_TO_FINISH_S});
}
