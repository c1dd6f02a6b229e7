/* Frames, endings and unwelcome callers, over real TLS. test_credentials.c has tokens and certificates. */
#include "../link_ends.h"

#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>

#include "../random.h"
#include "link/internal.h"

#define SHORT_PATIENCE (80 * KEEL_MS)

static struct sockaddr_in loopback(int port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons((uint16_t)port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static int plain_caller(int port)
{
    struct sockaddr_in address = loopback(port);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* Holds a port without listening. */
static int plain_socket(int *port)
{
    struct sockaddr_in address = loopback(0);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    *port = ntohs(address.sin_port);
    return fd;
}

static bool has_event(int fd, short event)
{
    return poll(&(struct pollfd){.fd = fd, .events = event}, 1, 0) == 1;
}

static char *send_pattern(struct keel_link *link, size_t size)
{
    char *bytes = malloc(size + 1);
    for (size_t i = 0; i < size; i++)
        bytes[i] = (char)(i % 251);
    struct iovec parts[] = {{bytes, size / 3}, {NULL, 0}, {bytes + size / 3, size - size / 3}};
    keel_link_send(link, parts, 3);
    return bytes;
}

static void expect_working(struct keel_link *link)
{
    int frames = server.frames;
    say(link, "still here");
    RUN_UNTIL(server.frames > frames);
    assert_string_equal(server.frame, "still here");
}

static void echo(struct end *end)
{
    keel_link_send(end->link, &(struct iovec){end->frame, end->size}, 1);
}

static void frames_of_any_size_come_back_whole(void **state)
{
    (void)state;
    start_both();
    struct keel_link *link = connect_ends();
    server.react = echo;
    size_t sizes[] = {0, 1, 16380, 16381, 16384, 8 * KEEL_MIB + 1, 0};
    for (int i = 0; i < (int)KEEL_COUNT_OF(sizes); i++) {
        char *bytes = send_pattern(link, sizes[i]);
        RUN_UNTIL(client.frames > i);
        assert_true(client.size == sizes[i] && memcmp(client.frame, bytes, sizes[i]) == 0);
        free(bytes);
    }
    assert_string_equal(SSL_get_version(link->session), "TLSv1.3");
    EVP_PKEY *ephemeral = NULL;
    assert_true(SSL_get_peer_tmp_key(link->session, &ephemeral));
    EVP_PKEY_free(ephemeral);
    assert_false(SSL_SESSION_has_ticket(SSL_get_session(link->session)));
}

static void check_order(struct end *end)
{
    assert_int_equal(strtol(end->frame, NULL, 10), (*keel_link_tag(end->link))++);
}

static void frames_keep_their_order_and_leave_at_once(void **state)
{
    (void)state;
    start_both();
    server.react = check_order;
    struct keel_link *link = keel_link_dial(client.links, "localhost", server.port);
    for (int i = 0; i < 5000; i++) {
        char number[16];
        snprintf(number, sizeof number, "%d", i);
        say(link, number);
    }
    RUN_UNTIL(server.frames == 5000);
    say(link, "5000");
    assert_int_equal(keel_link_backlog(link), 0);
    RUN_UNTIL(server.frames == 5001);
}

static void addresses_are_numeric_and_never_mapped(void **state)
{
    (void)state;
    int port;
    start_both();
    assert_int_equal(keel_links_listen(server.links, "::ffff:127.0.0.2", 0, &port, &err), KEEL_OK);
    struct keel_link *link = connect_to("127.0.0.2", port);
    assert_string_equal(keel_link_local_address(server.link), "127.0.0.2");
    assert_string_equal(keel_link_peer_address(server.link), keel_link_local_address(link));
    assert_int_equal(keel_links_listen(client.links, "127.0.0.1", server.port, &port, &err), KEEL_ESYS);
    assert_mentions(err.text, "already in use");
    if (keel_links_listen(server.links, "::1", 0, &port, &err) != KEEL_OK)
        skip();
    assert_string_equal(keel_link_peer_address(connect_to("[::1]", port)), "::1");
}

static void expect_end(const char *host, int port, enum keel_link_end how, const char *why)
{
    int ends = client.ends;
    say(keel_link_dial(client.links, host, port), "anyone?");
    assert_int_equal(client.ends, ends);
    RUN_UNTIL(client.ends > ends);
    assert_mentions(client.why, why);
    assert_int_equal(client.how, how);
}

static void a_failed_call_tells_why(void **state)
{
    (void)state;
    int port, fd = plain_socket(&port);
    start_both();
    expect_end("127.0.0.1", port, KEEL_LINK_REFUSED, "refused");
    expect_end("no name", port, KEEL_LINK_SILENT, "cannot look up"); /* malformed, so no query is sent */
    keel_link_close(keel_link_dial(client.links, "localhost", server.port));
    client.patience_ns = SHORT_PATIENCE;
    start_both();
    assert_int_equal(listen(fd, 4), 0);
    expect_end("127.0.0.1", port, KEEL_LINK_SILENT, "no handshake within 80");
    assert_int_equal(client.ends, 3);
    close(fd);
}

/* As if a name had these two addresses. Nothing listens at the first, and the link is trying it already. */
static void dial_two(int dead_port, const char *second, int port)
{
    struct keel_lookup more;
    struct keel_link *link = keel_link_dial(client.links, "127.0.0.1", dead_port);
    assert_true(keel_lookup_numeric(second, port, &more));
    link->dial->found.addresses[link->dial->found.count++] = more.addresses[0];
    say(link, "hello");
}

static void every_address_is_tried(void **state)
{
    (void)state;
    int dead, full, holder = plain_socket(&dead), listener = plain_socket(&full);
    start_both();
    dial_two(dead, "127.0.0.1", server.port);
    RUN_UNTIL(server.frames == 1);
    dial_two(dead, "127.0.0.1", dead);
    RUN_UNTIL(client.ends == 1);
    assert_int_equal(client.how, KEEL_LINK_REFUSED);

    /* A listener whose queue is full drops further calls, like a host that is cut off. */
    assert_int_equal(listen(listener, 0), 0);
    int filler = plain_caller(full);
    RUN_UNTIL(has_event(listener, POLLIN));
    client.links->patience_ns = SHORT_PATIENCE;
    dial_two(full, "127.0.0.1", dead);
    RUN_UNTIL(client.ends == 2);
    assert_true(client.how == KEEL_LINK_SILENT && strstr(client.why, "timed out"));
    close(filler);
    close(listener);
    close(holder);
}

static void another_service_on_the_port_is_named(void **state)
{
    (void)state;
    static const char answer[] = "HTTP/1.1 400 Bad Request\r\n\r\n";
    int port, listener = plain_socket(&port);
    start_both();
    assert_int_equal(listen(listener, 4), 0);
    keel_link_dial(client.links, "127.0.0.1", port);
    int fd = accept(listener, NULL, NULL);
    assert_int_equal(write(fd, answer, strlen(answer)), strlen(answer));
    RUN_UNTIL(client.ends == 1);
    assert_int_equal(client.how, KEEL_LINK_REJECTED);
    assert_mentions(client.why, "check the address and the port");
    close(fd);
    close(listener);
}

static void a_pause_of_this_process_uses_up_no_patience(void **state)
{
    (void)state;
    server.patience_ns = client.patience_ns = 200 * KEEL_MS;
    start_both();
    say(keel_link_dial(client.links, "127.0.0.1", server.port), "hello");
    event_base_loop(base, EVLOOP_ONCE);
    usleep(300000);
    RUN_UNTIL(server.frames == 1 || client.ends == 1);
    assert_int_equal(client.ends, 0);
}

static void a_peer_that_stops_reading_ends_as_silent(void **state)
{
    (void)state;
    client.patience_ns = 400 * KEEL_MS;
    start_both();
    struct keel_link *link = connect_ends();
    event_del(server.link->readable);
    free(send_pattern(link, 16 * KEEL_MIB));
    RUN_UNTIL(client.ends == 1);
    assert_int_equal(client.how, KEEL_LINK_SILENT);
}

static void closing_delivers_what_was_queued(void **state)
{
    (void)state;
    start_both();
    struct keel_link *link = connect_ends();
    say(server.link, "never read");
    free(send_pattern(link, 16 * KEEL_MIB));
    assert_true(keel_link_backlog(link) > 0);
    keel_link_close(link);
    RUN_UNTIL(server.ends == 1 && TAILQ_EMPTY(&client.links->all));
    assert_true(server.size == 16 * KEEL_MIB && server.how == KEEL_LINK_CLOSED);
    assert_true(client.frames == 0 && client.ends == 0);
}

static void last_words_survive_a_reset(void **state)
{
    (void)state;
    start_both();
    struct keel_link *link = connect_ends();
    say(server.link, "never read");
    say(link, "goodbye");
    stop(&client, LONG_PATIENCE);
    say(server.link, "too late");
    say(server.link, "far too late");
    RUN_UNTIL(server.ends == 1);
    assert_string_equal(server.frame, "goodbye");
    assert_int_equal(server.how, KEEL_LINK_CLOSED);
}

static void *serve_until_ended(void *unused)
{
    while (server.ends == 0)
        run_one_turn();
    return unused;
}

static void leaving_waits_even_for_a_link_that_is_not_open_yet(void **state)
{
    (void)state;
    pthread_t thread;
    struct event_base *shared = base, *own = event_base_new();
    assert_int_equal(start(&server), KEEL_OK);
    base = own;
    assert_int_equal(start(&client), KEEL_OK);
    base = shared;
    free(send_pattern(keel_link_dial(client.links, "localhost", server.port), 16 * KEEL_MIB));
    pthread_create(&thread, NULL, serve_until_ended, NULL);
    stop(&client, LONG_PATIENCE);
    pthread_join(thread, NULL);
    assert_int_equal(server.size, 16 * KEEL_MIB);
    event_base_free(own);
}

static void answer_and_close(struct end *end)
{
    say(end->link, "no");
    keel_link_close(end->link);
}

static void answer_and_leave(struct end *end)
{
    say(end->link, "no");
    stop(end, LONG_PATIENCE);
}

static void a_handler_may_close_or_destroy(void **state)
{
    (void)state;
    start_both();
    for (int round = 1; round <= 2; round++) {
        server.react = round == 1 ? answer_and_close : answer_and_leave;
        struct keel_link *link = keel_link_dial(client.links, "127.0.0.1", server.port);
        say(link, "one");
        say(link, "two");
        RUN_UNTIL(client.ends == round);
        assert_true(server.frames == round && client.frames == round && client.how == KEEL_LINK_CLOSED);
    }
    assert_int_equal(server.ends, 0);
}

static void random_bytes_and_silence_are_refused(void **state)
{
    (void)state;
    start_both();
    struct keel_link *link = connect_ends();
    server.links->patience_ns = SHORT_PATIENCE;
    int noisy = plain_caller(server.port), silent = plain_caller(server.port);
    struct random random = {7};
    uint64_t noise[64];
    for (size_t i = 0; i < KEEL_COUNT_OF(noise); i++)
        noise[i] = random_bits(&random);
    assert_int_equal(write(noisy, noise, sizeof noise), sizeof noise);
    RUN_UNTIL(has_event(noisy, POLLRDHUP) && has_event(silent, POLLRDHUP));
    assert_mentions(logged(), "refused a connection from 127.0.0.1: it does not speak Keel's TLS 1.3");
    assert_mentions(logged(), "refused a connection from 127.0.0.1: it was silent");
    expect_working(link);
    assert_int_equal(server.ends, 0);
    close(noisy);
    close(silent);
}

static void an_oversized_frame_ends_only_its_link(void **state)
{
    (void)state;
    start_both();
    struct keel_link *good = connect_ends(), *bad = connect_ends();
    evbuffer_add(bad->output, &(uint32_t){htonl(KEEL_LARGEST_FRAME + 1)}, 4);
    keel_stream_write(bad);
    RUN_UNTIL(server.ends == 1 && client.ends == 1);
    assert_int_equal(server.how, KEEL_LINK_REJECTED);
    assert_mentions(logged(), "127.0.0.1: it sent an oversized frame of 268435457 bytes");
    expect_working(good);
}

static void another_release_is_refused(void **state)
{
    (void)state;
    start_both();
    strcpy(client.links->greeting.protocol, "Keel 99\n");
    expect_rejection("install the same release", "it speaks \"Keel 99?\"");
}

static void a_flood_is_bounded_and_locks_nobody_out(void **state)
{
    (void)state;
    int flood[600];
    start_both();
    struct keel_link *link = connect_ends();
    for (size_t i = 0; i < KEEL_COUNT_OF(flood); i++) {
        if (i == 400)
            say(keel_link_dial(client.links, "127.0.0.1", server.port), "in the thick of it");
        flood[i] = plain_caller(server.port);
        event_base_loop(base, EVLOOP_NONBLOCK);
        assert_true(server.links->caller_count <= 256);
    }
    RUN_UNTIL(server.frames == 2);
    expect_working(link);
    stop(&server, 0);
    assert_true(strlen(logged()) < 8000);
    assert_mentions(logged(), "more warnings about connections were left out");
    for (size_t i = 0; i < KEEL_COUNT_OF(flood); i++)
        close(flood[i]);
}

static void a_crowd_of_members_all_get_in_and_idle_cheaply(void **state)
{
    (void)state;
    enum { ROOM = 20, CROWD = 3 * ROOM };
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){4 * ROOM, usual.rlim_max});
    start_both();
    setrlimit(RLIMIT_NOFILE, &usual);
    connect_ends();
    size_t before = mallinfo2().uordblks;
    for (int i = 0; i < CROWD; i++)
        say(keel_link_dial(client.links, "127.0.0.1", server.port), "hello");
    RUN_UNTIL(server.frames + client.ends == CROWD + 1);
    assert_int_equal(client.ends, 0);
    assert_in_range((mallinfo2().uordblks - before) / CROWD / 2, 0, 24 * KEEL_KIB);
}

static void running_out_of_descriptors_passes(void **state)
{
    (void)state;
    struct rlimit usual;
    start_both();
    struct keel_link *link = connect_ends();
    say(keel_link_dial(client.links, "127.0.0.1", server.port), "patient");
    getrlimit(RLIMIT_NOFILE, &usual);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max});
    while (server.links->lines_logged == 0)
        run_one_turn();
    expect_working(link);
    setrlimit(RLIMIT_NOFILE, &usual);
    RUN_UNTIL(server.frames == 3);
    assert_mentions(logged(), "raise ulimit -n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED(frames_of_any_size_come_back_whole),
        ISOLATED(frames_keep_their_order_and_leave_at_once),
        ISOLATED(addresses_are_numeric_and_never_mapped),
        ISOLATED(a_failed_call_tells_why),
        ISOLATED(every_address_is_tried),
        ISOLATED(another_service_on_the_port_is_named),
        ISOLATED(a_pause_of_this_process_uses_up_no_patience),
        ISOLATED(a_peer_that_stops_reading_ends_as_silent),
        ISOLATED(closing_delivers_what_was_queued),
        ISOLATED(last_words_survive_a_reset),
        ISOLATED(leaving_waits_even_for_a_link_that_is_not_open_yet),
        ISOLATED(a_handler_may_close_or_destroy),
        ISOLATED(random_bytes_and_silence_are_refused),
        ISOLATED(an_oversized_frame_ends_only_its_link),
        ISOLATED(another_release_is_refused),
        ISOLATED(a_flood_is_bounded_and_locks_nobody_out),
        ISOLATED(a_crowd_of_members_all_get_in_and_idle_cheaply),
        ISOLATED(running_out_of_descriptors_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
