"""The drop-ins take a bare number for each env where an action holds only one."""

import contextlib
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Scripted
from vecenv.compat import GymnasiumVectorEnv, SB3VecEnv

ONE = spaces.Box(0, 9, (1,))
DROP_INS = pytest.mark.parametrize("kind", [GymnasiumVectorEnv, SB3VecEnv])


def received(kind, space, actions):
    factories = [partial(Scripted, spaces.Discrete(2), space)] * 2
    with contextlib.closing(kind(factories, backend="serial")) as envs:
        envs.reset()
        envs.step(actions)
        got = [own[0] for own in envs.get_attr("actions")]
    assert all(map(space.contains, got))
    return [spaces.flatten(space, action).tolist() for action in got]


@DROP_INS
@pytest.mark.parametrize("actions", [[0, 1], (0.0, 1.0), np.arange(2), [[0], [1]]])
def test_a_box_of_one_number(kind, actions):
    assert received(kind, ONE, actions) == [[0], [1]]


@DROP_INS
def test_other_spaces_of_one_number(kind):
    assert received(kind, spaces.Box(0, 9, (1, 1)), [0, 1]) == [[0], [1]]
    assert received(kind, spaces.MultiBinary(1), [0, 1]) == [[0], [1]]
    assert received(kind, spaces.MultiDiscrete([2]), [0, 1]) == [[1, 0], [0, 1]]


def test_inside_dicts_and_tuples():
    space = spaces.Dict(a=ONE, b=spaces.Tuple([ONE, spaces.Box(0, 9, (2,))]))
    by_leaf = {"a": [1, 5], "b": ([2, 6], [[3, 4], [7, 8]])}
    by_env = [{"a": 1, "b": (2, [3, 4])}, {"a": 5, "b": (6, [7, 8])}]
    expected = [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert received(GymnasiumVectorEnv, space, by_leaf) == expected
    assert received(SB3VecEnv, space, by_env) == expected


@DROP_INS
@pytest.mark.parametrize(
    ("space", "actions"), [(ONE, [0, 1, 2]), (ONE, [0, np.nan]), (spaces.Box(0, 9, (2,)), [0, 1])]
)
def test_wrong_actions_are_still_refused(kind, space, actions):
    with pytest.raises(vecenv.InputError, match="expected"):
        received(kind, space, actions)
