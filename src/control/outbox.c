/* A member's reports, until no controller will need them.
 *
 * Some tell of a thing that happened, and stay until they come back as news. The others tell how things
 * stand, which only the controller remembers: they stay while they are true, for its successor. */
#include "control/internal.h"

#define TICKS_TO_RESEND 2

/* An item's own `number` is free while it is a report. */
#define SUPERSEDED 1

static bool is_event(const struct keel_item *item, enum keel_event_type type)
{
    return item->kind == KEEL_ITEM_EVENT && item->event.type == type;
}

static bool becomes_news(const struct keel_item *item)
{
    return item->kind >= KEEL_ITEM_NOTE ||
           (item->kind == KEEL_ITEM_EVENT && keel_event_is_news(item->event.type));
}

static bool is_about_rank(const struct keel_item *item)
{
    return is_event(item, KEEL_EV_READY) || is_event(item, KEEL_EV_LEFT) || is_event(item, KEEL_EV_EXITED) ||
           is_event(item, KEEL_EV_DIED);
}

static bool supersedes(const struct keel_item *newer, const struct keel_item *older)
{
    if (becomes_news(older) || newer->kind != older->kind)
        return false;
    if (is_about_rank(older))
        return is_about_rank(newer) && newer->event.rank == older->event.rank;
    return older->kind != KEEL_ITEM_EVENT ||
           (newer->event.type == older->event.type && newer->event.timeout_ns >= older->event.timeout_ns);
}

/* Whether the agreed view has what the report would bring about, or has moved past it. */
static bool is_stale(const struct keel_course *course, const struct keel_item *item)
{
    return (item->start && item->start < course->starts) ||
           (is_event(item, KEEL_EV_JOINED) && course->joined) ||
           (is_event(item, KEEL_EV_PROTECTS) && course->protects) ||
           (is_event(item, KEEL_EV_TIMEOUT) && item->event.timeout_ns <= course->job_timeout_ns) ||
           (is_event(item, KEEL_EV_READY) && item->event.epoch <= course->resumed_epoch &&
            !item->event.drifted && item->event.ready.replaceable) ||
           (is_event(item, KEEL_EV_HALTED) &&
            (item->event.epoch < course->epoch || item->event.halt <= course->released)) ||
           (is_event(item, KEEL_EV_STEP_DONE) && course->running && !course->recovering);
}

static struct keel_item *next_report(const struct keel_outbox *outbox, size_t *offset)
{
    return (struct keel_item *)keel_items_next(outbox->reports.data, outbox->reports.size, offset);
}

static void sweep(struct keel_cluster *c)
{
    struct keel_outbox *outbox = &c->outbox;
    const struct keel_course *course = &keel_view_in(c->committed)->course;
    struct keel_bytes kept = {0};
    size_t offset = 0;
    for (const struct keel_item *item; (item = next_report(outbox, &offset));) {
        bool outdated = item->number == SUPERSEDED ||
                        (is_event(item, KEEL_EV_READY) && item->event.epoch <= course->resumed_epoch);
        if (item->kind != KEEL_ITEM_MOOT && !is_stale(course, item) &&
            !(outdated && item->report <= outbox->received))
            keel_bytes_append(&kept, item, keel_item_span(item));
    }
    keel_bytes_free(&outbox->reports);
    outbox->reports = kept;
}

void keel_outbox_add(struct keel_cluster *c, struct keel_item report, const void *text, size_t size)
{
    struct keel_outbox *outbox = &c->outbox;
    size_t offset = 0;
    if (c->committed && is_stale(&keel_view_in(c->committed)->course, &report))
        return;
    for (struct keel_item *older; (older = next_report(outbox, &offset));)
        if (supersedes(&report, older))
            older->number = SUPERSEDED;
    report.origin = keel_self(c)->member;
    report.report = ++outbox->last;
    report.number = 0;
    keel_items_append(&outbox->reports, report, text, size);
}

void keel_outbox_settle(struct keel_cluster *c, uint64_t report)
{
    size_t offset = 0;
    for (struct keel_item *item; (item = next_report(&c->outbox, &offset)) && item->report <= report;)
        if (item->report == report)
            item->kind = KEEL_ITEM_MOOT;
}

/* A new controller hears everything again, but only now: its first view may hold news of these reports. */
void keel_outbox_on_commit(struct keel_cluster *c)
{
    struct keel_outbox *outbox = &c->outbox;
    sweep(c);
    if (outbox->term != keel_stamp_of(c->committed).term) {
        outbox->term = keel_stamp_of(c->committed).term;
        outbox->sent = outbox->received = 0;
    }
}

void keel_outbox_on_received(struct keel_cluster *c, const struct keel_packet *packet)
{
    struct keel_outbox *outbox = &c->outbox;
    if (packet->term != outbox->term || packet->number <= outbox->received || !c->committed)
        return;
    outbox->received = packet->number;
    sweep(c);
}

void keel_outbox_tick(struct keel_cluster *c)
{
    struct keel_outbox *outbox = &c->outbox;
    if (outbox->sent > outbox->received && ++outbox->waited >= TICKS_TO_RESEND) {
        outbox->sent = outbox->received;
        keel_ask_leader(c);
    }
}

/* One packet is under way at a time, with all that is not yet received. So none can overtake another. */
void keel_outbox_send(struct keel_cluster *c)
{
    struct keel_outbox *outbox = &c->outbox;
    if (!c->committed || outbox->term != c->term || outbox->sent > outbox->received ||
        outbox->last <= outbox->received)
        return;
    size_t start = 0, offset = 0;
    uint64_t newest = 0;
    for (const struct keel_item *item; (item = next_report(outbox, &offset)); newest = item->report)
        if (item->report <= outbox->received)
            start = offset;
    if (newest <= outbox->received)
        return;
    struct keel_blob *blob = keel_blob_of(outbox->reports.data + start, offset - start);
    outbox->sent = newest;
    outbox->waited = 0;
    keel_post(c, &c->leader, (struct keel_packet){.type = KEEL_PACKET_REPORTS, .blob = blob});
    keel_blob_drop(blob);
}
