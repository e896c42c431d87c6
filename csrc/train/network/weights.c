/* Changing the weights, a slice at a time: Adam's step, and keeping the packed copies in step. */
#include "network.h"

#include <math.h>

#define THREAD_FLOATS 2048 /* parameters that are worth handing to another thread */
#define CLIP_EPSILON 1e-6  /* as in torch's clip_grad_norm_ */

void run_on_slices(const Network *net, void (*run)(void *, Size, int), void *context) {
    const Size tasks = net->num_slices, threads = min_size(tasks, net->size.flat / THREAD_FLOATS);
    pool_run(net->pool, &(Job){.run = run, .context = context, .tasks = tasks, .threads = threads});
}

static void load_slice(void *context, Size task, int thread) {
    const Network *net = context;
    (void)thread;
    copy_slice(net, &net->slices[task]);
}

void network_load(Network *net) {
    run_on_slices(net, load_slice, net);
}

void network_load_critic(Network *net) {
    for (Size k = 0; k < net->num_slices; k++) {
        if (net->slices[k].linear == &net->critic) copy_slice(net, &net->slices[k]);
    }
}

typedef struct {
    const Network *net;
    AdamStep step;
} Stepping;

static void step_slice(void *context, Size task, int thread) {
    const Stepping *job = context;
    const Network *net = job->net;
    const Slice *slice = &net->slices[task];
    const Size at = slice->place.flat;
    (void)thread;
    net->kernels->adam(&job->step, slice->rows * slice->columns, net->gradient + at,
                       net->adam_mean + at, net->adam_square + at, net->weights + at);
    copy_slice(net, slice);
}

void network_step(Network *net, Adam *adam, double norm) {
    const double count = (double)++adam->steps;
    const AdamStep step = {.gradient_scale = fmin(1, adam->max_norm / (norm + CLIP_EPSILON)),
                           .beta1 = adam->beta1,
                           .rate1 = 1 - adam->beta1,
                           .beta2 = adam->beta2,
                           .rate2 = 1 - adam->beta2,
                           .step_size = adam->learning_rate / (1 - pow(adam->beta1, count)),
                           .deviation_scale = 1 / sqrt(1 - pow(adam->beta2, count)),
                           .epsilon = adam->epsilon};
    run_on_slices(net, step_slice, &(Stepping){net, step});
}
