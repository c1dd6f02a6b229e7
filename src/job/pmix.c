/* Asking mpirun's PMIx server where the ranks are. It knows that from the start, so no rank waits for
 * another. Sessions are counted, so the program's own MPI_Init may come before this one or after it. But the
 * library cannot start again once its last session has ended, so this one lasts as long as the process. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include <pmix.h>

#include "base/error.h"
#include "job/launchers.h"

#define LIBRARY "libpmix.so.2"

static struct {
    __typeof__(PMIx_Init) *init;
    __typeof__(PMIx_Get) *get;
    __typeof__(PMIx_Finalize) *finalize;
    pmix_proc_t self;
    pid_t owner; /* 0 until it is open */
} session;

static bool find_function(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address;
}

/* mpirun takes an exit with an open session for a failure. */
static void close_session(void)
{
    if (session.owner == getpid())
        session.finalize(NULL, 0);
}

/* The library's plugins need its symbols, and it is never unloaded. */
static int open_session(struct keel_error *err)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_GLOBAL);
    if (!library || !find_function(library, "PMIx_Init", &session.init) ||
        !find_function(library, "PMIx_Get", &session.get) ||
        !find_function(library, "PMIx_Finalize", &session.finalize))
        return keel_fail(err, KEEL_ESYS, "cannot load PMIx to find the job's other nodes: %s", dlerror());
    pmix_status_t status = session.init(&session.self, NULL, 0);
    if (status != PMIX_SUCCESS)
        return keel_fail(err, KEEL_ESYS, "cannot reach the launcher's PMIx server (status %d)", status);
    session.owner = getpid();
    atexit(close_session);
    return KEEL_OK;
}

static int host_of(int rank, char host[256], struct keel_error *err)
{
    pmix_proc_t process = session.self;
    pmix_value_t *value = NULL;
    process.rank = (pmix_rank_t)rank;
    pmix_status_t status = session.get(&process, PMIX_HOSTNAME, NULL, 0, &value);
    bool known = status == PMIX_SUCCESS && value && value->type == PMIX_STRING && value->data.string;
    if (known) {
        snprintf(host, 256, "%s", value->data.string);
        free(value->data.string);
    }
    free(value);
    return known ? KEEL_OK
                 : keel_fail(err, KEEL_ESYS, "the launcher's PMIx server does not know the host of rank %d",
                             rank);
}

/* A node is a run of ranks on one host, and this one's must be all that the host has. */
static int count_nodes(struct keel_placement *p, struct keel_error *err)
{
    char host[256], last[256] = "";
    int first = p->rank - p->local_rank, end = first + p->local_size;
    p->nodes = 0;
    for (int rank = 0; rank < p->world; rank++) {
        int rc = host_of(rank, host, err);
        if (rc != KEEL_OK)
            return rc;
        bool begins = strcmp(host, last) != 0;
        if (first < 0 || end > p->world || (rank > first && rank < end && begins))
            return keel_fail(err, KEEL_EMISMATCH, "this node's ranks are not consecutive");
        if (rank == 0)
            memcpy(p->master, host, sizeof p->master);
        p->nodes += begins;
        if (rank == p->rank)
            p->node = p->nodes - 1;
        memcpy(last, host, sizeof last);
    }
    return KEEL_OK;
}

int keel_pmix_place(struct keel_placement *placement, struct keel_error *err)
{
    int rc = session.owner ? KEEL_OK : open_session(err);
    return rc == KEEL_OK ? count_nodes(placement, err) : rc;
}
