/* The board's protocols, between processes that sleep, race and get killed. A wake-up that is lost leaves a
 * process asleep until the deadline, which ends the test. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "../random.h"
#include "base/proc.h"
#include "base/streaming.h"
#include "board/bell.h"
#include "board/board.h"
#include "fabric/ring.h"

#define RANKS 3
#define DEADLINE_S 120
#define CAPACITY 1000

static struct keel_board *board;
static struct keel_ring *rings[RANKS];

static void *share(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_ptr_not_equal(memory, MAP_FAILED);
    return memory;
}

static int make_board(void **state)
{
    (void)state;
    alarm(DEADLINE_S);
    board = share(keel_board_size(RANKS, 1));
    keel_board_init(board, (struct keel_layout){0, 1, (const int32_t[]){0, RANKS}}, true);
    for (int rank = 0; rank < RANKS; rank++)
        rings[rank] = share(keel_ring_size(CAPACITY));
    return 0;
}

static int drop_board(void **state)
{
    (void)state;
    for (int rank = 0; rank < RANKS; rank++)
        munmap(rings[rank], keel_ring_size(CAPACITY));
    return munmap(board, keel_board_size(RANKS, 1));
}

static pid_t start(bool (*run)(int rank), int rank)
{
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0)
        _exit(prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || !run(rank));
    return pid;
}

static void finish(pid_t pid, int expected)
{
    int status;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_int_equal(status, expected);
}

static void run_ranks(bool (*run)(int rank))
{
    pid_t pids[RANKS];
    for (int rank = 0; rank < RANKS; rank++)
        pids[rank] = start(run, rank);
    for (int rank = 0; rank < RANKS; rank++)
        finish(pids[rank], 0);
}

#define SLEEP_UNTIL(bell, condition)                                                                         \
    for (uint32_t ticket; ticket = keel_bell_arm(bell), !(condition);)                                       \
    keel_bell_sleep(bell, ticket, KEEL_NEVER)

static void ring(_Atomic uint32_t *bell)
{
    keel_bell_fence();
    keel_bell_ring(bell);
}

static bool is_asleep(pid_t pid)
{
    char stat[KEEL_PROC_STAT_SIZE];
    return keel_proc_read(pid, "stat", stat, sizeof stat) && strstr(stat, ") S ");
}

static void await_sleep(pid_t pid, const _Atomic uint32_t *bell)
{
    while (!(*bell & 1) || !is_asleep(pid))
        usleep(100);
}

static bool take_turns(int rank)
{
    _Atomic uint64_t *turn = &board->saved_step;
    for (uint64_t own = (uint64_t)rank; own < 30000; own += RANKS) {
        SLEEP_UNTIL(&board->courier_bell, atomic_load_explicit(turn, memory_order_relaxed) == own);
        atomic_store_explicit(turn, own + 1, memory_order_relaxed);
        ring(&board->courier_bell);
    }
    return true;
}

static void no_ring_is_lost_among_several_sleepers(void **state)
{
    (void)state;
    run_ranks(take_turns);
    assert_int_equal(board->saved_step, 30000);
}

static bool await_fault(int rank)
{
    struct keel_error err;
    SLEEP_UNTIL(&board->pages[rank].bell, board->epoch != 1);
    return keel_board_fail(board, &err) == KEEL_EPEER && strstr(err.text, "the first fault");
}

static void an_epoch_wakes_even_those_whose_ringer_has_died(void **state)
{
    (void)state;
    pid_t pids[RANKS];
    for (int rank = 0; rank < RANKS; rank++)
        await_sleep(pids[rank] = start(await_fault, rank), &board->pages[rank].bell);
    board->pages[0].bell++; /* as far as that ringer came */
    keel_board_set_root(board, "the first fault");
    keel_board_set_root(board, "one that follows from it");
    keel_board_set_epoch(board, 2);
    for (int rank = 0; rank < RANKS; rank++)
        finish(pids[rank], 0);
}

static size_t make_payload(char payload[CAPACITY], uint64_t round)
{
    struct random random = {round + 1};
    size_t size = 1 + random_below(&random, round % 2 ? CAPACITY : KEEL_SLOT_TINY);
    for (size_t i = 0; i < size; i++)
        payload[i] = (char)(round + i);
    return size;
}

static void write_round(uint64_t round, const char *payload, size_t size)
{
    struct keel_slot *slot = keel_ring_slot(rings[0], CAPACITY, round);
    for (int reader = 1; reader < RANKS; reader++)
        SLEEP_UNTIL(&board->pages[0].bell, round < keel_ring_consumed(rings[reader]) + KEEL_RING_SLOTS);
    keel_copy_streaming(keel_slot_payload(slot, size), payload, size);
    slot->label.call.count = size;
    keel_slot_publish(slot, round);
    keel_board_ring_all(board);
}

static bool read_round(int rank, uint64_t round, const char *payload, size_t size)
{
    struct keel_slot *slot = keel_ring_slot(rings[0], CAPACITY, round);
    SLEEP_UNTIL(&board->pages[rank].bell, keel_slot_holds(slot, round));
    bool same = slot->label.call.count == size && memcmp(keel_slot_payload(slot, size), payload, size) == 0;
    keel_ring_consume(rings[rank], round);
    ring(&board->pages[0].bell);
    return same;
}

static bool broadcast(int rank)
{
    bool same = true;
    for (uint64_t round = 0; round < 20000; round++) {
        char payload[CAPACITY];
        size_t size = make_payload(payload, round);
        if (rank == 0)
            write_round(round, payload, size);
        else
            same &= read_round(rank, round, payload, size);
    }
    return same;
}

static void every_reader_of_a_ring_gets_every_round_whole(void **state)
{
    (void)state;
    run_ranks(broadcast);
}

static bool note_calls(int rank)
{
    struct keel_page *page = &board->pages[rank];
    for (uint64_t number = 0; board->epoch == 1; number++) {
        keel_page_note_call(
            page, (struct keel_call_note){.group = number, .call.count = number, .number = (uint32_t)number});
        keel_page_note_finish(page, number, true, true);
    }
    return true;
}

/* Returns how many the copy has. */
static uint64_t check_notes(const struct keel_page *page)
{
    struct keel_page copy;
    keel_page_copy(&copy, page);
    uint64_t oldest = keel_page_oldest_call(&copy);
    for (uint64_t number = oldest; number < copy.calls; number++) {
        const struct keel_call_note *note = &copy.recent[number % KEEL_RECENT_CALLS];
        assert_int_equal(note->group, number);
        assert_int_equal(note->call.count, number);
        assert_int_equal(note->number, (uint32_t)number);
        assert_true(note->finished ? note->failed && note->ended == note->began : number == copy.calls - 1);
    }
    return copy.calls - oldest;
}

static void notes_are_whole_while_their_rank_runs_and_once_it_is_killed(void **state)
{
    (void)state;
    struct keel_page *page = &board->pages[0];
    for (int life = 0; life < 50; life++) {
        keel_page_reset(page);
        pid_t pid = start(note_calls, 0);
        while (page->calls < KEEL_RECENT_CALLS)
            usleep(100);
        for (int look = 0; look < 200; look++)
            check_notes(page);
        kill(pid, SIGKILL);
        finish(pid, SIGKILL);
        assert_in_range(check_notes(page), KEEL_RECENT_CALLS - 1, KEEL_RECENT_CALLS);
    }
}

static void a_note_that_was_being_written_is_left_out(void **state)
{
    (void)state;
    struct keel_page *page = &board->pages[0];
    for (int i = 0; i < 100; i++)
        keel_page_note_finish(page, keel_page_note_call(page, (struct keel_call_note){0}), false, true);
    assert_int_equal(keel_page_oldest_call(page), 100 - KEEL_RECENT_CALLS);
    page->noting++;
    page->recent[100 % KEEL_RECENT_CALLS].finished = false;
    assert_int_equal(keel_page_oldest_call(page), 101 - KEEL_RECENT_CALLS);
    assert_null(keel_page_open_call(page));
}

static bool live_in_a_step(int rank)
{
    struct keel_page *page = &board->pages[rank];
    keel_page_hold(page);
    page->step = 17;
    page->phase = KEEL_PHASE_STEP;
    keel_page_note_call(page, (struct keel_call_note){.call.kind = KEEL_CALL_ALLREDUCE});
    SLEEP_UNTIL(&page->bell, board->ending);
    return true;
}

/* With robust futexes, taking the mutex is all the waiting that it takes. */
static void a_killed_rank_leaves_its_page_to_the_next(void **state)
{
    (void)state;
    struct keel_page *page = &board->pages[1];
    for (int life = 0; life < 2; life++) {
        char text[100];
        keel_page_reset(page);
        page->bell = 0;
        pid_t pid = start(live_in_a_step, 1);
        await_sleep(pid, &page->bell);
        kill(pid, SIGKILL);
        keel_page_hold(page);
        keel_page_describe(page, text, sizeof text);
        keel_page_release(page);
        assert_string_equal(text, "in step 17, inside all-reduce");
        finish(pid, SIGKILL);
    }
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, make_board, drop_board)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(no_ring_is_lost_among_several_sleepers),
        TEST(an_epoch_wakes_even_those_whose_ringer_has_died),
        TEST(every_reader_of_a_ring_gets_every_round_whole),
        TEST(notes_are_whole_while_their_rank_runs_and_once_it_is_killed),
        TEST(a_note_that_was_being_written_is_left_out),
        TEST(a_killed_rank_leaves_its_page_to_the_next),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
