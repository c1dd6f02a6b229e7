#include "model.h"

#include <math.h>
#include <string.h>

/* SplitMix64. */
uint64_t next_random(uint64_t *state)
{
    *state += UINT64_C(0x9e3779b97f4a7c15);
    uint64_t bits = (*state ^ *state >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

void model_init(union parameters *weights)
{
    uint64_t random = UINT64_MAX;
    for (int i = 0; i < PARAMETERS; i++)
        weights->flat[i] = 0.2F * ((float)(next_random(&random) >> 40) / 0x1p24F - 0.5F);
}

static inline void add_scaled(float *restrict sum, const float *restrict row, float scale, int length)
{
    for (int i = 0; i < length; i++)
        sum[i] += scale * row[i];
}

static inline float dot(const float *a, const float *b, int length)
{
    float sum = 0;
    for (int i = 0; i < length; i++)
        sum += a[i] * b[i];
    return sum;
}

struct activations {
    float features[FEATURES], hidden[HIDDEN], output[SYMBOLS];
};

static void forward(const struct layers *weights, const uint8_t *window, struct activations *at)
{
    for (int position = 0; position < CONTEXT; position++)
        memcpy(at->features + position * EMBEDDING, weights->embedding[window[position]],
               sizeof(float[EMBEDDING]));
    memcpy(at->hidden, weights->hidden_bias, sizeof at->hidden);
    for (int i = 0; i < FEATURES; i++)
        add_scaled(at->hidden, weights->hidden[i], at->features[i], HIDDEN);
    memcpy(at->output, weights->output_bias, sizeof at->output);
    for (int i = 0; i < HIDDEN; i++) {
        at->hidden[i] = tanhf(at->hidden[i]);
        add_scaled(at->output, weights->output[i], at->hidden[i], SYMBOLS);
    }
}

/* The loss of a softmax over the logits, and in `slope`, `share` times its derivative by each. */
static float cross_entropy(const float *logits, uint8_t target, float share, float *slope)
{
    float highest = logits[0], total = 0;
    for (int i = 1; i < SYMBOLS; i++)
        highest = logits[i] > highest ? logits[i] : highest;
    for (int i = 0; i < SYMBOLS; i++) {
        slope[i] = expf(logits[i] - highest);
        total += slope[i];
    }
    for (int i = 0; i < SYMBOLS; i++)
        slope[i] *= share / total;
    slope[target] -= share;
    return logf(total) + highest - logits[target];
}

static void backward(const struct layers *weights, const uint8_t *window, const struct activations *at,
                     const float *output_slope, struct layers *gradient)
{
    float hidden_slope[HIDDEN];
    add_scaled(gradient->output_bias, output_slope, 1, SYMBOLS);
    for (int i = 0; i < HIDDEN; i++) {
        add_scaled(gradient->output[i], output_slope, at->hidden[i], SYMBOLS);
        hidden_slope[i] =
            dot(weights->output[i], output_slope, SYMBOLS) * (1 - at->hidden[i] * at->hidden[i]);
    }
    add_scaled(gradient->hidden_bias, hidden_slope, 1, HIDDEN);
    for (int i = 0; i < FEATURES; i++) {
        add_scaled(gradient->hidden[i], hidden_slope, at->features[i], HIDDEN);
        gradient->embedding[window[i / EMBEDDING]][i % EMBEDDING] +=
            dot(weights->hidden[i], hidden_slope, HIDDEN);
    }
}

float model_learn(const struct layers *weights, const uint8_t *window, float share, struct layers *gradient)
{
    struct activations at;
    float output_slope[SYMBOLS];
    forward(weights, window, &at);
    float loss = cross_entropy(at.output, window[CONTEXT], share, output_slope);
    backward(weights, window, &at, output_slope, gradient);
    return loss;
}

/* Left to decay, the moments of a rare byte would become denormal, and arithmetic on those is slow. */
static float blend(float average, float sample, float decay)
{
    float blended = decay * average + (1 - decay) * sample;
    return fabsf(blended) < 1e-30F ? 0 : blended;
}

void adam_update(struct adam *adam, union parameters *weights, const union parameters *gradient)
{
    const float rate = 3e-3F, mean_decay = 0.9F, variance_decay = 0.999F, epsilon = 1e-8F;
    float steps = (float)++adam->steps;
    float unbiased_rate = rate * sqrtf(1 - powf(variance_decay, steps)) / (1 - powf(mean_decay, steps));
    for (int i = 0; i < PARAMETERS; i++) {
        float slope = gradient->flat[i];
        adam->mean[i] = blend(adam->mean[i], slope, mean_decay);
        adam->variance[i] = blend(adam->variance[i], slope * slope, variance_decay);
        weights->flat[i] -= unbiased_rate * adam->mean[i] / (sqrtf(adam->variance[i]) + epsilon);
    }
}

/* FNV-1a. */
uint64_t model_hash(const union parameters *weights)
{
    const uint8_t *bytes = (const uint8_t *)weights;
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < sizeof *weights; i++)
        hash = (hash ^ bytes[i]) * UINT64_C(0x100000001b3);
    return hash;
}
