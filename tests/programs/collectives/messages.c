/* Sends and receives. */
#include <limits.h>

#include "batch.h"

enum { MESSAGES = MOST_OUTSTANDING / 2, CHANNELS = 6 };

static void start_as(struct batch *batch, struct plan message, enum kind kind, enum manner manner)
{
    message.kind = kind;
    batch_start(batch, &message, manner);
}

/* With a distance of 0, each rank sends to itself. */
static void pass_round(struct trial *trial, const struct team *team, int distance)
{
    struct batch batch = {.trial = trial};
    struct plan message = plan_random(team, SEND, &trial->shared);
    enum kind first = one_in(2, &trial->shared) ? SEND : RECV, second = first == SEND ? RECV : SEND;
    for (int turn = 0; turn < 2; turn++) {
        for (message.root = 0; message.root < team->size; message.root++) {
            message.receiver = (message.root + distance) % team->size;
            start_as(&batch, message, turn == 0 ? first : second, turn == 0 ? NON_BLOCKING : EITHER);
        }
    }
    batch_finish(&batch);
}

void check_ring(struct trial *trial)
{
    struct team team = team_random(trial);
    for (int distance = 0; distance < 4; distance++)
        pass_round(trial, &team, distance);
    team_destroy(trial, &team);
}

/* A channel is a group and a tag. Each rank takes the channels in its own order, and keeps to the order of
 * the messages within each. */
static void start_by_channel(struct batch *batch, const struct plan *messages, const int *channels,
                             enum kind kind, enum manner manner)
{
    int order[CHANNELS];
    shuffle(order, CHANNELS, &batch->trial->own);
    for (int turn = 0; turn < CHANNELS; turn++)
        for (int i = 0; i < MESSAGES; i++)
            if (channels[i] == order[turn])
                start_as(batch, messages[i], kind, manner);
}

void check_tags(struct trial *trial)
{
    static const int tags[CHANNELS / 2] = {0, 7, INT_MAX};
    struct batch batch = {.trial = trial};
    struct team first = team_random(trial), second = team_twin(trial, &first);
    struct plan messages[MESSAGES];
    int channels[MESSAGES];
    for (int i = 0; i < MESSAGES; i++) {
        channels[i] = (int)random_below(&trial->shared, CHANNELS);
        messages[i] = plan_random(channels[i] % 2 ? &second : &first, SEND, &trial->shared);
        messages[i].tag = tags[channels[i] / 2];
        /* Most go the same way, or they would seldom have to pass each other. */
        if (!one_in(3, &trial->shared)) {
            messages[i].root = messages[0].root;
            messages[i].receiver = messages[0].receiver;
        }
    }
    bool sends_first = !one_in(3, &trial->shared);
    start_by_channel(&batch, messages, channels, sends_first ? SEND : RECV, NON_BLOCKING);
    start_by_channel(&batch, messages, channels, sends_first ? RECV : SEND, EITHER);
    batch_finish(&batch);
    team_destroy(trial, &first);
    team_destroy(trial, &second);
}
