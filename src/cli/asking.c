#include "cli/asking.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/desk.h"
#include "base/error.h"
#include "cli/cli.h"
#include "control/bytes.h"
#include "wire/socket.h"

#define SECONDS_TO_ANSWER 5
#define SOCKETS "/proc/net/unix"

static void add_socket(json_t *jobs, const char *name, const char *job_id)
{
    size_t length = strspn(job_id, "0123456789abcdef-");
    if (length == 0 || job_id[length] != '/')
        return;
    if (!json_object_getn(jobs, job_id, length))
        json_object_setn_new(jobs, job_id, length, json_object());
    json_object_set_new(json_object_getn(jobs, job_id, length), name, json_null());
}

/* By job id, an object whose keys are the names of its agents' sockets. */
static int find_jobs(json_t **jobs, struct keel_error *err)
{
    char line[512], prefix[32], name[108];
    FILE *sockets = fopen(SOCKETS, "re");
    if (!sockets)
        return keel_fail(err, KEEL_ESYS, "cannot look for jobs in " SOCKETS ": %s", strerror(errno));
    size_t length = (size_t)snprintf(prefix, sizeof prefix, KEEL_DESK_PREFIX, (unsigned)geteuid());
    *jobs = json_object();
    while (fgets(line, sizeof line, sockets))
        if (sscanf(line, "%*s %*s %*s %*s %*s %*s %*s @%107s", name) == 1 &&
            strncmp(name, prefix, length) == 0)
            add_socket(*jobs, name, name + length);
    fclose(sockets);
    return KEEL_OK;
}

static bool is_meant(const char *job_id, const char *typed)
{
    size_t length = strlen(typed), whole = strlen(job_id);
    return length <= whole &&
           (strncmp(job_id, typed, length) == 0 || strcmp(job_id + whole - length, typed) == 0);
}

static void list_jobs(json_t *jobs, const char *typed)
{
    const char *job_id;
    json_t *sockets;
    json_object_foreach(jobs, job_id, sockets)
    {
        const char *name = json_object_iter_key(json_object_iter(sockets));
        if (is_meant(job_id, typed))
            fprintf(stderr, "  %s  (keel run is process %s)\n", job_id, strrchr(name, '/') + 1);
    }
}

static int choose_job(json_t *jobs, const char *typed, const char **chosen)
{
    int matches = 0;
    for (void *at = json_object_iter(jobs); at; at = json_object_iter_next(jobs, at))
        if (is_meant(json_object_iter_key(at), typed) && matches++ == 0)
            *chosen = json_object_iter_key(at);
    if (matches == 1)
        return 0;
    if (json_object_size(jobs) == 0)
        return keel_cli_fail(KEEL_CLI_FAILED, "no job of yours is running on this machine");
    if (matches)
        keel_cli_fail(0, "%d jobs %s; choose one with --job:", matches,
                      *typed ? "match" : "are running here");
    else
        keel_cli_fail(0, "no job's id starts or ends with \"%s\"; these are running here:", typed);
    list_jobs(jobs, matches ? typed : "");
    return matches ? KEEL_CLI_BAD_USAGE : KEEL_CLI_FAILED;
}

int keel_cli_with_job(int argc, char **argv, const char *help, const struct keel_cli_flag *flags,
                      int (*run)(const char *job_id, void *context), void *context)
{
    const char *typed = "", *wants_help = NULL, *job_id = NULL;
    const struct keel_cli_flag shared[] = {
        {"--job", true, &typed}, {"--help", false, &wants_help}, {"-h", false, &wants_help}, {0}};
    struct keel_error err;
    json_t *jobs;
    int status = 0;
    for (int at = 0; at < argc && status == 0; at++)
        status = argv[at][0] == '-' ? keel_cli_read_flag(argc, argv, &at, flags, shared)
                                    : keel_cli_fail(KEEL_CLI_BAD_USAGE,
                                                    "unexpected \"%s\"; a job is named with --job", argv[at]);
    if (status != 0)
        return status;
    if (wants_help) {
        fputs(help, stdout);
        return keel_cli_finish_output();
    }
    if (find_jobs(&jobs, &err) != KEEL_OK)
        return keel_cli_fail(KEEL_CLI_FAILED, "%s", err.text);
    if ((status = choose_job(jobs, typed, &job_id)) == 0)
        status = run(job_id, context);
    json_decref(jobs);
    return status;
}

struct reading {
    int socket, timeout_ms;
    bool timed_out;
};

static size_t read_some(void *buffer, size_t size, void *context)
{
    struct reading *reading = context;
    struct pollfd readable = {reading->socket, POLLIN, 0};
    reading->timed_out = TEMP_FAILURE_RETRY(poll(&readable, 1, reading->timeout_ms)) == 0;
    return (size_t)read(reading->socket, buffer, size);
}

static int ask_agent(const char *name, const char *line, bool once, json_t **answer, struct keel_error *err)
{
    struct reading reading = {.timeout_ms = once ? -1 : SECONDS_TO_ANSWER * 1000};
    struct iovec parts[] = {{(char *)line, strlen(line)}, {"\n", 1}};
    if (keel_stream_connect(name, &reading.socket, err) != KEEL_OK)
        return KEEL_EENDED;
    *answer = keel_socket_send(reading.socket, parts, 2, NULL, 0, NULL) == KEEL_OK
                  ? json_load_callback(read_some, &reading, JSON_DISABLE_EOF_CHECK, NULL)
                  : NULL;
    close(reading.socket);
    const char *pid = strrchr(name, '/') + 1;
    const char *refusal = json_string_value(json_object_get(*answer, "error"));
    if (reading.timed_out && !*answer)
        return keel_fail(err, KEEL_ESYS,
                         "`keel run` (process %s) has not answered within %d s; is it stopped?", pid,
                         SECONDS_TO_ANSWER);
    if (!*answer)
        return keel_fail(err, KEEL_ESYS, "`keel run` (process %s) hung up without an answer", pid);
    if (!refusal)
        return KEEL_OK;
    keel_error_set(err, KEEL_EINVAL, "%s", refusal);
    json_decref(*answer);
    return KEEL_EINVAL;
}

static int ask_agents(const char *job_id, const char *line, bool once, json_t **answer,
                      struct keel_error *err)
{
    json_t *jobs;
    int rc = find_jobs(&jobs, err);
    if (rc != KEEL_OK)
        return rc;
    json_t *sockets = json_object_get(jobs, job_id);
    rc = keel_fail(err, KEEL_EENDED, "job %s is no longer running on this machine", job_id);
    for (void *at = json_object_iter(sockets); at && (once ? rc == KEEL_EENDED : rc != KEEL_OK);
         at = json_object_iter_next(sockets, at))
        rc = ask_agent(json_object_iter_key(at), line, once, answer, err);
    json_decref(jobs);
    return rc;
}

static int ask(const char *job_id, const char *request, json_t *fields, bool once, json_t **answer,
               struct keel_error *err)
{
    json_t *whole = json_pack("{s:i, s:s}", "version", KEEL_DESK_VERSION, "request", request);
    json_object_update_new(whole, fields);
    char *line = json_dumps(whole, JSON_COMPACT);
    int rc = line ? ask_agents(job_id, line, once, answer, err)
                  : keel_fail(err, KEEL_EINVAL, "the request is not UTF-8 text");
    free(line);
    json_decref(whole);
    return rc;
}

int keel_cli_ask(const char *job_id, const char *request, json_t *fields, json_t **answer,
                 struct keel_error *err)
{
    return ask(job_id, request, fields, false, answer, err);
}

int keel_cli_order(const char *job_id, const char *request, json_t *fields, json_t **answer,
                   struct keel_error *err)
{
    return ask(job_id, request, fields, true, answer, err);
}
