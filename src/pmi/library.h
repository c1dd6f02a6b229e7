/* OpenPMIx's server library, loaded when the first PMIx client calls. A process can start it only once. */
#pragma once

#include <netinet/in.h>
#include <strings.h>

#include <pmix.h>
#include <pmix_server.h>

#include "pmi/internal.h"

#define KEEL_PMIX_FUNCTIONS(X)                                                                               \
    X(PMIx_Data_pack)                                                                                        \
    X(PMIx_Data_unpack)                                                                                      \
    X(PMIx_Error_string)                                                                                     \
    X(PMIx_Info_load)                                                                                        \
    X(PMIx_Value_destruct)                                                                                   \
    X(PMIx_generate_ppn)                                                                                     \
    X(PMIx_generate_regex)                                                                                   \
    X(PMIx_server_deregister_client)                                                                         \
    X(PMIx_server_deregister_nspace)                                                                         \
    X(PMIx_server_dmodex_request)                                                                            \
    X(PMIx_server_init)                                                                                      \
    X(PMIx_server_register_client)                                                                           \
    X(PMIx_server_register_nspace)                                                                           \
    X(PMIx_server_setup_fork)

#define KEEL_PMIX_POINTER(name) __typeof__(name) *(name);

extern struct keel_pmix {
    KEEL_PMIX_FUNCTIONS(KEEL_PMIX_POINTER)
    bool started;
    struct sockaddr_in address; /* where it listens */
} keel_pmix;

/* Gives the functions that the library is to call, or NULL if there is no way to take its calls. */
typedef pmix_server_module_t *keel_pmi_upcalls(struct keel_pmi_server *server);

/* Does nothing if it runs already. If it cannot start, the server gives up. */
bool keel_pmi_library_start(struct keel_pmi_server *server, keel_pmi_upcalls *open_upcalls);

/* Removes the files that ranks have asked it to, and their folder. The process must end next. */
void keel_pmi_library_stop(struct keel_pmi_server *server);

pmix_proc_t keel_pmi_process(const struct keel_pmi_server *server, int rank);

/* False if any of the processes is no rank of this job. The caller frees the party's ranks. */
bool keel_pmi_party_of(const struct keel_pmi_server *server, const pmix_proc_t *processes, size_t count,
                       struct keel_pmi_party *party);

/* upcalls.c */
keel_pmi_upcalls keel_pmi_upcalls_open;
void keel_pmi_upcalls_on_question(struct keel_pmi_server *server, const struct keel_pmi_message *question);
void keel_pmi_upcalls_answer_aborts(void);
