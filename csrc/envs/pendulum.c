/* Pendulum, of unit mass and length. The arithmetic is grouped as Gymnasium's is, so it rounds
 * alike. */
#include "shipped.h"

#include <math.h>
#include <stdbool.h>

#define PI 3.141592653589793
#define MAX_SPIN 8.0
#define MAX_TORQUE 2.0f
#define DT 0.05

typedef struct {
    double angle, spin, torque, gravity;
    bool single; /* a Python float times a float32 is a float32, as it is from NumPy 2 on */
} Pendulum;

static void observe(const vecenv_batch *batch, size_t env, const Pendulum *pendulum) {
    float *obs = VECENV_AT(float, batch->obs[0], env);
    obs[0] = (float)cos(pendulum->angle);
    obs[1] = (float)sin(pendulum->angle);
    obs[2] = (float)pendulum->spin;
}

static double from_upright(double angle) {
    double turned = fmod(angle + PI, 2 * PI);
    return (turned < 0 ? turned + 2 * PI : turned) - PI;
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Pendulum *pendulum = VECENV_AT(Pendulum, batch->states, env);
        float torque =
            fminf(fmaxf(*VECENV_AT(float, batch->actions[0], env), -MAX_TORQUE), MAX_TORQUE);
        double effort =
            pendulum->single ? 0.001f * (torque * torque) : 0.001 * ((double)torque * torque);
        double drive = pendulum->single ? 3.0f * torque : 3.0 * torque;
        double tilt = from_upright(pendulum->angle), spin = pendulum->spin;
        batch->rewards[env] = -(tilt * tilt + 0.1 * (spin * spin) + effort);
        spin += (3 * pendulum->gravity / 2 * sin(pendulum->angle) + drive) * DT;
        pendulum->spin = fmin(fmax(spin, -MAX_SPIN), MAX_SPIN);
        pendulum->angle += pendulum->spin * DT;
        pendulum->torque = torque;
        observe(batch, env, pendulum);
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    if (options[0] < 0 || options[1] < 0) return "the options x_init and y_init must be 0 or more";
    Pendulum *pendulum = VECENV_AT(Pendulum, batch->states, env);
    pendulum->angle = vecenv_uniform(batch->rngs[env], -options[0], options[0]);
    pendulum->spin = vecenv_uniform(batch->rngs[env], -options[1], options[1]);
    pendulum->torque = NAN; /* none yet */
    observe(batch, env, pendulum);
    return NULL;
}

static const char *init(void *state, const double *parameters) {
    *(Pendulum *)state = (Pendulum){.gravity = parameters[0], .single = parameters[1]};
    return NULL;
}

VECENV_EXPORT const vecenv_port vecenv_pendulum = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Pendulum),
    .observations = (const vecenv_leaf[]){{"", "float32", 3 * sizeof(float)}, {0}},
    .actions = (const vecenv_leaf[]){{"", "float32", sizeof(float)}, {0}},
    .parameters = (const vecenv_setting[]){{"g", 10}, {"single", 1}, {0}},
    .options = (const vecenv_setting[]){{"x_init", PI}, {"y_init", 1}, {0}},
    .init = init,
    .reset = reset,
    .step = step,
};

VECENV_EXPORT const StateField vecenv_pendulum_fields[] = {
    STATE_FIELD(Pendulum, angle, "float64"),
    STATE_FIELD(Pendulum, spin, "float64"),
    STATE_FIELD(Pendulum, torque, "float64"),
    {0},
};
