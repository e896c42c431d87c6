/* BabyAI: rooms of MiniGrid's, and an instruction to follow in them.
 *
 * A level draws the rooms and then the instruction, in the original's order (see world.h). If any
 * step of that gives up or is rejected, the whole level is drawn again.
 */
#ifndef VECENV_BABYAI_H
#define VECENV_BABYAI_H

#include "envs/minigrid/port.h"
#include "envs/minigrid/room_grid.h"

enum { MAX_TASKS = 4, MAX_DISTRACTORS = 120, MAX_DOORS = 4 * MAX_ROOMS_A_SIDE * MAX_ROOMS_A_SIDE };
enum { MAX_TEXT = 321 }; /* four tasks of "put ... next to ...", in their longest words */
enum { ANY = -1 };
enum { ON_THE_LEFT, ON_THE_RIGHT, IN_FRONT, BEHIND, NUM_LOCATIONS }; /* from the agent's start */

/* Such as "a red ball on your left". Each field may be ANY. */
typedef struct {
    int8_t type, colour, location;
} Description;

typedef enum { GO_TO, TAKE, OPEN_DOOR, PUT_NEXT, NUM_VERBS } Verb;

typedef struct {
    uint8_t verb;
    bool is_strict;               /* taking or toggling the wrong thing loses */
    Description target, landmark; /* only PUT_NEXT has a landmark */
    /* The verifier's: it has looked at the last step, or else this is the episode's first. */
    bool saw_last_step, is_done;
} Task;

/* One stage, or two that must be done in turn. A stage is one task, or two in any order. */
typedef struct {
    Task tasks[MAX_TASKS];   /* in the order in which they are said */
    uint8_t count;           /* of tasks */
    uint8_t second_stage;    /* its first task, or 0 if there is only one stage */
    bool second_comes_first; /* "A after you B", and not "A, then B" */
    bool is_halfway;         /* the verifier's: the earlier stage is done */
} Instruction;

/* A bit for each description that an object fitted when the episode began. */
typedef uint8_t Marks;

static inline Marks target_mark(int task) {
    return 1 << 2 * task;
}
static inline Marks landmark_mark(int task) {
    return 2 << 2 * task;
}

/* The keywords of the levels, and their defaults. Each level reads its own. */
// clang-format off
#define LEVEL_PARAMETERS(X)                                                                        \
    X(room_size, 8) X(count, 0) /* of distractors, objects or doors */                             \
    X(has_fixed_limit, 0)       /* or else max_steps follows from each instruction */              \
    X(object_type, 0) X(is_strict, 0) X(doors_open, 0) X(starts_carrying, 0)                       \
    X(by_location, ANY) X(first_colour, ANY) X(second_colour, ANY)                                 \
    /* The rest are for synthetic.c. The last two are lists: see `draw_from` there. */             \
    X(locations, 0) X(unblocking, 0) X(implicit_unlock, 0) X(verbs, 0) X(forms, 0)
// clang-format on

typedef struct {
    LEVEL_PARAMETERS(AS_FIELD)
    double locked_room_prob;
} Options;

enum { MAX_CELLS = sizeof((World *)0)->cells / sizeof(Cell) };

/* An env's state. Like its World, it holds no pointer. */
typedef struct {
    World world;
    Instruction instruction;
    Marks carried_marks;
    /* Both arrays are laid out like the world's cells. `marks` moves with the objects. The original
     * looks for their places again only when the agent tries to drop something, and so an object
     * that was taken away can still be gone to. `known_marks` is what it last found. */
    Marks marks[MAX_CELLS], known_marks[MAX_CELLS];
    Options options;
    char text[MAX_TEXT + 1];
} Game;

/* How many entries of `marks` the grid reaches to. */
static inline int num_cells(const Game *game) {
    return index_of(&game->world, 0, game->world.height);
}

/* It lasts only while a level is drawn. */
typedef struct {
    RoomGrid grid;
    World *world;
    vecenv_rng *rng;
    const Options *options;
    Instruction *instruction;
    uint32_t kinds; /* a bit for each type and colour of object that the rooms hold */
    /* The places of the distractors and of the level's own doors, for `draw_thing`. */
    Point things[MAX_DISTRACTORS + 4];
    int num_things;
} Builder;

typedef struct {
    const char *name;
    int columns, rows; /* the fewest rooms */
    void (*build)(Builder *b);
    /* Why the options do not suit the level, or NULL. It may be NULL itself. */
    const char *(*check)(const Game *game);
} BabyLevel;

#define MIDDLE_ROOM ((Point){1, 1})
#define FIRST_ROOM ((Point){0, 0})
#define ANY_ROOM NOWHERE

/* ---- building.c ---- */

/* Draw a level until one is accepted. False if none was. */
bool build_level(Game *game, const BabyLevel *level, vecenv_rng *rng);
/* Give up this level, and draw another. */
_Noreturn void reject(Builder *b);

/* The original's `_rand_bool`. */
static inline bool coin(Builder *b) {
    return vecenv_integers(b->rng, 0, 2) == 0;
}

Cell add_item(Builder *b, Point room, int type, int colour); /* either may be ANY */
/* The side, the colour and the state may be ANY. The door joins `things`. */
Cell add_door_to(Builder *b, Point room, int side, int colour, int state);
/* These join `things`. Unique ones differ from every object in the rooms. */
void add_distractors(Builder *b, Point room, int count, bool unique);
/* This many distractors in each room but one. It leaves `things` empty. */
void fill_other_rooms(Builder *b, Point locked_room, int count);
void add_key_elsewhere(Builder *b, Point locked_room, int colour);
void add_agent(Builder *b, Point room);
void add_agent_elsewhere(Builder *b, Point locked_room);
/* Take a random one out of `things`. */
Cell draw_thing(Builder *b);
/* Whether the agent can get to every object and door without moving any object. */
bool all_reachable(World *world);
void require_reachable(Builder *b);
/* Every room's doors, so each is there twice. It gives how many. */
int list_doors(Builder *b, Point places[MAX_DOORS]);
/* A level's `check`, where it needs a door. */
const char *check_several_rooms(const Game *game);

/* ---- instructions.c ---- */

static inline Description exactly(Cell cell) {
    return (Description){cell.type, cell.colour, ANY};
}
static inline Description any_of(int type) {
    return (Description){type, ANY, ANY};
}
/* The places of the things that fit, and how many there are. */
int find_matches(const World *world, Description wanted, Point places[MAX_SIDE * MAX_SIDE]);
bool is_inside(Area area, Point at);

/* Add a task to the instruction's last stage. */
Task *ask(Builder *b, Verb verb, Description target);
void ask_put_next(Builder *b, Description target, Description landmark);
void begin_second_stage(Builder *b);
/* Mark the things that the instruction names, and write its text. */
void mark_and_say(Game *game);

/* ---- verifier.c ---- */

/* Whether something is already where a task would have it put, or is its own landmark. */
bool is_too_easy(const Game *game);
void start_verifier(Game *game);
Outcome act_and_verify(Game *game, int action);

/* ---- The levels, by their files. Each list ends with a zeroed entry. ---- */

extern const BabyLevel GO_TO_LEVELS[], DOOR_LEVELS[], OBJECT_LEVELS[], SYNTHETIC_LEVELS[];

#endif
