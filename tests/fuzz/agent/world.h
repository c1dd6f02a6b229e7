/* What surrounds the agent under test. */
#pragma once

#include <string.h>

#include "agent/internal.h"
#include "harness/fuzz.h"

/* A part that stands for a message: a byte for its kind, one for a length, that many bytes of its fields,
 * and then its payload. Fields that it leaves out are zero. */
struct sketch {
    uint8_t kind;
    struct iovec fields, payload;
};

static inline struct sketch sketch_of(const struct part *part)
{
    size_t head = KEEL_LESSER(part->size, 2), rest = part->size - head;
    size_t length = KEEL_LESSER(head == 2 ? (uint8_t)part->text[1] : 0U, rest);
    return (struct sketch){
        (uint8_t)*part->text, {part->text + head, length}, {part->text + head + length, rest - length}};
}

static inline void fill_fields(void *first, const void *end, struct sketch sketch)
{
    size_t room = (size_t)((const char *)end - (char *)first);
    memcpy(first, sketch.fields.iov_base, KEEL_LESSER(sketch.fields.iov_len, room));
}

/* ---- machine.c ---- */

enum door { DOOR_OF_RANKS, DOOR_OF_DESK, DOORS };

/* Run an agent to its end. `turn` is called before each round of its event loop. */
void machine_run(char **argv, void (*turn)(struct keel_agent *agent));
void machine_pass_time(int64_t ns);

/* A new connection, which the agent has yet to accept. */
int machine_call(enum door door);

/* ---- neighbour.c: node 1, if the job has two ---- */

#define NEIGHBOUR 2 /* as a member */

void neighbour_open(const struct keel_agent *agent);
void neighbour_close(void);

/* Let it do its duties. */
void neighbour_act(void);

void neighbour_hang_up(bool for_good);
void neighbour_report(struct keel_item report, struct iovec text);

/* Of the packets that go past the decisions. An answer has the number of the last that it has got. */
void neighbour_send(struct sketch sketch, bool is_answer);
