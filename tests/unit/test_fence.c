#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "../random.h"
#include "control/fence.h"

enum { MOST_PLACES = 700, LONGEST_PART = 4, MOST_PACKETS = 1 << 16 };

struct net {
    struct random random;
    int places, loss, doubling;             /* in percent */
    struct keel_fence *fences[MOST_PLACES]; /* NULL while the place has no member */
    struct keel_fence_packet packets[MOST_PACKETS];
    size_t count, sent, bytes;
};

static struct net *create(int places, uint64_t seed)
{
    struct net *net = malloc(sizeof *net);
    net->random = random_stream(seed, 0);
    net->places = places;
    net->loss = net->doubling = 0;
    net->count = net->sent = net->bytes = 0;
    for (int place = 0; place < places; place++)
        net->fences[place] = keel_fence_create(place, places);
    return net;
}

static void destroy(struct net *net)
{
    while (net->count)
        keel_blob_drop(net->packets[--net->count].blob);
    for (int place = 0; place < net->places; place++)
        keel_fence_destroy(net->fences[place]);
    free(net);
}

static bool chance(struct net *net, int percent)
{
    return (int)random_below(&net->random, 100) < percent;
}

static void collect(struct net *net, int place)
{
    struct keel_fence_packet packet;
    while (keel_fence_next(net->fences[place], &packet)) {
        assert_int_equal(packet.from, place);
        assert_in_range(packet.to, 0, net->places - 1);
        net->sent++;
        net->bytes += packet.blob ? packet.blob->size : 0;
        for (int copies = chance(net, net->loss) ? 0 : 1 + chance(net, net->doubling); copies; copies--) {
            assert_true(net->count < MOST_PACKETS);
            keel_blob_share(packet.blob);
            net->packets[net->count++] = packet;
        }
    }
}

/* Parts differ by place and id, in length too, and some are empty. */
static size_t part_of(int place, uint64_t id, uint16_t *part)
{
    size_t length = ((size_t)place + id) % (LONGEST_PART + 1);
    for (size_t i = 0; i < length; i++)
        part[i] = (uint16_t)((uint64_t)place * 16 + id);
    return length;
}

static void enter(struct net *net, int place, uint64_t id)
{
    uint16_t part[LONGEST_PART];
    keel_fence_enter(net->fences[place], id, part, part_of(place, id, part) * sizeof *part);
    collect(net, place);
}

static void deliver_one(struct net *net)
{
    size_t index = random_below(&net->random, net->count);
    struct keel_fence_packet packet = net->packets[index];
    net->packets[index] = net->packets[--net->count];
    if (net->fences[packet.to]) {
        keel_fence_on_packet(net->fences[packet.to], &packet);
        collect(net, packet.to);
    }
    keel_blob_drop(packet.blob);
}

static void deliver_all(struct net *net)
{
    while (net->count)
        deliver_one(net);
}

static void tick(struct net *net)
{
    for (int place = 0; place < net->places; place++) {
        keel_fence_on_tick(net->fences[place]);
        collect(net, place);
    }
}

/* How many places have a result. Each must be the right one. */
static int finished(const struct net *net, uint64_t id)
{
    uint16_t whole[MOST_PLACES * LONGEST_PART];
    size_t length = 0;
    int count = 0;
    for (int place = 0; place < net->places; place++)
        length += part_of(place, id, whole + length);
    for (int place = 0; place < net->places; place++) {
        const struct keel_blob *result = keel_fence_result(net->fences[place], id);
        if (!result)
            continue;
        assert_int_equal(result->size, length * sizeof *whole);
        assert_true(memcmp(result->data, whole, result->size) == 0);
        count++;
    }
    return count;
}

static void any_size_needs_no_tick_and_few_packets(void **state)
{
    (void)state;
    for (int places = 1; places <= MOST_PLACES; places += 1 + places / 40 * 7) {
        struct net *net = create(places, (uint64_t)places);
        for (int place = places; place--;)
            enter(net, place, 1);
        deliver_all(net);
        assert_int_equal(finished(net, 1), places);
        assert_true(net->sent <= 4 * (size_t)(places - 1));
        net->sent = 0;
        tick(net);
        assert_int_equal(net->sent, 0);
        destroy(net);
    }
}

static void a_late_member_needs_no_tick(void **state)
{
    (void)state;
    for (int late = 0; late < 90; late++) {
        struct net *net = create(90, (uint64_t)late);
        keel_fence_destroy(net->fences[late]);
        net->fences[late] = NULL;
        for (int place = 0; place < net->places; place++)
            if (place != late)
                enter(net, place, 3);
        deliver_all(net);
        net->fences[late] = keel_fence_create(late, net->places);
        assert_int_equal(finished(net, 3), 0);
        enter(net, late, 3);
        deliver_all(net);
        assert_int_equal(finished(net, 3), net->places);
        destroy(net);
    }
}

static void waiting_backs_off_and_no_part_travels_twice(void **state)
{
    (void)state;
    struct net *net = create(2, 0);
    enter(net, 1, 1);
    net->sent = net->bytes = 0;
    for (int i = 0; i < 100; i++) {
        tick(net);
        deliver_all(net);
    }
    assert_in_range(net->sent, 1, 30);
    assert_int_equal(net->bytes, 0);
    enter(net, 0, 1);
    assert_non_null(keel_fence_result(net->fences[0], 1));
    destroy(net);
}

/* Places skip ids, and reach the last one at very different times. */
static void loss_doubling_and_disorder(void **state)
{
    (void)state;
    enum { LAST = 4 };
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct net *net = create(1 + (int)(seed * 7 % 83), seed);
        uint64_t ids[MOST_PLACES] = {0};
        net->loss = (int)random_below(&net->random, 50);
        net->doubling = 20;
        for (int round = 0; finished(net, LAST) < net->places; round++) {
            if (round > 2000)
                fail_msg("seed %d never finishes", (int)seed);
            for (int place = 0; place < net->places; place++)
                if (ids[place] < LAST && chance(net, 20))
                    enter(net, place, ids[place] += ids[place] + 1 < LAST && chance(net, 5) ? 2 : 1);
            for (size_t i = random_below(&net->random, 2 * net->count + 1); i && net->count; i--)
                deliver_one(net);
            tick(net);
            for (uint64_t id = 1; id < LAST; id++)
                finished(net, id);
        }
        destroy(net);
    }
}

static void packets_of_strangers_and_other_fences_change_nothing(void **state)
{
    (void)state;
    struct net *net = create(20, 0);
    struct keel_blob *junk = keel_blob_create(1000);
    for (int place = 0; place < net->places; place++) {
        enter(net, place, 5);
        for (uint32_t type = 0; type < 5; type++) {
            for (int from = -2; from < net->places + 2; from++) {
                bool stranger = from < 0 || from >= net->places || from == place;
                struct keel_fence_packet packets[] = {{from, place, stranger ? 5 : 4, type, junk},
                                                      {from, place, UINT64_MAX, type, NULL},
                                                      {from, place + 1, 5, type, junk}};
                for (int i = 0; i < 3; i++)
                    keel_fence_on_packet(net->fences[place], &packets[i]);
            }
        }
    }
    deliver_all(net);
    assert_int_equal(finished(net, 5), net->places);
    assert_int_equal(finished(net, 4), 0);
    keel_blob_drop(junk);
    destroy(net);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_size_needs_no_tick_and_few_packets),
        cmocka_unit_test(a_late_member_needs_no_tick),
        cmocka_unit_test(waiting_backs_off_and_no_part_travels_twice),
        cmocka_unit_test(loss_doubling_and_disorder),
        cmocka_unit_test(packets_of_strangers_and_other_fences_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
