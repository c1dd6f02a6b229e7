/* What libpmix asks of its host: fences and data across nodes, and aborts. It asks on a thread of its own,
 * which only passes each request down a pipe to the main thread. */
#include "pmi/library.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

struct request {
    struct request *next;
    void (*serve)(struct request *request);
    struct keel_pmi_party party;
    int rank, code;
    int64_t timeout_ns; /* the client's own, or 0 */
    uint64_t ticket;
    char *data; /* or NULL */
    size_t size;
    pmix_modex_cbfunc_t give;
    pmix_op_cbfunc_t confirm;
    void *context;
};

struct modex_question {
    int32_t topic, rank;
};

/* The library's calls come with no context. Its thread reads only what never changes. */
static struct keel_pmi_server *host;
static int requests[2];
static struct request *aborts;

static pmix_status_t post(struct request request)
{
    struct request *copy = keel_allocate(1, sizeof *copy);
    *copy = request;
    if (TEMP_FAILURE_RETRY(write(requests[1], &copy, sizeof(void *))) == sizeof(void *))
        return PMIX_SUCCESS; /* NOLINT(clang-analyzer-unix.Malloc): it has gone down the pipe */
    free(copy);
    return PMIX_ERR_OUT_OF_RESOURCE;
}

static void on_request(evutil_socket_t fd, short what, void *context)
{
    (void)what, (void)context;
    struct request *request;
    if (read(fd, &request, sizeof(void *)) == sizeof(void *))
        request->serve(request);
}

static void destroy(struct request *request)
{
    free((void *)request->party.ranks);
    free(request->data);
    free(request);
}

static void give(struct request *request, pmix_status_t status, const void *data, size_t size)
{
    if (request->give) {
        char *copy = size ? keel_pmi_copy(data, size) : NULL;
        request->give(status, copy, size, request->context, free, copy);
    } else {
        request->confirm(status, request->context);
    }
    destroy(request);
}

static const pmix_value_t *find(const pmix_info_t *infos, size_t count, const char *key)
{
    for (size_t i = 0; i < count; i++)
        if (strcmp(infos[i].key, key) == 0)
            return &infos[i].value;
    return NULL;
}

static int64_t timeout_in(const pmix_info_t *infos, size_t count)
{
    const pmix_value_t *value = find(infos, count, PMIX_TIMEOUT);
    bool given =
        value && (value->type == PMIX_INT || value->type == PMIX_INT32 || value->type == PMIX_UINT32);
    return given ? KEEL_GREATER(value->data.int32, 0) * KEEL_SECOND : 0;
}

static void end_fence(struct keel_pmi_server *server, void *request, const void *data, size_t size)
{
    keel_pmi_say(server, KEEL_DEBUG, "a fence has %s, with %zu bytes", data ? "ended" : "timed out", size);
    give(request, data ? PMIX_SUCCESS : PMIX_ERR_TIMEOUT, data, size);
}

/* PMIxTimeout is attendance.c's business. */
static void serve_fence(struct request *request)
{
    keel_pmi_fence(host, request->party, request->data, request->size,
                   request->timeout_ns ? request->timeout_ns : KEEL_NEVER, end_fence, request);
}

/* A fence that collects nothing still comes with a few bytes, which say just that. */
static pmix_status_t on_fence(const pmix_proc_t processes[], size_t count, const pmix_info_t infos[],
                              size_t info_count, char *data, size_t size, pmix_modex_cbfunc_t done,
                              void *context)
{
    const pmix_value_t *collect = find(infos, info_count, PMIX_COLLECT_DATA);
    struct request request = {
        .serve = serve_fence, .timeout_ns = timeout_in(infos, info_count), .give = done, .context = context};
    bool known = keel_pmi_party_of(host, processes, count, &request.party);
    if (known && collect && (collect->type == PMIX_UNDEF || collect->data.flag))
        request.data = keel_pmi_copy(data, request.size = size);
    free(data);
    return known ? post(request) : PMIX_ERR_BAD_PARAM;
}

/* Within one job, connecting and disconnecting are barriers. */
static pmix_status_t on_connect(const pmix_proc_t processes[], size_t count, const pmix_info_t infos[],
                                size_t info_count, pmix_op_cbfunc_t done, void *context)
{
    struct request request = {.serve = serve_fence,
                              .timeout_ns = timeout_in(infos, info_count),
                              .confirm = done,
                              .context = context};
    return keel_pmi_party_of(host, processes, count, &request.party) ? post(request) : PMIX_ERR_BAD_PARAM;
}

static void end_modex(struct keel_pmi_server *server, void *context, const void *data, size_t size)
{
    struct request *request = context;
    char limit[32];
    int32_t status = PMIX_ERR_TIMEOUT;
    if (data && size >= sizeof status) {
        memcpy(&status, data, sizeof status);
        give(request, status, (const char *)data + sizeof status, size - sizeof status);
        return;
    }
    if (!request->timeout_ns)
        keel_pmi_say(server, KEEL_WARNING,
                     "rank %d on %s has not committed its data within the PMIxTimeout of %s", request->rank,
                     keel_pmi_host_of(server, request->rank),
                     keel_format_duration(limit, server->limits.timeout_ns));
    give(request, status, NULL, 0);
}

static void serve_modex(struct request *request)
{
    struct modex_question question = {KEEL_PMI_MODEX, request->rank};
    keel_pmi_say(host, KEEL_DEBUG, "asks for the data of rank %d by direct modex", request->rank);
    keel_pmi_ask(host, keel_pmi_place_of(host, request->rank), &question, sizeof question,
                 request->timeout_ns ? request->timeout_ns : host->limits.timeout_ns, end_modex, request);
}

static pmix_status_t on_modex(const pmix_proc_t *process, const pmix_info_t infos[], size_t count,
                              pmix_modex_cbfunc_t done, void *context)
{
    if (strcmp(process->nspace, host->namespace) != 0 || process->rank >= (pmix_rank_t)host->world)
        return PMIX_ERR_NOT_FOUND;
    return post((struct request){.serve = serve_modex,
                                 .rank = (int)process->rank,
                                 .timeout_ns = timeout_in(infos, count),
                                 .give = done,
                                 .context = context});
}

static void serve_answer(struct request *request)
{
    keel_pmi_answer(host, request->ticket, request->data, request->size);
    destroy(request);
}

/* The answer is a status and the data. */
static void on_modex_data(pmix_status_t status, char *data, size_t size, void *context)
{
    int32_t code = status;
    char *answer = keel_allocate(sizeof code + size, 1);
    memcpy(mempcpy(answer, &code, sizeof code), size ? data : "", size);
    post((struct request){
        .serve = serve_answer, .ticket = *(uint64_t *)context, .data = answer, .size = sizeof code + size});
    free(context);
}

void keel_pmi_upcalls_on_question(struct keel_pmi_server *server, const struct keel_pmi_message *question)
{
    const struct modex_question *asked = question->data;
    if (question->size != sizeof *asked || !keel_pmi_rank_of(server, asked->rank) ||
        !keel_pmi_library_start(server, keel_pmi_upcalls_open))
        return;
    pmix_proc_t process = keel_pmi_process(server, asked->rank);
    char *ticket = keel_pmi_copy(&question->id, sizeof question->id);
    pmix_status_t status = keel_pmix.PMIx_server_dmodex_request(&process, on_modex_data, ticket);
    if (status != PMIX_SUCCESS)
        on_modex_data(status, NULL, 0, ticket);
}

/* Once the whole job knows who is to blame, the rank may exit. */
void keel_pmi_upcalls_answer_aborts(void)
{
    for (struct request *request; (request = aborts) && host->blamed; destroy(request)) {
        aborts = request->next;
        request->confirm(PMIX_SUCCESS, request->context);
    }
}

static void serve_abort(struct request *request)
{
    keel_pmi_on_abort(host, KEEL_PMI_ABORTING, request->rank, request->code, request->data);
    request->next = aborts;
    aborts = request;
    keel_pmi_upcalls_answer_aborts();
}

/* Whichever ranks it names, the job cannot go on without them. */
static pmix_status_t on_abort(const pmix_proc_t *process, void *object, int code, const char text[],
                              pmix_proc_t victims[], size_t count, pmix_op_cbfunc_t done, void *context)
{
    (void)object, (void)victims, (void)count;
    return post((struct request){.serve = serve_abort,
                                 .rank = (int)process->rank,
                                 .code = code,
                                 .data = keel_pmi_copy(text, text ? strlen(text) : 0),
                                 .confirm = done,
                                 .context = context});
}

/* Only a host that has this gets the library to remove the files that ranks register with it. */
static pmix_status_t on_control(const pmix_proc_t *process, const pmix_proc_t targets[], size_t count,
                                const pmix_info_t infos[], size_t info_count, pmix_info_cbfunc_t done,
                                void *context)
{
    (void)process, (void)targets, (void)count, (void)infos, (void)info_count, (void)done, (void)context;
    return PMIX_ERR_NOT_SUPPORTED;
}

pmix_server_module_t *keel_pmi_upcalls_open(struct keel_pmi_server *server)
{
    /* A later library copies more entries than these headers know. */
    static struct {
        pmix_server_module_t known;
        void *later[32];
    } module = {.known = {.abort = on_abort,
                          .fence_nb = on_fence,
                          .direct_modex = on_modex,
                          .connect = on_connect,
                          .disconnect = on_connect,
                          .job_control = on_control}};
    host = server;
    if (pipe2(requests, O_CLOEXEC) < 0)
        return NULL;
    event_add(event_new(server->base, requests[0], EV_READ | EV_PERSIST, on_request, NULL), NULL);
    return &module.known;
}
