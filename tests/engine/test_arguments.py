"""What an env is given, and by which name it is found."""

import shutil
import threading
import types
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Counter, Holder, Scripted, Village
from vecenv.rows.dropping import Dotted


def mark(held):
    held["inner"].items.append(1)
    return len(held["inner"].items)


@pytest.mark.parametrize("route", ["env_kwargs", "set_attr", "options", "call"])
def test_each_env_gets_its_own_copy_of_an_argument(make, route):
    given = {"inner": types.SimpleNamespace(items=[])}
    envs = make(
        Holder, 4, num_workers=2, env_kwargs={"held": given if route == "env_kwargs" else 0}
    )
    if route == "set_attr":
        envs.set_attr("held", given)
    if route == "call":
        envs.call("__setattr__", "held", given)
    if route == "options":
        envs.async_reset(options=given)
        given["inner"].items += [5, 5]
        envs.recv()
        given["inner"].items.clear()
        envs.set_attr("hook", lambda env, _: setattr(env, "held", env.options))
        envs.call("happen", "now")
    assert envs.call("apply", mark) == (1,) * 4
    assert given["inner"].items == []


def test_a_read_only_array_is_not_copied(make):
    table = np.arange(100)[::2]
    table.flags.writeable = False
    envs = make(Holder, 2, num_workers=1, env_kwargs={"held": [table, np.zeros(2)]})
    first, second = envs.call("apply", lambda held: [x.ctypes.data for x in held])
    assert first[0] == second[0]
    assert first[1] != second[1]


def test_what_cannot_be_copied_passes_on_the_serial_backend(start):
    lock, seen = threading.Lock(), []
    given = {"lock": lock, "log": seen.append, "list": seen}
    for held in start(Holder, 2, backend="serial", env_kwargs={"held": given}).get_attr("held"):
        assert held["lock"] is lock
        assert held["list"] is not seen
        held["log"](1)
    assert seen == [1, 1]


def test_a_modules_own_class_comes_before_an_id_without_its_version(make, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("moon.py").write_text("from tests.envs import Counter as Pendulum\nimport os as Acrobot\n")
    assert make("moon:Pendulum").single_action_space == spaces.Discrete(5)
    assert make("moon:Pendulum-v1").single_action_space.shape == (1,)
    assert make("moon:Acrobot").single_action_space == spaces.Discrete(3)


def test_a_key_that_the_space_does_not_declare_can_be_dropped(make):
    space = spaces.Dict(inner=spaces.Dict(a=spaces.Discrete(3)))
    env = partial(Scripted, space, obs={"inner": {"a": 2, "debug": object}})
    envs = make(env)
    envs.reset()
    envs.step([0])
    with pytest.raises(vecenv.WorkerError, match=r"drop_keys=\[\('inner', 'debug'\)\]"):
        envs.step([0])
    for key in (("inner", "debug"), Dotted("inner.debug")):
        envs = make(env, drop_keys=[key])
        envs.reset()
        envs.step([0])
        assert envs.unpack(envs.step([0]).obs)["inner"]["a"] == 2
    with pytest.raises(vecenv.InputError, match="has no key 'debugg'"):
        make(env, drop_keys=[("inner", "debugg")])


def test_a_pettingzoo_env_without_possible_agents_is_told_so(start):
    class Nameless:
        observation_space, action_space = Village.observation_space, Village.action_space
        reset, step = Village.reset, Village.step

    with pytest.raises(vecenv.InputError, match="PettingZoo env with no possible_agents"):
        start(Nameless, backend="serial")


def test_a_pool_that_needs_a_process_an_env_says_so_first(start, monkeypatch):
    monkeypatch.setattr("vecenv.engine.make.usable_cores", lambda: 2)
    monkeypatch.setattr("vecenv.engine.make.usable_memory", lambda: 8 << 30)
    with pytest.raises(vecenv.InputError, match=r"1,000 worker processes.*19\.5 GiB.*8\.0 GiB"):
        start(Counter, 1000, batch_size=333)
    with pytest.warns(RuntimeWarning, match="100 worker processes"):
        monkeypatch.setattr("sys.executable", shutil.which("false"))
        with pytest.raises(vecenv.WorkerError):
            start(Counter, 100, batch_size=33)


def test_views_of_what_the_engine_keeps_are_read_only(make):
    envs = make(Counter, 2, copy=False)
    batch = envs.reset(seed=0)
    for name in ("mask", "first", "terminated", "truncated", "ids", "restarted", "episode_lengths"):
        with pytest.raises(ValueError, match="read-only"):
            getattr(batch, name)[:] = 0
    batch.obs[:] = batch.rewards[:] = 7
    assert envs.step([4, 4]).episode_returns.tolist() == [1.5, 1.5]


BITS = spaces.MultiBinary(2)
NESTED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1), c=spaces.MultiDiscrete([1, 2]))


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (BITS, [1, 0, 1, 1], [1, 0, 1, 1]),
        (BITS, np.array([[0, 1], [1, 0]]), [0, 1, 1, 0]),
        (BITS, np.array([False, True]), [1, 0, 1, 1]),
        (BITS, np.int8([1, 2]), [0, 1, 1, 1]),
        (NESTED, {"a": [0, 1], "b": None, "c": ([1], [1, 0])}, [0, 1, 1, 1, 0]),
        (NESTED, {"c": [1, 0, 1]}, [1, 1, 1, 0, 1]),
        (spaces.Tuple([BITS, spaces.Discrete(2)]), (None, [0, 1]), [1, 1, 1, 1, 0, 1]),
    ],
)
def test_any_action_space_with_choices_has_a_mask(start, space, mask, expected):
    def factory():
        env = Scripted(spaces.Discrete(2), space)
        env.action_masks = lambda: mask
        return env

    assert start(factory, backend="serial").reset().action_mask.tolist() == [expected]
