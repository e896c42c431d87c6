"""Version 2 of the C interface: the four shipped games, and a port that uses the rest of it."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.native.test_interface import build
from tests.processes import ROOT
from tests.versions import NEEDS_GAMES
from vecenv.config.launch import make_envs
from vecenv.config.settings import configure
from vecenv.engine.vec_env import engine_of
from vecenv.presets.tasks import TASKS
from vecenv.tools.random_actions import random_actions

pytestmark = NEEDS_GAMES
SPREAD, TAG, TICTACTOE, CONNECT_FOUR = (
    TASKS[name].env for name in ("spread", "tag", "tictactoe", "connect-four")
)
# On some processors NumPy has an exp of its own, which rounds tag's cost of straying differently.
TOLERANCE = {TAG: 1e-15}


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        (SPREAD, {}),
        (SPREAD, {"N": 1, "max_cycles": 60, "terminate_on_success": True, "local_ratio": 0.2}),
        (SPREAD, {"N": 6, "max_cycles": 7}),
        (TAG, {}),
        (TAG, {"num_good": 2, "num_adversaries": 5, "num_obstacles": 0, "max_cycles": 40}),
        (TAG, {"num_adversaries": 8, "terminate_on_success": True}),
        (TICTACTOE, {}),
        (CONNECT_FOUR, {}),
    ],
)
def test_a_game_equals_its_original(seeds, env, kwargs):
    tolerance = TOLERANCE.get(env, 0)
    assert vecenv.check_port(env, seeds=seeds, steps=100, env_kwargs=kwargs, tolerance=tolerance)


@pytest.mark.parametrize("env", [TICTACTOE, CONNECT_FOUR])
def test_an_illegal_move_ends_the_game_as_in_the_original(env):
    assert vecenv.check_port(env, seeds=[0], steps=30, policy=lambda _: 1) > 4


@pytest.mark.parametrize("env", [TICTACTOE, CONNECT_FOUR])
def test_a_pettingzoo_with_other_rules_is_refused(start, monkeypatch, env):
    monkeypatch.setattr("vecenv.native.games.installed_version", lambda _: (1, 24))
    with pytest.raises(vecenv.InputError, match=r"PettingZoo 1\.25 and later"):
        start(env, backend="serial", native=True)


def test_a_full_board_is_a_draw():
    two_columns = [0, 1] * 3 + [1, 0] * 3
    moves = iter([left + move for left in (0, 2, 4) for move in two_columns] + [6] * 6)
    assert vecenv.check_port(CONNECT_FOUR, seeds=[0], steps=42, policy=lambda _: next(moves)) == 2


def test_a_policy_of_a_parallel_game_gives_a_dict():
    assert vecenv.check_port(
        SPREAD, seeds=[0], steps=30, policy=lambda x: dict.fromkeys(x.agents, 2)
    )


@pytest.mark.parametrize(
    "settings", [{"env": "tag"}, {"env": "tictactoe", "drop_keys": ["action_mask"]}]
)
def test_teams_and_dropped_keys_give_the_originals_rows(settings):
    configs = (
        configure(settings | {"num_envs": 3, "vec": "serial", "native": x}) for x in (False, True)
    )
    with make_envs(next(configs)) as python, make_envs(next(configs)) as native:
        rng, spec = np.random.default_rng(0), engine_of(python).spec
        expected, got = python.reset(seed=1), native.reset(seed=1)
        for _ in range(40):
            for name in (
                "obs",
                "final_obs",
                "action_mask",
                "game_over",
                "first",
                "episode_lengths",
            ):
                assert np.array_equal(getattr(expected, name), getattr(got, name)), name
            actions = random_actions(spec, python.num_agents, expected.action_mask, rng)
            expected, got = python.step(actions), native.step(actions)


@pytest.mark.parametrize("env", [SPREAD, TAG, TICTACTOE, CONNECT_FOUR])
def test_a_frame_is_the_originals(start, env):
    frames = []
    for native in (False, True):
        envs = start(env, backend="serial", native=native, env_kwargs={"render_mode": "rgb_array"})
        envs.reset(seed=1)
        for action in (1, 2, 4):
            envs.step([action] * envs.num_agents)
        frames += envs.render()
    assert np.array_equal(*frames)


def test_set_attr_changes_a_games_parameter(start, make):
    both = start(SPREAD, backend="serial"), make(SPREAD, native=True)
    for envs in both:
        envs.reset(seed=1)
        envs.set_attr("local_ratio", 0.25)
    assert np.array_equal(*(envs.step([1, 2, 3]).rewards for envs in both))
    for name, value, message in [("N", 4, "N cannot change"), ("ratio", 1, "'local_ratio'")]:
        with pytest.raises(vecenv.CallError, match=message):
            both[1].set_attr(name, value)
    assert both[1].get_attr("local_ratio") + both[1].get_attr("N") == (0.25, 3)


def test_a_keyword_that_the_port_lacks_is_refused(start):
    for kwargs, message in [({"continuous_actions": True}, "no keyword"), ({"N": 17}, "1 to 16")]:
        with pytest.raises(ValueError, match=message):
            start(SPREAD, backend="serial", native=True, env_kwargs=kwargs)


RACE = (ROOT / "examples/native_env/race.c").read_text()


def race(source=RACE, name="race", **settings):
    spaces_of_each = spaces.Box(0, 99, (2,), np.int64), spaces.Discrete(3)
    return partial(vecenv.NativeEnv, build(source, name), "race", *spaces_of_each, **settings)


def test_agents_take_turns_finish_one_by_one_and_give_infos(make):
    envs = make(race(parameters={"length": 2}, agents=["hare", "tortoise"]), 2)
    assert envs.possible_agents == ["hare", "tortoise"]
    envs.set_attr("length", [2, 1])
    batch = envs.reset(seed=0)
    assert batch.acting.tolist() == [True, False] * 2
    assert batch.action_mask.astype(int).tolist() == [[1, 1, 1], [0, 0, 0], [1, 1, 0], [0, 0, 0]]
    batch = envs.step([2, 0, 0, 0])
    assert batch.terminated.tolist() == [True, False, False, False]
    assert batch.mask.tolist() == [False, True, True, True] and not batch.game_over.any()
    assert batch.final_infos == {0: {"rank": 1.0}} and batch.final_obs[0].tolist() == [0, 2]
    batch = envs.step([0, 1, 0, 1])
    assert batch.acting.tolist() == [False, True, True, False]
    batch = envs.step([0, 1, 1, 0])
    assert batch.game_over.all() and batch.first.all()
    assert batch.final_infos == {1: {"rank": 2.0}, 2: {"rank": 2.0}}
    assert batch.episode_lengths.tolist() == [0, 2, 2, 0]


def test_a_game_that_breaks_the_rules_is_an_error_that_names_its_env(start):
    with pytest.raises(ValueError, match="has 2 agents, but agents names 3"):
        race(agents=["a", "b", "c"])()
    with pytest.raises(ValueError, match="its observe must be set"):
        race(RACE.replace(".observe = observe", ".observe = 0 ? observe : 0"), "blind")()
    broken = RACE.replace("batch->turns[env] = other;", "batch->turns[env] = env ? 7 : other;")
    envs = start(race(broken, "broken"), 2, backend="serial", num_workers=1)
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match="env 1 raised in step: the turn must go to"):
        envs.step([0] * 4)
