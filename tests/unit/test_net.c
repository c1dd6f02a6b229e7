#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <arpa/inet.h>
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/util.h"
#include "board/bell.h"
#include "fabric/net.h"

#define PATIENCE (60 * KEEL_SECOND)
#define LONG (KEEL_MIB + 3)

enum { PEERS = 3 };

static struct keel_net_options options;
static struct keel_error err;
static struct keel_net *nets[PEERS];
static _Atomic uint32_t bells[PEERS];
static struct keel_address *table; /* shared with a child */
static char source[2 * LONG], target[2 * LONG];

static void enter_all(uint32_t epoch)
{
    for (int i = 0; i < PEERS; i++)
        keel_net_leave(nets[i]); /* before the table changes */
    for (int i = 0; i < PEERS; i++)
        assert_int_equal(keel_net_enter(nets[i], epoch, &table[i], &err), KEEL_OK);
    for (int i = 0; i < PEERS; i++)
        keel_net_set_peers(nets[i], table, PEERS);
}

static void open_all(const char *address)
{
    for (int i = 0; i < PEERS; i++)
        if (keel_net_open(&options, address, &bells[i], &nets[i], &err) != KEEL_OK)
            fail_msg("%s", err.text);
    enter_all(1);
    memset(target, 0, sizeof target);
}

static int set_up(void **state)
{
    (void)state;
    open_all("127.0.0.1");
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    for (int i = 0; i < PEERS; i++) {
        keel_net_close(nets[i]);
        nets[i] = NULL;
    }
    return 0;
}

static int outcome(struct keel_transfer *transfer)
{
    for (int64_t deadline = keel_now() + PATIENCE; transfer->status == KEEL_PENDING; sched_yield()) {
        assert_true(keel_now() < deadline);
        for (int i = 0; i < PEERS; i++)
            if (nets[i])
                keel_net_progress(nets[i]);
    }
    return transfer->status;
}

static void pass(int from, int to, size_t size)
{
    struct keel_transfer sent, received;
    memset(target, 0, size + 1);
    keel_net_send(nets[from], to, 99, source, size, &sent);
    keel_net_receive(nets[to], from, 99, target, sizeof target, &received);
    assert_int_equal(outcome(&received), KEEL_OK);
    assert_int_equal(outcome(&sent), KEEL_OK);
    assert_int_equal(received.size, size);
    assert_int_equal(memcmp(source, target, size), 0);
    assert_int_equal(target[size], 0);
}

static void messages_of_every_size_arrive(void **state)
{
    (void)state;
    for (size_t size = 0; size < sizeof target; size = size * 3 + 1)
        pass(0, 1, size);
    pass(1, 0, KEEL_NET_EAGER_SIZE);
    pass(1, 0, KEEL_NET_EAGER_SIZE + 1);
}

/* More than a peer may send ahead, so that short messages are offered too. */
static void one_tag_keeps_its_order_and_holds_up_no_other(void **state)
{
    enum { COUNT = 600 };
    static struct keel_transfer sent[COUNT];
    static const size_t sizes[] = {8, 150000, 0, 19000, 19000};
    struct keel_transfer received;
    (void)state;
    for (int i = 0; i < COUNT; i++)
        keel_net_send(nets[0], 1, UINT64_MAX, source + i, sizes[i % 5], &sent[i]);
    pass(0, 1, 10);
    pass(0, 1, LONG);
    assert_int_equal(sent[COUNT - 1].status, KEEL_PENDING);
    for (int i = 0; i < COUNT; i++) {
        keel_net_receive(nets[1], 0, UINT64_MAX, target, sizeof target, &received);
        assert_int_equal(outcome(&received), KEEL_OK);
        assert_int_equal(received.size, sizes[i % 5]);
        assert_int_equal(memcmp(source + i, target, received.size), 0);
        assert_int_equal(outcome(&sent[i]), KEEL_OK);
    }
}

static void a_receive_takes_only_its_peers_message(void **state)
{
    struct keel_transfer received;
    (void)state;
    keel_net_receive(nets[0], 2, 99, target + LONG, 10, &received);
    pass(1, 0, 10);
    assert_int_equal(received.status, KEEL_PENDING);
    keel_net_leave(nets[0]);
}

static void a_message_that_is_too_long_is_cut_and_harms_nothing(void **state)
{
    static const size_t cases[][2] = {{100, 10}, {LONG, 10}, {LONG, 0}, {LONG, LONG - 1}};
    (void)state;
    for (size_t i = 0; i < KEEL_COUNT_OF(cases); i++) {
        struct keel_transfer sent, received;
        memset(target, 0, sizeof target);
        keel_net_receive(nets[1], 0, 1, target, cases[i][1], &received);
        keel_net_send(nets[0], 1, 1, source, cases[i][0], &sent);
        assert_int_equal(outcome(&received), KEEL_EMISMATCH);
        assert_int_equal(outcome(&sent), KEEL_OK);
        assert_int_equal(received.size, cases[i][0]);
        assert_int_equal(memcmp(source, target, cases[i][1]), 0);
        assert_int_equal(target[cases[i][1]], 0);
    }
    pass(0, 1, 10);
}

static void puts_and_gets_reach_their_window_only(void **state)
{
    struct keel_window *window;
    struct keel_window_key key;
    struct keel_transfer transfer;
    char *fetched = malloc(LONG);
    (void)state;
    assert_int_equal(keel_net_expose(nets[1], target + 1, LONG + 5, &window, &key, &err), KEEL_OK);
    keel_net_put(nets[0], 1, key, 5, source, LONG, &transfer);
    assert_int_equal(outcome(&transfer), KEEL_OK);
    assert_int_equal(memcmp(source, target + 6, LONG), 0);
    keel_net_get(nets[2], 1, key, 5, fetched, LONG, &transfer);
    assert_int_equal(outcome(&transfer), KEEL_OK);
    assert_int_equal(memcmp(source, fetched, LONG), 0);
    keel_net_put(nets[0], 1, key, 6, source, LONG, &transfer);
    assert_int_equal(outcome(&transfer), KEEL_EPEER);
    keel_net_conceal(nets[1], window);
    free(fetched);
}

static void leaving_fails_what_is_pending(void **state)
{
    struct keel_transfer pending[4];
    struct keel_window *window;
    struct keel_window_key key;
    (void)state;
    pass(0, 1, 1);
    assert_int_equal(keel_net_expose(nets[2], target + LONG, LONG, &window, &key, &err), KEEL_OK);
    keel_net_leave(nets[2]);
    keel_net_send(nets[0], 1, 1, source, LONG, &pending[0]);
    keel_net_receive(nets[0], 1, 2, target, LONG, &pending[1]);
    keel_net_put(nets[0], 2, key, 0, source, LONG, &pending[2]);
    keel_net_leave(nets[0]);
    keel_net_send(nets[0], 1, 1, source, 1, &pending[3]);
    for (int i = 0; i < 4; i++)
        assert_int_equal(pending[i].status, KEEL_EPEER);
    enter_all(2);
    pass(0, 1, LONG);
}

static void an_old_epochs_message_and_key_are_refused(void **state)
{
    struct keel_transfer stale, received;
    struct keel_window *window;
    struct keel_window_key old, new;
    (void)state;
    assert_int_equal(keel_net_expose(nets[1], target, 8, &window, &old, &err), KEEL_OK);
    /* As if peer 1's new endpoint had got the port of its old one. */
    for (int i = 1; i < PEERS; i++)
        assert_int_equal(keel_net_enter(nets[i], 2, &table[i], &err), KEEL_OK);
    for (int i = 1; i < PEERS; i++)
        keel_net_set_peers(nets[i], table, PEERS);
    keel_net_receive(nets[1], 0, 1, target, 8, &received);
    keel_net_send(nets[0], 1, 1, source, 8, &stale);
    assert_int_equal(outcome(&stale), KEEL_OK);
    pass(2, 1, 0);
    assert_int_equal(keel_net_expose(nets[1], target, 8, &window, &new, &err), KEEL_OK);
    keel_net_put(nets[2], 1, old, 0, source, 8, &stale);
    assert_int_equal(outcome(&stale), KEEL_EPEER);
    assert_int_equal(received.status, KEEL_PENDING);
    assert_memory_equal(target, "\0\0\0\0\0\0\0", 8);
    keel_net_leave(nets[1]);
}

static void sleep_through(int who, struct keel_transfer *transfer)
{
    for (int64_t deadline = keel_now() + PATIENCE;;) {
        uint32_t ticket = keel_bell_arm(&bells[who]);
        keel_net_progress(nets[who]);
        if (transfer->status != KEEL_PENDING)
            return;
        int64_t longest = keel_net_rest(nets[who]);
        assert_int_equal(longest == KEEL_NEVER, options.progress_thread);
        keel_bell_sleep(&bells[who], ticket, KEEL_LESSER(longest, PATIENCE));
        assert_true(keel_now() < deadline);
    }
}

/* The transfer's owner may be asleep while another of the rank's threads polls. */
static void polling_rings_for_the_transfers_that_it_ends(void **state)
{
    struct keel_transfer sent, received;
    (void)state;
    keel_net_receive(nets[1], 0, 1, target, 8, &received);
    uint32_t ticket = keel_bell_arm(&bells[1]);
    keel_net_send(nets[0], 1, 1, source, 8, &sent);
    assert_int_equal(outcome(&received), KEEL_OK);
    assert_int_equal(outcome(&sent), KEEL_OK);
    keel_net_leave(nets[1]); /* The thread, if it was the one, rings before it lets go of the lock. */
    assert_int_not_equal(bells[1], ticket);
}

/* Peer 2 becomes a process that sends two messages, and dies as soon as it is told that they have gone. */
static pid_t start_mortal(void)
{
    int ready[2];
    char byte = 0;
    tear_down(NULL);
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ready), 0);
    pid_t child = fork();
    for (int i = child ? 0 : 2; i < (child ? 2 : PEERS); i++) {
        assert_int_equal(keel_net_open(&options, "127.0.0.1", &bells[i], &nets[i], &err), KEEL_OK);
        assert_int_equal(keel_net_enter(nets[i], 1, &table[i], &err), KEEL_OK);
    }
    close(ready[child == 0]);
    assert_int_equal(write(ready[child != 0], &byte, 1), 1);
    assert_int_equal(read(ready[child != 0], &byte, 1), 1);
    close(ready[child != 0]);
    if (child == 0) {
        struct keel_transfer transfer;
        keel_net_set_peers(nets[2], table, PEERS);
        keel_net_receive(nets[2], 0, 0, NULL, 0, &transfer);
        sleep_through(2, &transfer);
        for (uint64_t tag = 1; tag <= 2; tag++) {
            keel_net_send(nets[2], 0, tag, source, tag == 1 ? LONG : 100, &transfer);
            sleep_through(2, &transfer);
        }
        raise(SIGKILL);
    }
    keel_net_set_peers(nets[0], table, PEERS);
    keel_net_set_peers(nets[1], table, PEERS);
    return child;
}

static void a_dead_peer_has_delivered_and_holds_up_nobody(void **state)
{
    static struct keel_transfer go, received, lost[2][300];
    (void)state;
    pid_t child = start_mortal();
    keel_net_send(nets[0], 2, 0, NULL, 0, &go);
    keel_net_receive(nets[0], 2, 1, target, LONG, &received);
    sleep_through(0, &received);
    assert_int_equal(received.status, KEEL_OK);
    assert_int_equal(memcmp(source, target, LONG), 0);
    for (int64_t deadline = keel_now() + PATIENCE; waitpid(child, NULL, WNOHANG) == 0; usleep(1000)) {
        assert_true(keel_now() < deadline);
        keel_net_progress(nets[0]);
    }
    keel_net_receive(nets[0], 2, 2, target, LONG, &received);
    assert_int_equal(outcome(&received), KEEL_OK);
    for (int i = 0; i < 600; i++)
        keel_net_send(nets[i % 2], 2, 3, source, i % 3 ? 100 : LONG, &lost[i % 2][i / 2]);
    pass(0, 1, LONG);
    pass(1, 0, 1);
    keel_net_leave(nets[1]);
    for (int i = 0; i < 300; i++)
        assert_int_equal(lost[1][i].status, KEEL_EPEER);
}

static void the_thread_serves_a_peer_that_never_polls(void **state)
{
    struct keel_transfer sent, received;
    (void)state;
    keel_net_receive(nets[1], 0, 1, target, LONG, &received);
    keel_net_progress(nets[1]);
    keel_net_send(nets[0], 1, 1, source, LONG, &sent);
    sleep_through(0, &sent);
    assert_int_equal(sent.status, KEEL_OK);
    assert_int_equal(outcome(&received), KEEL_OK);
}

static void an_idle_thread_sleeps_even_with_a_peer_gone(void **state)
{
    struct keel_transfer lost;
    (void)state;
    pass(0, 1, LONG);
    keel_net_leave(nets[2]);
    keel_net_send(nets[0], 2, 1, source, 1, &lost);
    clock_t before = clock();
    usleep(200000);
    assert_in_range(clock() - before, 0, CLOCKS_PER_SEC / 20);
    keel_net_leave(nets[0]);
}

static void completions_are_read_in_batches_of_the_given_size(void **state)
{
    (void)state;
    pass(0, 1, 1);
    _Atomic size_t *batch = dlsym(dlopen(STRICT_FABRIC, RTLD_NOW), "strict_last_batch");
    assert_int_equal(*batch, options.cq_entries);
}

static void loading_leaves_signals_and_environment_alone(void **state)
{
    static const int signals[] = {SIGINT, SIGILL, SIGABRT, SIGBUS, SIGSEGV, SIGTERM};
    struct sigaction before[KEEL_COUNT_OF(signals)], after;
    (void)state;
    for (size_t i = 0; i < KEEL_COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &before[i]);
    open_all("127.0.0.1");
    for (size_t i = 0; i < KEEL_COUNT_OF(signals); i++) {
        sigaction(signals[i], NULL, &after);
        assert_true(after.sa_handler == before[i].sa_handler);
    }
    assert_null(getenv("IPATH_NO_BACKTRACE"));
}

static void endpoints_listen_on_the_given_address(void **state)
{
    struct sockaddr_in name;
    (void)state;
    options.provider = "TCP";
    open_all("127.0.0.7");
    memcpy(&name, table[0].name, sizeof name);
    assert_string_equal(inet_ntoa(name.sin_addr), "127.0.0.7");
    pass(0, 1, LONG);
}

static void ipv6_works(void **state)
{
    (void)state;
    struct sockaddr_in6 loopback = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int probe = socket(AF_INET6, SOCK_STREAM, 0);
    bool present = bind(probe, (struct sockaddr *)&loopback, sizeof loopback) == 0;
    close(probe);
    if (!present)
        skip();
    open_all("::1");
    assert_int_equal(table[0].size, sizeof loopback);
    pass(0, 1, LONG);
}

static void expect_refusal(char *library, char *provider, const char *address, const char *words)
{
    struct keel_net_options wrong = {.library = library, .provider = provider, .cq_entries = 8};
    assert_int_not_equal(keel_net_open(&wrong, address, &bells[0], &nets[0], &err), KEEL_OK);
    if (!strstr(err.text, words))
        fail_msg("no \"%s\" in: %s", words, err.text);
}

static void errors_name_their_cause(void **state)
{
    (void)state;
    expect_refusal("/nowhere/libfabric.so", "", "127.0.0.1", "/nowhere/libfabric.so");
    expect_refusal("libm.so.6", "", "127.0.0.1", "fi_version");
    expect_refusal("", "pigeon", "127.0.0.1", "named pigeon");
    expect_refusal("", "pigeon", "127.0.0.1", "tcp;ofi_rxm");
    expect_refusal("", "", "0.0.0.0", "one interface");
    expect_refusal("", "", "::", "one interface");
    expect_refusal("", "", "somewhere", "somewhere");
}

#define WITH_PEERS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

static int run_on(char *library, char *provider, bool thread, int cq_entries)
{
    static const struct CMUnitTest tests[] = {
        WITH_PEERS(messages_of_every_size_arrive),
        WITH_PEERS(one_tag_keeps_its_order_and_holds_up_no_other),
        WITH_PEERS(a_receive_takes_only_its_peers_message),
        WITH_PEERS(a_message_that_is_too_long_is_cut_and_harms_nothing),
        WITH_PEERS(puts_and_gets_reach_their_window_only),
        WITH_PEERS(polling_rings_for_the_transfers_that_it_ends),
        WITH_PEERS(leaving_fails_what_is_pending),
        WITH_PEERS(an_old_epochs_message_and_key_are_refused),
        cmocka_unit_test_teardown(a_dead_peer_has_delivered_and_holds_up_nobody, tear_down),
    };
    static const struct CMUnitTest threaded[] = {
        WITH_PEERS(the_thread_serves_a_peer_that_never_polls),
        WITH_PEERS(an_idle_thread_sleeps_even_with_a_peer_gone),
    };
    options = (struct keel_net_options){
        .library = library, .provider = provider, .cq_entries = cq_entries, .progress_thread = thread};
    printf("%s%s, %s thread\n", *library ? "strict " : "", provider, thread ? "a" : "no");
    return cmocka_run_group_tests(tests, NULL, NULL) +
           (thread ? cmocka_run_group_tests(threaded, NULL, NULL) : 0);
}

int main(void)
{
    static const struct CMUnitTest opening[] = {
        cmocka_unit_test_teardown(loading_leaves_signals_and_environment_alone, tear_down),
        cmocka_unit_test_teardown(endpoints_listen_on_the_given_address, tear_down),
        cmocka_unit_test_teardown(ipv6_works, tear_down),
        cmocka_unit_test(errors_name_their_cause),
    };
    static const struct CMUnitTest strict[] = {WITH_PEERS(completions_are_read_in_batches_of_the_given_size)};
    table = mmap(NULL, PEERS * sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (char)(1 + i % 251);
    options =
        (struct keel_net_options){.library = "", .provider = "", .cq_entries = 8, .progress_thread = true};
    int failed = cmocka_run_group_tests(opening, NULL, NULL);
    failed += run_on("", "net", true, 8);
    failed += run_on("", "net", false, 1);
    failed += run_on("", "tcp;ofi_rxm", true, 1024);
    failed += run_on(STRICT_FABRIC, "net", true, 13);
    return failed + cmocka_run_group_tests(strict, NULL, NULL);
}
