/* The world of MPE's tasks: discs that push themselves and bounce off each other.
 *
 * The arithmetic is grouped as that of the mpe2 package is, so it rounds alike.
 */
#ifndef VECENV_PARTICLES_H
#define VECENV_PARTICLES_H

#include "envs/shipped.h"

#include <math.h>
#include <stdbool.h>

enum { MAX_DISCS = 32 };

typedef struct {
    double x, y;
} Vector;

/* What the discs of one kind have in common. */
typedef struct {
    double size, acceleration, max_speed;
    bool collides;
} Body;

/* The agents come first among the discs, and the landmarks follow. */
typedef struct {
    int32_t agents, landmarks;
    int32_t predators; /* the first so many agents, in tag */
    int32_t steps, max_steps;
    bool ends_on_success;
    double local_ratio;  /* in spread, the share of an agent's reward that is its own */
    double camera_range; /* only for drawing: the largest coordinate at the reset */
    Vector places[MAX_DISCS], velocities[MAX_DISCS];
} Particles;

static inline Vector offset_between(const Particles *world, int from, int to) {
    return (Vector){world->places[to].x - world->places[from].x,
                    world->places[to].y - world->places[from].y};
}

static inline double length_of(Vector vector) {
    return sqrt(vector.x * vector.x + vector.y * vector.y);
}

static inline double distance_between(const Particles *world, int a, int b) {
    return length_of(offset_between(world, a, b));
}

/* Returns the place after it. */
static inline float *put_vector(float *obs, Vector vector) {
    obs[0] = (float)vector.x;
    obs[1] = (float)vector.y;
    return obs + 2;
}

/* Whether a parameter is a whole number in this range. */
static inline bool is_count(double value, int32_t low, int32_t high) {
    return value >= low && value <= high && value == (int32_t)value;
}

/* The landmarks are put within `reach` of the middle along each axis, and the agents within 1. */
void scatter(Particles *world, double reach, vecenv_rng *rng);
/* One step with the agents' actions. `bodies` has an entry for each disc. */
void move_discs(const vecenv_batch *batch, size_t env, const Body *const *bodies);
/* Count the step, and end every agent's episode if it was a success or the last. */
void finish_step(const vecenv_batch *batch, size_t env, bool is_success);
/* How every observation begins: the agent's velocity and place, and where each other disc is from
 * there. Returns the place after it. */
float *observe_discs(const Particles *world, int agent, float *obs);

#endif
