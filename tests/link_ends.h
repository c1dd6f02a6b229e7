/* Two ends of control links on one loop, over loopback, in a scratch directory that is also HOME. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "link/link.h"

#define TOKEN "0123456789abcdef-token"
#define LONG_PATIENCE (60 * KEEL_SECOND)
#define DAY (86400 * KEEL_SECOND)

#define RUN_UNTIL(condition)                                                                                 \
    for (int64_t deadline = keel_now() + 30 * KEEL_SECOND; !(condition); run_one_turn())                     \
    assert_true(keel_now() < deadline)

#define assert_mentions(text, part)                                                                          \
    do {                                                                                                     \
        if (!strstr(text, part))                                                                             \
            fail_msg("no \"%s\" in: %s", part, text);                                                        \
    } while (0)

struct end {
    struct keel_tls_options tls;
    const char *binding;
    int64_t patience_ns;
    void (*react)(struct end *end); /* to each frame */

    struct keel_links *links;
    struct keel_link *link; /* of the last frame */
    int port, frames, ends, warnings;
    char *frame;
    size_t size;
    enum keel_link_end how;
    char why[1024], warning[1024];
};

static struct event_base *base;
static struct end server, client;
static struct keel_error err;
static char scratch[64];

static inline void run_one_turn(void)
{
    event_base_loopexit(base, &(struct timeval){.tv_usec = 200});
    event_base_dispatch(base);
}

static inline void on_frame(void *owner, struct keel_link *link, const void *frame, size_t size)
{
    struct end *end = owner;
    free(end->frame);
    end->frame = calloc(1, size + 1);
    memcpy(end->frame, frame, size);
    end->size = size;
    end->link = link;
    end->frames++;
    if (end->react)
        end->react(end);
}

static inline void on_end(void *owner, struct keel_link *link, enum keel_link_end how, const char *why)
{
    (void)link;
    struct end *end = owner;
    snprintf(end->why, sizeof end->why, "%s", why);
    end->how = how;
    end->ends++;
}

static inline void on_warning(void *owner, const char *text)
{
    struct end *end = owner;
    snprintf(end->warning, sizeof end->warning, "%s", text);
    end->warnings++;
}

static inline void stop(struct end *end, int64_t linger_ns)
{
    keel_links_destroy(end->links, linger_ns);
    end->links = NULL;
}

static inline int start(struct end *end)
{
    stop(end, 0);
    struct keel_link_handlers handlers = {on_frame, on_end, on_warning, end};
    int rc = keel_links_create(base, &end->tls, end->binding, end->patience_ns, handlers, &end->links, &err);
    return rc == KEEL_OK ? keel_links_listen(end->links, "127.0.0.1", 0, &end->port, &err) : rc;
}

static inline void start_both(void)
{
    if (start(&server) != KEEL_OK || start(&client) != KEEL_OK)
        fail_msg("%s", err.text);
}

static inline void say(struct keel_link *link, const char *text)
{
    keel_link_send(link, &(struct iovec){(void *)text, strlen(text)}, 1);
}

/* The client's link, once the server has heard from it. */
static inline struct keel_link *connect_to(const char *host, int port)
{
    int frames = server.frames, ends = client.ends;
    struct keel_link *link = keel_link_dial(client.links, host, port);
    say(link, "hello");
    RUN_UNTIL(server.frames > frames || client.ends > ends);
    if (client.ends > ends)
        fail_msg("%s", client.why);
    assert_string_equal(server.frame, "hello");
    return link;
}

static inline struct keel_link *connect_ends(void)
{
    return connect_to("127.0.0.1", server.port);
}

static inline const char *logged(void)
{
    static char text[65536];
    FILE *file = fopen("logs/ttp_log.log", "r");
    assert_non_null(file);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

static inline void expect_rejection(const char *told_to_client, const char *logged_by_server)
{
    int ends = client.ends, frames = server.frames;
    char line[200];
    snprintf(line, sizeof line, "refused a connection from 127.0.0.1: %s", logged_by_server);
    say(keel_link_dial(client.links, "127.0.0.1", server.port), "let me in");
    RUN_UNTIL(client.ends > ends);
    assert_mentions(client.why, told_to_client);
    assert_int_equal(client.how, KEEL_LINK_REJECTED);
    RUN_UNTIL(strstr(logged(), line));
    assert_true(server.frames == frames && server.ends == 0);
}

static inline int set_up(void **state)
{
    (void)state;
    struct keel_tls_options tls = {"", "", "", "", "", 7 * DAY, 30 * DAY};
    server = client = (struct end){.tls = tls, .binding = "job", .patience_ns = LONG_PATIENCE};
    signal(SIGPIPE, SIG_IGN);
    base = event_base_new();
    snprintf(scratch, sizeof scratch, "/tmp/keel-link-XXXXXX");
    if (!mkdtemp(scratch) || chdir(scratch) != 0)
        return -1;
    setenv("HOME", scratch, 1);
    setenv("KEEL_TOKEN", TOKEN, 1);
    return keel_log_open(
        &(struct keel_log_options){
            .dir = "logs", .level = KEEL_INFO, .mode = KEEL_LOG_ONLY_ONE, .supervises = true},
        "test", &err);
}

static inline int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status, (void)type, (void)walk;
    return remove(path);
}

static inline int tear_down(void **state)
{
    (void)state;
    stop(&server, 0);
    stop(&client, 0);
    free(server.frame);
    free(client.frame);
    event_base_free(base);
    keel_log_close();
    return chdir("/") | nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

#define ISOLATED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
