/* The token file, and what a peer sends over a link, which is a socket pair here. The link is an accepted one
 * if the input begins with 'a', and else a dialled one. The parts:
 *   token      a token file
 *   raw        goes past TLS. The peer shakes hands before the first of the next two.
 *   greeting   a true one, with these bytes laid over its frame by exclusive or
 *   data       goes through TLS
 * The owner echoes each frame. One that begins with '.' makes it close the link, and with '!' all links. */
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "control/bytes.h"
#include "harness/fuzz.h"
#include "link/internal.h"

#define BINDING "fuzz:1"

struct pair {
    struct event_base *base;
    struct keel_links *links; /* NULL once the owner has destroyed them */
    SSL *peer;
    int peers_fd;
    struct keel_bytes sent; /* through TLS */
    size_t delivered;       /* of that */
    bool gone, rejected;    /* for the owner */
};

static bool take_token(const struct part *part)
{
    unsigned char from_file[KEEL_KEY_SIZE], from_variable[KEEL_KEY_SIZE];
    char source[KEEL_WHY_SIZE / 2];
    struct keel_error err = {0};
    struct memory_file file = memory_file_of(part->text, part->size);
    CHECK(fchmod(file.fd, 0600) == 0);
    int rc = keel_token_key(file.path, BINDING, from_file, source, &err);
    close(file.fd);
    CHECK(rc == KEEL_OK || (rc == KEEL_EINVAL && strstr(err.text, file.path)));
    if (strlen(part->text) < part->size) {
        CHECK(rc != KEEL_OK);
        return false;
    }
    char *variables[2] = {NULL}, **usual = environ;
    CHECK(asprintf(variables, KEEL_TOKEN_VARIABLE "=%s", part->text) > 0);
    environ = variables;
    CHECK(keel_token_key("", BINDING, from_variable, source, NULL) == rc);
    environ = usual;
    free(*variables);
    CHECK(rc != KEEL_OK || memcmp(from_file, from_variable, KEEL_KEY_SIZE) == 0);
    return rc == KEEL_OK;
}

/* The next frame of what was sent, which must be whole. */
static struct iovec next_sent(struct pair *pair)
{
    uint32_t header;
    CHECK(pair->sent.size - pair->delivered >= sizeof header);
    memcpy(&header, pair->sent.data + pair->delivered, sizeof header);
    struct iovec frame = {pair->sent.data + pair->delivered + sizeof header, ntohl(header)};
    pair->delivered += sizeof header + frame.iov_len;
    CHECK(pair->delivered <= pair->sent.size);
    return frame;
}

static void check_greeted(struct pair *pair)
{
    struct iovec sent = next_sent(pair);
    struct keel_greeting theirs = {0};
    memcpy(&theirs, sent.iov_base, KEEL_LESSER(sent.iov_len, sizeof theirs));
    CHECK(memcmp(&theirs, &pair->links->greeting, offsetof(struct keel_greeting, binding)) == 0);
}

static void on_frame(void *owner, struct keel_link *link, const void *frame, size_t size)
{
    struct pair *pair = owner;
    CHECK(!pair->gone);
    if (pair->delivered == 0)
        check_greeted(pair);
    struct iovec sent = next_sent(pair);
    CHECK(size == sent.iov_len && memcmp(frame, sent.iov_base, size) == 0);
    keel_link_send(link, &sent, 1);
    int order = size ? *(const char *)frame : 0;
    pair->gone = order == '.' || order == '!';
    if (order == '.') {
        keel_link_close(link);
    } else if (order == '!') {
        keel_links_destroy(pair->links, 0);
        pair->links = NULL;
    }
}

static void on_end(void *owner, struct keel_link *link, enum keel_link_end end, const char *why)
{
    (void)link;
    struct pair *pair = owner;
    CHECK(!pair->gone && *why);
    for (; *why; why++)
        CHECK(*why >= ' ' && *why <= '~');
    pair->gone = true;
    pair->rejected = end == KEEL_LINK_REJECTED;
}

static const struct keel_tls_options *shared_token(void)
{
    static struct memory_file file;
    static struct keel_tls_options options = {.token_file = file.path, .certificate = ""};
    if (!*file.path) {
        file = memory_file_of("0123456789abcdef", 16);
        CHECK(fchmod(file.fd, 0600) == 0);
    }
    return &options;
}

static void open_pair(struct pair *pair, bool accepted)
{
    static struct keel_credentials *peers_credentials;
    int ends[2];
    if (!peers_credentials)
        CHECK(keel_credentials_create(shared_token(), BINDING, &peers_credentials, NULL) == KEEL_OK);
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends) == 0);
    *pair = (struct pair){.base = event_base_new(),
                          .peer = keel_credentials_session(peers_credentials, ends[1], accepted),
                          .peers_fd = ends[1]};
    CHECK(keel_links_create(pair->base, shared_token(), BINDING, 3600 * KEEL_SECOND,
                            (struct keel_link_handlers){on_frame, on_end, NULL, pair}, &pair->links,
                            NULL) == KEEL_OK);
    struct keel_link *link = keel_link_create(pair->links);
    link->owned = !accepted;
    if ((link->is_caller = accepted)) {
        pair->links->caller_count++;
        TAILQ_INSERT_TAIL(&pair->links->callers, link, in_callers);
    }
    keel_link_attach(link, ends[0]);
    keel_stream_start(link, &(union keel_ip_address){.v4.sin_family = AF_INET});
}

static void let_run(struct pair *pair)
{
    CHECK(event_base_loop(pair->base, EVLOOP_NONBLOCK) >= 0);
}

static void send_data(struct pair *pair, const void *data, size_t size)
{
    for (int flight = 0; flight < 3 && SSL_do_handshake(pair->peer) != 1; flight++)
        let_run(pair);
    if (size && SSL_write(pair->peer, data, (int)size) > 0)
        keel_bytes_append(&pair->sent, data, size);
}

static void send_greeting(struct pair *pair, const struct part *changes)
{
    struct {
        uint32_t size;
        struct keel_greeting greeting;
    } frame = {.size = htonl(sizeof frame.greeting)};
    keel_greeting_fill(&frame.greeting, BINDING);
    for (size_t i = 0; i < KEEL_LESSER(changes->size, sizeof frame); i++)
        ((unsigned char *)&frame)[i] ^= (unsigned char)changes->text[i];
    send_data(pair, &frame, sizeof frame);
}

/* A peer that hangs up leaves no link behind. Returns whether any frame got through, with no complaint. */
static bool close_pair(struct pair *pair)
{
    SSL_free(pair->peer);
    close(pair->peers_fd);
    let_run(pair);
    CHECK(!pair->links || (TAILQ_EMPTY(&pair->links->all) && pair->links->caller_count == 0));
    CHECK(pair->gone || !pair->delivered);
    keel_links_destroy(pair->links, 0);
    event_base_free(pair->base);
    keel_bytes_free(&pair->sent);
    return pair->delivered && !pair->rejected;
}

bool fuzz(struct input *input)
{
    struct pair pair = {0};
    bool taken = input->count > 1;
    signal(SIGPIPE, SIG_IGN);
    unsetenv(KEEL_TOKEN_VARIABLE);
    for (const struct part *part = input->parts + 1; part < input->parts + input->count; part++) {
        if (part_is(part, "token")) {
            taken &= take_token(part);
            continue;
        }
        if (!pair.base)
            open_pair(&pair, *input->parts->text == 'a');
        if (part_is(part, "raw"))
            send(pair.peers_fd, part->text, part->size, 0);
        else if (part_is(part, "greeting"))
            send_greeting(&pair, part);
        else
            send_data(&pair, part->text, part->size);
        let_run(&pair);
    }
    return (!pair.base || close_pair(&pair)) && taken;
}
