/* The fences of four places, which pass each other their packets. Parts are events at place N, or at all:
 *   enter N    a fence of all or, by the first byte, of places 0, 2 and 3; that byte also chooses the shape
 *   letter N   as it comes over a link, with its data behind it
 *   tick       as many as the first byte says */
#include "agent/exchange_letter.h"
#include "control.h"
#include "control/bytes.h"

enum { PLACES = 4, MOST_TICKS = 31, PATIENCE = 3 };

static struct keel_fences *places[PLACES];
static bool any_whole;

static void take_ends(struct keel_fences *fences)
{
    for (struct keel_fence_end end; keel_fences_next_end(fences, &end); keel_blob_drop(end.absent)) {
        CHECK(!end.absent || (!end.whole && end.absent->size % sizeof(int32_t) == 0));
        any_whole |= end.whole != NULL;
        keel_blob_drop(end.whole);
    }
}

static void deliver_all(void)
{
    for (bool moved = true; moved;) {
        moved = false;
        for (int place = 0; place < PLACES; place++) {
            for (struct keel_fence_packet packet; keel_fences_next_packet(places[place], &packet);
                 moved = true) {
                if (packet.to >= 0 && packet.to < PLACES)
                    keel_fences_on_packet(places[packet.to], &packet);
                keel_blob_drop(packet.blob);
            }
            take_ends(places[place]);
        }
    }
}

static void enter(int place, uint8_t choices)
{
    static const int32_t some[] = {0, 2, 3};
    bool of_all = !(choices & 2);
    if (of_all || place != 1)
        keel_fences_enter(places[place],
                          &(struct keel_fence_entry){.name = of_all,
                                                     .places = of_all ? NULL : some,
                                                     .count = of_all ? PLACES : KEEL_COUNT_OF(some),
                                                     .shape = choices & 1,
                                                     .part = &place,
                                                     .size = sizeof place,
                                                     .patience = PATIENCE,
                                                     .may_have_missed = choices & 4});
}

static void take_letter(struct keel_fences *fences, const struct part *part)
{
    struct keel_letter letter;
    char written[KEEL_LETTER_SIZE];
    if (!keel_letter_read(part->text, part->size, &letter))
        return;
    keel_letter_write(&letter, written);
    CHECK(memcmp(written, part->text, sizeof written) == 0);
    size_t size = part->size - KEEL_LETTER_SIZE;
    struct keel_blob *data = size ? keel_blob_of(part->text + KEEL_LETTER_SIZE, size) : NULL;
    keel_fences_on_packet(fences, &(struct keel_fence_packet){letter.from, letter.to, letter.id, letter.type,
                                                              letter.step, data});
    keel_blob_drop(data);
}

static void play(const struct part *part)
{
    for (int place = 0; place < PLACES; place++) {
        if (part_number(part) >= 0 && part_number(part) % PLACES != place)
            continue;
        if (part_is(part, "enter"))
            enter(place, byte_at(part, 0));
        else if (part_is(part, "letter"))
            take_letter(places[place], part);
    }
    deliver_all();
    for (int i = 0; part_is(part, "tick") && i < (byte_at(part, 0) & MOST_TICKS); i++) {
        for (int place = 0; place < PLACES; place++)
            keel_fences_on_tick(places[place]);
        deliver_all();
    }
}

bool fuzz_fences(const struct input *input)
{
    any_whole = false;
    for (int place = 0; place < PLACES; place++)
        keel_fences_begin(places[place] = keel_fences_create(), 1, place);
    for (size_t i = 1; i < input->count; i++)
        play(&input->parts[i]);
    for (int place = 0; place < PLACES; place++)
        keel_fences_destroy(places[place]);
    return any_whole;
}
