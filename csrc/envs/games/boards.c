/* PettingZoo's tic-tac-toe and Connect Four, as they are under the wrapper that ends a game at an
 * illegal move. */
#include "envs/shipped.h"

#include <stdbool.h>
#include <string.h>

enum { MASK, PLANES }; /* the leaves of an observation */
enum { PLAYERS = 2, MAX_CELLS = 42 };

typedef struct {
    int rows, columns;
    int line;         /* how many pieces in a line win */
    bool pieces_fall; /* a move names a column, and not a cell */
} Rules;

static const Rules TICTACTOE = {3, 3, 3, false}, CONNECT_FOUR = {6, 7, 4, true};

typedef struct {
    uint8_t cells[MAX_CELLS]; /* row by row: 0 if empty, and otherwise the player's number plus 1 */
    uint8_t pieces;
    bool is_over;
} Board;

static int num_moves(Rules rules) {
    return rules.pieces_fall ? rules.columns : rules.rows * rules.columns;
}

/* How many cells in a row hold the same piece as `cell`, going one way from it. */
static int run_from(const Board *board, Rules rules, int cell, int down, int right) {
    int length = 0, row = cell / rules.columns + down, column = cell % rules.columns + right;
    for (; row >= 0 && row < rules.rows && column >= 0 && column < rules.columns; length++) {
        if (board->cells[row * rules.columns + column] != board->cells[cell]) break;
        row += down;
        column += right;
    }
    return length;
}

static bool completes_a_line(const Board *board, Rules rules, int cell) {
    static const int directions[][2] = {{0, 1}, {1, 0}, {1, 1}, {1, -1}};
    for (int k = 0; k < 4; k++) {
        const int down = directions[k][0], right = directions[k][1];
        const int others =
            run_from(board, rules, cell, down, right) + run_from(board, rules, cell, -down, -right);
        if (others + 1 >= rules.line) return true;
    }
    return false;
}

static inline void step_game(const vecenv_batch *batch, size_t env, Rules rules) {
    Board *board = VECENV_AT(Board, batch->states, env);
    const size_t player = batch->turns[env], other = 1 - player, first = PLAYERS * env;
    const int size = rules.rows * rules.columns;
    int cell = (int)*VECENV_ACTION(int64_t, batch, env, player, 0);
    if (board->cells[cell]) { /* the move is illegal: a column is full once its top cell is */
        batch->rewards[first + player] = -1;
        memset(batch->truncated + first, true, PLAYERS);
        board->is_over = true;
    } else {
        while (rules.pieces_fall && cell + rules.columns < size &&
               !board->cells[cell + rules.columns]) {
            cell += rules.columns;
        }
        board->cells[cell] = (uint8_t)(player + 1);
        const bool has_won = completes_a_line(board, rules, cell);
        if (has_won) {
            batch->rewards[first + player] = 1;
            batch->rewards[first + other] = -1;
        }
        board->is_over = ++board->pieces == size || has_won;
    }
    memset(batch->terminated + first, board->is_over, PLAYERS);
    batch->turns[env] = other;
}

static inline void observe(const vecenv_batch *batch, size_t env, size_t player, Rules rules) {
    const Board *board = VECENV_AT(Board, batch->states, env);
    const size_t other = 1 - player;
    int8_t *planes = VECENV_OBS(int8_t, batch, env, player, PLANES);
    int8_t *mask = VECENV_OBS(int8_t, batch, env, player, MASK);
    for (int cell = 0; cell < rules.rows * rules.columns; cell++) {
        planes[2 * cell] = board->cells[cell] == player + 1;
        planes[2 * cell + 1] = board->cells[cell] == other + 1;
    }
    /* At the end PettingZoo gives each player a last turn, in which it sees the moves. */
    const bool has_turn = board->is_over || batch->turns[env] == player;
    for (int move = 0; move < num_moves(rules); move++)
        mask[move] = has_turn && !board->cells[move];
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    *VECENV_AT(Board, batch->states, env) = (Board){0};
    batch->turns[env] = 0;
    return NULL;
}

/* Each game has its own copy of the functions, in which the rules are constants. */
#define BOARD_GAME(name, RULES, cells, moves)                                                      \
    static const char *step_##name(const vecenv_batch *batch) {                                    \
        for (size_t env = 0; env < batch->count; env++) step_game(batch, env, RULES);              \
        return NULL;                                                                               \
    }                                                                                              \
    static const char *observe_##name(const vecenv_batch *batch, size_t env, size_t player) {      \
        observe(batch, env, player, RULES);                                                        \
        return NULL;                                                                               \
    }                                                                                              \
    VECENV_EXPORT const vecenv_port vecenv_##name = {                                              \
        .abi = VECENV_ABI,                                                                         \
        .state_bytes = sizeof(Board),                                                              \
        .observations = (const vecenv_leaf[]){{"action_mask", "int8", moves},                      \
                                              {"observation", "int8", 2 * cells},                  \
                                              {0}},                                                \
        .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},                                   \
        .agents = PLAYERS,                                                                         \
        .takes_turns = true,                                                                       \
        .reset = reset,                                                                            \
        .step = step_##name,                                                                       \
        .observe = observe_##name,                                                                 \
    }

BOARD_GAME(tictactoe, TICTACTOE, 9, 9);
BOARD_GAME(connect_four, CONNECT_FOUR, 42, 7);

VECENV_EXPORT const StateField vecenv_board_fields[] = {STATE_FIELD(Board, cells, "uint8"), {0}};
