/* What a rank's page says of its snapshots. The slots are mapped already, so there is no need of an agent. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "state/snapshot.h"

#define STEP 5

static struct keel_snapshots snapshots;
static struct keel_regions regions;

static int set_up(void **state)
{
    static alignas(KEEL_CACHE_LINE) char slots[2][4 * KEEL_KIB];
    static char weights[100];
    size_t size = keel_round_up(keel_board_size(1, 1), alignof(struct keel_board));
    struct keel_board *board = *state = aligned_alloc(alignof(struct keel_board), size);
    if (!board)
        return -1;
    keel_board_init(memset(board, 0, size), (struct keel_layout){0, 1, (const int32_t[]){0, 1}}, false);
    snapshots = (struct keel_snapshots){.board = board,
                                        .slots = {{slots[0], sizeof *slots}, {slots[1], sizeof *slots}}};
    return keel_regions_add(&regions, "weights", weights, sizeof weights, KEEL_REPLICATED, NULL);
}

static int tear_down(void **state)
{
    keel_regions_clear(&regions);
    free(*state);
    return 0;
}

static uint32_t write_in(uint32_t epoch)
{
    keel_board_set_epoch(snapshots.board, epoch);
    assert_int_equal(keel_snapshot_write(&snapshots, &regions, STEP, epoch, KEEL_NO_STEP, NULL), KEEL_OK);
    assert_int_equal(snapshots.board->pages->held[0], STEP);
    return snapshots.board->pages->written_in[0];
}

/* An agent that copies a slot checks its generation afterwards, and must see that it was rewritten. */
static void a_mended_snapshot_is_another_generation_than_any_other_of_its_step(void **state)
{
    (void)state;
    uint32_t unsound = write_in(1);
    keel_snapshot_retract(&snapshots, STEP);
    assert_int_equal(snapshots.board->pages->held[0], KEEL_NO_STEP);
    uint32_t mended = write_in(1), repeated = write_in(2);
    assert_int_not_equal(mended, unsound);
    assert_int_not_equal(mended, repeated);
    assert_int_not_equal(mended, 0);
    assert_int_equal(repeated, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_mended_snapshot_is_another_generation_than_any_other_of_its_step,
                                        set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
