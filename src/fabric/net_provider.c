#include "fabric/net_provider.h"

#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/surroundings.h"
#include "base/text.h"
#include "base/util.h"

#define DEFAULT_LIBRARY "libfabric.so.1"

/* Best first. The others reach no other node, are slow, or have been retired. */
static const char *const usual[] = {"cxi",           "efa", "opx", "psm2",
                                    "verbs;ofi_rxm", "net", "tcp", "tcp;ofi_rxm"};

/* What libfabric finds in the environment while it starts, unless the user has said otherwise. */
static const char *const presets[][2] = {
    /* The PSM libraries would catch fatal signals, and write *.btr files. */
    {"IPATH_NO_BACKTRACE", "1"},
    {"HFI_NO_BACKTRACE", "1"},
    /* Data loaders fork, and on older kernels EFA's provider would abort the rank for that. */
    {"FI_EFA_FORK_SAFE", "1"},
    /* A send must not end while its bytes are still in this process. */
    {"FI_NET_STAGING_SBUF_SIZE", "0"},
    {"FI_TCP_STAGING_SBUF_SIZE", "0"},
    /* Its thread would compete with a caller that polls. */
    {"FI_NET_DISABLE_AUTO_PROGRESS", "1"},
    /* Every epoch pays for new buffers and new connections. */
    {"FI_OFI_RXM_MSG_RX_SIZE", "128"},
    {"FI_OFI_RXM_CM_PROGRESS_INTERVAL", "1000"},
};

/* In libfabric 1.17, tcp;ofi_rxm crashes if a connection closes during a read, by which it would fetch long
 * messages. The limit is above net.c's largest piece. Every endpoint looks these up, so they stay. */
static const char *const rxm_without_reads[][2] = {
    {"FI_OFI_RXM_EAGER_LIMIT", "17825792"},
    {"FI_OFI_RXM_ENABLE_DYN_RBUF", "1"},
};

struct library {
    __typeof__(fi_version) *version;
    __typeof__(fi_getinfo) *get_info;
    __typeof__(fi_dupinfo) *copy_info;
    __typeof__(fi_fabric) *open_fabric;
};

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>

/* libfabric 1.17 loses a few hundred bytes with every endpoint. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void)
{
    return "leak:libfabric.so";
}
#endif

static bool find(void *handle, const char *name, void *function)
{
    void *address = dlsym(handle, name);
    memcpy(function, &address, sizeof address);
    return address;
}

static int load(const char *file, struct library *library, struct keel_provider *provider,
                struct keel_error *err)
{
    void *handle = dlopen(file, RTLD_NOW);
    if (handle && find(handle, "fi_version", &library->version) &&
        find(handle, "fi_getinfo", &library->get_info) && find(handle, "fi_dupinfo", &library->copy_info) &&
        find(handle, "fi_fabric", &library->open_fabric) &&
        find(handle, "fi_freeinfo", &provider->free_info) && find(handle, "fi_strerror", &provider->describe))
        return KEEL_OK;
    return keel_fail(err, KEEL_ESYS,
                     "a job on several nodes needs libfabric: %s; install it (Debian: libfabric1), or name "
                     "its file in COMEX_OFI_LIBRARY",
                     dlerror());
}

/* Whatever can do what we need, and needs no more than we can do. */
static struct fi_info *list_offers(const struct library *library, const struct keel_provider *provider,
                                   uint64_t extras)
{
    struct fi_info *offers = NULL, *hints = library->copy_info(NULL);
    if (!hints)
        return NULL;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | extras;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    uint32_t loaded = library->version(), built = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
    int rc = library->get_info(KEEL_LESSER(loaded, built), NULL, NULL, 0, hints, &offers);
    provider->free_info(hints);
    return rc == 0 ? offers : NULL;
}

/* Whether `name` is `core`, alone or under a layer as in "tcp;ofi_rxm". */
static bool has_core(const char *name, const char *core)
{
    return keel_spells(name, strcspn(name, ";"), core);
}

static bool is_tcp(const char *name)
{
    return has_core(name, "tcp") || has_core(name, "net");
}

static bool uses_ip(const char *name)
{
    return is_tcp(name) || has_core(name, "udp") || has_core(name, "sockets");
}

/* Higher is better, and 0 will not do. */
static int rate_name(const char *name, const char *wanted)
{
    int rating = 0, best = (int)KEEL_COUNT_OF(usual) + 2;
    for (size_t i = 0; i < KEEL_COUNT_OF(usual); i++)
        if (strcmp(name, usual[i]) == 0)
            rating = best - 1 - (int)i;
    if (!*wanted)
        return rating;
    if (strcasecmp(name, wanted) == 0)
        return best;
    /* libfabric 1.18 renamed net to tcp. */
    if (has_core(name, wanted) || (is_tcp(name) && is_tcp(wanted) && !strchr(wanted, ';')))
        return KEEL_GREATER(rating, 1);
    return 0;
}

static int rate(const struct fi_info *offer, const char *wanted, const struct addrinfo *host)
{
    const char *name = offer->fabric_attr->prov_name;
    bool same_family = offer->src_addrlen == host->ai_addrlen &&
                       offer->addr_format == (host->ai_family == AF_INET ? FI_SOCKADDR_IN : FI_SOCKADDR_IN6);
    bool same_address = same_family && memcmp(offer->src_addr, host->ai_addr, host->ai_addrlen) == 0;
    int rating = uses_ip(name) && !same_family ? 0 : rate_name(name, wanted);
    return rating == 0 ? 0 : 2 * rating + same_address;
}

static int fail_to_choose(const struct fi_info *offers, const char *wanted, const char *host_address,
                          struct keel_error *err)
{
    char names[256] = "";
    for (const struct fi_info *offer = offers; offer; offer = offer->next) {
        const struct fi_info *first = offers;
        while (strcmp(first->fabric_attr->prov_name, offer->fabric_attr->prov_name) != 0)
            first = first->next;
        if (first == offer)
            keel_append(names, sizeof names, "%s%s", *names ? ", " : "", offer->fabric_attr->prov_name);
    }
    return keel_fail(err, KEEL_EINVAL,
                     "libfabric has no provider%s%s that reaches other nodes from %s; it offers: %s "
                     "(see COMEX_OFI_PROVIDER and FI_PROVIDER)",
                     *wanted ? " named " : "", wanted, host_address, *names ? names : "none");
}

static struct fi_info *best_of(struct fi_info *offers, const char *wanted, const struct addrinfo *host)
{
    struct fi_info *best = NULL;
    int best_rating = 0;
    for (struct fi_info *offer = offers; offer; offer = offer->next) {
        int rating = rate(offer, wanted, host);
        if (rating > best_rating) {
            best = offer;
            best_rating = rating;
        }
    }
    return best;
}

/* Atomics are taken where the best has them, but do not make another one the best. */
static struct fi_info *with_atomics(struct fi_info *best, struct fi_info *offers, const struct addrinfo *host)
{
    struct fi_info *able = best_of(offers, best->fabric_attr->prov_name, host);
    bool same = able && strcmp(able->fabric_attr->prov_name, best->fabric_attr->prov_name) == 0 &&
                strcmp(able->domain_attr->name, best->domain_attr->name) == 0;
    return same ? able : best;
}

/* It also waits for ever for a lock that a dead peer holds, and a killed process leaves a file behind. */
static const char *unless_shm(const char *wanted)
{
    if (strcasecmp(wanted, "shm") != 0)
        return wanted;
    fprintf(stderr,
            "keel: warning: libfabric's provider shm reaches no other machine; Keel chooses another\n");
    return "";
}

static int choose(const struct library *library, struct keel_provider *provider,
                  const struct keel_net_options *options, const struct addrinfo *host,
                  const char *host_address, struct keel_error *err)
{
    const char *wanted = unless_shm(options->provider);
    struct fi_info *offers = list_offers(library, provider, 0), *best = best_of(offers, wanted, host);
    bool wants_atomics = best && (options->native_atomics || !options->emulates_at_target);
    struct fi_info *atomic_offers = wants_atomics ? list_offers(library, provider, FI_ATOMIC) : NULL;
    int rc = KEEL_OK;
    if (!best)
        rc = fail_to_choose(offers, wanted, host_address, err);
    else if (!(provider->info = library->copy_info(with_atomics(best, atomic_offers, host))))
        rc = keel_fail_nomem(err);
    else if (uses_ip(best->fabric_attr->prov_name)) /* an address such as 127.0.0.2 is in no offer */
        memcpy(provider->info->src_addr, host->ai_addr, host->ai_addrlen);
    provider->free_info(offers);
    provider->free_info(atomic_offers);
    return rc;
}

static int start(struct keel_provider *provider, const struct keel_net_options *options,
                 const struct addrinfo *host, const char *host_address, struct keel_error *err)
{
    struct library library;
    int rc = load(*options->library ? options->library : DEFAULT_LIBRARY, &library, provider, err);
    if (rc != KEEL_OK || (rc = choose(&library, provider, options, host, host_address, err)) != KEEL_OK)
        return rc;
    const char *name = provider->info->fabric_attr->prov_name;
    provider->over_tcp = is_tcp(name);
    if (strcmp(name, "tcp;ofi_rxm") == 0 && library.version() == FI_VERSION(1, 17))
        keel_surroundings_add(rxm_without_reads, KEEL_COUNT_OF(rxm_without_reads));
    int cause = library.open_fabric(provider->info->fabric_attr, &provider->fabric, NULL);
    if (cause != 0) {
        rc = keel_fail(err, KEEL_ESYS, "cannot open libfabric's provider %s: %s", name,
                       provider->describe(-cause));
        provider->free_info(provider->info);
    }
    return rc;
}

static bool is_wildcard(const struct addrinfo *host)
{
    if (host->ai_family == AF_INET)
        return ((const struct sockaddr_in *)host->ai_addr)->sin_addr.s_addr == INADDR_ANY;
    return IN6_IS_ADDR_UNSPECIFIED(&((const struct sockaddr_in6 *)host->ai_addr)->sin6_addr);
}

int keel_provider_open(struct keel_provider *provider, const struct keel_net_options *options,
                       const char *host_address, struct keel_error *err)
{
    struct addrinfo *host = NULL, hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    int rc, failure = getaddrinfo(host_address, NULL, &hints, &host);
    if (failure == EAI_MEMORY) {
        rc = keel_fail_nomem(err);
    } else if (failure || is_wildcard(host)) {
        rc = keel_fail(err, KEEL_EINVAL, "\"%s\" is not the IP address of one interface", host_address);
    } else {
        struct keel_surroundings before;
        keel_surroundings_prepare(&before, presets, KEEL_COUNT_OF(presets));
        rc = start(provider, options, host, host_address, err);
        keel_surroundings_restore(&before);
    }
    if (host)
        freeaddrinfo(host);
    return rc;
}

void keel_provider_close(struct keel_provider *provider)
{
    fi_close(&provider->fabric->fid);
    provider->free_info(provider->info);
}
