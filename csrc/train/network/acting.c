/* Acting: the forward pass of one step, in tiles of rows. */
#include "network.h"

Size plan_acting(Network *net, Size rows, Size threads) {
    /* Among more rows, more observations repeat. */
    Size most = chunk_samples(net) / (net->shares_repeats ? 1 : 2);
    if (net->has_convolutions)
        most = max_size(1, min_size(most, rows)); /* each takes much memory */
    if (!reserve_workspaces(net, (Capacity){most, most, most})) return 0;
    threads = max_size(1, min_size(threads, pool_size(net->pool)));
    return max_size(1, min_size(rows, ceil_divide(rows, most * threads) * threads));
}

void act_on_rows(const Network *net, const Samples *samples, Size first, Size count,
                 const Decisions *decisions, int thread) {
    Tile tile = {net, samples, &net->workspaces[thread], count, 0, count, NULL};
    for (Size row = 0; row < count; row++) tile.space->places[row] = first + row;
    core_load_state(&tile);
    inputs_forward(&tile);
    heads_forward(&tile, core_forward(&tile));
    heads_decide(&tile, decisions);
    core_save_state(&tile, decisions->next_state);
}

typedef struct {
    Network *net;
    const Samples *samples;
    const Decisions *decisions;
    Size rows, tiles;
} Acting;

static void act_on_tile(void *context, Size tile, int thread) {
    const Acting *job = context;
    const Size first = cut(job->rows, job->tiles, tile), end = cut(job->rows, job->tiles, tile + 1);
    if (first < end)
        act_on_rows(job->net, job->samples, first, end - first, job->decisions, thread);
}

Status network_act(Network *net, const Samples *samples, Size rows, const Decisions *decisions,
                   Size threads) {
    threads = min_size(threads, rows * net->work / THREAD_WORK);
    Acting job = {net, samples, decisions, rows, plan_acting(net, rows, threads)};
    if (!job.tiles) return NO_MEMORY;
    pool_run(net->pool,
             &(Job){.run = act_on_tile, .context = &job, .tasks = job.tiles, .threads = threads});
    return DONE;
}
