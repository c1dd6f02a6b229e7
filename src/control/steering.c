/* The controller as the keeper of the ranks: it feeds reports and losses to the recovery, writes what that
 * decides into the next view, and gives vacant places to spare nodes. */
#include "control/controller.h"

#include <signal.h>
#include <string.h>

#define FAILURES_TO_RETIRE 3
#define FAILURES_COUNT_FOR (3600 * KEEL_SECOND)

static void announce(struct keel_controller *k, struct keel_item news)
{
    keel_draft_announce(&k->draft, news, NULL, 0);
}

static void echo(struct keel_controller *k, const struct keel_item *report, bool matters)
{
    struct keel_item news = *report;
    news.kind = matters ? news.kind : KEEL_ITEM_MOOT;
    keel_draft_announce(&k->draft, news, keel_item_text(report), matters ? report->size : 0);
}

static void answer_order(struct keel_controller *k, struct keel_item order, enum keel_answer answer)
{
    order.order.answer = answer;
    announce(k, order);
}

static struct keel_item about_seat(const struct keel_controller *k, enum keel_item_kind kind,
                                   const struct keel_seat *seat)
{
    struct keel_item news = {
        .kind = kind, .loss = {.node = seat->node, .ranks = keel_roster_ranks(k->draft.roster, seat->place)}};
    memcpy(news.loss.host, seat->host, sizeof news.loss.host);
    return news;
}

static void count_undone(struct keel_controller *k)
{
    k->undone = 0;
    for (int node = 0; node < k->draft.roster->nodes; node++)
        k->undone += keel_draft_seat(&k->draft, node)->member != 0;
}

static void end(struct keel_cluster *c, int status, int signal, enum keel_save_reason save)
{
    struct keel_controller *k = c->controller;
    keel_recovery_step(k->recovery, (struct keel_event){.type = KEEL_EV_END});
    k->recovery_wake_ns = KEEL_NEVER;
    k->draft.head.ending = (struct keel_ending){.begun = true, .status = status, .signal = signal};
    k->draft.changed = true;
    count_undone(k);
    keel_saving_on_end(c, save);
}

static void on_done(struct keel_controller *k, int node, int status)
{
    struct keel_ending *ending = &k->draft.head.ending;
    if (!ending->begun || ending->over || k->peers[node].done)
        return;
    k->peers[node].done = true;
    ending->status = KEEL_GREATER(ending->status, status);
    if (--k->undone == 0)
        ending->over = k->draft.changed = true;
}

static bool is_wanted(const struct keel_controller *k, int place)
{
    struct keel_rank_span ranks = keel_roster_ranks(k->draft.roster, place);
    return k->holders[place] < 0 && !keel_recovery_have_exited(k->recovery, ranks.first, ranks.count);
}

void keel_steering_fill_places(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    const struct keel_course *course = keel_recovery_course(k->recovery);
    /* A new holder would start ranks that the manager may not want, and has nothing to save. */
    int vacancies = 0, node = !keel_course_wants_ranks(course) || course->cleared ? -1 : 0;
    for (int place = 0; place < k->draft.roster->places && !k->draft.head.ending.begun; place++) {
        if (!is_wanted(k, place))
            continue;
        int founder = keel_shape_founder(&k->draft.head.shape, place);
        if (node >= 0 && keel_steering_is_spare(k, founder))
            node = founder;
        else if (node >= 0)
            node = keel_steering_find_spare(k);
        /* Ranks that another launcher has started have their numbers already. */
        if (node < 0 || (node != founder && !c->options.policy.fewest_places)) {
            vacancies++;
            continue;
        }
        struct keel_seat *seat = keel_draft_edit(&k->draft, node);
        seat->place = place;
        k->holders[place] = node;
        announce(k, about_seat(k, KEEL_ITEM_SEATED, seat));
    }
    k->draft.changed |= vacancies != k->draft.head.vacancies;
    if ((k->draft.head.vacancies = vacancies) == 0)
        k->vacant_ns = 0;
}

static void conclude(struct keel_cluster *c, const struct keel_event *event, enum keel_verdict verdict,
                     int culprit)
{
    const struct keel_roster *roster = c->controller->draft.roster;
    if (verdict == KEEL_FINISHED) {
        end(c, KEEL_EXIT_FINISHED, SIGKILL, KEEL_SAVE_NONE);
        return;
    }
    int place = keel_node_of(keel_roster_first_ranks(roster), roster->places, culprit);
    announce(
        c->controller,
        (struct keel_item){.kind = KEEL_ITEM_VERDICT,
                           .verdict = {.kind = verdict,
                                       .culprit = event->type == KEEL_EV_LINK_DOWN ? -1 : culprit,
                                       .lost = keel_roster_ranks(
                                           roster, c->controller->holders[place] < 0 ? place : KEEL_NO_PLACE),
                                       .after_loop = event->after_loop,
                                       .step = event->step}});
    const struct keel_course *course = keel_recovery_course(c->controller->recovery);
    if (verdict == KEEL_NO_REPLACEMENT && course->custody.kept)
        keel_steering_feed(c, (struct keel_event){.type = KEEL_EV_FAILED, .epoch = course->epoch}, NULL);
    else if (!keel_course_is_dumping(course))
        end(c, KEEL_EXIT_FAILED, SIGTERM, keel_saving_reason_for(c, verdict, event));
}

static void carry_out(struct keel_cluster *c, const struct keel_event *event, const struct keel_actions *act)
{
    struct keel_controller *k = c->controller;
    int world = keel_roster_world(k->draft.roster);
    k->recovery_wake_ns = act->wake_at_ns;
    for (int rank = 0; act->restart == KEEL_RESTART_WEDGED && rank < world; rank++)
        if (keel_recovery_was_wedged(k->recovery, rank))
            announce(k, (struct keel_item){.kind = KEEL_ITEM_WEDGED, .rank = rank});
    if (act->restart)
        announce(k, (struct keel_item){.kind = KEEL_ITEM_RESTART, .restart = act->restart});
    if (act->running)
        announce(k, (struct keel_item){.kind = KEEL_ITEM_RUNNING, .step = event->step});
    if (act->recovered)
        announce(k, (struct keel_item){.kind = KEEL_ITEM_RECOVERED, .recovered = act->recovery});
    if (act->offer)
        announce(k,
                 (struct keel_item){.kind = KEEL_ITEM_OFFER, .offer = {keel_errands_offer(c), act->epoch}});
    if (act->paused)
        announce(k, (struct keel_item){.kind = KEEL_ITEM_PAUSED, .step = event->step});
    if (act->absent >= 0)
        announce(k, (struct keel_item){.kind = KEEL_ITEM_ABSENT, .rank = act->absent});
    if (act->verdict != KEEL_GOES_ON)
        conclude(c, event, act->verdict, act->culprit);
    if (act->restart || event->type == KEEL_EV_ORDER)
        keel_steering_fill_places(c);
    if (act->restart == KEEL_RESTART_NO_SNAPSHOT)
        keel_saving_load(c);
}

/* `report`, if there is one, goes into the news ahead of what follows from it. */
void keel_steering_feed(struct keel_cluster *c, struct keel_event event, const struct keel_item *report)
{
    struct keel_controller *k = c->controller;
    const struct keel_course *course = keel_recovery_course(k->recovery);
    char before[sizeof *course];
    memcpy(before, course, sizeof before);
    event.now_ns = c->now_ns;
    struct keel_actions act = keel_recovery_step(k->recovery, event);
    k->draft.changed |= memcmp(before, (const char *)course, sizeof before) != 0;
    if (report && report->kind == KEEL_ITEM_ORDER)
        answer_order(k, *report, act.answer);
    else if (report)
        echo(k, report, act.blame || act.restart);
    carry_out(c, &event, &act);
}

bool keel_steering_try(struct keel_cluster *c, enum keel_strategy strategy)
{
    if (!c->options.policy.elastic || c->controller->cannot_save || keel_course_of(c)->custody.kept ||
        keel_errands_check(c, strategy, -1) != KEEL_OBEYED)
        return false;
    keel_steering_feed(c, (struct keel_event){.type = KEEL_EV_ORDER, .strategy = strategy}, NULL);
    return keel_course_of(c)->errand == strategy;
}

/* The node's ranks are gone, whether or not it stays a member. */
void keel_steering_lose(struct keel_cluster *c, int node, enum keel_loss cause,
                        const struct keel_item *report)
{
    struct keel_controller *k = c->controller;
    struct keel_seat *seat = keel_draft_edit(&k->draft, node);
    struct keel_item news = about_seat(k, KEEL_ITEM_LOST, seat);
    struct keel_rank_span ranks = keel_roster_ranks(k->draft.roster, seat->place);
    news.loss.cause = cause;
    news.loss.harmless =
        k->draft.head.ending.begun || keel_recovery_have_exited(k->recovery, ranks.first, ranks.count);
    news.origin = report ? report->origin : 0;
    news.report = report ? report->report : 0;
    keel_draft_announce(&k->draft, news, report ? keel_item_text(report) : NULL, report ? report->size : 0);
    if (seat->place != KEEL_NO_PLACE)
        k->holders[seat->place] = -1;
    int place = seat->place;
    seat->place = KEEL_NO_PLACE;
    seat->retired |= cause >= KEEL_LOSS_UNFIT;
    k->peers[node].busy_until_ns = 0;
    keel_saving_on_loss(c, place);
    /* Before the first view, no rank has been started. */
    if (!news.loss.harmless && k->draft.head.stamp.version > 0)
        keel_steering_feed(
            c,
            (struct keel_event){.type = cause == KEEL_LOSS_MOVED ? KEEL_EV_MOVED : KEEL_EV_LOST,
                                .rank = ranks.first,
                                .count = ranks.count},
            NULL);
}

void keel_steering_on_eviction(struct keel_cluster *c, int node, enum keel_loss cause)
{
    struct keel_controller *k = c->controller;
    const struct keel_ending *ending = &k->draft.head.ending;
    bool was_ending = ending->begun;
    /* Ranks that were asked to stop have not been seen to do so in good order. */
    bool cut_short =
        was_ending && ending->signal != SIGKILL && keel_draft_seat(&k->draft, node)->place != KEEL_NO_PLACE;
    keel_steering_lose(c, node, cause, NULL);
    if (was_ending)
        on_done(k, node, cut_short ? KEEL_EXIT_FAILED : KEEL_EXIT_FINISHED);
}

void keel_steering_on_admission(struct keel_cluster *c, int node)
{
    if (keel_draft_seat(&c->controller->draft, node)->retired)
        keel_steering_lose(c, node, KEEL_LOSS_UNFIT, NULL);
    else
        announce(c->controller,
                 about_seat(c->controller, KEEL_ITEM_SEATED, keel_draft_seat(&c->controller->draft, node)));
}

/* A host is retired only for a spare: without one, a host that fails now and then is better than none. */
static bool keeps_failing(struct keel_cluster *c, int node, int rank)
{
    struct keel_controller *k = c->controller;
    struct keel_peer *peer = &k->peers[node];
    if (!keel_recovery_is_news(k->recovery, rank) || !keel_recovery_course(k->recovery)->protects)
        return false;
    peer->failures = c->now_ns - peer->failed_ns < FAILURES_COUNT_FOR ? peer->failures + 1 : 1;
    peer->failed_ns = c->now_ns;
    return peer->failures >= FAILURES_TO_RETIRE && keel_steering_find_spare(k) >= 0;
}

static bool may_be_reported(enum keel_event_type type)
{
    return type <= KEEL_EV_DIED || type == KEEL_EV_UNPAIRED;
}

static void on_event(struct keel_cluster *c, int node, const struct keel_item *report)
{
    struct keel_controller *k = c->controller;
    const struct keel_event *event = &report->event;
    struct keel_rank_span ranks = keel_roster_ranks(k->draft.roster, keel_draft_seat(&k->draft, node)->place);
    bool echoed = keel_event_is_news(event->type);
    if (k->draft.head.ending.begun || !may_be_reported(event->type) || event->rank < ranks.first ||
        event->rank >= ranks.first + ranks.count) {
        if (echoed)
            echo(k, report, false);
    } else if (event->type == KEEL_EV_DIED && keeps_failing(c, node, event->rank)) {
        echo(k, report, true);
        keel_steering_lose(c, node, KEEL_LOSS_FAILING, NULL);
        keel_steering_fill_places(c);
    } else {
        keel_steering_feed(c, *event, echoed ? report : NULL);
    }
}

static void on_order(struct keel_cluster *c, const struct keel_item *report)
{
    struct keel_event event = {.type = report->order.strategy ? KEEL_EV_ORDER : KEEL_EV_ATTACH,
                               .strategy = report->order.strategy,
                               .rank = report->order.node,
                               .epoch = report->order.epoch};
    enum keel_answer answer = keel_errands_check(c, report->order.strategy, report->order.node);
    if (answer == KEEL_OBEYED)
        keel_steering_feed(c, event, report);
    else
        answer_order(c->controller, *report, answer);
}

void keel_steering_on_report(struct keel_cluster *c, int node, const struct keel_item *report)
{
    struct keel_controller *k = c->controller;
    bool goes_on = !k->draft.head.ending.begun;
    if (report->start && report->start != keel_recovery_course(k->recovery)->starts)
        return;
    switch (report->kind) {
    case KEEL_ITEM_EVENT:
        on_event(c, node, report);
        break;
    case KEEL_ITEM_BUSY:
        k->peers[node].busy_until_ns = c->now_ns + KEEL_LESSER(report->busy_ns, KEEL_NEVER - c->now_ns);
        break;
    case KEEL_ITEM_DONE:
        on_done(k, node, report->end.status);
        break;
    case KEEL_ITEM_WISH:
    case KEEL_ITEM_HAVE:
        keel_saving_on_report(c, node, report);
        break;
    case KEEL_ITEM_NOTE:
        echo(k, report, true);
        break;
    case KEEL_ITEM_END:
        echo(k, report, goes_on);
        if (goes_on)
            end(c, report->end.status, report->end.signal, keel_saving_reason_of(c, report));
        break;
    case KEEL_ITEM_UNFIT:
        if (!goes_on || keel_draft_seat(&k->draft, node)->retired) {
            echo(k, report, false);
            break;
        }
        keel_steering_lose(c, node, KEEL_LOSS_UNFIT, report);
        keel_steering_fill_places(c);
        break;
    case KEEL_ITEM_ORDER:
        on_order(c, report);
        break;
    default:
        break;
    }
}

void keel_steering_on_time(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    struct keel_event event = {.type = KEEL_EV_TIMER};
    if (c->now_ns < k->recovery_wake_ns)
        return;
    /* A member that has taken over cannot fetch its snapshots until all places are held. */
    event.busy_until_ns = k->draft.head.vacancies ? c->now_ns : c->held_up_ns;
    for (int node = 0; node < k->draft.roster->nodes; node++)
        event.busy_until_ns = KEEL_GREATER(event.busy_until_ns, k->peers[node].busy_until_ns);
    keel_steering_feed(c, event, NULL);
}

void keel_steering_tick(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    const struct keel_course *course = keel_recovery_course(k->recovery);
    if (!k->draft.head.vacancies || k->draft.head.ending.begun)
        return;
    c->held_up_ns = c->now_ns;
    if (!keel_course_wants_ranks(course) || course->cleared ||
        (k->vacant_ns += c->options.tick_ns) < c->options.replace_ns ||
        keel_steering_try(c, KEEL_STRATEGY_DOWNGRADE))
        return;
    int place = 0;
    while (place < k->draft.roster->places && !is_wanted(k, place))
        place++;
    if (place < k->draft.roster->places)
        conclude(c, &(struct keel_event){0}, KEEL_NO_REPLACEMENT,
                 keel_roster_ranks(k->draft.roster, place).first);
}

static void take_over(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    const struct keel_view *head = &k->draft.head;
    k->recovery_wake_ns =
        keel_recovery_take_over(k->recovery, &head->course, keel_roster_world(k->draft.roster), c->now_ns);
    if (head->ending.begun) {
        k->recovery_wake_ns = KEEL_NEVER;
        count_undone(k);
        return;
    }
    /* A place that has no holder and is no vacancy was lost after its ranks had finished. */
    for (int place = 0; !head->vacancies && place < k->draft.roster->places; place++) {
        struct keel_rank_span ranks =
            keel_roster_ranks(k->draft.roster, k->holders[place] < 0 ? place : KEEL_NO_PLACE);
        for (int rank = ranks.first; rank < ranks.first + ranks.count; rank++)
            keel_recovery_step(k->recovery, (struct keel_event){.type = KEEL_EV_EXITED, .rank = rank});
    }
}

void keel_steering_take_shape(struct keel_cluster *c)
{
    struct keel_controller *k = c->controller;
    keel_blob_drop(k->roster);
    k->roster = keel_roster_in_shape(c->roster, &k->draft.head.shape);
    const struct keel_roster *roster = k->draft.roster = (const struct keel_roster *)k->roster->data;
    memset(k->holders, -1, (size_t)roster->places * sizeof *k->holders);
    for (int node = 0; node < roster->nodes; node++)
        if (keel_draft_seat(&k->draft, node)->place != KEEL_NO_PLACE)
            k->holders[keel_draft_seat(&k->draft, node)->place] = node;
}

void keel_steering_begin(struct keel_cluster *c, bool founding)
{
    struct keel_controller *k = c->controller;
    const struct keel_roster *roster = k->draft.roster;
    if (!(k->recovery = keel_recovery_create(keel_roster_world(roster), c->options.policy)))
        keel_out_of_memory();
    k->recovery_wake_ns = KEEL_NEVER;
    k->holders = keel_allocate((size_t)roster->places, sizeof *k->holders);
    keel_steering_take_shape(c);
    for (int node = 0; founding && node < roster->nodes; node++)
        if (keel_draft_seat(&k->draft, node)->retired)
            keel_steering_lose(c, node, KEEL_LOSS_UNFIT, NULL);
    if (founding) {
        keel_steering_fill_places(c);
        keel_saving_load(c);
    } else {
        take_over(c);
        keel_saving_take_over(c);
    }
}
