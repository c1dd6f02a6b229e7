#include "agent/listening.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/memfd.h"

struct resolved {
    char address[sizeof(((struct keel_contact *)0)->address)]; /* numeric, or "" */
    bool is_local;
    int failure; /* of getaddrinfo */
};

bool keel_address_is_loopback(const char *address)
{
    return strncmp(address, "127.", 4) == 0 || strcmp(address, "::1") == 0;
}

static bool can_bind(const struct addrinfo *info)
{
    int fd = socket(info->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool bound = fd >= 0 && bind(fd, info->ai_addr, info->ai_addrlen) == 0;
    keel_close(&fd);
    return bound;
}

/* The first of a host's addresses that is this machine's, or else its last. */
static struct resolved resolve(const char *host, int flags)
{
    struct resolved found = {0};
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags}, *list = NULL;
    char bare[NI_MAXHOST];
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(host + (*host == '['), "]"), host + (*host == '['));
    if ((found.failure = getaddrinfo(bare, NULL, &hints, &list)) != 0)
        return found;
    for (const struct addrinfo *info = list; info && !found.is_local; info = info->ai_next) {
        getnameinfo(info->ai_addr, info->ai_addrlen, found.address, sizeof found.address, NULL, 0,
                    NI_NUMERICHOST);
        found.is_local = can_bind(info);
    }
    freeaddrinfo(list);
    return found;
}

static int find_local_address(const char *host, struct keel_contact *contact, struct keel_error *err)
{
    struct resolved local = resolve(host, 0);
    if (!local.is_local)
        return keel_fail(err, KEEL_EINVAL, "--local-addr %s: %s", host,
                         local.failure ? gai_strerror(local.failure) : "that is no address of this machine");
    memcpy(contact->address, local.address, sizeof contact->address);
    return KEEL_OK;
}

/* A job on a loopback address stays there. A host's own name may stand for one too, as on Debian, and
 * still mean a real address to the other nodes. */
static bool stays_on_loopback(const char *master, const struct resolved *resolved)
{
    return keel_address_is_loopback(resolved->address) &&
           (strcasecmp(master, "localhost") == 0 || resolve(master, AI_NUMERICHOST).failure != EAI_NONAME);
}

int keel_listen_for_peers(struct keel_links *links, const struct keel_config *config,
                          struct keel_contact *contact, struct keel_error *err)
{
    struct resolved master = resolve(config->master_addr, 0);
    struct keel_error why;
    /* It may be a loopback address, and then the agent must not listen on all. */
    if (master.failure == EAI_MEMORY)
        return keel_fail_nomem(err);
    int port = (int)config->control_port;
    int rc = *config->local_addr ? find_local_address(config->local_addr, contact, err) : KEEL_OK;
    if (rc != KEEL_OK)
        return rc;
    const char *address = stays_on_loopback(config->master_addr, &master) ? master.address : "";
    if (config->node_rank == 0) {
        if ((rc = keel_links_listen(links, address, port, &contact->port, &why)) != KEEL_OK)
            return keel_fail(err, rc, "%s; is another job, or another node 0, using this --control-port?",
                             why.text);
        return KEEL_OK;
    }
    if (*contact->address)
        address = contact->address;
    else if (*address && strcmp(address, "::1") != 0)
        address = "127.0.0.1"; /* what a connection to any loopback address comes from */
    /* One port on all machines suits firewalls, but on node 0's machine it is node 0's. */
    if (!master.is_local && keel_links_listen(links, address, port, &contact->port, NULL) == KEEL_OK)
        return KEEL_OK;
    return keel_links_listen(links, address, 0, &contact->port, err);
}
