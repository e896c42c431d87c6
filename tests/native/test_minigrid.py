"""Each ported id against the minigrid package, exactly. `--port-seeds 200` is the full run."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from minigrid import wrappers
from minigrid.core.world_object import Wall

import vecenv
from tests.native.solver import Solver, play
from vecenv.native import minigrid, ported_ids

IDS = [name for name in ported_ids() if name.startswith("MiniGrid")]
CAN_BE_LOST = "Lava|DistShift|Dynamic|Fetch|GoTo|Memory|PutNear|RedBlue"
# Steps in which the script wins most episodes, where that is more than 40.
LONG = {
    "Maze-Full|Maze-2Q": 400,
    "Maze-(1Q|2D)|LockedRoom|S[56]R3|N6": 160,
    "Maze|Corridor|16x16|Blocked|N4|S11N5|FourRooms|Playground": 80,
}


def id_of(name):
    """MiniGrid 3.4 retired the v0 of two levels."""
    return next(x for x in IDS if x.startswith(f"MiniGrid-{name}-v"))


def play_scripted(name, seeds, steps, layers=(), **kwargs):
    return play(name, seeds, steps, Solver(), layers, **kwargs)


def test_every_id_but_those_of_wfc_is_ported():
    assert sorted(name for name in gymnasium.registry if re.match("MiniGrid-(?!WFC)", name)) == IDS
    assert len(IDS) >= 75


@pytest.mark.parametrize("name", IDS)
def test_random_play(name, seeds):
    # A short time limit, so that each seed goes through several levels.
    assert vecenv.check_port(name, seeds=seeds, steps=48, env_kwargs={"max_steps": 12}) > len(seeds)


@pytest.mark.parametrize("name", IDS)
def test_scripted_play_wins_and_loses(name, seeds):
    steps = next((count for pattern, count in LONG.items() if re.search(pattern, name)), 40)
    counts = play_scripted(name, seeds, steps)
    assert bool(counts["won"]) == ("Playground" not in name)
    assert bool(counts["lost"]) == bool(re.search(CAN_BE_LOST, name))


@pytest.mark.parametrize("name", ["DoorKey-5x5", "Playground", "KeyCorridorS3R1", "Unlock"])
def test_random_play_up_to_the_default_time_limit(name, seeds):
    assert vecenv.check_port(f"MiniGrid-{name}-v0", seeds=seeds, steps=290) >= len(seeds)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("Empty-8x8", {"size": 4, "agent_start_pos": (2, 2), "agent_start_dir": 3}),
        ("Empty-Random-5x5", {"size": 31, "agent_view_size": 3}),
        ("DoorKey-8x8", {"size": 31, "max_episode_steps": 7, "see_through_walls": True}),
        ("LavaCrossingS9N1", {"size": 31, "num_crossings": 99}),
        ("LavaCrossingS9N1", {"size": 5, "num_crossings": 0}),
        ("LavaGapS5", {"obstacle_type": Wall, "agent_view_size": 31, "max_steps": 5}),
        ("MemoryS7", {"random_length": True}),
        ("DistShift1", {"width": 31, "height": 4, "agent_start_pos": None}),
        ("Dynamic-Obstacles-5x5", {"size": 4, "n_obstacles": 1}),
        ("Dynamic-Obstacles-5x5", {"size": 31, "n_obstacles": 16}),
        ("Fetch-5x5-N2", {"numObjs": 8}),
        ("FourRooms", {"agent_pos": (9, 9), "goal_pos": (10, 9)}),
        ("GoToDoor-5x5", {"size": 12, "agent_view_size": 11}),
        ("GoToObject-6x6-N2", {"size": 7, "numObjs": 18}),
        ("KeyCorridorS3R1", {"obj_type": "key", "num_rows": 15}),
        ("KeyCorridorS3R1", {"obj_type": "box", "room_size": 8, "num_rows": 3, "num_cols": 4}),
        ("LockedRoom", {"size": 12}),
        ("LockedRoom", {"size": 31}),
        ("MultiRoom-N6", {"minNumRooms": 1, "maxNumRooms": 7, "see_through_walls": True}),
        ("ObstructedMaze-1Q", {"agent_room": (0, 2), "num_quarters": 3, "key_in_box": False}),
        ("PutNear-6x6-N2", {"size": 12, "numObjs": 9}),
        ("RedBlueDoors-6x6", {"size": 3}),
        ("RedBlueDoors-6x6", {"size": 15}),
    ],
)
def test_keywords_at_their_extremes(name, kwargs, seeds):
    kwargs = {"max_steps": 9} | kwargs
    assert vecenv.check_port(id_of(name), seeds=seeds, steps=27, env_kwargs=kwargs)


@pytest.mark.parametrize(
    ("name", "chances"),
    [("GoToObject-6x6-N2", [2, 2, 3, 4, 3, 0, 1]), ("PutNear-6x6-N2", [2, 2, 4, 1, 0.5, 4, 0])],
)
@pytest.mark.sampled(2)
def test_an_object_that_was_moved_or_opened_counts_as_in_the_original(name, chances):
    rng, chances = np.random.default_rng(0), np.divide(chances, sum(chances))
    settings = {"seeds": [0], "steps": 5000, "env_kwargs": {"agent_view_size": 3}}
    assert vecenv.check_port(id_of(name), policy=lambda *_: rng.choice(7, p=chances), **settings)


def test_a_newer_minigrid_than_was_checked_gives_a_warning(start, monkeypatch):
    monkeypatch.setattr(minigrid, "_NEWEST_CHECKED", (2, 0))
    minigrid._warn_if_unchecked.cache_clear()
    with pytest.warns(UserWarning, match="not been checked against minigrid"):
        start("MiniGrid-Unlock-v0", backend="serial", native=True)


VIEW_5 = partial(wrappers.ViewSizeWrapper, agent_view_size=5)


@pytest.mark.parametrize("name", ["Fetch-6x6-N2", "RedBlueDoors-6x6", "LockedRoom"])
@pytest.mark.parametrize(
    "layers",
    [
        [wrappers.ImgObsWrapper],
        [wrappers.FullyObsWrapper],
        [wrappers.FlatObsWrapper],
        [VIEW_5],
        [VIEW_5, wrappers.FullyObsWrapper, wrappers.ImgObsWrapper],
        [wrappers.FullyObsWrapper, VIEW_5, partial(wrappers.FlatObsWrapper, maxStrLen=90)],
    ],
)
def test_wrappers_equal_the_originals(name, layers, seeds):
    assert play_scripted(f"MiniGrid-{name}-v0", seeds, 20, layers, max_steps=10)


PIXELS = wrappers.RGBImgPartialObsWrapper
# Between them, they show every kind of cell, and carry keys, balls and boxes.
DRAWN = (
    "LavaGapS7",
    "Dynamic-Obstacles-6x6",
    "BlockedUnlockPickup",
    "KeyCorridorS3R3",
    "Fetch-8x8-N3",
)


@pytest.mark.parametrize("name", DRAWN)
def test_pixels_equal_the_originals(name, seeds):
    assert play_scripted(f"MiniGrid-{name}-v0", seeds, 60, [PIXELS], max_steps=40)


@pytest.mark.parametrize(
    ("layers", "kwargs"),
    [
        ([partial(PIXELS, tile_size=3), wrappers.ImgObsWrapper], {"agent_view_size": 5}),
        ([partial(PIXELS, tile_size=1), wrappers.FlatObsWrapper], {"highlight": False}),
    ],
)
def test_pixels_of_other_sizes_equal_the_originals(layers, kwargs, seeds):
    assert play_scripted("MiniGrid-DoorKey-6x6-v0", seeds, 30, layers, max_steps=20, **kwargs)


def test_workers_draw_pixels_too(make, start):
    name, layers = (
        "MiniGrid-Fetch-5x5-N2-v0",
        [partial(PIXELS, tile_size=2), wrappers.ImgObsWrapper],
    )
    pair = (
        make(name, 4, native=True, wrappers=layers),
        start(name, 4, backend="serial", wrappers=layers),
    )
    assert np.array_equal(*(envs.reset(seed=3).obs for envs in pair))


def test_check_port_takes_wrappers():
    settings = {"seeds": [0], "steps": 20, "wrappers": [wrappers.ImgObsWrapper]}
    assert vecenv.check_port("MiniGrid-GoToDoor-5x5-v0", **settings)


@pytest.mark.parametrize("drop_keys", [[], ["mission"], ["image", "direction"]])
def test_a_mission_changes_with_the_episode_in_workers_too(make, start, drop_keys):
    name, settings = "MiniGrid-Fetch-5x5-N2-v0", {"drop_keys": drop_keys, "text_bytes": 28}
    settings |= {"env_kwargs": {"max_steps": 3}, "wrappers": [VIEW_5]}
    pair = make(name, 4, native=True, **settings), start(name, 4, backend="serial", **settings)
    batches = [envs.reset(seed=3) for envs in pair]
    for _ in range(9):
        assert np.array_equal(batches[0].obs, batches[1].obs)
        assert np.array_equal(batches[0].final_obs, batches[1].final_obs)
        batches = [envs.step([0, 1, 2, 3]) for envs in pair]


class OwnImage(wrappers.ImgObsWrapper):
    pass


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([wrappers.RGBImgObsWrapper], "cannot run RGBImgObsWrapper in C: FullyObsWrapper shows"),
        ([VIEW_5, PIXELS], "the only view: put agent_view_size in env_kwargs"),
        ([partial(PIXELS, tile_size=65)], "tile_size is from 1 to 64, got 65"),
        ([wrappers.ActionBonus], "use --exploration-bonus, or leave out --native"),
        ([wrappers.ImgObsWrapper, gymnasium.wrappers.TimeLimit], "max_episode_steps in env_kwargs"),
        ([wrappers.ImgObsWrapper, VIEW_5], "ImgObsWrapper to be the last"),
        ([OwnImage], "has the wrappers FullyObsWrapper.*cannot run OwnImage"),
        ([partial(wrappers.FlatObsWrapper, maxStrLen=5)], "maxStrLen must be at least 13"),
        (wrappers.ImgObsWrapper, "must be a list"),
    ],
)
def test_other_wrappers_are_refused_with_the_nearest_thing(start, layers, message):
    with pytest.raises(vecenv.InputError, match=message):
        start("MiniGrid-Unlock-v0", backend="serial", native=True, wrappers=layers)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("PutNear-6x6-N2", {"numObjs": 9}, "no room for all"),
        ("Dynamic-Obstacles-5x5", {"size": 4, "n_obstacles": 3}, "no room for all"),
        ("MultiRoom-N6", {"minNumRooms": 64, "maxNumRooms": 64, "maxRoomSize": 999}, "no space"),
        ("KeyCorridorS3R1", {"num_cols": 4, "room_size": 6}, "could not all be connected"),
        ("KeyCorridorS3R1", {"num_cols": 2}, "too few rooms"),
        ("KeyCorridorS3R1", {"obj_type": "door"}, "obj_type must be"),
        ("Fetch-5x5-N2", {"numObjs": 9}, "leave a cell for the agent"),
        ("GoToObject-8x8-N2", {"numObjs": 19}, "from 1 to 18"),
        ("ObstructedMaze-1Q", {"agent_room": (3, 0)}, "agent_room"),
        ("FourRooms", {"goal_pos": (0, 4)}, "goal_pos must be inside"),
        ("RedBlueDoors-6x6", {"size": 16}, "at most 31 by 31"),
        ("Unlock", {"agent_view_size": 33}, "from 3 to 31"),
    ],
)
def test_a_level_that_cannot_be_built_is_an_error_and_not_a_hang(start, name, kwargs, message):
    with pytest.raises((vecenv.InputError, vecenv.WorkerError), match=message):
        start(id_of(name), backend="serial", native=True, env_kwargs=kwargs).reset(seed=0)
