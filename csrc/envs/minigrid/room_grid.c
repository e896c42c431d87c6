/* The original's RoomGrid: its walls, its doors, and placing things in its rooms. */
#include "room_grid.h"

/* The original's limits. BabyAI goes on drawing after one is reached, so they must be exact. */
enum { PLACE_TRIES = 1001, CONNECT_TRIES = 5001 };

static Room *room_at(RoomGrid *grid, Point room) {
    return &grid->rooms[room.y][room.x];
}

static bool has_room(const RoomGrid *grid, Point room) {
    return room.x >= 0 && room.x < grid->columns && room.y >= 0 && room.y < grid->rows;
}

Area area_of(const RoomGrid *grid, Point room) {
    int size = grid->world->keywords.room_size;
    return (Area){room.x * (size - 1), room.y * (size - 1), size, size};
}

/* A wall belongs to the room on its west or north. */
static Room *owner_of(RoomGrid *grid, Point room, int side) {
    return room_at(grid, side >= WEST ? towards(room, side) : room);
}

const char *check_room_grid(const World *world, int columns, int rows) {
    int pitch = world->keywords.room_size - 1;
    if (pitch < 2) return "room_size must be at least 3";
    bool enough = (world->width - 1) / pitch >= columns && (world->height - 1) / pitch >= rows;
    return enough ? NULL : "there are too few rooms for this level";
}

void begin_room_grid(RoomGrid *grid, World *world, vecenv_rng *rng) {
    int size = world->keywords.room_size, pitch = size - 1;
    grid->world = world;
    grid->rng = rng;
    grid->start_again = NULL;
    grid->columns = (world->width - 1) / pitch;
    grid->rows = (world->height - 1) / pitch;
    for (int j = 0; j < grid->rows; j++) {
        for (int i = 0; i < grid->columns; i++) {
            Area area = area_of(grid, (Point){i, j});
            int right = area.x + pitch, bottom = area.y + pitch;
            Room room = {0};
            put_walls(world, area);
            if (i < grid->columns - 1) {
                room.door_places[EAST] = (Point){right, vecenv_integers(rng, area.y + 1, bottom)};
            }
            if (j < grid->rows - 1) {
                room.door_places[SOUTH] = (Point){vecenv_integers(rng, area.x + 1, right), bottom};
            }
            grid->rooms[j][i] = room;
        }
    }
    world->agent = (Point){grid->columns / 2 * pitch + size / 2, grid->rows / 2 * pitch + size / 2};
}

Point random_room(RoomGrid *grid) {
    Point room;
    room.x = vecenv_integers(grid->rng, 0, grid->columns);
    room.y = vecenv_integers(grid->rng, 0, grid->rows);
    return room;
}

bool can_add_door(RoomGrid *grid, Point room, int side) {
    return has_room(grid, towards(room, side)) && !owner_of(grid, room, side)->open[side % 2];
}

Point add_door(RoomGrid *grid, Point room, int side, Cell cell) {
    Room *owner = owner_of(grid, room, side);
    room_at(grid, room)->locked = cell.state == LOCKED;
    owner->open[side % 2] = true;
    *cell_at(grid->world, owner->door_places[side % 2]) = cell;
    return owner->door_places[side % 2];
}

Point find_door(RoomGrid *grid, Point room, int side) {
    if (!has_room(grid, towards(room, side))) return NOWHERE;
    const Point place = owner_of(grid, room, side)->door_places[side % 2];
    return cell_at(grid->world, place)->type == DOOR ? place : NOWHERE;
}

void remove_wall(RoomGrid *grid, Point room, int side) {
    const Area area = area_of(grid, room);
    const int right = area.x + area.width - 1, bottom = area.y + area.height - 1;
    if (side == EAST) {
        fill(grid->world, right, area.y + 1, right, bottom - 1, NOTHING);
    } else {
        fill(grid->world, area.x + 1, bottom, right - 1, bottom, NOTHING);
    }
    room_at(grid, room)->open[side] = true;
}

static void give_up(RoomGrid *grid, const char *problem) {
    if (grid->start_again) longjmp(*grid->start_again, 1);
    grid->world->problem = problem;
}

/* An empty cell of the room, at least this far from the agent. */
static Point free_place(RoomGrid *grid, Point room, int least_distance) {
    World *world = grid->world;
    const Area area = area_of(grid, room);
    for (int tries = 0; tries < PLACE_TRIES && !world->problem; tries++) {
        Point found;
        const bool is_free = try_place(world, grid->rng, area, &found);
        if (is_free && distance(found, world->agent) >= least_distance) return found;
    }
    give_up(grid, NO_FREE_PLACE);
    return (Point){1, 1};
}

Point add_object(RoomGrid *grid, Point room, Cell cell) {
    const Point place = free_place(grid, room, 2);
    *cell_at(grid->world, place) = cell;
    return place;
}

void place_agent_in_room(RoomGrid *grid, Point room) {
    World *world = grid->world;
    for (int tries = 0; tries < PLACE_TRIES; tries++) {
        world->agent = NOWHERE;
        world->agent = free_place(grid, room, 1);
        world->direction = vecenv_integers(grid->rng, 0, 4);
        if (cell_at(world, front_of(world))->type <= WALL) return;
    }
    give_up(grid, "wherever the agent stands in its room, it faces a door or an object");
}

/* Mark the rooms that can be reached from this one, and count those that were not marked yet. */
static int reach(RoomGrid *grid, Point room, uint16_t marks[MAX_ROOMS_A_SIDE]) {
    if (marks[room.y] >> room.x & 1) return 0;
    marks[room.y] |= 1 << room.x;
    int count = 1;
    for (int side = 0; side < 4; side++) {
        Point next = towards(room, side);
        if (has_room(grid, next) && owner_of(grid, room, side)->open[side % 2]) {
            count += reach(grid, next, marks);
        }
    }
    return count;
}

static bool is_connected(RoomGrid *grid) {
    uint16_t marks[MAX_ROOMS_A_SIDE] = {0};
    return reach(grid, (Point){0, 0}, marks) == grid->columns * grid->rows;
}

void connect_all_except(RoomGrid *grid, unsigned colours) {
    bool connected = is_connected(grid);
    for (int tries = 0; tries < CONNECT_TRIES; tries++) {
        if (connected) return;
        const Point room = random_room(grid);
        const int side = vecenv_integers(grid->rng, 0, 4);
        if (!can_add_door(grid, room, side)) continue;
        if (room_at(grid, room)->locked || room_at(grid, towards(room, side))->locked) continue;
        add_door(grid, room, side, door(random_colour_except(grid->rng, colours), CLOSED));
        connected = is_connected(grid);
    }
    give_up(grid, "the rooms could not all be connected");
}

void connect_all(RoomGrid *grid) {
    connect_all_except(grid, 0);
}

void add_wanted_object(RoomGrid *grid, Point room, Cell cell) {
    cell.wanted = true;
    add_object(grid, room, cell);
    SET_MISSION(grid->world, "pick up the ", colour_name(cell), " ", type_name(cell));
}

Outcome pick_up_wanted(World *world, int action, vecenv_rng *rng) {
    act(world, action, rng);
    return world->carried.wanted ? WON : PLAYING;
}
