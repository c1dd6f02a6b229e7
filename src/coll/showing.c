/* Showing on the page what a rank waits for, so that the agents can follow the waits to their cause.
 *
 * A rank that waits across nodes also pings its peer, which answers when it waits itself. That tells a broken
 * link from two ranks that wait for each other. */
#include "coll/notices.h"

#include "base/clock.h"

#define PING_AFTER (100 * KEEL_MS)
#define PING_AGAIN KEEL_SECOND
/* A rank that waits looks, and answers, several times within this. */
#define TIME_TO_LOOK (2 * KEEL_SECOND)

static void ping_if_due(struct keel_engine *engine, int peer, int64_t now)
{
    struct keel_page *page = engine->page;
    if (engine->ping.peer != peer || engine->ping.due_ns == 0) {
        engine->ping.peer = peer;
        engine->ping.due_ns = now + PING_AFTER;
        page->wait.pinged_ns = now;
    } else if (now >= engine->ping.due_ns) {
        engine->ping.due_ns = KEEL_NEVER;
        page->wait.pinged_ns = now;
        keel_post_notify(engine->post, peer, &(struct notice){.kind = PING}, sizeof(struct notice));
    }
}

void keel_engine_on_pong(struct keel_engine *engine, int sender)
{
    if (sender != engine->ping.peer || engine->ping.due_ns != KEEL_NEVER)
        return;
    engine->ping.due_ns = keel_now() + PING_AGAIN;
    engine->page->wait.pinged_ns = 0;
}

static void stop_pinging(struct keel_engine *engine)
{
    engine->ping.due_ns = 0;
    engine->page->wait.pinged_ns = 0;
}

static void show(struct keel_engine *engine, enum keel_wait kind, int peer, bool for_world)
{
    struct keel_page *page = engine->page;
    int64_t now = keel_now();
    if (kind == KEEL_WAIT_PEER && !keel_board_page(engine->board, peer))
        ping_if_due(engine, peer, now);
    else
        stop_pinging(engine);
    page->wait.awaited = peer;
    page->wait.for_world = for_world;
    page->wait.broken = engine->post && keel_post_has_failed(engine->post);
    page->wait.looked_ns = now;
    page->wait.kind = kind;
    engine->showing = true;
}

void keel_engine_show_wait(struct keel_engine *engine, enum keel_wait kind,
                           const struct keel_request *request)
{
    if (request && request->lane->spans && !keel_post_has_met(engine->post))
        kind = KEEL_WAIT_ADDRESSES;
    show(engine, kind, request ? request->lane->awaited : engine->rank,
         request && request->lane == &request->group->lane && request->group->size == engine->board->world);
}

void keel_engine_show_rank(struct keel_engine *engine, int peer)
{
    show(engine, KEEL_WAIT_PEER, peer, false);
}

bool keel_engine_sees_waiting(const struct keel_engine *engine, int peer, int64_t now)
{
    const struct keel_page *waiter = engine->page;
    for (int hops = 0; hops < engine->board->ranks; hops++) {
        const struct keel_page *page = keel_board_page(engine->board, peer);
        if (!page) {
            int64_t pinged_ns = waiter->wait.pinged_ns;
            return !pinged_ns || now - pinged_ns < TIME_TO_LOOK;
        }
        if (page->wait.kind == KEEL_WAIT_NONE || now - page->wait.looked_ns >= TIME_TO_LOOK)
            return false;
        waiter = page;
        peer = page->wait.awaited;
    }
    return true;
}

void keel_engine_hide_wait(struct keel_engine *engine)
{
    engine->page->wait.kind = KEEL_WAIT_NONE;
    engine->page->wait.ended++;
    engine->showing = false;
    stop_pinging(engine);
}
