"""Scripted MiniGrid play, from the original's own state, that seeks out each level's endings."""

from collections import Counter, deque

import gymnasium
import numpy as np

import vecenv
from vecenv.adapters.factories import resolve, with_wrappers
from vecenv.native import port_of

LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE, DONE = range(7)
STEPS = ((1, 0), (0, 1), (-1, 0), (0, -1))
PORTABLE = ("key", "ball", "box")


class Endings(gymnasium.Wrapper):
    """Counts how episodes end."""

    def __init__(self, env, counts):
        super().__init__(env)
        self.counts = counts

    def step(self, action):
        _, reward, terminated, truncated, _ = result = super().step(action)
        if terminated or truncated:
            self.counts["won" if reward > 0 else "lost" if terminated else "timed out"] += 1
        return result


def play(name, seeds, steps, policy, layers=(), **kwargs):
    """How the episodes ended, once the port is seen to agree."""
    counts = Counter()

    def original(**kwargs):
        env = Endings(gymnasium.make(name, disable_env_checker=True, **kwargs), counts)
        for layer in layers:
            env = layer(env)
        return env

    port = port_of(with_wrappers(resolve(name), layers))
    vecenv.check_port(original, port, seeds=seeds, steps=steps, policy=policy, env_kwargs=kwargs)
    return counts


def things(world):
    cells = enumerate(world.grid.grid)
    return {divmod(at, world.width)[::-1]: x for at, x in cells if x and x.type != "wall"}


def pose(world):
    return (*map(int, world.agent_pos), int(world.agent_dir))


def ahead_of(x, y, heading):
    return x + STEPS[heading][0], y + STEPS[heading][1]


def ways(world):
    """For each cell that the agent can come to face, the nearest first: the moves that take it."""
    queue, moves, faced = deque([pose(world)]), {pose(world): ()}, {}
    while queue:
        x, y, heading = state = queue.popleft()
        ahead = ahead_of(*state)
        faced.setdefault(ahead, moves[state])
        cell = world.grid.get(*ahead)
        following = {LEFT: (x, y, (heading - 1) % 4), RIGHT: (x, y, (heading + 1) % 4)}
        if cell is None or getattr(cell, "is_open", False):
            following[FORWARD] = (*ahead, heading)
        for move, after in following.items():
            if after not in moves:
                moves[after] = (*moves[state], move)
                queue.append(after)
    return faced


def ending(world, win):
    """The cells to face, and the action there, that end the episode well or badly."""
    found = things(world)

    def where(test):
        return [at for at, thing in found.items() if test(thing)]

    if hasattr(world, "success_pos"):
        return [world.success_pos if win else world.failure_pos], FORWARD
    if hasattr(world, "red_door"):
        first = world.red_door if win and not world.red_door.is_open else world.blue_door
        return where(lambda x: x is first), TOGGLE
    if hasattr(world, "move_type"):
        if not world.carrying:
            right = win or world.step_count % 2
            return [at for at in found if (at == world.move_pos) == bool(right)], PICKUP
        cells = [(x, y) for x in range(world.width) for y in range(world.height)]
        near = {at for at in cells if np.abs(np.subtract(at, world.target_pos)).max() <= 1}
        return [at for at in cells if (at in near) == win and not world.grid.get(*at)], DROP
    if hasattr(world, "target_pos"):
        return [at for at in found if (at == world.target_pos) == win], DONE
    if hasattr(world, "targetColor"):
        kind = world.targetColor, world.targetType
        return where(lambda x: ((x.color, x.type) == kind) == win), PICKUP
    if hasattr(world, "door"):
        return [], TOGGLE  # opening it is the ending
    if hasattr(world, "obj"):
        return where(lambda x: x is world.obj), PICKUP
    harms = where(lambda x: x.type == "lava" or x in getattr(world, "obstacles", ()))
    return (harms if harms and not win else where(lambda x: x.type == "goal")), FORWARD


def errands(world, win, reachable):
    """What is worth doing, the most urgent first, each as cells to face and an action."""
    found, held = things(world), world.carrying
    shut = {at: x for at, x in found.items() if x.type == "door" and not x.is_open}
    locks = {x.color for x in shut.values() if x.is_locked}
    beside_doors = {
        ahead_of(*at, side) for at, x in found.items() if x.type == "door" for side in range(4)
    }
    targets, deed = ending(world, win)
    if deed != PICKUP or not held:
        yield targets, deed
    key = held.color if held and held.type == "key" else None
    yield [at for at, x in shut.items() if not x.is_locked or x.color == key], TOGGLE
    if held:
        free = (at for at in reachable if not world.grid.get(*at) and at not in beside_doors)
        yield [at for at in free if _is_out_of_the_way(world, at)], DROP
    else:
        yield [at for at, x in found.items() if x.type == "ball" and at in beside_doors], PICKUP
        yield [at for at, x in found.items() if x.type == "key" and x.color in locks], PICKUP
        yield [at for at, x in found.items() if x.type == "box" and at not in targets], TOGGLE
        yield [at for at, x in found.items() if x.type in PORTABLE], PICKUP
    yield [at for at in reachable if not world.grid.get(*at)], DROP


def _is_out_of_the_way(world, at):
    """With at most one pair of neighbours to keep connected, and no corridor to block."""
    free = [world.grid.get(*ahead_of(*at, side)) is None for side in range(4)]
    return free not in ([True, False, True, False], [False, True, False, True])


class Solver:
    """Takes turns to win and to lose, with some slips. It plans only when it runs out of moves."""

    def __init__(self, slips=0.03):
        self.rng, self.slips = np.random.default_rng(0), slips
        self.plans, self.episodes = {}, Counter()

    def __call__(self, env):
        world = env.unwrapped
        if world.step_count == 0:
            self.episodes[world] += 1 if world in self.episodes else len(self.episodes) + 1
        if world.step_count == 0 or hasattr(world, "obstacles"):
            self.plans[world] = []
        if self.rng.random() < self.slips:
            self.plans[world] = []
        elif not self.plans[world]:
            self.plans[world] = self.plan(world, win=self.episodes[world] % 2 == 1)
        plan = self.plans[world]
        return plan.pop(0) if plan else int(self.rng.integers(world.action_space.n))

    def plan(self, world, win):
        reachable = ways(world)
        for cells, deed in errands(world, win, reachable):
            near = [reachable[at] for at in map(tuple, cells) if at in reachable]
            if near and deed in world.action_space:
                return [*min(near, key=len), deed]
        return []
