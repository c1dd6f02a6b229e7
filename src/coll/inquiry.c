/* What a wait reads on a local peer's page, it must ask of a peer across nodes.
 *
 * A lane that has been quiet for a while asks the rank that it awaits, which answers when it waits itself.
 * The answer follows all that the peer has sent before, and counts only once the lane has stayed quiet for
 * another while. If the peer only waits for a third rank, its own lane asks that one. */
#include "coll/notices.h"

#include <stdlib.h>

#include "base/clock.h"
#include "board/bell.h"

#define ASK_AFTER (50 * KEEL_MS)
#define TELL_AFTER KEEL_SECOND
/* Time in which this process did not look does not count: what it awaits may be at its door. */
#define LONGEST_GAP (250 * KEEL_MS)

static bool has_called(const struct keel_engine *engine, const struct notice *question)
{
    const struct keel_group *group = engine->groups;
    while (group && !(group->spanning && group->name == question->name))
        group = group->next;
    if (!group)
        return false;
    if (question->call == KEEL_CALL_SEND || question->call == KEEL_CALL_RECV)
        return keel_pipe_is_busy(group, question->asker, question->call == KEEL_CALL_RECV);
    return group->called >= question->called;
}

static enum finding own_finding(const struct keel_engine *engine, const struct notice *question)
{
    if (has_called(engine, question))
        return CALLING;
    if (engine->page->phase == KEEL_PHASE_LEAVING)
        return LEAVING;
    return keel_has_closed(engine, engine->rank, question->stamp) ? CLOSED : UNKNOWN;
}

static void take_answer(struct keel_engine *engine, const struct notice *answer)
{
    for (struct keel_lane *lane = engine->busy; lane; lane = lane->next_busy)
        if (lane->inquiry.findings && lane->inquiry.serial == answer->serial)
            lane->inquiry.findings[answer->member] = (uint8_t)answer->finding;
}

void keel_engine_attend(struct keel_engine *engine)
{
    struct notice notice;
    bool moved = false;
    if (keel_post_progress(engine->post, &moved, NULL) != KEEL_OK)
        return;
    for (int sender; (sender = keel_post_next_notice(engine->post, &notice, sizeof notice)) >= 0;) {
        if (notice.kind == QUESTION) {
            notice.kind = ANSWER;
            notice.finding = own_finding(engine, &notice);
            keel_post_notify(engine->post, sender, &notice, sizeof notice);
        } else if (notice.kind == ANSWER) {
            take_answer(engine, &notice);
        } else if (notice.kind == PING) {
            keel_post_notify(engine->post, sender, &(struct notice){.kind = PONG}, sizeof notice);
        } else if (notice.kind == PONG) {
            keel_engine_on_pong(engine, sender);
        } else if (engine->page->phase == KEEL_PHASE_LEAVING) {
            engine->page->missed = true;
            keel_engine_ring(engine, engine->rank);
        }
    }
}

static void ask(struct keel_lane *lane, int member, uint32_t stamp)
{
    const struct keel_group *group = lane->head->group;
    struct notice question = {QUESTION,    lane->head->op.kind, stamp,
                              member,      group->rank,         UNKNOWN,
                              group->name, group->called,       lane->inquiry.serial};
    keel_post_notify(lane->engine->post, group->members[member], &question, sizeof question);
    lane->inquiry.findings[member] = ASKED;
}

/* Who is to blame depends on how many have called the collective. Returns whether that is known. */
static bool take_census(struct keel_lane *lane, uint32_t stamp)
{
    const struct keel_group *group = lane->head->group;
    uint8_t *findings = lane->inquiry.findings;
    bool complete = true;
    findings[group->rank] = CALLING;
    for (int member = 0; member < group->size; member++) {
        if (findings[member] == UNKNOWN || findings[member] == LEAVING)
            ask(lane, member, stamp);
        complete &= findings[member] != ASKED;
    }
    return complete;
}

static int awaited_member(const struct keel_lane *lane)
{
    const struct keel_group *group = lane->head->group;
    int member = 0;
    while (group->members[member] != lane->awaited)
        member++;
    return member;
}

/* Returns whether the lane's group has failed. */
static bool follow_up(struct keel_lane *lane)
{
    struct keel_engine *engine = lane->engine;
    struct keel_inquiry *inquiry = &lane->inquiry;
    struct keel_request *request = lane->head;
    const struct keel_page *page = keel_board_page(engine->board, lane->awaited);
    uint32_t stamp = keel_watched_stamp(request);
    if (page && page->phase != KEEL_PHASE_LEAVING && !keel_has_closed(engine, lane->awaited, stamp))
        return false;
    if (!inquiry->findings && !(inquiry->findings = calloc((size_t)request->group->size, 1)))
        return false;
    int member = awaited_member(lane);
    enum finding finding = inquiry->findings[member];
    bool confirmed = finding == inquiry->last_finding;
    inquiry->last_finding = (uint8_t)finding;
    /* A pipe's other end may have been busy with another message. */
    if (finding == UNKNOWN || (finding == CALLING && lane != &request->group->lane)) {
        ask(lane, member, stamp);
    } else if (finding == LEAVING && confirmed) {
        if (engine->page->phase != KEEL_PHASE_LEAVING && !engine->all_have_left)
            keel_post_notify(engine->post, lane->awaited, &(struct notice){.kind = MISSED},
                             sizeof(struct notice));
        ask(lane, member, stamp);
    } else if (finding == CLOSED && confirmed) {
        bool blames = lane == &request->group->lane && request->label.stamp != KEEL_STAMP_EPILOGUE;
        if (blames && !take_census(lane, stamp))
            return false;
        keel_request_unmatched(request, stamp);
        return true;
    }
    return false;
}

/* The agent believes it of a local rank, whose last messages must therefore have been looked for since. */
static void tell_absent(struct keel_lane *lane)
{
    const struct keel_page *page = keel_board_page(lane->engine->board, lane->awaited);
    struct keel_inquiry *inquiry = &lane->inquiry;
    if (page ? inquiry->saw_exit && inquiry->told == 0 : inquiry->quiet >= inquiry->told + TELL_AFTER) {
        keel_engine_tell_absent(lane->engine, lane->awaited);
        inquiry->told = inquiry->quiet;
    }
    inquiry->saw_exit = page && page->exited;
}

static bool inquire(struct keel_lane *lane, int64_t now)
{
    struct keel_inquiry *inquiry = &lane->inquiry;
    if (inquiry->looked_at == 0) {
        inquiry->serial = ++lane->engine->inquiries;
        inquiry->looked_at = now;
    }
    if (now - inquiry->looked_at < ASK_AFTER)
        return false;
    inquiry->quiet += KEEL_LESSER(now - inquiry->looked_at, LONGEST_GAP);
    inquiry->looked_at = now;
    tell_absent(lane);
    return lane->needs_call && follow_up(lane);
}

void keel_engine_inquire(struct keel_engine *engine, const struct keel_lane *waited_in)
{
    int64_t now = keel_now();
    for (struct keel_lane *lane = engine->busy; lane; lane = lane->next_busy) {
        /* Others may wait for this rank to pass on a collective that it does not wait for itself. */
        bool watched = lane == waited_in || lane->advance == keel_spanning_advance;
        if (lane->spans && watched && lane->head && lane->awaited != engine->rank && inquire(lane, now))
            return;
    }
}
