#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "base/util.h"
#include "watch/blame.h"

enum { MOST = 8, TIMEOUT = 100 };

/* One character a rank. doing: w(aiting), s(ilent), e(lsewhere), u(nseen), a(part). The other rows hold
 * digits, with 0 or nothing for unknown; `since` counts whole timeouts, and `awaits` has '-' for nobody. */
struct example {
    const char *name, *doing, *group, *sequence, *operation, *arguments, *since, *awaits;
    enum keel_blame grounds;
    const char *guilty;
};

static const struct example examples[] = {
    {"all alike", "wwww", .sequence = "3333", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"nobody waits", "sses", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"one silent", "wwsw", .grounds = KEEL_BLAME_ABSENT, .guilty = "..x."},
    {"most silent", "wsss", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"most silent, one awaited", "wsss", .awaits = "2---", .grounds = KEEL_BLAME_ABSENT, .guilty = "..x."},
    {"most known to be elsewhere", "weee", .grounds = KEEL_BLAME_ABSENT, .guilty = ".xxx"},
    {"elsewhere before silent", "wwse", .grounds = KEEL_BLAME_ABSENT, .guilty = "...x"},
    {"one unseen", "wuww", .grounds = KEEL_BLAME_ABSENT, .guilty = ".x.."},
    {"several unseen", "wwuu", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"outsiders", "wwaa", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"behind", "wwww", .sequence = "3233", .grounds = KEEL_BLAME_BEHIND, .guilty = ".x.."},
    {"groups count apart", "wwww", "1122", "2277", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"one ahead", "wwww", NULL, "3343", "1121", .grounds = KEEL_BLAME_OPERATION, .guilty = "..x."},
    {"no majority", "wwww", .operation = "1122", .grounds = KEEL_BLAME_OPERATION, .guilty = "...."},
    {"sizes", "wwww", .arguments = "5550", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"odd size", "wwww", .arguments = "6555", .grounds = KEEL_BLAME_ARGUMENTS, .guilty = "x..."},
    {"chain", "wwww", .awaits = "-012", .grounds = KEEL_BLAME_CHAIN_END, .guilty = "x..."},
    {"chain before clocks", "www", .since = "115", .awaits = "-01", .grounds = KEEL_BLAME_CHAIN_END,
     .guilty = "x.."},
    {"late", "wwww", .since = "1131", .awaits = "1230", .grounds = KEEL_BLAME_LATE, .guilty = "..x."},
    {"one early", "wwww", .since = "1333", .grounds = KEEL_BLAME_NOBODY, .guilty = "...."},
    {"cycle with a tail", "wwww", .awaits = "1210", .grounds = KEEL_BLAME_CYCLE, .guilty = ".xx."},
    {"waits for itself", "ww", .awaits = "01", .grounds = KEEL_BLAME_NOBODY, .guilty = ".."},
};

static uint64_t digit(const char *row, size_t rank)
{
    return row ? (uint64_t)(row[rank] - '0') : 0;
}

static void check(void **state)
{
    static const char kinds[] = "usewa";
    const struct example *example = *state;
    struct keel_activity activities[MOST];
    struct keel_wait_edge edges[MOST];
    struct keel_wait_graph scene = {activities, strlen(example->doing), edges, 0, TIMEOUT};
    bool guilty[MOST];
    char marks[MOST + 1] = "";
    for (size_t i = 0; i < scene.count; i++) {
        activities[i] = (struct keel_activity){(enum keel_doing)(strchr(kinds, example->doing[i]) - kinds),
                                               digit(example->group, i),
                                               digit(example->sequence, i),
                                               digit(example->operation, i),
                                               digit(example->arguments, i),
                                               TIMEOUT * (int64_t)digit(example->since, i)};
        if (example->awaits && example->awaits[i] != '-')
            edges[scene.edge_count++] = (struct keel_wait_edge){(int32_t)i, example->awaits[i] - '0'};
    }
    void *scratch = malloc(keel_blame_scratch(&scene));
    enum keel_blame grounds = keel_blame(&scene, scratch, guilty);
    free(scratch);
    for (size_t i = 0; i < scene.count; i++)
        marks[i] = guilty[i] ? 'x' : '.';
    assert_int_equal(grounds, example->grounds);
    assert_string_equal(marks, example->guilty);
}

int main(void)
{
    struct CMUnitTest tests[KEEL_COUNT_OF(examples)];
    for (size_t i = 0; i < KEEL_COUNT_OF(examples); i++)
        tests[i] = (struct CMUnitTest){
            .name = examples[i].name, .test_func = check, .initial_state = (void *)&examples[i]};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
