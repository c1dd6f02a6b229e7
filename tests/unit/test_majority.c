#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <string.h>

#include "base/majority.h"

static long comparisons;

static bool same_letter(const void *letters, int a, int b)
{
    comparisons++;
    return ((const char *)letters)[a] == ((const char *)letters)[b];
}

static void expect(const char *letters, int item, bool tied)
{
    struct keel_majority majority = keel_find_majority((int)strlen(letters), same_letter, letters);
    assert_int_equal(majority.item, item);
    assert_int_equal(majority.tied, tied);
}

static void the_largest_camp_wins_or_is_tied(void **state)
{
    (void)state;
    expect("a", 0, false);
    expect("ab", 0, true);
    expect("abb", 1, false);
    expect("aabb", 0, true);
    expect("aabc", 0, false);
    expect("abcc", 2, false);
    expect("aabbccc", 4, false);
}

static void a_large_job_with_few_odd_ranks_is_judged_in_a_few_passes(void **state)
{
    enum { RANKS = 10000 };
    static char letters[RANKS + 1];
    (void)state;
    memset(letters, 'a', RANKS);
    letters[0] = letters[77] = 'b';
    comparisons = 0;
    expect(letters, 1, false);
    assert_in_range(comparisons, 0, 3 * RANKS);
}

int main(void)
{
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_largest_camp_wins_or_is_tied),
        cmocka_unit_test(a_large_job_with_few_odd_ranks_is_judged_in_a_few_passes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
