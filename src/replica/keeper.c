/* Keeping the copies of a rank of the node before. What describes a copy lies behind it, in the agent's
 * memory, and so outlives this process. */
#include "replica/internal.h"

#include "replica/label.h"
#include "state/layout.h"

static struct keel_label *label_of(const struct keel_shelf *shelf)
{
    return shelf->memory ? (void *)(shelf->memory + shelf->size - KEEL_LABEL_ROOM) : NULL;
}

static struct keel_contents contents_of(const struct keel_shelf *shelf)
{
    const struct keel_label *label = label_of(shelf);
    return label ? (struct keel_contents){label->generation, label->written_in, label->size}
                 : (struct keel_contents){0};
}

static int prepare(struct keel_courier *courier, struct keel_talk *talk, struct keel_shelf *shelf,
                   struct keel_error *err)
{
    size_t needed = KEEL_LABEL_ROOM + talk->heard.contents.size;
    if (keel_same_contents(contents_of(shelf), talk->heard.contents))
        return KEEL_OK;
    if (shelf->memory) {
        label_of(shelf)->written_in = 0;
        label_of(shelf)->generation = KEEL_NO_STEP;
        atomic_thread_fence(memory_order_release);
    }
    if (needed <= shelf->size)
        return KEEL_OK;
    return keel_shelf_fit(courier, shelf, KEEL_WARD(talk->local_rank), talk->heard.area,
                          keel_room_for(needed), err);
}

static void seal(struct keel_shelf *shelf, struct keel_contents contents)
{
    if (shelf->size < KEEL_LABEL_ROOM + contents.size)
        return;
    label_of(shelf)->generation = contents.generation;
    label_of(shelf)->size = contents.size;
    label_of(shelf)->written_in = contents.written_in;
}

static int answer(struct keel_courier *courier, struct keel_talk *talk, struct keel_error *err)
{
    const struct keel_note *note = &talk->heard;
    struct keel_shelf *shelf = &talk->shelves[note->area];
    int rc = shelf->memory ? KEEL_OK
                           : keel_shelf_fit(courier, shelf, KEEL_WARD(talk->local_rank), note->area, 0, err);
    if (rc == KEEL_OK && note->question == KEEL_ASK_PREPARE)
        rc = prepare(courier, talk, shelf, err);
    if (rc == KEEL_OK && note->question == KEEL_ASK_SEAL)
        seal(shelf, note->contents);
    if (rc == KEEL_OK && shelf->memory && !shelf->window)
        rc = keel_net_expose(courier->meeting.net, shelf->memory, shelf->size - KEEL_LABEL_ROOM,
                             &shelf->window, &shelf->key, err);
    talk->said = (struct keel_note){note->question, note->area, contents_of(shelf), shelf->key};
    return rc;
}

static void listen_again(struct keel_courier *courier, struct keel_talk *talk)
{
    keel_net_receive(courier->meeting.net, courier->ward, keel_question_tag(talk->local_rank), &talk->heard,
                     sizeof talk->heard, &talk->hearing);
}

void keel_keeper_begin(struct keel_courier *courier, struct keel_talk *talk)
{
    talk->saying.status = KEEL_OK;
    listen_again(courier, talk);
}

int keel_keeper_advance(struct keel_courier *courier, struct keel_talk *talk, struct keel_error *err)
{
    int rc = keel_talk_status(talk);
    if (rc != KEEL_OK)
        return rc;
    if (talk->hearing.size != sizeof talk->heard || talk->heard.area >= KEEL_AREAS ||
        talk->heard.contents.size > PTRDIFF_MAX)
        return KEEL_EPEER;
    if ((rc = answer(courier, talk, err)) != KEEL_OK)
        return rc;
    listen_again(courier, talk);
    keel_net_send(courier->meeting.net, courier->ward, keel_answer_tag(talk->local_rank), &talk->said,
                  sizeof talk->said, &talk->saying);
    return KEEL_OK;
}
