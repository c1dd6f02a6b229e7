/* Copying a local rank's areas to the buddy when the rank orders it, and fetching them back. */
#include "replica/internal.h"

#include <string.h>

#include "board/bell.h"
#include "state/layout.h"

#define ALL_AREAS ((1u << KEEL_AREAS) - 1)

static struct keel_page *page_of(const struct keel_courier *courier, const struct keel_sender *sender)
{
    return &courier->board->pages[sender->talk.local_rank];
}

/* But for the size. */
static struct keel_contents contents_of(const struct keel_page *page, enum keel_area area)
{
    if (area == KEEL_AREA_RECORD)
        return (struct keel_contents){.written_in = page->recorded_in};
    uint64_t generation = page->held[area - KEEL_AREA_SLOT0];
    return (struct keel_contents){
        generation, generation == KEEL_NO_STEP ? 0 : page->written_in[area - KEEL_AREA_SLOT0], 0};
}

static void set_contents(struct keel_page *page, enum keel_area area, struct keel_contents contents)
{
    if (area == KEEL_AREA_RECORD) {
        page->recorded_in = (uint32_t)contents.written_in;
        return;
    }
    page->written_in[area - KEEL_AREA_SLOT0] = (uint32_t)contents.written_in;
    page->held[area - KEEL_AREA_SLOT0] = contents.written_in ? contents.generation : KEEL_NO_STEP;
    page->frontier = KEEL_GREATER(page->frontier, contents.generation);
}

static int fit(struct keel_courier *courier, struct keel_sender *sender, enum keel_area area, size_t size,
               struct keel_error *err)
{
    return keel_shelf_fit(courier, &sender->talk.shelves[area],
                          courier->board->first_rank + sender->talk.local_rank, area, size, err);
}

static int ask(struct keel_courier *courier, struct keel_sender *sender, enum keel_sender_state state,
               struct keel_note question)
{
    struct keel_talk *talk = &sender->talk;
    talk->said = question;
    keel_net_receive(courier->meeting.net, courier->buddy, keel_answer_tag(talk->local_rank), &talk->heard,
                     sizeof talk->heard, &talk->hearing);
    keel_net_send(courier->meeting.net, courier->buddy, keel_question_tag(talk->local_rank), &talk->said,
                  sizeof talk->said, &talk->saying);
    sender->state = state;
    return KEEL_OK;
}

static int finish_area(struct keel_sender *sender, unsigned *areas)
{
    *areas &= *areas - 1;
    sender->state = KEEL_SENDER_IDLE;
    return KEEL_OK;
}

/* What this node has already, from a refill that an epoch's end cut short, stays if the buddy has lost it. */
static int start_get(struct keel_courier *courier, struct keel_sender *sender, struct keel_error *err)
{
    struct keel_talk *talk = &sender->talk;
    struct keel_page *page = page_of(courier, sender);
    enum keel_area area = talk->said.area;
    struct keel_contents copy = talk->heard.contents;
    if (!copy.written_in || keel_same_contents(copy, contents_of(page, area)))
        return finish_area(sender, &sender->to_fetch);
    set_contents(page, area, (struct keel_contents){0});
    int rc = fit(courier, sender, area, copy.size, err);
    if (rc != KEEL_OK)
        return rc;
    keel_net_get(courier->meeting.net, courier->buddy, talk->heard.key, 0, talk->shelves[area].memory,
                 copy.size, &sender->moving);
    sender->state = KEEL_SENDER_GETTING;
    return KEEL_OK;
}

/* Map the area as far as it is in use, and say how far that is. */
static int measure(struct keel_courier *courier, struct keel_sender *sender, enum keel_area area,
                   uint64_t *size, struct keel_error *err)
{
    const struct keel_shelf *shelf = &sender->talk.shelves[area];
    int rc = shelf->memory && area != KEEL_AREA_RECORD ? KEEL_OK : fit(courier, sender, area, 0, err);
    *size = shelf->size;
    if (rc != KEEL_OK || area == KEEL_AREA_RECORD || !shelf->memory)
        return rc;
    struct keel_snapshot_header header;
    memcpy(&header, shelf->memory, sizeof header);
    *size = keel_snapshot_size(&header);
    if (*size > shelf->size && (rc = fit(courier, sender, area, 0, err)) == KEEL_OK && *size > shelf->size)
        return KEEL_EPEER; /* the rank is in a later epoch, and writing */
    return rc;
}

static int start_copy(struct keel_courier *courier, struct keel_sender *sender, struct keel_error *err)
{
    struct keel_note question = {.question = KEEL_ASK_PREPARE,
                                 .area = (uint32_t)__builtin_ctz(sender->to_copy)};
    question.contents = contents_of(page_of(courier, sender), question.area);
    if (!question.contents.written_in)
        return finish_area(sender, &sender->to_copy);
    int rc = measure(courier, sender, question.area, &question.contents.size, err);
    /* A rank of a later epoch may have put a generation here whose copy must not go yet. */
    if (rc == KEEL_OK && courier->board->epoch != courier->meeting.epoch)
        return KEEL_EPEER;
    return rc == KEEL_OK ? ask(courier, sender, KEEL_SENDER_PREPARING, question) : rc;
}

static int start_put(struct keel_courier *courier, struct keel_sender *sender)
{
    struct keel_talk *talk = &sender->talk;
    if (keel_same_contents(talk->heard.contents, talk->said.contents))
        return finish_area(sender, &sender->to_copy);
    keel_net_put(courier->meeting.net, courier->buddy, talk->heard.key, 0,
                 talk->shelves[talk->said.area].memory, talk->said.contents.size, &sender->moving);
    sender->state = KEEL_SENDER_PUTTING;
    return KEEL_OK;
}

/* The bytes have arrived, so they were read before this second look at the page. */
static int seal(struct keel_courier *courier, struct keel_sender *sender)
{
    struct keel_note question = sender->talk.said;
    if (!keel_same_contents(contents_of(page_of(courier, sender), question.area), question.contents))
        return KEEL_EPEER;
    question.question = KEEL_ASK_SEAL;
    return ask(courier, sender, KEEL_SENDER_SEALING, question);
}

static int take_order(struct keel_courier *courier, struct keel_sender *sender)
{
    struct keel_page *page = page_of(courier, sender);
    if (sender->order && page->copied != sender->order) {
        page->copied = sender->order;
        keel_bell_fence();
        keel_bell_ring(&page->bell);
    }
    uint64_t order = page->to_copy;
    if (order == sender->order || keel_order_epoch(order) != courier->meeting.epoch)
        return KEEL_PENDING;
    /* The record goes with the first order of an epoch, as the buddy may be new. */
    sender->to_copy =
        1u << (KEEL_AREA_SLOT0 + keel_order_slot(order)) | (sender->order ? 0 : 1u << KEEL_AREA_RECORD);
    sender->order = order;
    return KEEL_OK;
}

static int start_next(struct keel_courier *courier, struct keel_sender *sender, struct keel_error *err)
{
    if (!sender->to_fetch)
        return sender->to_copy ? start_copy(courier, sender, err) : take_order(courier, sender);
    return ask(
        courier, sender, KEEL_SENDER_LOOKING,
        (struct keel_note){.question = KEEL_ASK_LOOK, .area = (uint32_t)__builtin_ctz(sender->to_fetch)});
}

void keel_sender_begin(struct keel_courier *courier, struct keel_sender *sender)
{
    sender->state = KEEL_SENDER_IDLE;
    sender->to_fetch = courier->refilling ? ALL_AREAS : 0;
    sender->to_copy = 0;
    sender->order = 0;
    sender->talk.saying.status = sender->talk.hearing.status = sender->moving.status = KEEL_OK;
}

int keel_sender_advance(struct keel_courier *courier, struct keel_sender *sender, struct keel_error *err)
{
    int rc = keel_talk_status(&sender->talk);
    if (rc != KEEL_OK || (rc = sender->moving.status) != KEEL_OK)
        return rc;
    switch (sender->state) {
    case KEEL_SENDER_LOOKING:
        return start_get(courier, sender, err);
    case KEEL_SENDER_GETTING:
        set_contents(page_of(courier, sender), sender->talk.said.area, sender->talk.heard.contents);
        return finish_area(sender, &sender->to_fetch);
    case KEEL_SENDER_PREPARING:
        return start_put(courier, sender);
    case KEEL_SENDER_PUTTING:
        return seal(courier, sender);
    case KEEL_SENDER_SEALING:
        return finish_area(sender, &sender->to_copy);
    default:
        return start_next(courier, sender, err);
    }
}
