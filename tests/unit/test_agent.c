/* Orders of events that no real job can be made to take, on the agent of a job of one rank. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "agent/saver.h"
#include "base/memfd.h"
#include "control/scene.h"
#include "state/snapshot.h"

#define STEP 5
#define SLOT_SIZE (4 * KEEL_KIB)

static struct keel_config config;
static struct keel_agent agent;
static struct keel_item last_report;

static void keep_report(struct keel_agent *from, struct keel_item report, const void *text, size_t size)
{
    (void)from, (void)text, (void)size;
    last_report = report;
}

static int set_up(void **state)
{
    static const struct keel_inputs inputs = {.on_report = keep_report};
    struct keel_cluster_options options = {
        .self = {.seat = {.member = 1, .place = KEEL_NO_PLACE}, .nodes = 1, .ranks = 1},
        .join_ns = KEEL_NEVER};
    (void)state;
    agent = (struct keel_agent){.inputs = &inputs,
                                .config = &config,
                                .base = event_base_new(),
                                .cluster = keel_cluster_create(&options, 0),
                                .member = 1,
                                .size = 1};
    int rc = keel_memory_create((struct keel_layout){0, 1, (const int32_t[]){0, 1}}, KEEL_AUTO, &agent.memory,
                                NULL);
    agent.board = rc == KEEL_OK ? keel_memory_board(agent.memory) : NULL;
    return rc == KEEL_OK ? keel_saver_open(&agent, NULL) : rc;
}

static int tear_down(void **state)
{
    (void)state;
    keel_probes_stop(&agent);
    keel_saver_close(&agent);
    keel_memory_destroy(agent.memory);
    keel_cluster_destroy(agent.cluster);
    event_base_free(agent.base);
    return 0;
}

static void count_end(struct keel_agent *prober, const struct keel_findings *findings, void *ends)
{
    (void)prober, (void)findings;
    ++*(int *)ends;
}

/* An audit may blame a link while the vigil is probing one. */
static void probes_may_overlap(void **state)
{
    (void)state;
    int ends[3] = {0};
    keel_probe(&agent, (int[]){0, 0}, count_end, &ends[0]);
    keel_probe(&agent, (int[]){0, 0}, count_end, &ends[1]);
    while (ends[0] + ends[1] < 2)
        assert_int_equal(event_base_loop(agent.base, EVLOOP_ONCE), 0);
    keel_probe(&agent, (int[]){0, 0}, count_end, &ends[2]);
    keel_probes_stop(&agent);
    assert_memory_equal(ends, ((int[]){1, 1, 1}), sizeof ends);
}

static void write_and_retract_snapshot(void)
{
    static char weights[100];
    struct keel_regions regions = {0};
    struct keel_snapshots snapshots = {.board = agent.board, .slots = {{.size = SLOT_SIZE}}};
    int fd;
    assert_int_equal(keel_memory_area(agent.memory, 0, KEEL_AREA_SLOT0, SLOT_SIZE, &fd, NULL), KEEL_OK);
    assert_int_equal(keel_memfd_reserve(fd, SLOT_SIZE, NULL), KEEL_OK);
    assert_int_equal(keel_memfd_map(fd, SLOT_SIZE, (void **)&snapshots.slots[0].memory, NULL), KEEL_OK);
    assert_int_equal(keel_regions_add(&regions, "weights", weights, sizeof weights, KEEL_REPLICATED, NULL),
                     KEEL_OK);
    keel_board_set_epoch(agent.board, 1);
    assert_int_equal(keel_snapshot_write(&snapshots, &regions, STEP, 1, KEEL_NO_STEP, NULL), KEEL_OK);
    keel_snapshot_retract(&snapshots, STEP);
    keel_snapshots_unmap(&snapshots);
    keel_regions_clear(&regions);
}

/* The survey has chosen it before the ranks' vote. In another directory a requeued job would miss it. */
static void a_last_save_of_a_retracted_snapshot_is_tried_again_in_the_same_directory(void **state)
{
    (void)state;
    struct keel_saver *saver = agent.saver;
    config.checkpoints.dir = mkdtemp(strcpy(saver->dir, "/tmp/keel-test-XXXXXX"));
    assert_non_null(config.checkpoints.dir);
    saver->seen = (struct keel_saving){
        .round = 1, .phase = KEEL_SAVING_WRITING, .why = KEEL_SAVE_STOP, .chosen = {STEP, 1}};
    write_and_retract_snapshot();
    keel_saver_write(&agent);
    while (!keel_chore_is_over(saver->chore, KEEL_NEVER, saver->dir))
        assert_int_equal(event_base_loop(agent.base, EVLOOP_ONCE), 0);
    saver->chore->kind->done(&agent, saver->chore);
    keel_checkpoint_discard(&saver->making.save);
    assert_int_equal(rmdir(saver->dir), 0);
    assert_non_null(strstr(saver->chore->err.text, "has gone back behind its snapshot"));
    assert_true(last_report.answer.failed);
    assert_int_equal(last_report.answer.retry, KEEL_RETRY_THERE);
}

/* The job has shrunk to one place just as this agent began to end. */
static void snapshots_of_the_last_shape_are_not_saved_alone(void **state)
{
    (void)state;
    keel_memory_destroy(agent.memory);
    assert_int_equal(keel_memory_create((struct keel_layout){2, 3, (const int32_t[]){0, 1, 2, 3}}, KEEL_AUTO,
                                        &agent.memory, NULL),
                     KEEL_OK);
    agent.board = keel_memory_board(agent.memory);
    agent.board->pages[0].held[0] = STEP;
    agent.board->pages[0].written_in[0] = 1;
    keel_saver_save_alone(&agent);
    assert_null(agent.saver->chore);
}

/* A letter of a fence may be on its way to one when the job shrinks. */
static void a_place_that_the_job_has_no_more_has_no_holder(void **state)
{
    (void)state;
    struct keel_view view = {.shape = {.changes = 1, .count = 1, .left_out = {0}}};
    struct keel_roster *roster = keel_allocate(1, keel_roster_size(4, 3));
    *roster = (struct keel_roster){.nodes = 3, .places = 2};
    /* The last is no seat, but what may lie behind them. */
    for (int node = 0; node <= roster->nodes; node++)
        roster->seats[node] = (struct keel_seat){.member = 1, .node = node, .place = node - 1};
    assert_ptr_equal(keel_scene_holder((struct keel_scene){roster, &view}, 1), &roster->seats[2]);
    assert_null(keel_scene_holder((struct keel_scene){roster, &view}, 2));
    free(roster);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_place_that_the_job_has_no_more_has_no_holder),
        cmocka_unit_test_setup_teardown(
            a_last_save_of_a_retracted_snapshot_is_tried_again_in_the_same_directory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(snapshots_of_the_last_shape_are_not_saved_alone, set_up, tear_down),
        cmocka_unit_test_setup_teardown(probes_may_overlap, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
