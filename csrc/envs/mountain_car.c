/* MountainCar, with three pushes or with a continuous one. Each rounds as Gymnasium's does. */
#include "shipped.h"

#include <math.h>
#include <stdbool.h>

#define LEFT_WALL -1.2
#define RIGHT_WALL 0.6
#define MAX_SPEED 0.07
#define GRAVITY 0.0025

typedef struct {
    double x, speed, goal_speed;
    bool single;  /* a Python float times a float32 is a float32, as it is from NumPy 2 on */
    bool stepped; /* the continuous original keeps its state in float32 from its first step on */
} Car;

static void observe(const vecenv_batch *batch, size_t env, const Car *car) {
    float *obs = VECENV_AT(float, batch->obs[0], env);
    obs[0] = (float)car->x;
    obs[1] = (float)car->speed;
}

/* To float32, if `single`. */
static double rounded(bool single, double value) {
    return single ? (float)value : value;
}

/* Returns whether the car has reached the goal. */
static bool move(Car *car, double acceleration, double goal, bool single) {
    const double most = rounded(single, MAX_SPEED), left = rounded(single, LEFT_WALL);
    car->speed = rounded(single, car->speed + rounded(single, acceleration));
    car->speed = fmin(fmax(car->speed, -most), most);
    car->x = fmin(fmax(rounded(single, car->x + car->speed), left), RIGHT_WALL);
    if (car->x == left && car->speed < 0) car->speed = 0;
    return car->x >= rounded(single, goal) && car->speed >= rounded(single, car->goal_speed);
}

static const char *step_discrete(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Car *car = VECENV_AT(Car, batch->states, env);
        double push = 0.001 * (double)(*VECENV_AT(int64_t, batch->actions[0], env) - 1);
        batch->terminated[env] = move(car, push - GRAVITY * cos(3 * car->x), 0.5, false);
        batch->rewards[env] = -1;
        observe(batch, env, car);
    }
    return NULL;
}

static const char *step_continuous(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Car *car = VECENV_AT(Car, batch->states, env);
        const double action = *VECENV_AT(float, batch->actions[0], env);
        /* An action that is clipped becomes a Python float. */
        const bool single_push = car->single && fabs(action) <= 1;
        const bool single_state = car->single && car->stepped;
        double push = fmin(fmax(action, -1), 1) * rounded(single_push, 0.0015);
        double slope = GRAVITY * cos(rounded(single_state, 3 * car->x));
        double net = rounded(single_push, rounded(single_push, push) - rounded(single_push, slope));
        bool arrived = move(car, net, 0.45, single_state);
        /* Volatile, because GCC 12's vectoriser drops a pair of round trips through float. */
        volatile float x = (float)car->x, speed = (float)car->speed;
        car->x = x;
        car->speed = speed;
        car->stepped = true;
        batch->terminated[env] = arrived;
        batch->rewards[env] = 100 * arrived - action * action * 0.1;
        observe(batch, env, car);
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    if (options[0] > options[1]) return "the option low must not be above high";
    Car *car = VECENV_AT(Car, batch->states, env);
    car->x = vecenv_uniform(batch->rngs[env], options[0], options[1]);
    car->speed = 0;
    car->stepped = false;
    observe(batch, env, car);
    return NULL;
}

static const char *init(void *state, const double *parameters) {
    *(Car *)state = (Car){.goal_speed = parameters[0], .single = parameters[1]};
    return NULL;
}

static const vecenv_leaf observations[] = {{"", "float32", 2 * sizeof(float)}, {0}};
static const vecenv_setting parameters[] = {{"goal_velocity", 0}, {"single", 1}, {0}};
static const vecenv_setting options[] = {{"low", -0.6}, {"high", -0.4}, {0}};

VECENV_EXPORT const vecenv_port vecenv_mountain_car = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Car),
    .observations = observations,
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters = parameters,
    .options = options,
    .init = init,
    .reset = reset,
    .step = step_discrete,
};

VECENV_EXPORT const vecenv_port vecenv_mountain_car_continuous = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Car),
    .observations = observations,
    .actions = (const vecenv_leaf[]){{"", "float32", sizeof(float)}, {0}},
    .parameters = parameters,
    .options = options,
    .init = init,
    .reset = reset,
    .step = step_continuous,
};

VECENV_EXPORT const StateField vecenv_mountain_car_fields[] = {
    STATE_FIELD(Car, x, "float64"),
    STATE_FIELD(Car, speed, "float64"),
    {0},
};
