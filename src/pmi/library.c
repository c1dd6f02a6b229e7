#include "pmi/library.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "pmi/folder.h"

#define LIBRARY "libpmix.so.2"
#define SECONDS_TO_STOP 2
#define MOST_INFOS 20

struct keel_pmix keel_pmix;
static bool has_folder;

struct infos {
    size_t count;
    pmix_info_t *items;
};

/* With room for the job's own, and `more`. */
static struct infos make_infos(int more)
{
    return (struct infos){0, keel_allocate(MOST_INFOS + (size_t)more, sizeof(pmix_info_t))};
}

static void clear(struct infos *infos)
{
    while (infos->count)
        keel_pmix.PMIx_Value_destruct(&infos->items[--infos->count].value);
}

static void add(struct infos *infos, const char *key, const void *value, pmix_data_type_t type)
{
    keel_pmix.PMIx_Info_load(&infos->items[infos->count++], key, value, type);
}

static int check(pmix_status_t status, const char *doing, struct keel_error *err)
{
    if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED)
        return KEEL_OK;
    return keel_fail(err, KEEL_ESYS, LIBRARY " cannot %s: %s", doing, keel_pmix.PMIx_Error_string(status));
}

/* The library's plugins need its symbols. */
static int load(struct keel_error *err)
{
#define FUNCTION(name) {#name, &keel_pmix.name},
    static const struct {
        const char *name;
        void *pointer;
    } functions[] = {KEEL_PMIX_FUNCTIONS(FUNCTION)};
    void *library = dlopen(LIBRARY, RTLD_LAZY | RTLD_GLOBAL), *address = library;
    for (size_t i = 0; address && i < KEEL_COUNT_OF(functions); i++) {
        address = dlsym(library, functions[i].name);
        memcpy(functions[i].pointer, &address, sizeof address);
    }
    if (address)
        return KEEL_OK;
    return keel_fail(err, KEEL_ESYS, "serving PMIx takes OpenPMIx 4.2 or later (Debian's libpmix2): %s",
                     dlerror());
}

static const char *name_of(const struct keel_pmi_server *server, int place)
{
    return json_string_value(json_array_get(json_object_get(server->job, "names"), (size_t)place));
}

/* Its default store keeps files in shared memory, which a kill would leave behind. */
static int init(struct keel_pmi_server *server, keel_pmi_upcalls *open_upcalls, struct keel_error *err)
{
    static struct infos infos;
    char level[24];
    infos = make_infos(0);
    pmix_server_module_t *module = open_upcalls(server);
    if (!module)
        return keel_fail(err, KEEL_ESYS, "cannot make a pipe: %s", strerror(errno));
    setenv("PMIX_MCA_gds", "hash", 1);
    setenv("PMIX_MCA_psec", "native", 1);
    setenv("HWLOC_PLUGINS_BLACKLIST", "hwloc_gl", 0); /* which would call every X display */
    snprintf(level, sizeof level, "%d", (int)KEEL_LESSER(server->limits.debug, 100));
    if (server->limits.debug)
        setenv("PMIX_DEBUG", level, 1);
    add(&infos, PMIX_SERVER_NSPACE, KEEL_PMI_SERVER_NAMESPACE, PMIX_STRING);
    add(&infos, PMIX_SERVER_RANK, &(pmix_rank_t){(pmix_rank_t)server->place}, PMIX_PROC_RANK);
    add(&infos, PMIX_HOSTNAME, name_of(server, server->place), PMIX_STRING);
    add(&infos, PMIX_SERVER_TMPDIR, server->folder, PMIX_STRING);
    add(&infos, PMIX_SYSTEM_TMPDIR, server->folder, PMIX_STRING);
    /* Otherwise every rank explores the machine. */
    add(&infos, PMIX_SERVER_SHARE_TOPOLOGY, &(bool){true}, PMIX_BOOL);
    return check(keel_pmix.PMIx_server_init(module, infos.items, infos.count), "start its server", err);
}

/* "a,b" and "0,1;2,3", from which the library derives each node's ranks and each rank's host. */
static int add_maps(const struct keel_pmi_server *server, struct infos *infos, struct keel_error *err)
{
    struct evbuffer *nodes = evbuffer_new(), *ranks = evbuffer_new();
    char *node_map = NULL, *rank_map = NULL;
    for (int place = 0; place < server->places; place++) {
        evbuffer_add_printf(nodes, "%s%s", place ? "," : "", name_of(server, place));
        for (int first = server->first_ranks[place], rank = first; rank < server->first_ranks[place + 1];
             rank++)
            evbuffer_add_printf(ranks, "%s%d", rank > first ? "," : place ? ";" : "", rank);
    }
    evbuffer_add(nodes, "", 1);
    evbuffer_add(ranks, "", 1);
    int rc = check(keel_pmix.PMIx_generate_regex((char *)evbuffer_pullup(nodes, -1), &node_map),
                   "list the hosts", err);
    if (rc == KEEL_OK)
        rc = check(keel_pmix.PMIx_generate_ppn((char *)evbuffer_pullup(ranks, -1), &rank_map),
                   "list the ranks", err);
    if (rc == KEEL_OK) {
        add(infos, PMIX_NODE_MAP, node_map, PMIX_REGEX);
        add(infos, PMIX_PROC_MAP, rank_map, PMIX_REGEX);
    }
    free(node_map);
    free(rank_map);
    evbuffer_free(nodes);
    evbuffer_free(ranks);
    return rc;
}

static void add_ranks(const struct keel_pmi_server *server, struct infos *infos)
{
    static const char *const numbers[] = {PMIX_RANK, PMIX_GLOBAL_RANK, PMIX_APP_RANK};
    struct infos own = make_infos(0);
    for (int rank = 0; rank < server->world; rank++) {
        int place = keel_pmi_place_of(server, rank);
        uint16_t local_rank = (uint16_t)(rank - server->first_ranks[place]);
        for (size_t i = 0; i < KEEL_COUNT_OF(numbers); i++)
            add(&own, numbers[i], &(pmix_rank_t){(pmix_rank_t)rank}, PMIX_PROC_RANK);
        add(&own, PMIX_LOCAL_RANK, &local_rank, PMIX_UINT16);
        add(&own, PMIX_NODE_RANK, &local_rank, PMIX_UINT16);
        add(&own, PMIX_NODEID, &(uint32_t){(uint32_t)place}, PMIX_UINT32);
        add(&own, PMIX_APPNUM, &(uint32_t){0}, PMIX_UINT32);
        add(infos, PMIX_PROC_DATA, &(pmix_data_array_t){PMIX_INFO, own.count, own.items}, PMIX_DATA_ARRAY);
        clear(&own);
    }
    free(own.items);
}

pmix_proc_t keel_pmi_process(const struct keel_pmi_server *server, int rank)
{
    pmix_proc_t process = {.rank = (pmix_rank_t)rank};
    snprintf(process.nspace, sizeof process.nspace, "%s", server->namespace);
    return process;
}

static int register_job(const struct keel_pmi_server *server, struct keel_error *err)
{
    static const char *const sizes[] = {PMIX_JOB_SIZE, PMIX_UNIV_SIZE, PMIX_MAX_PROCS, PMIX_APP_SIZE};
    struct infos infos = make_infos(server->world);
    char job_folder[PATH_MAX];
    for (size_t i = 0; i < KEEL_COUNT_OF(sizes); i++)
        add(&infos, sizes[i], &(uint32_t){(uint32_t)server->world}, PMIX_UINT32);
    add(&infos, PMIX_JOBID, getenv("KEEL_JOB_ID"), PMIX_STRING);
    add(&infos, PMIX_JOB_NUM_APPS, &(uint32_t){1}, PMIX_UINT32);
    add(&infos, PMIX_APPNUM, &(uint32_t){0}, PMIX_UINT32);
    add(&infos, PMIX_NODE_SIZE, &(uint32_t){(uint32_t)server->size}, PMIX_UINT32);
    add(&infos, PMIX_TMPDIR, server->folder, PMIX_STRING);
    /* Open MPI has this one emptied when its first rank leaves. */
    snprintf(job_folder, sizeof job_folder, "%s/job", server->folder);
    mkdir(job_folder, 0700);
    add(&infos, PMIX_NSDIR, job_folder, PMIX_STRING);
    add(&infos, PMIX_TDIR_RMCLEAN, &(bool){true}, PMIX_BOOL);
    add_ranks(server, &infos);
    int rc = add_maps(server, &infos, err);
    if (rc == KEEL_OK)
        rc = check(keel_pmix.PMIx_server_register_nspace(keel_pmi_process(server, 0).nspace, server->size,
                                                         infos.items, infos.count, NULL, NULL),
                   "register the job", err);
    clear(&infos);
    free(infos.items);
    for (int rank = server->first; rc == KEEL_OK && rank < server->first + server->size; rank++) {
        pmix_proc_t process = keel_pmi_process(server, rank);
        rc = check(keel_pmix.PMIx_server_register_client(&process, geteuid(), getegid(), NULL, NULL, NULL),
                   "register a rank", err);
    }
    return rc;
}

static int find_address(const struct keel_pmi_server *server, struct keel_error *err)
{
    static const char scheme[] = ";tcp4://";
    pmix_proc_t process = keel_pmi_process(server, server->first);
    char **variables = NULL;
    int rc = check(keel_pmix.PMIx_server_setup_fork(&process, &variables), "describe its server", err);
    for (char **variable = variables; variable && *variable; free(*variable++)) {
        char *host = strstr(*variable, scheme), *colon = strrchr(*variable, ':');
        if (!host)
            continue;
        *colon = '\0';
        if (inet_pton(AF_INET, host + strlen(scheme), &keel_pmix.address.sin_addr) == 1)
            keel_pmix.address.sin_port = htons((uint16_t)strtol(colon + 1, NULL, 10));
    }
    free(variables);
    keel_pmix.address.sin_family = AF_INET;
    if (rc == KEEL_OK && !keel_pmix.address.sin_port)
        return keel_fail(err, KEEL_ESYS, LIBRARY " listens on no IPv4 address");
    return rc;
}

bool keel_pmi_library_start(struct keel_pmi_server *server, keel_pmi_upcalls *open_upcalls)
{
    struct keel_error err;
    if (keel_pmix.started || server->failed)
        return keel_pmix.started;
    keel_pmix.started = load(&err) == KEEL_OK &&
                        (has_folder = keel_pmi_folder_make(server->folder, &err) == KEEL_OK) &&
                        init(server, open_upcalls, &err) == KEEL_OK &&
                        register_job(server, &err) == KEEL_OK && find_address(server, &err) == KEEL_OK;
    if (keel_pmix.started)
        keel_pmi_say(server, KEEL_DEBUG, "serves ranks %d to %d of %d, with files in %s", server->first,
                     server->first + server->size - 1, server->world, server->folder);
    else
        keel_pmi_give_up(server, err.text);
    return keel_pmix.started;
}

/* The library is not finalized: that can hang while fences are open, and frees nothing but memory. */
void keel_pmi_library_stop(struct keel_pmi_server *server)
{
    alarm(SECONDS_TO_STOP);
    if (has_folder)
        keel_pmi_folder_remove(server->folder);
    for (int rank = server->first; keel_pmix.started && rank < server->first + server->size; rank++) {
        pmix_proc_t process = keel_pmi_process(server, rank);
        keel_pmix.PMIx_server_deregister_client(&process, NULL, NULL);
    }
    if (keel_pmix.started)
        keel_pmix.PMIx_server_deregister_nspace(keel_pmi_process(server, 0).nspace, NULL, NULL);
    if (has_folder) /* Ranks that were killed with their agent may have written more. */
        keel_pmi_folder_remove(server->folder);
}

static int compare_ranks(const void *one, const void *other)
{
    return *(const int32_t *)one - *(const int32_t *)other;
}

bool keel_pmi_party_of(const struct keel_pmi_server *server, const pmix_proc_t *processes, size_t count,
                       struct keel_pmi_party *party)
{
    bool all = false;
    for (size_t i = 0; i < count; i++) {
        all |= processes[i].rank == PMIX_RANK_WILDCARD;
        if (strcmp(processes[i].nspace, server->namespace) != 0 ||
            (processes[i].rank != PMIX_RANK_WILDCARD && processes[i].rank >= (pmix_rank_t)server->world))
            return false;
    }
    int32_t *ranks = keel_allocate(count + 1, sizeof *ranks);
    int distinct = 0;
    for (size_t i = 0; !all && i < count; i++)
        ranks[i] = (int32_t)processes[i].rank;
    qsort(ranks, count, sizeof *ranks, compare_ranks);
    for (size_t i = 0; !all && i < count; i++)
        if (distinct == 0 || ranks[distinct - 1] != ranks[i])
            ranks[distinct++] = ranks[i];
    *party = (struct keel_pmi_party){distinct == server->world ? 0 : distinct, ranks};
    return true;
}
