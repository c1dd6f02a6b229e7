#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <errno.h>
#include <semaphore.h>
#include <unistd.h>

#include "base/scribe.h"
#include "base/util.h"

enum { TASKS = 40, QUEUED = 8 };

static char line[KEEL_MIB] = "\n";
static sem_t answer, cleared;
static long done[TASKS], count;

static void write_slowly(void *state, const struct keel_task *task)
{
    (void)state;
    usleep(5000);
    done[count++] = task->number;
}

static void write_when_answered(void *state, const struct keel_task *task)
{
    (void)state;
    sem_wait(&answer);
    done[count++] = task->number;
}

static void clear(void *state)
{
    (void)state;
    sem_post(&cleared);
}

static struct keel_scribe *start(void)
{
    count = 0;
    sem_init(&answer, 0, 0);
    sem_init(&cleared, 0, 0);
    struct keel_scribe *scribe = keel_scribe_start(NULL, clear, false);
    assert_non_null(scribe);
    return scribe;
}

static void assert_done_in_order(long tasks)
{
    sem_wait(&cleared);
    assert_int_equal(count, tasks);
    for (long i = 0; i < tasks; i++)
        assert_int_equal(done[i], i);
}

static void a_slow_disk_loses_nothing(void **state)
{
    (void)state;
    struct keel_scribe *scribe = start();
    for (long i = 0; i < TASKS; i++)
        assert_true(
            keel_scribe_hand(scribe, (struct keel_task){write_slowly, i, NULL, line, sizeof line}, 0));
    assert_int_equal(keel_scribe_stop(scribe, KEEL_NEVER), 0);
    assert_done_in_order(TASKS);
}

static void a_disk_that_hangs_costs_bounded_memory_and_may_answer_after_the_end(void **state)
{
    (void)state;
    struct keel_scribe *scribe = start();
    for (long i = 0; i < TASKS; i++) {
        struct keel_task task = {write_when_answered, i, NULL, line, sizeof line};
        assert_int_equal(keel_scribe_hand(scribe, task, KEEL_MS), i < QUEUED);
    }
    assert_int_equal(errno, ENOBUFS);
    assert_int_equal(keel_scribe_stop(scribe, 0), TASKS);
    for (int i = 0; i < QUEUED; i++)
        sem_post(&answer);
    assert_done_in_order(QUEUED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_disk_loses_nothing),
        cmocka_unit_test(a_disk_that_hangs_costs_bounded_memory_and_may_answer_after_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
