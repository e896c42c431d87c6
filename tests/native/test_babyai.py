"""Each BabyAI id against the minigrid package, exactly. `--port-seeds 100` is the full run."""

import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from minigrid import wrappers
from minigrid.envs.babyai.core import verifier

import vecenv
from tests.native.babyai_players import Player, act_on
from tests.native.solver import PICKUP, TOGGLE, play, things
from tests.versions import NEEDS_BABYAI
from vecenv.native import babyai, ported_ids

pytestmark = NEEDS_BABYAI
IDS = [name for name in ported_ids() if name.startswith("BabyAI")]
# Steps in which the bot wins most episodes, where that is more than 30.
LONG = {
    "Boss|Seq|Unlock-|ImpUnlock|S8N9|Corridor(-|S6)": 160,
    "Synth|Maze|GoTo-|GoToOpen|Open-|Pickup-|Find|Corridor|ToUnlock|Across|UnlockPickup": 80,
}


def id_of(name):
    return next(x for x in IDS if x.startswith(f"BabyAI-{name}-v"))


def test_every_id_is_ported():
    assert sorted(name for name in gymnasium.registry if name.startswith("BabyAI-")) == IDS
    assert len(IDS) >= 96


@pytest.mark.parametrize("name", IDS)
def test_random_play(name, seeds):
    # A short time limit, so that each seed goes through several levels.
    assert vecenv.check_port(name, seeds=seeds, steps=18, env_kwargs={"max_steps": 6}) > len(seeds)


@pytest.mark.parametrize("name", IDS)
def test_the_bot_or_a_script_wins(name, seeds):
    steps = next((count for pattern, count in LONG.items() if re.search(pattern, name)), 30)
    assert play(name, seeds, steps, Player())["won"]


@pytest.mark.parametrize("name", [name for name in IDS if "Debug" in name])
def test_the_wrong_door_or_object_loses_a_strict_level(name, seeds):
    def try_the_last_thing(env):
        place, thing = things(env.unwrapped).popitem()
        return act_on(env.unwrapped, [place], TOGGLE if thing.type == "door" else PICKUP)

    assert play(name, seeds, 50, try_the_last_thing)["lost"]


TINY = {"room_size": 5, "num_rows": 1, "num_cols": 2, "num_dists": 4, "agent_view_size": 3}


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("BossLevel", TINY | {"instr_kinds": ["seq"]}),
        ("BossLevel", TINY | {"action_kinds": ["pickup", "putnext"], "locked_room_prob": 0}),
        ("PutNextS5N2Carrying", {"agent_view_size": 3}),
    ],
)
def test_objects_that_are_moved_and_opened_count_as_in_the_original(name, kwargs, seeds):
    rng, chances = np.random.default_rng(0), np.array([3, 3, 4, 4, 4, 1, 1]) / 20
    counts = play(id_of(name), seeds, 1200, lambda _: rng.choice(7, p=chances), **kwargs)
    assert counts["won"]
    assert counts["timed out"]  # at a limit that follows from the instruction


def test_a_clumsy_bot_does_tasks_out_of_turn(seeds):
    kwargs = TINY | {"agent_view_size": 7, "max_steps": 60}
    assert play(id_of("BossLevel"), seeds, 400, Player(noise=0.2), **kwargs)["won"]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("GoToLocal", {"room_size": 31, "num_dists": 120}),
        ("GoToLocal", {"room_size": 5, "num_dists": 4}),  # which often do not fit
        ("GoTo", {"room_size": 3, "num_rows": 15, "num_cols": 2, "num_dists": 1}),
        ("GoToImpUnlock", {"room_size": 6, "num_rows": 1}),  # which often cannot be connected
        ("Unlock", {"room_size": 6, "num_rows": 2, "num_cols": 4}),
        ("KeyCorridor", {"obj_type": "key", "num_rows": 6}),
        ("OpenDoor", {"room_size": 4, "num_rows": 4, "num_cols": 5, "select_by": "loc"}),
        ("OpenTwoDoors", {"second_color": "grey", "num_rows": 2}),
        ("OpenDoorsOrderN2", {"num_doors": 3}),
        ("PutNextLocal", {"room_size": 12, "num_objs": 18}),
        ("PutNextS4N1", {"room_size": 9, "objs_per_room": 9, "start_carrying": True}),
        ("UnlockLocal", {"num_rows": 2, "num_cols": 2, "distractors": True}),
        ("BossLevel", {"locked_room_prob": 1, "action_kinds": ["open", "goto", "open"]}),
    ],
)
def test_keywords_at_their_extremes(name, kwargs, seeds):
    kwargs = {"max_steps": 4} | kwargs
    assert vecenv.check_port(id_of(name), seeds=seeds, steps=12, env_kwargs=kwargs)


@pytest.mark.parametrize("entry_point", babyai.BabyAI.levels)
def test_each_listed_keyword_is_one_that_the_original_takes(entry_point):
    spec = next(x for x in gymnasium.registry.values() if x.entry_point == entry_point)
    original = spec.make().unwrapped
    for keyword in babyai.BabyAI.levels[entry_point].keywords:
        value = getattr(original, keyword)
        assert getattr(spec.make(**{keyword: value}).unwrapped, keyword) == value


@pytest.mark.parametrize(
    "layers",
    [
        [wrappers.ImgObsWrapper],
        [wrappers.FullyObsWrapper],
        [wrappers.FlatObsWrapper],
        [partial(wrappers.ViewSizeWrapper, agent_view_size=5)],
        [partial(wrappers.RGBImgPartialObsWrapper, tile_size=3)],
    ],
)
def test_wrappers_equal_the_originals(layers, seeds):
    assert play(id_of("PutNextS5N2Carrying"), seeds, 15, Player(), layers)["won"]


def test_a_frame_equals_the_originals(start):
    settings = {"backend": "serial", "env_kwargs": {"render_mode": "rgb_array", "tile_size": 4}}
    pair = [start(id_of("MiniBossLevel"), 1, native=x, **settings) for x in (True, False)]
    for envs in pair:
        envs.reset(seed=5)
    assert np.array_equal(*(envs.render()[0] for envs in pair))


def missions_of(envs, batch):
    return envs.unpack(batch.obs)["mission"].tolist()


def test_a_long_mission_fails_only_when_it_is_drawn(start):
    name, settings = id_of("GoToObj"), {"backend": "serial", "native": True}
    wide, narrow = start(name, 1, **settings), start(name, 1, text_bytes=18, **settings)
    lengths = {len(missions_of(wide, wide.reset(seed=seed))[0]): seed for seed in range(20)}
    assert len(missions_of(narrow, narrow.reset(seed=lengths[18]))[0]) == 18
    with pytest.raises(vecenv.WorkerError, match="Pass a larger text_bytes"):
        narrow.reset(seed=lengths[19])
    flat = start(name, 1, wrappers=[partial(wrappers.FlatObsWrapper, maxStrLen=18)], **settings)
    flat.reset(seed=lengths[18])
    with pytest.raises(vecenv.WorkerError, match="longer than FlatObsWrapper's maxStrLen"):
        flat.reset(seed=lengths[19])


def test_the_longest_mission_is_as_long_as_is_stated():
    task = "put the purple ball in front of you next to the yellow door in front of you"
    assert len(f"{task} and {task} after you {task} and {task}") == babyai.LONGEST_MISSION


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("GoToLocal", {"room_size": 4}, "no level could be drawn"),
        ("PickupLoc", {"room_size": 32}, "at most 31 by 31"),
        ("GoToLocal", {"num_dists": 0}, "at least 1"),
        ("GoToLocal", {"num_dists": 121}, "at most 120"),
        ("GoToLocal", {"max_steps": 0}, "max_steps must be from 1"),
        ("GoToLocal", {"num_rows": 2}, "no keyword 'num_rows'"),
        ("GoToDoor", {"num_rows": 2}, "too few rooms"),
        ("OpenDoor", {"select_by": "size"}, "select_by takes color, loc, not 'size'"),
        ("OpenDoorsOrderN2", {"num_doors": 5}, "from 2 to 4"),
        ("PutNextLocal", {"num_objs": 19}, "from 2 to 18"),
        ("BossLevel", {"num_rows": 1, "num_cols": 1}, "at least two rooms"),
        ("BossLevel", {"action_kinds": "goto"}, "action_kinds must be a list"),
        ("BossLevel", {"action_kinds": []}, "1 to 9 kinds"),
        ("BossLevel", {"instr_kinds": ["or"]}, "instr_kinds takes action, and, seq, not 'or'"),
    ],
)
def test_a_level_that_cannot_be_built_is_an_error_and_not_a_hang(start, name, kwargs, message):
    with pytest.raises((vecenv.InputError, vecenv.WorkerError), match=message):
        start(id_of(name), backend="serial", native=True, env_kwargs=kwargs).reset(seed=0)


@pytest.mark.parametrize(
    ("module", "name", "value", "message"),
    [
        (babyai, "installed_version", lambda _: (3, 2), "minigrid 3.3 and later"),
        (verifier, "use_done_actions", "1", "unset BABYAI_DONE_ACTIONS"),
    ],
)
def test_other_rules_than_were_ported_are_refused(start, monkeypatch, module, name, value, message):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(vecenv.InputError, match=message):
        start(id_of("GoToLocal"), backend="serial", native=True)
