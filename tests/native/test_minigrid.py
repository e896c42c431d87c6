"""Each ported id against the minigrid package, exactly. `--port-seeds 200` is the full run."""

import re
from collections import Counter, deque

import gymnasium
import numpy as np
import pytest

import vecenv
from vecenv.native import ported_ids

IDS = [name for name in ported_ids() if name.startswith("MiniGrid")]
LEFT, RIGHT, FORWARD, PICKUP, DROP, TOGGLE = range(6)
STEPS = ((1, 0), (0, 1), (-1, 0), (0, -1))


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("--port-seeds"))


def first_move(world, target):
    """Along a shortest safe way to face `target`; None if the agent faces it or has no way."""
    start = (*map(int, world.agent_pos), int(world.agent_dir))
    queue, moves = deque([start]), {start: None}
    while queue:
        x, y, heading = state = queue.popleft()
        ahead = (x + STEPS[heading][0], y + STEPS[heading][1])
        if ahead == target:
            return moves[state]
        cell = world.grid.get(*ahead)
        following = {LEFT: (x, y, (heading - 1) % 4), RIGHT: (x, y, (heading + 1) % 4)}
        if cell is None or (cell.type == "door" and cell.is_open):
            following[FORWARD] = (*ahead, heading)
        for move, after in following.items():
            if after not in moves:
                moves[after] = move if moves[state] is None else moves[state]
                queue.append(after)
    return None


class Solver:
    """Fetches keys, opens doors and heads for the goal, with some slips. It notes what it did."""

    def __init__(self):
        self.rng, self.did = np.random.default_rng(0), Counter()

    def __call__(self, env):
        world = env.unwrapped
        if self.rng.random() < 0.1:
            return int(self.rng.integers(7))
        things = {
            cell.type: (at % world.width, at // world.width)
            for at, cell in enumerate(world.grid.grid)
            if cell and not getattr(cell, "is_open", False)
        }
        if hasattr(world, "success_pos"):
            name, target, deed = "goal", world.success_pos, FORWARD
        elif "door" not in things:
            name, target, deed = "goal", things["goal"], FORWARD
        elif world.carrying:
            name, target, deed = "door", things["door"], TOGGLE
        else:
            name, target, deed = "key", things["key"], PICKUP
        if tuple(world.front_pos) == target:
            self.did[name] += 1
            return deed
        move = first_move(world, target)
        return int(self.rng.integers(7)) if move is None else move


def test_every_registered_size_of_the_seven_families_is_ported():
    family = "MiniGrid-(Empty|LavaGap|DoorKey|LavaCrossing|SimpleCrossing|FourRooms|Memory)"
    assert sorted(name for name in gymnasium.registry if re.match(family, name)) == IDS
    assert len(IDS) >= 28


@pytest.mark.parametrize("name", IDS)
def test_random_play(name, seeds):
    # A short time limit, so that each seed goes through several levels.
    assert vecenv.check_port(name, seeds=seeds, steps=80, env_kwargs={"max_steps": 20}) > len(seeds)


@pytest.mark.parametrize("name", IDS)
def test_scripted_play_opens_doors_and_reaches_goals(name, seeds):
    solver = Solver()
    vecenv.check_port(name, seeds=seeds, steps=70, policy=solver)
    assert solver.did["goal"] >= len(seeds) / 2
    assert bool(solver.did["door"]) == ("DoorKey" in name)


@pytest.mark.parametrize("name", ["DoorKey-5x5", "MemoryS7", "FourRooms", "SimpleCrossingS9N3"])
def test_random_play_up_to_the_default_time_limit(name, seeds):
    assert vecenv.check_port(f"MiniGrid-{name}-v0", seeds=seeds, steps=330) >= len(seeds)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Empty-8x8", {"size": 4, "agent_start_pos": (2, 2), "agent_start_dir": 3}),
        ("Empty-Random-5x5", {"size": 31}),
        ("DoorKey-8x8", {"size": 31, "max_episode_steps": 7}),
        ("LavaCrossingS9N1", {"size": 31, "num_crossings": 99}),
        ("LavaCrossingS9N1", {"size": 5, "num_crossings": 0}),
        ("MemoryS7", {"random_length": True}),
    ],
)
def test_keywords_at_their_extremes(name, kwargs):
    kwargs = {"max_steps": 9} | kwargs
    assert vecenv.check_port(f"MiniGrid-{name}-v0", seeds=range(3), steps=40, env_kwargs=kwargs)
