/* The heads of model/heads.py, and the losses of learn/loss.py with their gradients. */
#include "network.h"

#include <math.h>
#include <string.h>

#define ILLEGAL -1e9f /* a masked logit */
#define HALF_LOG_2PI 0.918938533f

/* The hidden layer has the actor's half, then the critic's. */
static Matrix critic_half(const Network *net, Matrix hidden) {
    return (Matrix){hidden.data + padded(net->width), hidden.stride};
}

/* The index in Samples of the chunk's sample `s`. */
static Size place_of(const Tile *tile, Size s) {
    return tile->space->places[tile->start + s];
}

static const uint8_t *mask_of(const Tile *tile, Size s) {
    const uint8_t *masks = tile->samples->action_mask;
    return masks ? masks + place_of(tile, s) * tile->net->num_logits : NULL;
}

static float value_of(const Tile *tile, Size s) {
    return tile->net->value_mean + tile->net->value_std * *row_of(tile->space->value, s);
}

static void log_softmax(const Tile *tile) {
    const Network *net = tile->net;
    const Matrix outputs = tile->space->outputs, probabilities = tile->space->probabilities;
    for (Size s = 0; s < tile->count; s++) {
        float *logits = row_of(outputs, s);
        const uint8_t *mask = mask_of(tile, s);
        for (Size j = 0; mask && j < net->num_logits; j++) {
            if (!mask[j]) logits[j] = ILLEGAL;
        }
        for (Size k = 0; k < net->num_discrete; logits += net->choices[k++]) {
            float most = logits[0];
            for (int j = 1; j < net->choices[k]; j++) most = logits[j] > most ? logits[j] : most;
            for (int j = 0; j < net->choices[k]; j++) logits[j] -= most;
        }
    }
    net->kernels->exp(tile->count * outputs.stride, outputs.data, probabilities.data);
    for (Size s = 0; s < tile->count; s++) {
        float *logits = row_of(outputs, s), *p = row_of(probabilities, s);
        for (Size k = 0; k < net->num_discrete; k++) {
            double total = 0;
            for (int j = 0; j < net->choices[k]; j++) total += p[j];
            float log_total = logf((float)total), scale = 1 / (float)total;
            for (int j = 0; j < net->choices[k]; j++) {
                *logits++ -= log_total;
                *p++ *= scale;
            }
        }
    }
}

static void hidden_forward(const Tile *tile, Matrix trunk) {
    const Network *net = tile->net;
    const Matrix hidden = tile->space->hidden, critic = critic_half(net, hidden);
    if (!net->has_privileged) {
        linear_relu(net, &net->hidden, tile->count, trunk, hidden);
        return;
    }
    const Matrix privileged = from_row(tile->space->privileged, tile->start);
    linear_forward(net, &net->hidden, tile->count, trunk, bias_of(&net->hidden), hidden);
    linear_forward(net, &net->privileged, tile->count, privileged, critic, critic);
    net->kernels->relu(tile->count * hidden.stride, hidden.data);
}

void heads_forward(const Tile *tile, Matrix trunk) {
    const Network *net = tile->net;
    const Workspace *space = tile->space;
    const Size count = tile->count;
    hidden_forward(tile, trunk);
    linear_head(net, &net->actor, count, space->hidden, space->outputs);
    linear_head(net, &net->critic, count, critic_half(net, space->hidden), space->value);
    if (net->num_discrete) log_softmax(tile);
}

/* Each discrete action must be one of its choices. */
static float log_prob(const Network *net, const float *outputs, const int64_t *discrete,
                      const float *continuous) {
    const float *log_std = net->weights + net->log_std.flat;
    float sum = 0;
    for (Size k = 0; k < net->num_discrete; outputs += net->choices[k++]) {
        sum += outputs[discrete[k]];
    }
    for (Size d = 0; d < net->num_continuous; d++) {
        float z = (continuous[d] - outputs[d]) * expf(-log_std[d]);
        sum -= 0.5f * z * z + log_std[d] + HALF_LOG_2PI;
    }
    return sum;
}

/* ---- acting ---- */

static int likeliest(const float *log_probs, int choices) {
    int best = 0;
    for (int j = 1; j < choices; j++) best = log_probs[j] > log_probs[best] ? j : best;
    return best;
}

/* The threshold is above 0 and at most the total, so a choice of probability 0 is never drawn. */
static int draw(const float *p, int choices, float uniform) {
    double total = 0, reached = 0;
    for (int j = 0; j < choices; j++) total += p[j];
    double threshold = total * (1 - uniform);
    int below = 0;
    for (int j = 0; j < choices - 1; j++) below += (reached += p[j]) < threshold;
    return below;
}

void heads_decide(const Tile *tile, const Decisions *out) {
    const Network *net = tile->net;
    const float *log_std = net->weights + net->log_std.flat;
    for (Size s = 0; s < tile->count; s++) {
        const Size row = place_of(tile, s);
        const float *outputs = row_of(tile->space->outputs, s);
        const float *p = row_of(tile->space->probabilities, s);
        int64_t *discrete = out->discrete + row * net->num_discrete;
        float *continuous = out->continuous + row * net->num_continuous;
        for (Size k = 0, j = 0; k < net->num_discrete; j += net->choices[k++]) {
            discrete[k] = out->uniform ? draw(p + j, net->choices[k],
                                              out->uniform[row * net->num_discrete + k])
                                       : likeliest(outputs + j, net->choices[k]);
        }
        for (Size d = 0; d < net->num_continuous; d++) {
            float noise = out->normal ? out->normal[row * net->num_continuous + d] : 0;
            continuous[d] = outputs[net->num_logits + d] + expf(log_std[d]) * noise;
        }
        out->log_probs[row] = log_prob(net, outputs, discrete, continuous);
        out->values[row] = value_of(tile, s);
        if (out->probabilities) {
            memcpy(out->probabilities + row * net->num_logits, p, net->num_logits * sizeof(float));
        }
    }
}

/* ---- learning ---- */

/* Write the gradient of a sample's outputs from those of its log-probability and its entropy, and
 * return that entropy. */
static float distribution_backward(const Tile *tile, Size s, float d_log_prob, float d_entropy) {
    const Network *net = tile->net;
    const Size place = place_of(tile, s);
    const float *outputs = row_of(tile->space->outputs, s);
    const float *p = row_of(tile->space->probabilities, s);
    const uint8_t *mask = mask_of(tile, s);
    float *d_outputs = row_of(tile->space->d_outputs, s), total_entropy = 0;
    for (Size k = 0, first = 0; k < net->num_discrete; first += net->choices[k++]) {
        const Size end = first + net->choices[k];
        float entropy = 0;
        for (Size j = first; j < end; j++) entropy -= p[j] * outputs[j];
        for (Size j = first; j < end; j++) {
            d_outputs[j] = -p[j] * (d_log_prob + d_entropy * (outputs[j] + entropy));
        }
        d_outputs[first + tile->samples->discrete[place * net->num_discrete + k]] += d_log_prob;
        total_entropy += entropy;
    }
    for (Size j = 0; mask && j < net->num_logits; j++) {
        if (!mask[j]) d_outputs[j] = 0;
    }
    const float *log_std = net->weights + net->log_std.flat;
    const float *action = tile->samples->continuous + place * net->num_continuous;
    float *d_log_std = tile->gradient + net->log_std.shard;
    for (Size d = 0; d < net->num_continuous; d++) {
        float precision = expf(-log_std[d]);
        float z = (action[d] - outputs[net->num_logits + d]) * precision;
        d_outputs[net->num_logits + d] = d_log_prob * z * precision;
        d_log_std[d] += d_log_prob * (z * z - 1) + d_entropy;
        total_entropy += log_std[d] + 0.5f + HALF_LOG_2PI;
    }
    return total_entropy;
}

/* These two add a sample's terms of the policy's loss, and return the gradient of its
 * log-probability. */

static float ppo_loss(const Tile *tile, Size s, float log_prob, const Objective *objective,
                      double *terms) {
    const Size place = place_of(tile, s);
    const float advantage = tile->samples->advantages[place];
    const float low = 1 - objective->clip_coef, high = 1 + objective->clip_coef;
    float log_ratio = log_prob - tile->samples->log_probs[place];
    float ratio = expf(log_ratio), clipped = ratio < low ? low : ratio > high ? high : ratio;
    bool uses_clipped = advantage * clipped < advantage * ratio;
    terms[POLICY_LOSS] -= advantage * (uses_clipped ? clipped : ratio);
    terms[APPROX_KL] += ratio - 1 - log_ratio;
    terms[CLIP_FRACTION] += ratio != clipped;
    /* Multiplied, not chosen, so that a ratio that is not finite reaches the gradient's norm. */
    return -objective->sample_weight * advantage * !uses_clipped * ratio;
}

static float cloning_loss(const Tile *tile, Size s, float log_prob, const Objective *objective,
                          double *terms) {
    const Network *net = tile->net;
    const int64_t *discrete = tile->samples->discrete + place_of(tile, s) * net->num_discrete;
    const float *continuous = tile->samples->continuous + place_of(tile, s) * net->num_continuous;
    const float *outputs = row_of(tile->space->outputs, s);
    bool agrees = true;
    for (Size k = 0; k < net->num_discrete; outputs += net->choices[k++]) {
        agrees &= likeliest(outputs, net->choices[k]) == discrete[k];
    }
    for (Size d = 0; d < net->num_continuous; d++) {
        terms[ACTION_ERROR] += fabsf(outputs[d] - continuous[d]) / net->num_continuous;
    }
    terms[POLICY_LOSS] -= log_prob;
    terms[ACCURACY] += agrees;
    return -objective->sample_weight;
}

static void sample_loss(const Tile *tile, Size s, const Objective *objective, double *terms) {
    const Network *net = tile->net;
    const Samples *samples = tile->samples;
    const Size place = place_of(tile, s);
    const float weight = objective->sample_weight;
    float taken = log_prob(net, row_of(tile->space->outputs, s),
                           samples->discrete + place * net->num_discrete,
                           samples->continuous + place * net->num_continuous);
    float d_log_prob = objective->clones ? cloning_loss(tile, s, taken, objective, terms)
                                         : ppo_loss(tile, s, taken, objective, terms);
    terms[ENTROPY] += distribution_backward(tile, s, d_log_prob, -weight * objective->ent_coef);

    float error = (value_of(tile, s) - samples->returns[place]) / net->value_std;
    *row_of(tile->space->d_value, s) = weight * objective->vf_coef * error;
    terms[VALUE_LOSS] += 0.5f * error * error;
}

static bool has_known_action(const Tile *tile, Size s) {
    const Network *net = tile->net;
    const int64_t *action = tile->samples->discrete + place_of(tile, s) * net->num_discrete;
    bool known = true;
    for (Size k = 0; k < net->num_discrete; k++) {
        known &= (uint64_t)action[k] < (uint64_t)net->choices[k];
    }
    return known;
}

bool heads_learn(const Tile *tile, Matrix trunk, const Objective *objective, double *terms) {
    const Network *net = tile->net;
    const Workspace *space = tile->space;
    const Size count = tile->count;
    const uint8_t *live = tile->samples->live;
    for (Size s = 0; s < count; s++) {
        if (!live || live[place_of(tile, s)]) {
            if (!has_known_action(tile, s)) return false;
            sample_loss(tile, s, objective, terms);
        } else {
            memset(row_of(space->d_outputs, s), 0, net->actor.outputs * sizeof(float));
            *row_of(space->d_value, s) = 0;
        }
    }
    linear_gradient(tile, &net->actor, space->hidden, space->d_outputs);
    linear_gradient(tile, &net->critic, critic_half(net, space->hidden), space->d_value);
    linear_backward_relu(net, &net->actor, count, space->d_outputs, space->hidden, space->d_hidden);
    linear_backward_relu(net, &net->critic, count, space->d_value, critic_half(net, space->hidden),
                         critic_half(net, space->d_hidden));
    linear_gradient(tile, &net->hidden, trunk, space->d_hidden);
    linear_backward(net, &net->hidden, count, space->d_hidden, NO_ADDEND,
                    from_row(space->d_trunk, tile->start));
    if (net->has_privileged) {
        const Matrix d_critic = critic_half(net, space->d_hidden);
        weight_gradient(tile, &net->privileged, count, from_row(space->privileged, tile->start),
                        d_critic);
        linear_backward(net, &net->privileged, count, d_critic, NO_ADDEND,
                        from_row(space->d_privileged, tile->start));
    }
    return true;
}
