/* A language model over bytes: embeddings of the last few, one hidden layer, and a softmax for the next. */
#pragma once

#include <stdint.h>

enum { SYMBOLS = 256, CONTEXT = 8, EMBEDDING = 16, FEATURES = CONTEXT * EMBEDDING, HIDDEN = 64 };

struct layers {
    float embedding[SYMBOLS][EMBEDDING];
    float hidden[FEATURES][HIDDEN], hidden_bias[HIDDEN];
    float output[HIDDEN][SYMBOLS], output_bias[SYMBOLS];
};

enum { PARAMETERS = sizeof(struct layers) / sizeof(float) };

/* One number for each parameter: the weights, or their gradient. */
union parameters {
    struct layers layers;
    float flat[PARAMETERS];
};

struct adam {
    uint64_t steps;
    float mean[PARAMETERS], variance[PARAMETERS];
};

uint64_t next_random(uint64_t *state);

/* The same weights on every call, and so on every rank. */
void model_init(union parameters *weights);

/* Predict window[CONTEXT] from the bytes before it. Returns the loss in nats, and adds `share` times its
 * gradient to `gradient`. */
float model_learn(const struct layers *weights, const uint8_t *window, float share, struct layers *gradient);

void adam_update(struct adam *adam, union parameters *weights, const union parameters *gradient);

uint64_t model_hash(const union parameters *weights);
