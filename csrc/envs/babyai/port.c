/* BabyAI as one vecenv_port. Its parameters choose the level and the form of the observation. */
#include "babyai.h"
#include "envs/shipped.h"

_Static_assert(offsetof(Game, world) == 0, "Python reads the state by MiniGrid's list of fields");

static const BabyLevel *level_at(size_t place) {
    const BabyLevel *const lists[] = {GO_TO_LEVELS, DOOR_LEVELS, OBJECT_LEVELS, SYNTHETIC_LEVELS};
    for (size_t k = 0; k < sizeof lists / sizeof *lists; k++) {
        for (const BabyLevel *level = lists[k]; level->name; level++) {
            if (place-- == 0) return level;
        }
    }
    return NULL;
}

const char *babyai_level_name(size_t level) {
    return level_at(level) ? level_at(level)->name : NULL;
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Game *game = VECENV_AT(Game, batch->states, env);
        if (!game->world.is_built) return "the last reset failed";
        const int action = (int)*VECENV_AT(int64_t, batch->actions[0], env);
        end_step(batch, env, &game->world, game->text, act_and_verify(game, action));
    }
    return NULL;
}

/* Few missions are long, so one that does not fit is refused only when it is drawn. */
static const char *check_length(const Game *game) {
    const World *world = &game->world;
    const int length = (int)strlen(game->text);
    if (world->mission_bytes && length > world->mission_bytes) {
        return "the mission that was drawn does not fit its field. Pass a larger text_bytes (321 "
               "fits every mission), or leave it out with drop_keys=['mission']. A trained agent "
               "keeps both settings, so either needs a new run";
    }
    if (world->letters && length > world->letters) {
        return "the mission that was drawn is longer than FlatObsWrapper's maxStrLen (321 fits "
               "every mission)";
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    Game *game = VECENV_AT(Game, batch->states, env);
    World *world = &game->world;
    if (!world->width) return "the world has no level";
    world->is_built = false;
    if (!build_level(game, level_at(world->level), batch->rngs[env])) {
        return "no level could be drawn in 10,000 tries: the rooms are too small or too few for "
               "the objects, or the keywords are rarely or never satisfied";
    }
    const char *problem = check_length(game);
    if (problem) return problem;
    start_verifier(game);
    world->is_built = true;
    begin_episode(batch, env, world, game->text);
    return NULL;
}

enum { NUM_LEVEL_PARAMETERS = LEVEL_PARAMETERS(AS_ONE) };

static const char *init(void *state, const double *values) {
    Game *game = state;
    World *world = &game->world;
    Options *options = &game->options;
    int num_levels = 0;
    while (level_at(num_levels)) num_levels++;
    const double *own = values + NUM_WORLD_PARAMETERS;
    const char *problem = read_whole_numbers(own, options, NUM_LEVEL_PARAMETERS * sizeof(int32_t));
    if (problem || (problem = init_world(world, values, num_levels))) return problem;
    options->locked_room_prob = own[NUM_LEVEL_PARAMETERS];
    world->keywords.room_size = options->room_size;
    world->keywords.object_type = options->object_type;
    if (options->count > MAX_DISTRACTORS) return "num_dists must be at most 120";
    const BabyLevel *level = level_at(world->level);
    if ((problem = check_room_grid(world, level->columns, level->rows))) return problem;
    return level->check ? level->check(game) : NULL;
}

#define PARAMETERS(X) WORLD_PARAMETERS(X) LEVEL_PARAMETERS(X) X(locked_room_prob, 0)

VECENV_EXPORT const vecenv_port vecenv_babyai = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Game),
    .observations = (const vecenv_leaf[]){WORLD_OBSERVATIONS, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters = (const vecenv_setting[]){PARAMETERS(AS_SETTING){0}},
    .init = init,
    .reset = reset,
    .step = step,
};
