/* Waiting: spin while the peer is likely running, then yield, then sleep until the bell rings. */
#include "coll/internal.h"

#include <sched.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "board/bell.h"

#define SPINS 256
#define YIELD_FOR (200 * KEEL_US)
/* No ring is ever missed; this only bounds how long a dead agent goes unnoticed. */
#define LONGEST_SLEEP (200 * KEEL_MS)

struct pace {
    int spins;
    int64_t patience_ns; /* to go on yielding for, past the usual */
    int64_t sleep_from;  /* 0 until the spinning is over */
    int64_t paused_at;   /* when the last pause past the spinning began, unless that was a sleep */
    int64_t yielded_ns;  /* not yet on the page */
    bool armed;
    uint32_t ticket;
    int64_t longest_sleep; /* that the net allows */
};

static void sleep_on_bell(struct keel_engine *engine, uint32_t ticket, int64_t left)
{
    keel_bell_sleep(&engine->page->bell, ticket, KEEL_LESSER(left, LONGEST_SLEEP));
    if (engine->page->bell == ticket && keel_client_lost(engine->client))
        engine->orphaned = true;
}

/* With the engine locked. A caller that only polls never sleeps, and its next call is to fail. */
static void look_for_agent(struct keel_engine *engine)
{
    int64_t now = keel_now();
    if (now < engine->agent_look_due_ns)
        return;
    engine->agent_look_due_ns = now + LONGEST_SLEEP;
    if (keel_client_lost(engine->client))
        engine->orphaned = true;
}

static bool may_spin(const struct keel_engine *engine, const struct pace *pace)
{
    return !engine->board->crowded && pace->spins < SPINS;
}

/* Pause once, with the engine unlocked. Returns false at the deadline. */
static bool pause_once(struct keel_engine *engine, struct pace *pace, int64_t deadline)
{
    if (deadline > 0 && may_spin(engine, pace)) {
        pace->spins++;
        keel_relax();
        return true;
    }
    int64_t now = keel_now();
    if (now >= deadline)
        return false;
    if (!pace->sleep_from)
        pace->sleep_from = now + YIELD_FOR + pace->patience_ns;
    pace->yielded_ns = pace->paused_at ? now - pace->paused_at : 0;
    pace->paused_at = pace->armed ? 0 : now;
    if (now < pace->sleep_from) {
        sched_yield();
    } else if (!pace->armed) {
        pace->ticket = keel_bell_arm(&engine->page->bell);
        pace->armed = true;
    } else {
        sleep_on_bell(engine, pace->ticket, KEEL_LESSER(deadline - now, pace->longest_sleep));
        pace->armed = false;
    }
    return true;
}

static int64_t longest_sleep(struct keel_engine *engine)
{
    int64_t longest = engine->post ? keel_post_rest(engine->post) : KEEL_NEVER;
    return engine->checks.monitor_ns ? KEEL_LESSER(longest, engine->checks.monitor_ns / 4) : longest;
}

/* With the engine locked. However many threads sleep at once, the time counts once. */
static void tally(struct keel_engine *engine, int sleepers_more, int64_t yielded_ns)
{
    _Atomic int64_t *tally_ns = &engine->page->wait.tally_ns;
    bool was_idle = engine->tallied_sleepers == 0;
    engine->tallied_sleepers += sleepers_more;
    if (!was_idle && engine->tallied_sleepers > 0)
        return;
    int64_t more_ns = sleepers_more ? -sleepers_more * keel_now() : yielded_ns;
    atomic_store_explicit(tally_ns, *tally_ns + more_ns, memory_order_relaxed);
}

static bool pause_unlocked(struct keel_engine *engine, struct pace *pace, int64_t deadline)
{
    bool sleeping = pace->armed;
    if (sleeping) {
        pace->longest_sleep = longest_sleep(engine);
        tally(engine, 1, 0);
    }
    engine->sleepers += sleeping;
    pthread_mutex_unlock(&engine->lock);
    bool patient = pause_once(engine, pace, deadline);
    pthread_mutex_lock(&engine->lock);
    engine->sleepers -= sleeping;
    if (sleeping || pace->yielded_ns)
        tally(engine, -sleeping, pace->yielded_ns);
    pace->yielded_ns = 0;
    return patient;
}

static bool seems_absent(const struct keel_page *page)
{
    return page->exited || page->phase == KEEL_PHASE_LEAVING;
}

/* The awaited rank had exited, or was leaving the loop, before the look that found nothing from it. */
static void miss(struct keel_request *request, int peer)
{
    struct keel_engine *engine = request->engine;
    struct keel_page *page = keel_board_page(engine->board, peer);
    if (page->exited && !request->told_absent) {
        keel_engine_tell_absent(engine, peer);
        request->told_absent = true;
    } else if (!page->exited && engine->page->phase != KEEL_PHASE_LEAVING && !page->missed) {
        page->missed = true;
        keel_bell_fence();
        keel_bell_ring(&page->bell);
    }
}

/* Look for the peer's absence first and for its data second, since it publishes before it goes. */
static bool progress_watching_page(struct keel_request *request)
{
    struct keel_engine *engine = request->engine;
    int peer = request->lane->awaited;
    bool absent = seems_absent(keel_board_page(engine->board, peer));
    uint32_t stamp = keel_watched_stamp(request);
    bool closed = keel_has_closed(engine, peer, stamp);
    bool moved = keel_engine_progress(engine);
    if (moved || request->status != KEEL_PENDING || request->lane->awaited != peer)
        return moved;
    if (absent)
        miss(request, peer);
    else if (closed)
        keel_request_unmatched(request, stamp);
    return false;
}

static bool progress_watching(struct keel_request *request)
{
    struct keel_engine *engine = request->engine;
    if (engine->post)
        keel_engine_attend(engine);
    bool moved = request->lane->spans ? keel_engine_progress(engine) : progress_watching_page(request);
    if (engine->post && request->status == KEEL_PENDING)
        keel_engine_inquire(engine, request->lane);
    if (!moved && request->status == KEEL_PENDING)
        keel_engine_show_wait(engine, KEEL_WAIT_PEER, request);
    if (request->status == KEEL_PENDING && request->group->in_doubt)
        keel_group_doubt(request->group, request->lane->awaited);
    if (engine->checks.monitor_ns && request->status == KEEL_PENDING)
        keel_request_monitor(request);
    return moved;
}

bool keel_request_await(struct keel_request *request, int64_t deadline, const _Atomic bool *give_up)
{
    struct keel_engine *engine = request->engine;
    struct pace pace = {0};
    for (bool patient = true; request->status == KEEL_PENDING && patient;) {
        bool watch = pace.armed || deadline == 0;
        if (watch ? progress_watching(request) : keel_engine_progress(engine))
            pace = (struct pace){0};
        if (request->status != KEEL_PENDING || (give_up && *give_up))
            break;
        request->brief &= may_spin(engine, &pace);
        patient = pause_unlocked(engine, &pace, deadline);
    }
    if (request->status == KEEL_PENDING)
        look_for_agent(engine);
    return request->status != KEEL_PENDING;
}

void keel_engine_close_stamp(struct keel_engine *engine)
{
    struct pace pace = {0};
    pthread_mutex_lock(&engine->lock);
    while (engine->busy) {
        if (pace.armed ? progress_watching(engine->busy->head) : keel_engine_progress(engine))
            pace = (struct pace){0};
        if (!engine->busy)
            break;
        pause_unlocked(engine, &pace, KEEL_NEVER);
    }
    if (engine->stamp != KEEL_STAMP_BETWEEN)
        engine->page->closed = keel_closing(engine, engine->stamp);
    engine->stamp = engine->open_stamp = KEEL_STAMP_BETWEEN;
    pthread_mutex_unlock(&engine->lock);
}

static void tally_unlocked(struct keel_engine *engine, int sleepers_more)
{
    pthread_mutex_lock(&engine->lock);
    tally(engine, sleepers_more, 0);
    pthread_mutex_unlock(&engine->lock);
}

int keel_engine_await(struct keel_engine *engine, enum keel_wait kind, bool (*done)(void *context),
                      void *context, int64_t deadline, struct keel_error *err)
{
    for (;;) {
        uint32_t ticket = keel_bell_arm(&engine->page->bell);
        pthread_mutex_lock(&engine->lock);
        if (engine->post)
            keel_engine_attend(engine);
        keel_engine_progress(engine);
        int64_t longest = longest_sleep(engine);
        int rc = keel_engine_check(engine, err);
        bool over = rc != KEEL_OK || done(context);
        if (!over)
            keel_engine_show_wait(engine, kind, NULL);
        else if (engine->showing)
            keel_engine_hide_wait(engine);
        pthread_mutex_unlock(&engine->lock);
        if (over)
            return rc;
        int64_t left = deadline - keel_now();
        if (left <= 0)
            return KEEL_PENDING;
        tally_unlocked(engine, 1);
        sleep_on_bell(engine, ticket, KEEL_LESSER(left, longest));
        tally_unlocked(engine, -1);
    }
}

int keel_engine_await_rank(struct keel_engine *engine, struct keel_awaiting *awaiting, struct keel_error *err)
{
    struct pace pace = {.patience_ns = awaiting->busy_ns};
    bool shown = false;
    int rc;
    pthread_mutex_lock(&engine->lock);
    for (bool patient = true;;) {
        bool has_lasted = pace.armed || awaiting->deadline == 0;
        if ((rc = keel_awaiting_look(engine, awaiting, has_lasted, err)) != KEEL_PENDING)
            break;
        shown |= has_lasted;
        bool wakes = awaiting->wake_at && awaiting->wake_at < awaiting->deadline;
        if (!patient || awaiting->deadline == 0)
            break;
        patient = pause_unlocked(engine, &pace, wakes ? awaiting->wake_at : awaiting->deadline) || wakes;
    }
    if (rc == KEEL_PENDING)
        look_for_agent(engine);
    if (shown || engine->showing)
        keel_awaiting_end(engine, rc);
    pthread_mutex_unlock(&engine->lock);
    return rc;
}
