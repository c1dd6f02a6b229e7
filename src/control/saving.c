#include "control/controller.h"

#include <signal.h>
#include <stdlib.h>

static struct keel_saving *saving_of(const struct keel_cluster *c)
{
    return &c->controller->draft.head.saving;
}

static int place_count(const struct keel_controller *k)
{
    return k->draft.roster->places;
}

static void begin_round(struct keel_cluster *c, enum keel_saving_phase phase)
{
    saving_of(c)->phase = phase;
    saving_of(c)->round++;
    c->controller->draft.changed = true;
}

static void ask_holders(struct keel_controller *k, bool future_ones_too)
{
    free(k->poll.places);
    k->poll = (struct keel_poll){.places = keel_allocate((size_t)place_count(k), sizeof *k->poll.places)};
    for (int place = 0; place < place_count(k); place++) {
        if (k->holders[place] >= 0 || future_ones_too) {
            k->poll.places[place].state = KEEL_ASKED;
            k->poll.waiting++;
        }
    }
}

struct keel_save_result keel_saving_result(struct keel_saving *saving, enum keel_save_outcome outcome,
                                           struct keel_generation written)
{
    if (outcome == KEEL_SAVE_PUBLISHED) {
        saving->on_disk = written;
        saving->was_loaded = false;
    }
    bool worthwhile =
        saving->why == KEEL_SAVE_STOP || (saving->why == KEEL_SAVE_CRASH && !saving->was_loaded);
    bool is_found =
        outcome != KEEL_SAVE_FAILED && saving->on_disk.written_in && saving->retry != KEEL_RETRY_ELSEWHERE;
    return (struct keel_save_result){.why = saving->why,
                                     .outcome = outcome,
                                     .resumable = worthwhile && is_found,
                                     .was_loaded = saving->was_loaded,
                                     .on_disk = saving->on_disk};
}

/* The snapshots end with the job, so its last save is tried twice. */
bool keel_saving_tries_again(struct keel_saving *saving, enum keel_save_retry retry,
                             struct keel_save_result *result_out)
{
    if (saving->why < KEEL_SAVE_STOP || saving->retry || !retry)
        return false;
    *result_out = keel_saving_result(saving, KEEL_SAVE_FAILED, saving->chosen);
    result_out->retry = saving->retry = retry;
    return true;
}

/* `report`, which may be NULL, has the path or says what has failed. */
static struct keel_save_result announce_result(struct keel_cluster *c, enum keel_save_outcome outcome,
                                               const struct keel_item *report)
{
    struct keel_controller *k = c->controller;
    struct keel_saving *saving = saving_of(c);
    struct keel_save_result result = keel_saving_result(saving, outcome, saving->chosen);
    if (outcome == KEEL_SAVE_PUBLISHED)
        keel_recovery_note_checkpoint(k->recovery, KEEL_CHECKPOINT_SAVED);
    keel_draft_announce(&k->draft, (struct keel_item){.kind = KEEL_ITEM_SAVED, .saved = result},
                        report ? keel_item_text(report) : NULL, report ? report->size : 0);
    saving->concluded++;
    saving->why = saving->overtaken = KEEL_SAVE_NONE;
    return result;
}

static void finish(struct keel_cluster *c, enum keel_save_outcome outcome, const struct keel_item *report)
{
    struct keel_save_result result = announce_result(c, outcome, report);
    begin_round(c, KEEL_SAVING_IDLE);
    struct keel_ending *ending = &c->controller->draft.head.ending;
    if (result.why == KEEL_SAVE_RESIZE)
        c->controller->on_saved_to_resize(c, result.outcome);
    else if (result.why >= KEEL_SAVE_STOP)
        ending->status = KEEL_GREATER(ending->status, result.resumable ? KEEL_EXIT_SAVED : KEEL_EXIT_FAILED);
}

static void survey(struct keel_cluster *c)
{
    begin_round(c, KEEL_SAVING_SURVEY);
    ask_holders(c->controller, false);
    if (c->controller->poll.waiting == 0)
        finish(c, KEEL_SAVE_NOTHING, NULL);
}

static void fail(struct keel_cluster *c, const struct keel_item *report)
{
    struct keel_saving *saving = saving_of(c);
    struct keel_save_result result;
    if (!keel_saving_tries_again(saving, report->answer.retry, &result)) {
        finish(c, KEEL_SAVE_FAILED, report);
        return;
    }
    keel_draft_announce(&c->controller->draft, (struct keel_item){.kind = KEEL_ITEM_SAVED, .saved = result},
                        keel_item_text(report), report->size);
    saving->concluded++;
    survey(c);
}

static void begin(struct keel_cluster *c, enum keel_save_reason why, uint64_t due)
{
    struct keel_saving *saving = saving_of(c);
    if (why <= saving->why)
        return;
    if (saving->phase == KEEL_SAVING_PUBLISHING) {
        saving->overtaken = saving->overtaken ? saving->overtaken : saving->why;
        saving->why = why;
        begin_round(c, KEEL_SAVING_PUBLISHING);
        return;
    }
    saving->why = why;
    saving->chosen = (struct keel_generation){.step = due};
    if (saving->phase == KEEL_SAVING_LOADING)
        finish(c, KEEL_SAVE_NOTHING, NULL);
    else
        survey(c);
}

void keel_saving_begin(struct keel_cluster *c, enum keel_save_reason why)
{
    begin(c, why, 0);
}

/* The copies of a place that has snapshots itself may be overwritten at any time. */
static bool needs_stand_in(const struct keel_controller *k, int place)
{
    const struct keel_generation *own = k->poll.places[place].answer.own.slots;
    return !own[0].written_in && !own[1].written_in;
}

static struct keel_holding holding_of(const struct keel_controller *k, int place)
{
    return needs_stand_in(k, place) ? k->poll.places[(place + 1) % place_count(k)].answer.ward
                                    : k->poll.places[place].answer.own;
}

static bool is_whole(const struct keel_controller *k, struct keel_generation generation)
{
    for (int place = 0; place < place_count(k); place++)
        if (!keel_holding_has(holding_of(k, place), generation))
            return false;
    return true;
}

/* The newest whole generation; but the one that is due, if that is whole. */
static struct keel_generation choose(const struct keel_controller *k)
{
    const struct keel_saving *saving = &k->draft.head.saving;
    struct keel_generation best = {0};
    for (int i = 0; i < 2; i++) {
        struct keel_generation candidate = holding_of(k, 0).slots[i];
        if (!is_whole(k, candidate))
            continue;
        if (saving->why == KEEL_SAVE_DUE && saving->chosen.step && candidate.step == saving->chosen.step)
            return candidate;
        if (!best.written_in || candidate.step > best.step)
            best = candidate;
    }
    return best;
}

static void order_writing(struct keel_cluster *c, struct keel_generation generation)
{
    struct keel_controller *k = c->controller;
    saving_of(c)->chosen = generation;
    begin_round(c, KEEL_SAVING_WRITING);
    for (int place = 0; place < place_count(k); place++) {
        if (needs_stand_in(k, place))
            keel_draft_announce(
                &k->draft,
                (struct keel_item){.kind = KEEL_ITEM_STAND_IN, .stand_in = {saving_of(c)->round, place}},
                NULL, 0);
        if (k->poll.places[place].state == KEEL_ANSWERED) {
            k->poll.places[place].state = KEEL_ASKED;
            k->poll.waiting++;
        }
    }
}

static bool is_settled(const struct keel_controller *k)
{
    for (int place = 0; place < place_count(k); place++)
        if (k->poll.places[place].answer.unsettled)
            return false;
    return true;
}

static bool is_checkpoint_missed(const struct keel_controller *k)
{
    for (int place = 0; place < place_count(k); place++)
        if (k->poll.places[place].answer.misses_checkpoint)
            return true;
    return false;
}

/* Nodes stop at different times, so a snapshot that is still being written may be the only common one. */
static void conclude_survey(struct keel_cluster *c)
{
    struct keel_generation generation = choose(c->controller);
    if (keel_same_generation(generation, saving_of(c)->on_disk) && is_checkpoint_missed(c->controller))
        saving_of(c)->on_disk = (struct keel_generation){0};
    if (keel_same_generation(generation, saving_of(c)->on_disk))
        finish(c, KEEL_SAVE_NEEDLESS, NULL);
    else if (generation.written_in)
        order_writing(c, generation);
    else if (is_settled(c->controller))
        finish(c, KEEL_SAVE_NOTHING, NULL);
}

static void order_loading(struct keel_cluster *c, uint64_t ceiling)
{
    saving_of(c)->ceiling = ceiling;
    saving_of(c)->chosen.written_in = keel_recovery_course(c->controller->recovery)->epoch;
    begin_round(c, KEEL_SAVING_LOADING);
    ask_holders(c->controller, true);
}

void keel_saving_load(struct keel_cluster *c)
{
    struct keel_saving *saving = saving_of(c);
    if (c->controller->draft.head.ending.begun || !(c->options.resumes || saving->on_disk.written_in))
        return;
    if (saving->why)
        finish(c, KEEL_SAVE_NOTHING, NULL);
    order_loading(c, UINT64_MAX);
}

/* The last report has the path, if all have loaded the same. */
static void conclude_load(struct keel_cluster *c, const struct keel_item *report)
{
    struct keel_controller *k = c->controller;
    struct keel_saving *saving = saving_of(c);
    const struct keel_saving_answer *first = &k->poll.places[0].answer;
    uint64_t oldest = first->serial;
    bool alike = true;
    for (int place = 1; place < place_count(k); place++) {
        oldest = KEEL_LESSER(oldest, k->poll.places[place].answer.serial);
        alike &= k->poll.places[place].answer.serial == first->serial;
    }
    if (!alike) {
        order_loading(c, oldest + 1);
        return;
    }
    saving->was_loaded = saving->was_loaded || !saving->on_disk.written_in;
    saving->on_disk =
        (struct keel_generation){first->loaded.step, first->serial ? saving->chosen.written_in : 0};
    bool resized = first->loaded.world != keel_roster_world(k->draft.roster);
    keel_recovery_note_checkpoint(k->recovery, !first->serial ? KEEL_CHECKPOINT_NONE
                                               : resized      ? KEEL_CHECKPOINT_LOADED_RESIZED
                                                              : KEEL_CHECKPOINT_LOADED);
    if (first->serial)
        keel_draft_announce(&k->draft, (struct keel_item){.kind = KEEL_ITEM_LOADED, .loaded = first->loaded},
                            keel_item_text(report), report->size);
    begin_round(c, KEEL_SAVING_IDLE);
}

static void on_holders_answer(struct keel_cluster *c, int place, const struct keel_item *report)
{
    struct keel_poll *poll = &c->controller->poll;
    if (place == KEEL_NO_PLACE || poll->places[place].state == KEEL_UNASKED)
        return;
    poll->waiting -= poll->places[place].state == KEEL_ASKED;
    poll->places[place].state = KEEL_ANSWERED;
    poll->places[place].answer = report->answer;
    if (report->answer.failed && saving_of(c)->why)
        fail(c, report);
    else if (poll->waiting > 0)
        return;
    else if (saving_of(c)->phase == KEEL_SAVING_SURVEY)
        conclude_survey(c);
    else if (saving_of(c)->phase == KEEL_SAVING_WRITING)
        begin_round(c, KEEL_SAVING_PUBLISHING);
    else
        conclude_load(c, report);
}

static void on_publishers_answer(struct keel_cluster *c, const struct keel_item *report)
{
    struct keel_saving *saving = saving_of(c);
    enum keel_save_outcome outcome = report->answer.failed ? KEEL_SAVE_FAILED : KEEL_SAVE_PUBLISHED;
    if (!saving->overtaken) {
        if (report->answer.failed)
            fail(c, report);
        else
            finish(c, outcome, report);
        return;
    }
    enum keel_save_reason next = saving->why;
    saving->why = saving->overtaken;
    announce_result(c, outcome, report);
    saving->phase = KEEL_SAVING_IDLE;
    begin(c, next, 0);
}

void keel_saving_on_report(struct keel_cluster *c, int node, const struct keel_item *report)
{
    const struct keel_draft *draft = &c->controller->draft;
    const struct keel_saving *saving = saving_of(c);
    if (report->kind == KEEL_ITEM_WISH) {
        if (report->wish.round == saving->round && saving->phase == KEEL_SAVING_IDLE &&
            !draft->head.ending.begun && report->wish.why <= KEEL_SAVE_ASKED)
            begin(c, report->wish.why, report->wish.step);
    } else if (report->answer.round != saving->round || saving->phase == KEEL_SAVING_IDLE) {
        return;
    } else if (saving->phase != KEEL_SAVING_PUBLISHING) {
        on_holders_answer(c, keel_draft_seat(draft, node)->place, report);
    } else {
        on_publishers_answer(c, report);
    }
}

enum keel_save_reason keel_saving_reason_for(const struct keel_cluster *c, enum keel_verdict verdict,
                                             const struct keel_event *event)
{
    if ((verdict == KEEL_NO_RECOVERY && !c->options.dumps) ||
        keel_recovery_course(c->controller->recovery)->strategy == KEEL_STRATEGY_EXIT)
        return KEEL_SAVE_NONE;
    if (verdict == KEEL_CRASH_LOOP)
        return KEEL_SAVE_FAILURE;
    return event->type == KEEL_EV_DIED && !event->from_outside ? KEEL_SAVE_CRASH : KEEL_SAVE_STOP;
}

/* Whoever interrupts a job wants it gone. */
enum keel_save_reason keel_saving_reason_of(const struct keel_cluster *c, const struct keel_item *end)
{
    int signal = end->end.signal;
    if (end->end.save >= KEEL_SAVE_STOP && end->end.save <= KEEL_SAVE_FAILURE)
        return end->end.save;
    if (!c->options.policy.recover && !c->options.dumps)
        return KEEL_SAVE_NONE;
    return end->end.status == KEEL_EXIT_FAILED && (signal == 0 || signal == SIGTERM || signal == SIGKILL)
               ? KEEL_SAVE_FAILURE
               : KEEL_SAVE_NONE;
}

void keel_saving_on_end(struct keel_cluster *c, enum keel_save_reason why)
{
    const struct keel_course *course = keel_recovery_course(c->controller->recovery);
    if (saving_of(c)->phase == KEEL_SAVING_LOADING) {
        /* Nothing has happened since the checkpoints were written. */
        if (why == KEEL_SAVE_STOP)
            c->controller->draft.head.ending.status = KEEL_EXIT_SAVED;
        begin_round(c, KEEL_SAVING_IDLE);
        return;
    }
    /* A job that cannot get through its first step has lost nothing, and the reason is all there is to say.
     */
    bool failed_to_start = why == KEEL_SAVE_FAILURE && !course->running && !course->checkpointed;
    if (keel_course_has_snapshots(course))
        keel_saving_begin(c, failed_to_start ? KEEL_SAVE_NONE : why);
}

void keel_saving_on_loss(struct keel_cluster *c, int place)
{
    enum keel_saving_phase phase = saving_of(c)->phase;
    const struct keel_poll *poll = &c->controller->poll;
    if (place == KEEL_NO_PLACE)
        return;
    if (phase == KEEL_SAVING_LOADING)
        order_loading(c, saving_of(c)->ceiling);
    else if (phase == KEEL_SAVING_SURVEY ||
             (phase == KEEL_SAVING_WRITING && poll->places[place].state == KEEL_ASKED))
        survey(c);
}

void keel_saving_take_over(struct keel_cluster *c)
{
    enum keel_saving_phase phase = saving_of(c)->phase;
    if (phase == KEEL_SAVING_LOADING)
        order_loading(c, saving_of(c)->ceiling);
    else if (phase == KEEL_SAVING_PUBLISHING)
        begin_round(c, phase);
    else if (phase != KEEL_SAVING_IDLE)
        survey(c);
}
