/* CartPole, by Euler's method. The arithmetic is grouped as Gymnasium's is, so it rounds alike. */
#include "shipped.h"

#include <math.h>
#include <stdbool.h>

#define GRAVITY 9.8
#define POLE_MASS 0.1
#define TOTAL_MASS (POLE_MASS + 1.0)
#define HALF_LENGTH 0.5
#define FORCE 10.0
#define DT 0.02
#define MAX_X 2.4
#define MAX_ANGLE (12 * 2 * 3.141592653589793 / 360)

typedef struct {
    double x, speed, angle, spin;
    bool sutton_barto; /* -1 for falling and 0 otherwise, instead of 1 for each step */
} Cart;

static void observe(const vecenv_batch *batch, size_t env, const Cart *cart) {
    float *obs = VECENV_AT(float, batch->obs[0], env);
    obs[0] = (float)cart->x;
    obs[1] = (float)cart->speed;
    obs[2] = (float)cart->angle;
    obs[3] = (float)cart->spin;
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Cart *cart = VECENV_AT(Cart, batch->states, env);
        /* Not a branch: actions are too random to predict. */
        double force = FORCE * (double)(2 * (*VECENV_AT(int64_t, batch->actions[0], env) & 1) - 1);
        double sine = sin(cart->angle), cosine = cos(cart->angle);
        double push =
            (force + POLE_MASS * HALF_LENGTH * (cart->spin * cart->spin) * sine) / TOTAL_MASS;
        double turning = (GRAVITY * sine - cosine * push) /
                         (HALF_LENGTH * (4.0 / 3.0 - POLE_MASS * (cosine * cosine) / TOTAL_MASS));
        cart->x += DT * cart->speed;
        cart->speed += DT * (push - POLE_MASS * HALF_LENGTH * turning * cosine / TOTAL_MASS);
        cart->angle += DT * cart->spin;
        cart->spin += DT * turning;
        bool fell = (fabs(cart->x) > MAX_X) | (fabs(cart->angle) > MAX_ANGLE);
        batch->terminated[env] = fell;
        batch->rewards[env] = cart->sutton_barto ? -fell : 1;
        observe(batch, env, cart);
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    double low = options[0], high = options[1];
    if (low > high) return "the option low must not be above high";
    Cart *cart = VECENV_AT(Cart, batch->states, env);
    cart->x = vecenv_uniform(batch->rngs[env], low, high);
    cart->speed = vecenv_uniform(batch->rngs[env], low, high);
    cart->angle = vecenv_uniform(batch->rngs[env], low, high);
    cart->spin = vecenv_uniform(batch->rngs[env], low, high);
    observe(batch, env, cart);
    return NULL;
}

static const char *init(void *state, const double *parameters) {
    ((Cart *)state)->sutton_barto = parameters[0];
    return NULL;
}

VECENV_EXPORT const vecenv_port vecenv_cartpole = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Cart),
    .observations = (const vecenv_leaf[]){{"", "float32", 4 * sizeof(float)}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters = (const vecenv_setting[]){{"sutton_barto_reward", 0}, {0}},
    .options = (const vecenv_setting[]){{"low", -0.05}, {"high", 0.05}, {0}},
    .init = init,
    .reset = reset,
    .step = step,
};

VECENV_EXPORT const StateField vecenv_cartpole_fields[] = {
    STATE_FIELD(Cart, x, "float64"),
    STATE_FIELD(Cart, speed, "float64"),
    STATE_FIELD(Cart, angle, "float64"),
    STATE_FIELD(Cart, spin, "float64"),
    {0},
};
