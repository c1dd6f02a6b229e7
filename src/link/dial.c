/* From a name to a connected socket: each of its addresses in turn. */
#include "link/internal.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>

/* That this machine lacks IPv6 says nothing about the peer, and one address that might yet lead to it
 * outweighs any that refuse. */
static int weight_of(int cause)
{
    if (cause == 0 || cause == EAFNOSUPPORT || cause == EADDRNOTAVAIL)
        return 0;
    return cause == ECONNREFUSED ? 1 : 2;
}

static void note_failure(struct keel_dial *dial, int cause)
{
    if (weight_of(cause) >= weight_of(dial->cause))
        dial->cause = cause;
}

static void try_next_address(struct keel_link *link)
{
    struct keel_dial *dial = link->dial;
    while (dial->tried < dial->found.count) {
        const union keel_ip_address *address = &dial->found.addresses[dial->tried++];
        keel_link_attach(link, socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
        if (link->fd >= 0 &&
            (connect(link->fd, &address->any, keel_address_size(address)) == 0 || errno == EINPROGRESS)) {
            keel_link_enter(link, KEEL_LINK_CONNECTING);
            event_add(link->writable, NULL);
            return;
        }
        note_failure(dial, errno);
    }
    keel_link_finish(link, dial->cause == ECONNREFUSED ? KEEL_LINK_REFUSED : KEEL_LINK_SILENT, "%s",
                     strerror(dial->cause));
}

void keel_dial_on_failure(struct keel_link *link, int cause)
{
    note_failure(link->dial, cause);
    try_next_address(link);
}

/* Dialling a free local port may draw that very port, and TCP then connects the socket to itself. */
static bool reached_itself(int fd, const union keel_ip_address *peer)
{
    union keel_ip_address own = {0};
    socklen_t size = sizeof own;
    return getsockname(fd, &own.any, &size) == 0 && memcmp(&own, peer, keel_address_size(peer)) == 0;
}

void keel_dial_on_connected(struct keel_link *link)
{
    union keel_ip_address peer = link->dial->found.addresses[link->dial->tried - 1];
    int cause = 0;
    getsockopt(link->fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof cause});
    if (cause || reached_itself(link->fd, &peer)) {
        keel_dial_on_failure(link, cause ? cause : ECONNREFUSED);
        return;
    }
    free(link->dial);
    link->dial = NULL;
    keel_stream_start(link, &peer);
}

void keel_dial_on_answer(struct keel_link *link)
{
    struct keel_lookup *found = &link->dial->found;
    if (recv(link->fd, found, sizeof *found, 0) != sizeof *found)
        found->error = EAI_AGAIN;
    if (found->error)
        keel_link_finish(link, KEEL_LINK_SILENT, "cannot look up the name: %s", gai_strerror(found->error));
    else
        try_next_address(link);
}

/* A lookup takes as long as the resolver allows: one dead name server alone costs more than our patience. */
static void start_lookup(struct keel_link *link, const char *host, int port)
{
    keel_link_attach(link, keel_lookup_start(host, port));
    if (link->fd < 0)
        keel_link_finish(link, KEEL_LINK_SILENT, "cannot look up the name: %s", strerror(errno));
    else
        event_add(link->readable, NULL);
}

void keel_dial_start(struct keel_link *link, const char *host, int port)
{
    if (keel_lookup_numeric(host, port, &link->dial->found))
        try_next_address(link);
    else
        start_lookup(link, host, port);
}
