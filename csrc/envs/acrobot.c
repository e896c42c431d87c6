/* Acrobot: two links of unit mass and length, by the equations of Sutton and Barto's book. It is
 * chaotic, so the arithmetic is grouped as Gymnasium's is, and rounds alike. */
#include "shipped.h"

#include <math.h>

#define PI 3.141592653589793
#define GRAVITY 9.8
#define DT 0.2

/* The second angle is measured from the first link. */
typedef struct {
    double angle[2], spin[2];
} Links;

static void observe(const vecenv_batch *batch, size_t env, const Links *links) {
    float *obs = VECENV_AT(float, batch->obs[0], env);
    for (int k = 0; k < 2; k++) {
        obs[2 * k] = (float)cos(links->angle[k]);
        obs[2 * k + 1] = (float)sin(links->angle[k]);
        obs[4 + k] = (float)links->spin[k];
    }
}

/* Python's x**2 calls pow, whose last bit differs from that of x * x about once in a thousand. The
 * exponent is volatile so that the compiler does not turn one into the other. */
static double squared(double x) {
    static const volatile double two = 2;
    return pow(x, two);
}

static Links derivative(Links at, double torque) {
    const double sine = sin(at.angle[1]), cosine = cos(at.angle[1]), *spin = at.spin;
    double inertia = 0.25 + (1.25 + cosine) + 1 + 1, coupling = 0.25 + 0.5 * cosine + 1;
    double outer = 0.5 * GRAVITY * cos(at.angle[0] + at.angle[1] - PI / 2);
    double inner = -0.5 * squared(spin[1]) * sine - spin[1] * spin[0] * sine +
                   1.5 * GRAVITY * cos(at.angle[0] - PI / 2) + outer;
    double second = (torque + coupling / inertia * inner - 0.5 * squared(spin[0]) * sine - outer) /
                    (1.25 - squared(coupling) / inertia);
    return (Links){{spin[0], spin[1]}, {-(coupling * second + inner) / inertia, second}};
}

static Links plus(Links a, double times, Links b) {
    for (int k = 0; k < 2; k++) {
        a.angle[k] += times * b.angle[k];
        a.spin[k] += times * b.spin[k];
    }
    return a;
}

static Links runge_kutta(Links start, double torque) {
    Links k1 = derivative(start, torque);
    Links k2 = derivative(plus(start, DT / 2, k1), torque);
    Links k3 = derivative(plus(start, DT / 2, k2), torque);
    Links k4 = derivative(plus(start, DT, k3), torque);
    return plus(start, DT / 6, plus(plus(plus(k1, 2, k2), 2, k3), 1, k4));
}

static double wrapped(double angle) {
    if (fabs(angle) > 1000) return remainder(angle, 2 * PI); /* after absurd reset options */
    while (angle > PI) angle -= 2 * PI;
    while (angle < -PI) angle += 2 * PI;
    return angle;
}

static const char *step(const vecenv_batch *batch) {
    static const double max_spin[2] = {4 * PI, 9 * PI};
    for (size_t env = 0; env < batch->count; env++) {
        Links *links = VECENV_AT(Links, batch->states, env);
        *links = runge_kutta(*links, (double)(*VECENV_AT(int64_t, batch->actions[0], env) - 1));
        for (int k = 0; k < 2; k++) {
            links->angle[k] = wrapped(links->angle[k]);
            links->spin[k] = fmin(fmax(links->spin[k], -max_spin[k]), max_spin[k]);
        }
        double height = -cos(links->angle[0]) - cos(links->angle[1] + links->angle[0]);
        batch->terminated[env] = height > 1;
        batch->rewards[env] = height > 1 ? 0 : -1;
        observe(batch, env, links);
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    double low = options[0], high = options[1];
    if (low > high) return "the option low must not be above high";
    Links *links = VECENV_AT(Links, batch->states, env);
    for (int k = 0; k < 2; k++)
        links->angle[k] = (float)vecenv_uniform(batch->rngs[env], low, high);
    for (int k = 0; k < 2; k++) links->spin[k] = (float)vecenv_uniform(batch->rngs[env], low, high);
    observe(batch, env, links);
    return NULL;
}

VECENV_EXPORT const vecenv_port vecenv_acrobot = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Links),
    .observations = (const vecenv_leaf[]){{"", "float32", 6 * sizeof(float)}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .options = (const vecenv_setting[]){{"low", -0.1}, {"high", 0.1}, {0}},
    .reset = reset,
    .step = step,
};

VECENV_EXPORT const StateField vecenv_acrobot_fields[] = {
    STATE_FIELD(Links, angle, "float64"),
    STATE_FIELD(Links, spin, "float64"),
    {0},
};
