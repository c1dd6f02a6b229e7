/* libFuzzer's own changes seldom hit a frame's alterations, so every other change adds some (see cluster.c).
 */
#include <stdio.h>
#include <stdlib.h>

#include "control.h"
#include "control/view.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) __attribute__((weak));
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);

static size_t draw(unsigned *seed, size_t below)
{
    return (size_t)rand_r(seed) % below;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed)
{
    static const uint8_t telling[] = {0, 1, 2, 3, 4, 0x7f, 0x80, 0xff};
    static const uint8_t with_blobs[] = {KEEL_PACKET_PROPOSE, KEEL_PACKET_COMMIT, KEEL_PACKET_REPORTS};
    char added[32];
    size_t length = 0, from = draw(&seed, size + 1);
    if (size == 0 || *data != 'c' || size + sizeof added > room || draw(&seed, 2))
        return LLVMFuzzerMutate(data, size, room);
    const uint8_t *heading = memmem(data + from, size - from, "\n==> ", strlen("\n==> "));
    size_t at = heading ? (size_t)(heading - data) : size;
    if (draw(&seed, 2))
        length = (size_t)sprintf(added, "\n==> frame %zu\n%c%c", draw(&seed, 4),
                                 draw(&seed, 2) ? with_blobs[draw(&seed, sizeof with_blobs)]
                                                : (int)draw(&seed, KEEL_PACKET_FENCE),
                                 (int)draw(&seed, 4));
    /* Most fields are aligned to four bytes, and it is their ends that matter. */
    size_t place = draw(&seed, 1024) | (draw(&seed, 2) ? 3 : 0);
    place &= draw(&seed, 2) ? SIZE_MAX : ~(size_t)3;
    added[length++] = (char)place;
    added[length++] = (char)(place >> 8);
    added[length++] = (char)(draw(&seed, 4) ? telling[draw(&seed, sizeof telling)] : draw(&seed, 256));
    memmove(data + at + length, data + at, size - at);
    memcpy(data + at, added, length);
    return size + length;
}
