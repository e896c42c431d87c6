/* A row's previous action and its reward, as inputs: the twin of model/feed.py. This collector has
 * no turns, so there are no rewards to sum. */
#include "collect.h"

#define MOST_FED_REWARD 20

static double clipped(double value, double low, double high) {
    return value < low ? low : value > high ? high : value;
}

static float fed_reward(double reward, double unit) {
    const double fed = unit ? asinh(reward / unit) : (reward > 0) - (reward < 0);
    return (float)clipped(fed, -MOST_FED_REWARD, MOST_FED_REWARD);
}

void read_fed(const Collector *c, int64_t id, double reward, bool first, const Turn *turn,
              Size at) {
    const Feed *feed = &c->feed;
    char *const *inputs = turn->inputs + c->num_leaves;
    if (feed->discrete) {
        const Size count = c->net->num_discrete;
        int32_t *out = (int32_t *)*inputs++ + at * count;
        for (Size k = 0; k < count; k++) {
            out[k] = first ? 0 : (int32_t)feed->discrete[id * count + k] + 1;
        }
    }
    if (feed->continuous) {
        const Size count = c->net->num_continuous;
        const float *lows = feed->bounds, *highs = feed->bounds + count;
        float *out = (float *)*inputs++ + at * count;
        for (Size k = 0; k < count; k++) {
            out[k] =
                first ? 0 : (float)clipped(feed->continuous[id * count + k], lows[k], highs[k]);
        }
    }
    if (feed->reward_unit)
        ((float *)*inputs)[at] = first ? 0 : fed_reward(reward, *feed->reward_unit);
}

void note_moves(const Collector *c, const RowTile *tile) {
    const Feed *feed = &c->feed;
    const Decisions *made = &tile->turn.decisions;
    const Size discrete = c->net->num_discrete, continuous = c->net->num_continuous;
    for (Size at = 0; feed->discrete && at < tile->count; at++) {
        memcpy(feed->discrete + tile->ids[at] * discrete, made->discrete + at * discrete,
               discrete * sizeof(int64_t));
    }
    for (Size at = 0; feed->continuous && at < tile->count; at++) {
        memcpy(feed->continuous + tile->ids[at] * continuous, made->continuous + at * continuous,
               continuous * sizeof(float));
    }
}
