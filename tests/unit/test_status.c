#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/clock.h"
#include "status/status.h"
#include "wire/message.h"

enum { WORLD = 10000, PER_NODE = 8, SCREEN_LINES = 24 };

static struct keel_standing ranks[WORLD];
static char table[4096];

static int all_wait_in_a_ring(void **state)
{
    (void)state;
    for (int rank = 0; rank < WORLD; rank++)
        ranks[rank] = (struct keel_standing){.presence = KEEL_ALIVE,
                                             .phase = KEEL_PHASE_STEP,
                                             .step = 1234,
                                             .node = rank / PER_NODE,
                                             .pid = 100 + rank,
                                             .in_call = true,
                                             .call.kind = KEEL_CALL_ALLREDUCE,
                                             .wait = KEEL_WAIT_PEER,
                                             .awaited = (rank + 1) % WORLD,
                                             .still_ns = 12 * KEEL_SECOND + rank};
    return 0;
}

static void print(void)
{
    json_t *nodes = json_array();
    for (int node = 0; node < WORLD / PER_NODE; node++)
        json_array_append_new(
            nodes, json_pack("{s:o, s:s}", "host", json_sprintf("gpu%d", node), "role", "working"));
    json_t *status = json_pack("{s:s, s:s, s:i, s:i, s:i, s:o, s:o}", "job", "j", "state", "running", "epoch",
                               2, "recent_recoveries", 1, "controller", 0, "nodes", nodes, "ranks",
                               keel_status_ranks(ranks, WORLD));
    FILE *out = fmemopen(table, sizeof table, "w");
    keel_status_print_table(status, false, out);
    assert_int_equal(fclose(out), 0);
    json_decref(status);
    int lines = 0;
    for (const char *line = table; *line; line = strchr(line, '\n') + 1, lines++)
        assert_in_range(strcspn(line, "\n"), 0, KEEL_STATUS_WIDTH);
    assert_in_range(lines, 1, SCREEN_LINES);
    assert_null(strchr(table, '\033'));
    json_t *utf8 = json_string(table);
    assert_non_null(utf8);
    json_decref(utf8);
}

static void outliers_come_first_and_the_rest_share_a_row(void **state)
{
    (void)state;
    ranks[17].presence = KEEL_STOPPED;
    ranks[17].wait = ranks[17].in_call = ranks[4000].wait = ranks[4000].in_call = 0;
    ranks[4000].slow_percent = 48;
    ranks[9999].step--;
    ranks[5].wait = ranks[5].in_call = 0;
    memcpy(ranks[5].section, "saving", sizeof "saving");
    memset(&ranks[8000], 0, PER_NODE * sizeof *ranks);
    print();
    assert_string_equal(
        table, "job j: running, 10000 ranks, epoch 2, 1 recent recovery\n"
               "controller: node 0 on gpu0\n"
               "working nodes (1250): 0-1249\n\n"
               "RANKS                COUNT  NODE             PID    STEP  HEALTH      STILL  DOING\n"
               "17                       1  2 gpu2           117    1234  stopped    12.0 s\n"
               "4000                     1  500 gpu500      4100    1234  suspect    12.0 s  "
               "slow, costs 48% of the time\n"
               "8000-8007                8  -                  -       -  unheard         -\n"
               "5                        1  0 gpu0           105    1234  section    12.0 s  \"saving\"\n"
               "9999                     1  1249 gpu1249   10099    1233  waiting    12.0 s  all-reduce, for "
               "rank 0\n"
               "0-4,6-16,18-3999,...  9988  -                  -    1234  waiting    12.0 s  "
               "all-reduce, for various ranks\n");
}

static void ranks_that_all_differ_still_fit_a_screen(void **state)
{
    (void)state;
    for (int rank = 0; rank < WORLD; rank++) {
        ranks[rank].step = rank % 2 ? (uint64_t)rank * 1000003 : 0;
        snprintf(ranks[rank].section, sizeof ranks[rank].section, "%s",
                 rank % 2 ? "\033[2J\xff\n" : "éééééééééééééééééééééééééééééé");
    }
    ranks[7777].suspected = KEEL_FAULT_STUCK;
    print();
    assert_non_null(strstr(table, "DOING\n7777 "));
    assert_non_null(strstr(table, "\n... 4986 more ranks in 4986 rows"));
    assert_non_null(strstr(table, "\n0,2,4,6,8,10,12,14,...  5000 "));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(outliers_come_first_and_the_rest_share_a_row, all_wait_in_a_ring),
        cmocka_unit_test_setup(ranks_that_all_differ_still_fit_a_screen, all_wait_in_a_ring),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
