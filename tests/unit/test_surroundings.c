#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/surroundings.h"
#include "base/util.h"

static const char *const presets[][2] = {{"TEST_FIRST", "1"}, {"TEST_USERS", "2"}, {"TEST_LAST", "three"}};
static const char *const lasting[][2] = {{"TEST_LASTING", "4"}};

static void presets_go_again_and_yield_to_the_user(void **state)
{
    struct keel_surroundings before;
    (void)state;
    setenv("TEST_USERS", "own", 1);
    keel_surroundings_prepare(&before, presets, KEEL_COUNT_OF(presets));
    assert_int_equal(keel_surroundings_add(lasting, 1), 1);
    setenv("TEST_LIBRARYS", "5", 1);
    assert_string_equal(getenv("TEST_FIRST"), "1");
    assert_string_equal(getenv("TEST_USERS"), "own");
    assert_string_equal(getenv("TEST_LAST"), "three");
    keel_surroundings_restore(&before);
    assert_null(getenv("TEST_FIRST"));
    assert_null(getenv("TEST_LAST"));
    assert_string_equal(getenv("TEST_USERS"), "own");
    assert_string_equal(getenv("TEST_LASTING"), "4");
    assert_string_equal(getenv("TEST_LIBRARYS"), "5");
}

/* After a setenv the list is in the heap, where another would move or extend it. */
static void the_list_that_another_thread_reads_stays_as_it_is(void **state)
{
    struct keel_surroundings before;
    (void)state;
    clearenv();
    setenv("TEST_USERS", "own", 1);
    char **read = environ;
    keel_surroundings_prepare(&before, presets, KEEL_COUNT_OF(presets));
    assert_string_equal(read[0], "TEST_USERS=own");
    assert_null(read[1]);
    keel_surroundings_restore(&before);
}

int main(void)
{
    static const struct CMUnitTest tests[] = {
        cmocka_unit_test(presets_go_again_and_yield_to_the_user),
        cmocka_unit_test(the_list_that_another_thread_reads_stays_as_it_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
