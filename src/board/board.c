#include "board/board.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "board/bell.h"

#define TRIES_TO_COPY 4

const char *keel_strategy_name(enum keel_strategy strategy)
{
    static const char *const names[KEEL_STRATEGIES] = {"none",    "retry", "recover", "migrate", "downgrade",
                                                       "upgrade", "dump",  "exit",    "pause",   "resume"};
    return names[(unsigned)strategy < KEEL_STRATEGIES ? strategy : KEEL_STRATEGY_NONE];
}

size_t keel_board_size(int ranks, int nodes)
{
    return sizeof(struct keel_board) + (size_t)ranks * sizeof(struct keel_page) +
           ((size_t)nodes + 1) * sizeof(int32_t);
}

int keel_node_of(const int32_t *first_ranks, int nodes, int rank)
{
    int low = 0, high = nodes;
    while (high - low > 1) {
        int middle = low + (high - low) / 2;
        *(first_ranks[middle] <= rank ? &low : &high) = middle;
    }
    return low;
}

/* The C library takes them for granted, and a dead rank's mutex would then stay locked. */
static bool has_robust_futexes(void)
{
    void *list;
    size_t size;
    return syscall(SYS_get_robust_list, 0, &list, &size) == 0 || errno != ENOSYS;
}

void keel_board_init(struct keel_board *board, struct keel_layout layout, bool crowded)
{
    int ranks = layout.first_ranks[layout.node + 1] - layout.first_ranks[layout.node];
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    board->ranks = ranks;
    board->first_rank = layout.first_ranks[layout.node];
    board->world = layout.first_ranks[layout.nodes];
    board->node = layout.node;
    board->nodes = layout.nodes;
    memcpy(board->pages + ranks, layout.first_ranks, ((size_t)layout.nodes + 1) * sizeof(int32_t));
    board->agent = getpid();
    board->crowded = crowded;
    board->born = keel_moment_now();
    board->epoch = 1;
    board->keep_from = KEEL_NO_STEP;
    for (int rank = 0; rank < ranks; rank++) {
        struct keel_page *page = &board->pages[rank];
        page->has_life = has_robust_futexes() && pthread_mutex_init(&page->life, &robust) == 0;
        page->held[0] = page->held[1] = KEEL_NO_STEP;
        keel_page_reset(page);
    }
    pthread_mutexattr_destroy(&robust);
}

void keel_board_ring_all(struct keel_board *board)
{
    keel_bell_fence();
    for (int rank = 0; rank < board->ranks; rank++)
        keel_bell_ring(&board->pages[rank].bell);
    keel_bell_ring(&board->courier_bell);
}

void keel_board_set_epoch(struct keel_board *board, uint32_t epoch)
{
    board->epoch = epoch;
    for (int rank = 0; rank < board->ranks; rank++)
        keel_bell_rouse(&board->pages[rank].bell);
    keel_bell_rouse(&board->courier_bell);
}

void keel_board_end(struct keel_board *board)
{
    board->ending = true;
    keel_board_set_epoch(board, 0);
}

void keel_board_set_root(struct keel_board *board, const char *message)
{
    if (board->root_serial & 1)
        return;
    snprintf(board->root, sizeof board->root, "%s", message);
    board->root_serial++;
}

void keel_board_clear_root(struct keel_board *board)
{
    board->root_serial += board->root_serial & 1;
}

int keel_board_fail(const struct keel_board *board, struct keel_error *err)
{
    bool ending = board->ending;
    int code = ending ? KEEL_EENDED : KEEL_EPEER;
    if (board->root_serial & 1)
        return keel_fail(err, code, "%s: %.*s", ending ? "the job is being ended" : "this step is abandoned",
                         (int)sizeof board->root, board->root);
    if (ending && *board->last_words)
        return keel_fail(err, code, "the job is being ended: %s", board->last_words);
    return keel_fail(err, code, "%s",
                     ending ? "the job is being ended; `keel run` says why"
                            : "another rank failed; this step is abandoned");
}

void keel_board_resume(struct keel_board *board, struct keel_resume resume)
{
    keel_board_clear_root(board);
    board->resume_generation = resume.generation;
    board->resume_frontier = resume.frontier;
    board->resume_halt = resume.halt;
    board->resumed_epoch = board->epoch;
    keel_board_ring_all(board);
}

int64_t keel_board_busy_until(const struct keel_board *board)
{
    int64_t latest = 0;
    for (int rank = 0; rank < board->ranks; rank++) {
        int64_t until = board->pages[rank].busy_until_ns;
        latest = KEEL_GREATER(latest, until);
    }
    return latest;
}

void keel_page_reset(struct keel_page *page)
{
    page->section[0] = '\0';
    page->busy_until_ns = 0;
    page->exited = false;
    page->missed = false;
    page->has_ledger = false;
    page->summons = 0;
    page->closed = 0;
    page->overwriting = 0;
    page->phase = KEEL_PHASE_STARTING;
    page->step = KEEL_NO_STEP;
    page->calls = page->noting = 0;
    page->wait.tally_ns = 0;
    page->wait.kind = KEEL_WAIT_NONE;
}

void keel_page_hold(struct keel_page *page)
{
    if (page->has_life && pthread_mutex_lock(&page->life) == EOWNERDEAD)
        pthread_mutex_consistent(&page->life);
}

void keel_page_release(struct keel_page *page)
{
    if (page->has_life)
        pthread_mutex_unlock(&page->life);
}

/* Returns how many notes may have been overwritten meanwhile. */
static uint64_t copy_once(struct keel_page *copy, const struct keel_page *page)
{
    uint64_t calls = page->calls;
    memcpy(copy, page, sizeof *copy);
    atomic_thread_fence(memory_order_acquire);
    for (int i = 0; i < KEEL_RECENT_CALLS; i++) {
        copy->recent[i].ended = page->recent[i].ended;
        copy->recent[i].failed = page->recent[i].failed;
    }
    atomic_thread_fence(memory_order_acquire);
    copy->noting = page->noting;
    copy->calls = calls;
    return copy->noting - calls;
}

void keel_page_copy(struct keel_page *copy, const struct keel_page *page)
{
    for (int tries = 1; copy_once(copy, page) > 1 && tries < TRIES_TO_COPY; tries++)
        continue;
}

uint64_t keel_page_oldest_call(const struct keel_page *page)
{
    uint64_t calls = page->calls, overwritten = page->noting - calls;
    uint64_t whole = KEEL_RECENT_CALLS - KEEL_LESSER(overwritten, KEEL_RECENT_CALLS);
    return calls - KEEL_LESSER(calls, whole);
}

/* The oldest call still in progress: the later ones only queue behind it. */
const struct keel_call *keel_page_open_call(const struct keel_page *page)
{
    uint64_t oldest = keel_page_oldest_call(page), count = page->calls - oldest;
    for (uint64_t number = oldest; number - oldest < KEEL_LESSER(count, KEEL_RECENT_CALLS); number++) {
        const struct keel_call_note *note = &page->recent[number % KEEL_RECENT_CALLS];
        if (!note->finished)
            return &note->call;
    }
    return NULL;
}

void keel_page_describe(const struct keel_page *page, char *text, size_t size)
{
    const struct keel_call *call = keel_page_open_call(page);
    const char *inside = call ? ", inside " : "", *name = call ? keel_call_name(call->kind) : "";
    uint64_t step = page->step;
    switch (atomic_load(&page->phase)) {
    case KEEL_PHASE_PROLOGUE:
        if (page->has_ledger)
            snprintf(text, size, "%s%s", call ? "inside " : "outside any collective", name);
        else
            snprintf(text, size, "before any step%s%s", inside, name);
        break;
    case KEEL_PHASE_RECOVERY:
        snprintf(text, size, "while it waited to begin a step");
        break;
    case KEEL_PHASE_STEP:
        snprintf(text, size, "in step %" PRIu64 "%s%s", step, inside, name);
        break;
    case KEEL_PHASE_SNAPSHOT:
        snprintf(text, size, "at the end of step %" PRIu64, step);
        break;
    case KEEL_PHASE_LEAVING:
    case KEEL_PHASE_EPILOGUE:
        snprintf(text, size, "after it left the loop%s%s", inside, name);
        break;
    default:
        text[0] = '\0';
    }
    if (page->section[0])
        keel_append(text, size, ", in section \"%.*s\"", (int)sizeof page->section, page->section);
}
