/* Names and addresses. libevent's resolver would bypass nsswitch, so getaddrinfo runs in a thread. */
#include "link/internal.h"

#include <errno.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

struct question {
    int answer_to, port;
    char host[];
};

static void look_up(const char *host, int port, int flags, struct keel_lookup *found)
{
    struct addrinfo *list, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    *found = (struct keel_lookup){.error = getaddrinfo(host, service, &hints, &list)};
    if (found->error)
        return;
    for (struct addrinfo *next = list; next && found->count < KEEL_MOST_ADDRESSES; next = next->ai_next)
        memcpy(&found->addresses[found->count++], next->ai_addr,
               KEEL_LESSER(next->ai_addrlen, sizeof(union keel_ip_address)));
    freeaddrinfo(list);
}

bool keel_lookup_numeric(const char *host, int port, struct keel_lookup *found)
{
    char bare[KEEL_ADDRESS_SIZE];
    size_t length = strlen(host);
    bool bracketed = length > 2 && host[0] == '[' && host[length - 1] == ']';
    if (bracketed)
        snprintf(bare, sizeof bare, "%.*s", (int)length - 2, host + 1);
    look_up(bracketed ? bare : host, port, AI_NUMERICHOST, found);
    return found->count > 0;
}

/* The thread shares no memory with the link, which may be gone by the time of the answer. */
static void *answer(void *context)
{
    struct question *question = context;
    struct keel_lookup found;
    int fd = question->answer_to;
    look_up(question->host, question->port, 0, &found);
    free(question);
    send(fd, &found, sizeof found, MSG_NOSIGNAL);
    close(fd);
    return NULL;
}

static int start_thread(struct question *question)
{
    sigset_t all, before;
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, KEEL_MIB);
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int cause = pthread_create(&thread, &attributes, answer, question);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return cause;
}

int keel_lookup_start(const char *host, int port)
{
    int ends[2], cause = ENOMEM;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) != 0)
        return -1;
    size_t size = strlen(host) + 1;
    struct question *question = malloc(sizeof *question + size);
    if (question) {
        question->answer_to = ends[1];
        question->port = port;
        memcpy(question->host, host, size);
        cause = start_thread(question);
    }
    if (cause == 0)
        return ends[0];
    free(question);
    close(ends[0]);
    close(ends[1]);
    errno = cause;
    return -1;
}

socklen_t keel_address_size(const union keel_ip_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

void keel_address_format(const union keel_ip_address *address, char text[KEEL_ADDRESS_SIZE])
{
    union keel_ip_address plain = *address;
    if (address->any.sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr)) {
        plain.v4.sin_family = AF_INET;
        plain.v4.sin_addr.s_addr = address->v6.sin6_addr.s6_addr32[3];
    }
    if (getnameinfo(&plain.any, keel_address_size(&plain), text, KEEL_ADDRESS_SIZE, NULL, 0, NI_NUMERICHOST))
        text[0] = '\0';
}
