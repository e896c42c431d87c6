/* The physics that spread.c and tag.c share. */
#include "particles.h"

#include <string.h>

#define DT 0.1
#define DAMPING 0.25
#define CONTACT_FORCE 100.0
#define CONTACT_MARGIN 1e-3
#define LOWEST_EXPONENT (-746.0) /* below this, exp gives exactly 0, and slowly */
#define LOG_OF_2 0.693147180559945309417232121458176568

void scatter(Particles *world, double reach, vecenv_rng *rng) {
    world->steps = 0;
    world->camera_range = 0;
    for (int disc = 0; disc < world->agents + world->landmarks; disc++) {
        const double most = disc < world->agents ? 1 : reach;
        Vector *place = &world->places[disc];
        place->x = vecenv_uniform(rng, -most, most);
        place->y = vecenv_uniform(rng, -most, most);
        world->velocities[disc] = (Vector){0, 0};
        world->camera_range = fmax(world->camera_range, fmax(fabs(place->x), fabs(place->y)));
    }
}

/* log(1 + exp(x)), as numpy.logaddexp(0, x) rounds it. */
static double softplus(double x) {
    if (x == 0) return LOG_OF_2;
    return x < 0 ? log1p(exp(x)) : x + log1p(exp(-x));
}

static void add_contact(const Particles *world, int a, int b, double touching, Vector *forces) {
    const Vector apart = offset_between(world, b, a);
    const double distance = length_of(apart), overlap = -(distance - touching) / CONTACT_MARGIN;
    if (overlap < LOWEST_EXPONENT) return;
    const double depth = softplus(overlap) * CONTACT_MARGIN;
    const Vector force = {CONTACT_FORCE * apart.x / distance * depth,
                          CONTACT_FORCE * apart.y / distance * depth};
    forces[a].x += force.x;
    forces[a].y += force.y;
    forces[b].x -= force.x;
    forces[b].y -= force.y;
}

static void integrate(Vector *place, Vector *velocity, Vector force, double max_speed) {
    place->x += velocity->x * DT;
    place->y += velocity->y * DT;
    velocity->x = velocity->x * (1 - DAMPING) + force.x * DT;
    velocity->y = velocity->y * (1 - DAMPING) + force.y * DT;
    const double speed = length_of(*velocity);
    if (speed > max_speed) {
        *velocity = (Vector){velocity->x / speed * max_speed, velocity->y / speed * max_speed};
    }
}

void move_discs(const vecenv_batch *batch, size_t env, const Body *const *bodies) {
    static const Vector pushes[] = {{0, 0}, {-1, 0}, {1, 0}, {0, -1}, {0, 1}};
    Particles *world = VECENV_AT(Particles, batch->states, env);
    const int discs = world->agents + world->landmarks;
    Vector forces[MAX_DISCS];
    memset(forces, 0, discs * sizeof *forces);
    for (int agent = 0; agent < world->agents; agent++) {
        const Vector push = pushes[(uint64_t)*VECENV_ACTION(int64_t, batch, env, agent, 0) % 5];
        const double strength = bodies[agent]->acceleration;
        forces[agent] = (Vector){push.x * strength, push.y * strength};
    }
    for (int a = 0; a < world->agents; a++) { /* landmarks do not move */
        for (int b = a + 1; b < discs; b++) {
            if (bodies[b]->collides)
                add_contact(world, a, b, bodies[a]->size + bodies[b]->size, forces);
        }
    }
    for (int a = 0; a < world->agents; a++) {
        integrate(&world->places[a], &world->velocities[a], forces[a], bodies[a]->max_speed);
    }
}

void finish_step(const vecenv_batch *batch, size_t env, bool is_success) {
    Particles *world = VECENV_AT(Particles, batch->states, env);
    const size_t agents = batch->agents;
    world->steps++;
    if (is_success && world->ends_on_success) {
        memset(batch->terminated + env * agents, true, agents);
    } else if (world->steps >= world->max_steps) {
        memset(batch->truncated + env * agents, true, agents);
    }
}

float *observe_discs(const Particles *world, int agent, float *obs) {
    obs = put_vector(obs, world->velocities[agent]);
    obs = put_vector(obs, world->places[agent]);
    for (int landmark = 0; landmark < world->landmarks; landmark++) {
        obs = put_vector(obs, offset_between(world, agent, world->agents + landmark));
    }
    for (int other = 0; other < world->agents; other++) {
        if (other != agent) obs = put_vector(obs, offset_between(world, agent, other));
    }
    return obs;
}

VECENV_EXPORT const StateField vecenv_particles_fields[] = {
    STATE_FIELD(Particles, places, "float64"),
    STATE_FIELD(Particles, camera_range, "float64"),
    {0},
};
