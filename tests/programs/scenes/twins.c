/* Scenes with groups that must not be taken for each other. */
#include "stage.h"

#include <signal.h>
#include <unistd.h>

/* Even and odd ranks use the two groups in opposite orders, and so do the two ends of each message. */
static void tell_apart(struct keel_group *const twins[2])
{
    static const int marks[] = {1, 100};
    struct keel_request *requests[6], **next = requests;
    int sums[2], heard[2];
    for (int turn = 0; turn < 2; turn++) {
        int i = (turn + rank) % 2;
        check(keel_allreduce(twins[i], &marks[i], &sums[i], 1, KEEL_INT32, KEEL_SUM, next++, &err));
        check(keel_send(twins[turn], &marks[turn], 1, KEEL_INT32, (rank + 1) % size, 0, next++, &err));
        check(keel_recv(twins[!turn], &heard[!turn], 1, KEEL_INT32, (rank + last) % size, 0, next++, &err));
    }
    while (next > requests)
        check(keel_wait(*--next, -1, &err));
    expect(sums[0] == size && sums[1] == 100 * size, "twins' sums are told apart");
    expect(heard[0] == 1 && heard[1] == 100, "twins' messages are told apart");
}

static void twins_in_the_loop(void)
{
    while (next_step(3)) {
        struct keel_group *twins[] = {twin_of_world(), twin_of_world()};
        tell_apart(twins);
        keel_group_destroy(twins[0]);
        keel_group_destroy(twins[1]);
    }
}

/* On 6 ranks. XXH3 gives these lists one hash if its seeds are their ordinals: the first group of one list,
 * and the second of the other. Ranks 1 and 3 come first, then those that are in both. */
static void lookalikes(void)
{
    static const int lists[2][4] = {{0, 5, 2, 4}, {3, 5, 1, 4}}, expected[] = {11, 13};
    static const int turns[2][6] = {{2, -1, 2, -1, 1, 1}, {-1, 0, -1, 0, 2, 2}};
    struct keel_group *groups[2] = {NULL};
    struct keel_request *requests[2] = {NULL};
    int sums[2] = {0};
    for (int i = 0; i < 2; i++)
        for (int made = 0; turns[i][rank] >= 0 && made <= i; made++)
            check(keel_group_create(job, lists[i], 4, &groups[i], &err));
    for (int turn = 0; turn < 3; turn++) {
        check(keel_barrier(world, NULL, &err));
        for (int i = 0; i < 2; i++)
            if (turns[i][rank] == turn)
                check(
                    keel_allreduce(groups[i], &rank, &sums[i], 1, KEEL_INT32, KEEL_SUM, &requests[i], &err));
    }
    for (int i = 0; i < 2; i++)
        if (turns[i][rank] >= 0)
            expect(check(keel_wait(requests[i], -1, &err)) == KEEL_OK && sums[i] == expected[i],
                   "a sum is of the group's own members");
}

/* The last rank fails in the first try of step 0. Returns whether this is that try. */
static bool fails_once(bool dies)
{
    if (keel_step_repeated(job))
        return false;
    if (keel_barrier(world, NULL, &err) != KEEL_OK || rank != last)
        return true;
    if (dies)
        raise(SIGKILL);
    keel_report_error(job, KEEL_LINK_ERROR, "as planned", &err);
    return true;
}

/* Survivors keep their twins, or leave them lying and make new ones. */
static void twins_across_a_fault(bool dies, bool kept)
{
    struct keel_group *twins[2] = {NULL};
    while (next_step(1)) {
        for (int i = 0; i < 2; i++)
            if (!twins[i] || !kept)
                twins[i] = twin_of_world();
        if (!fails_once(dies))
            tell_apart(twins);
    }
}

static void twins_after_a_retry(void)
{
    twins_across_a_fault(false, true);
}

static void twins_after_a_death(void)
{
    twins_across_a_fault(true, true);
}

static void new_twins_after_a_death(void)
{
    twins_across_a_fault(true, false);
}

static void sum_marks(struct keel_group *group, int mark)
{
    int total;
    check(keel_allreduce(group, &mark, &total, 1, KEEL_INT32, KEEL_SUM, NULL, &err));
    expect(total == size * mark, "the members are in one group");
}

/* A replacement makes `kept` at the step that survivors enter with theirs. */
static void keep_one(bool with_twin, bool twin_first)
{
    struct keel_group *kept = NULL;
    for (uint64_t step; check(keel_next_step(job, 0, 3, &step, &err)) == KEEL_OK;) {
        kept = kept ? kept : twin_of_world();
        if (step == 1 && fails_once(true))
            continue;
        struct keel_group *twin = with_twin ? twin_of_world() : NULL;
        if (twin && twin_first)
            sum_marks(twin, 100);
        sum_marks(kept, 1);
        if (twin && !twin_first)
            sum_marks(twin, 100);
        keel_group_destroy(twin);
    }
}

static void one_kept(void)
{
    keep_one(false, false);
}

static void one_kept_before_a_new_twin(void)
{
    keep_one(true, false);
}

static void one_kept_behind_a_new_twin(void)
{
    keep_one(true, true);
}

/* Each is made at its first use, so a replacement makes them in the other order. That shows after the
 * recovery. */
static void twins_in_turn(void)
{
    struct keel_group *twins[2] = {NULL};
    for (uint64_t step; check(keel_next_step(job, 0, 5, &step, &err)) == KEEL_OK;) {
        if (step == 2) {
            fails_once(true);
            continue;
        }
        for (int turn = 0; turn < (step < 3 ? 1 : 2); turn++)
            if (!twins[(step + turn) % 2])
                twins[(step + turn) % 2] = twin_of_world();
        if (step >= 3)
            tell_apart(twins);
    }
}

/* A replacement makes both, though the first has had its time. Survivors go on in the second, or in new ones.
 */
static void outlive_a_twin(bool kept)
{
    struct keel_group *early = NULL, *late = NULL;
    bool made = false;
    for (uint64_t step; check(keel_next_step(job, 0, 3, &step, &err)) == KEEL_OK; made = true) {
        early = made ? early : twin_of_world();
        if (step == 0) {
            sum_marks(early, 1);
        } else {
            keel_group_destroy(early);
            early = NULL;
        }
        if (step == 2 && fails_once(true))
            continue;
        late = late ? late : twin_of_world();
        sum_marks(late, 100);
        if (!kept) {
            keel_group_destroy(late);
            late = NULL;
        }
    }
}

static void one_kept_of_two(void)
{
    outlive_a_twin(true);
}

static void new_twin_of_a_destroyed_one(void)
{
    outlive_a_twin(false);
}

/* Longer than a rank waits in a group that it doubts. */
enum { SLOW_SECONDS = 13 };

/* Survivors leave a group lying, and all make it again. */
static struct keel_group *new_twin_after_a_death(void)
{
    struct keel_group *group;
    do {
        next_step(1);
        group = twin_of_world();
    } while (fails_once(true));
    return group;
}

static void slow_replacement(void)
{
    struct keel_group *group = new_twin_after_a_death();
    if (keel_is_replacement(job) && rank == last)
        sleep(SLOW_SECONDS);
    sum_marks(group, 1);
    next_step(1);
}

/* Rank 0 waits for every message, while their sender mostly waits for rank 1. */
static void only_messages(void)
{
    struct keel_group *group = new_twin_after_a_death();
    for (int turn = 0, heard; turn < SLOW_SECONDS; turn++) {
        if (rank == 1)
            sleep(1);
        if (rank != 1)
            check(keel_recv(group, &heard, 1, KEEL_INT32, (rank + last) % size, 0, NULL, &err));
        if (rank != 0)
            check(keel_send(group, &turn, 1, KEEL_INT32, (rank + 1) % size, 0, NULL, &err));
    }
    next_step(1);
}

const struct scene twin_scenes[] = {
    {"twins-in-the-loop", twins_in_the_loop},
    {"twins-after-a-retry", twins_after_a_retry},
    {"twins-after-a-death", twins_after_a_death},
    {"new-twins-after-a-death", new_twins_after_a_death},
    {"one-kept", one_kept},
    {"one-kept-before-a-new-twin", one_kept_before_a_new_twin},
    {"one-kept-behind-a-new-twin", one_kept_behind_a_new_twin},
    {"twins-in-turn", twins_in_turn},
    {"one-kept-of-two", one_kept_of_two},
    {"new-twin-of-a-destroyed-one", new_twin_of_a_destroyed_one},
    {"slow-replacement", slow_replacement},
    {"only-messages", only_messages},
    {"lookalikes", lookalikes},
    {NULL, NULL},
};
