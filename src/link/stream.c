/* What passes over a connected socket: the TLS handshake, a greeting each way, then the owner's frames.
 * A frame is its size, in four bytes of network order, and that many bytes. */
#include "link/internal.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <string.h>

#include "base/clock.h"

#define PROTOCOL "Keel " KEEL_VERSION ", protocol 1"
#define LARGEST_GREETING KEEL_KIB
#define READ_PER_TURN (256 * KEEL_KIB) /* so that one busy link does not starve the others */

void keel_greeting_fill(struct keel_greeting *greeting, const char *binding)
{
    *greeting = (struct keel_greeting){.protocol = PROTOCOL};
    SHA256((const unsigned char *)binding, strlen(binding), greeting->binding_digest);
    snprintf(greeting->binding, sizeof greeting->binding, "%s", binding);
}

/* SSL_get_error goes by whatever was left in either place. */
static void forget_errors(void)
{
    ERR_clear_error();
    errno = 0;
}

/* A peer that goes away in the handshake has refused nothing: it may have died, or been too busy. */
static void on_disconnected(struct keel_link *link, int cause)
{
    if (cause == 0 && link->write_error != EPIPE)
        cause = link->write_error;
    if (cause != 0 && cause != ECONNRESET && cause != EPIPE)
        keel_link_finish(link, KEEL_LINK_SILENT, "%s", strerror(cause));
    else if (link->stage == KEEL_LINK_OPEN)
        keel_link_finish(link, KEEL_LINK_CLOSED, "it %s the connection", cause ? "reset" : "closed");
    else
        keel_link_finish(link, KEEL_LINK_SILENT, "it hung up before the handshake was over");
}

static void wait_or_finish(struct keel_link *link, int result)
{
    char why[KEEL_WHY_SIZE];
    int cause = errno;
    switch (SSL_get_error(link->session, result)) {
    case SSL_ERROR_WANT_READ:
        break;
    case SSL_ERROR_WANT_WRITE:
        event_add(link->writable, NULL);
        break;
    case SSL_ERROR_SSL:
        keel_credentials_explain(link->links->credentials, link->session, why);
        keel_link_finish(link, KEEL_LINK_REJECTED, "%s", why);
        break;
    default:
        on_disconnected(link, cause);
    }
}

/* The link ends only once reading fails too: the peer's last words may still be waiting there. */
static void note_write_error(struct keel_link *link, int cause)
{
    link->write_error = cause ? cause : EIO;
    evbuffer_drain(link->output, evbuffer_get_length(link->output));
    shutdown(link->fd, SHUT_RDWR);
}

void keel_stream_write(struct keel_link *link)
{
    for (size_t left; (left = evbuffer_get_length(link->output)) > 0;) {
        int size = (int)KEEL_LESSER(left, SSL3_RT_MAX_PLAIN_LENGTH);
        const void *record = evbuffer_pullup(link->output, size);
        if (!record) {
            note_write_error(link, ENOMEM);
            return;
        }
        forget_errors();
        int written = SSL_write(link->session, record, size), cause = errno;
        if (written <= 0) {
            if (SSL_get_error(link->session, written) == SSL_ERROR_WANT_WRITE)
                event_add(link->writable, NULL);
            else
                note_write_error(link, cause);
            return;
        }
        evbuffer_drain(link->output, (size_t)written);
        link->ticks = 0;
    }
    if (link->closing)
        shutdown(link->fd, SHUT_WR);
}

/* It goes past the queue, which is held until the peer has greeted. The socket has room for it. */
static void greet(struct keel_link *link)
{
    struct {
        uint32_t size;
        struct keel_greeting greeting;
    } frame = {htonl(sizeof frame.greeting), link->links->greeting};
    keel_link_enter(link, KEEL_LINK_GREETING);
    forget_errors();
    if (SSL_write(link->session, &frame, sizeof frame) != sizeof frame)
        note_write_error(link, errno);
}

void keel_stream_shake_hands(struct keel_link *link)
{
    forget_errors();
    int result = SSL_do_handshake(link->session);
    if (result != 1)
        wait_or_finish(link, result);
    else if (!keel_credentials_admit(link->links->credentials, link->session))
        keel_link_finish(link, KEEL_LINK_REJECTED, "its certificate is revoked");
    else
        greet(link);
}

void keel_stream_start(struct keel_link *link, const union keel_ip_address *peer)
{
    int on = 1;
    int patience_ms = (int)KEEL_LESSER(link->links->patience_ns / KEEL_MS + 1, INT32_MAX);
    setsockopt(link->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(link->fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &patience_ms, sizeof patience_ms);
    union keel_ip_address local = {0};
    getsockname(link->fd, &local.any, &(socklen_t){sizeof local});
    keel_address_format(&local, link->local);
    keel_address_format(peer, link->peer);
    link->session = keel_credentials_session(link->links->credentials, link->fd, !link->is_caller);
    if (!link->session || event_add(link->readable, NULL) != 0) {
        keel_link_finish(link, KEEL_LINK_SILENT, "out of memory");
        return;
    }
    keel_link_enter(link, KEEL_LINK_SHAKING_HANDS);
    keel_stream_shake_hands(link);
}

static const char *printable(char *text, size_t size)
{
    text[size - 1] = '\0';
    for (char *letter = text; *letter; letter++)
        if (*letter < ' ' || *letter > '~')
            *letter = '?';
    return text;
}

static void on_greeting(struct keel_link *link, const char *frame, size_t size)
{
    struct keel_greeting theirs = {0}, ours = link->links->greeting;
    memcpy(&theirs, frame, KEEL_LESSER(size, sizeof theirs));
    if (memcmp(theirs.protocol, ours.protocol, sizeof ours.protocol) != 0) {
        keel_link_finish(link, KEEL_LINK_REJECTED,
                         "it speaks \"%s\" and this node \"%s\"; install the same release on all nodes",
                         printable(theirs.protocol, sizeof theirs.protocol), ours.protocol);
    } else if (memcmp(theirs.binding_digest, ours.binding_digest, sizeof ours.binding_digest) != 0) {
        keel_link_finish(link, KEEL_LINK_REJECTED,
                         "it belongs to another job, \"%s\" and not \"%s\"; " KEEL_SAME_JOB_ADVICE,
                         printable(theirs.binding, sizeof theirs.binding),
                         printable(ours.binding, sizeof ours.binding));
    } else {
        keel_caller_release(link);
        keel_link_enter(link, KEEL_LINK_OPEN);
        keel_stream_write(link);
    }
}

static void on_header(struct keel_link *link)
{
    size_t size = ntohl(link->header);
    size_t largest = link->stage == KEEL_LINK_OPEN ? KEEL_LARGEST_FRAME : LARGEST_GREETING;
    link->received = 0;
    if (size > largest)
        keel_link_finish(link, KEEL_LINK_REJECTED,
                         "it sent an oversized frame of %zu bytes; the limit is %zu", size, largest);
    else if (!(link->frame = malloc(size + 1)))
        keel_link_finish(link, KEEL_LINK_SILENT, "out of memory for a frame of %zu bytes", size);
}

/* False if the owner destroyed the links. */
static bool on_frame(struct keel_link *link)
{
    struct keel_links *links = link->links;
    char *frame = link->frame;
    size_t size = link->received;
    bool destroyed = false;
    link->frame = NULL;
    link->received = 0;
    if (link->stage == KEEL_LINK_GREETING) {
        on_greeting(link, frame, size);
    } else {
        link->owned = true;
        links->destroyed = &destroyed;
        links->handlers.on_frame(links->handlers.owner, link, frame, size);
        if (!destroyed)
            links->destroyed = NULL;
    }
    free(frame);
    return !destroyed;
}

/* Closing a socket with unread bytes resets the connection, and would lose what we have yet to deliver. */
static void discard_input(struct keel_link *link)
{
    ssize_t size = recv(link->fd, NULL, READ_PER_TURN, MSG_TRUNC);
    if (size == 0 || (size < 0 && errno != EAGAIN))
        keel_link_finish(link, KEEL_LINK_CLOSED, "closed");
}

void keel_stream_receive(struct keel_link *link)
{
    /* A turn ends only between records: bytes left inside OpenSSL would not wake the loop. */
    for (size_t total = 0;
         link->stage != KEEL_LINK_ENDED && (total < READ_PER_TURN || SSL_pending(link->session) > 0);) {
        if (link->closing && link->stage == KEEL_LINK_OPEN) {
            discard_input(link);
            return;
        }
        char *into = link->frame ? link->frame : (char *)&link->header;
        size_t wanted = link->frame ? ntohl(link->header) : sizeof link->header;
        forget_errors();
        int size = SSL_read(link->session, into + link->received, (int)(wanted - link->received));
        if (size <= 0) {
            wait_or_finish(link, size);
            return;
        }
        link->received += (size_t)size;
        total += KEEL_GREATER((size_t)size, KEEL_KIB);
        if (!link->frame && link->received == wanted)
            on_header(link);
        if (link->frame && link->received == ntohl(link->header) && !on_frame(link))
            return;
    }
}
