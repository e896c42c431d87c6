"""What a newcomer gets wrong, and the message for it."""

import importlib.util
import textwrap
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete

import vecenv
from vecenv.train import train

TEMPLATE = """\
import random
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text
import vecenv

COSTS, LIMITS = {{0: 1, 5: 2}}, np.zeros(2)

def helper(env):
    return env.plcae  # in the helper

class Walk(vecenv.JitEnv):
    observation_space = Dict(view=Box(0, 9, (2,)))
    action_space = Discrete(2)
    state = np.dtype([("place", "i8"), ("grid", "i1", (3, 3))])
    SIZE = 3

    def reset(self, rng):
        pass

    def step(self, action, rng):
        {step}
        return 0.0, False

    def observe(self, obs):
        {observe}

{more}
"""


def walk(step="pass", observe="pass", more=""):
    source = TEMPLATE.format(step=step, observe=observe, more=textwrap.indent(more, "    "))
    Path("walk.py").write_text(source)
    spec = importlib.util.spec_from_file_location("walk", Path("walk.py").resolve())
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Walk


def message_of(env):
    with pytest.raises(vecenv.InputError) as caught:
        vecenv.make(env, backend="serial").close()
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("self.plcae += 1", "self has no field 'plcae'. Did you mean 'place'?"),
        ("self.score = 0", "Declare a new one in the class's `state`"),
        ("self.SIZE = 4", "self.SIZE cannot change"),
        ("self.state.place = 1", "each field of `state` is an attribute"),
        ("self.place = np.random.randint(3)", "Use the `rng` that reset and step are given"),
        ("self.place = random.randint(0, 3)", "Use the `rng` that reset and step are given"),
        ("self.place = self.action_space.sample()", "cannot call Discrete.sample"),
        ("self.place = COSTS[action]", "a dict can be read only with a constant key"),
        ("self.grid[self.place / 2, 0] = 1", "an index must be an integer"),
        ("self.grid[0, 0, 0] = 1", "too many indices for an array with 2 axes"),
        ("self.place[0] = 1", "an int cannot be indexed"),
        ("self.place = np.zeros(2)", "self.place holds one number, but is given an array"),
        ("self.grid.append(1)", "an array has a fixed size"),
        ("self.grid = np.pad(self.grid, 0)", "Numba cannot compile np.pad"),
        ("self.place = int(any(x > 0 for x in self.grid[0]))", "cannot compile a generator expr"),
        ("self.place = speed", "the name speed is not defined"),
        ("self.place = rng.randint(3)", "Numba's rng has no randint"),
        ("self.place = ~(self.place > 0)", "write `not`"),
        ("LIMITS[0] = 1", "this array is a constant"),
        ("x = 1 if action else 'far'; self.place = x", "a variable must keep one type"),
        ("sorted([1, 2], key=lambda x: -x)", "Move it to the top of the file"),
        ("self.grid += np.ones(3)", "an array of integers cannot be updated with floats"),
        ("import math", "Import at the top of the file"),
    ],
)
def test_code_that_cannot_be_compiled_names_its_line_and_says_what_to_write(line, message):
    found = message_of(walk(step=line))
    assert message in found
    assert f'walk.py", line 21, in step\n    {line}' in found


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"step": "helper(self)"}, "line 9, in helper\n    return env.plcae"),
        ({"observe": "obs['veiw'][0] = 1"}, "obs has no field 'veiw'. Did you mean 'view'?"),
        ({"observe": "obs = np.zeros(2)"}, "Fill in the one that was given: `obs[:] = ...`"),
        ({"observe": "return np.zeros(2)"}, "observe must fill in `obs`"),
        (
            {"more": "def step(self, action, rng):\n    return self.place, 0.0, False, False, 0"},
            "step must return (reward, terminated)",
        ),
        (
            {"more": "def step(self, action, rng):\n    if action:\n        return 1.0, True"},
            "It returns sometimes None and sometimes (a float, a bool)",
        ),
        ({"more": "def step(self, action): pass"}, "must be `def step(self, action, rng)`"),
        ({"more": "def reset(self, seed=None, options=None): pass"}, "`def reset(self, rng)`"),
        ({"more": "agents = ('a', 'b')"}, "`def step(self, actions, rewards, rng)`"),
        ({"more": "def action_masks(self): pass"}, "write `def action_mask(self, mask)`"),
        ({"more": "def whose_turn(self): pass"}, "which is for a game, but no agents"),
        ({"more": "state = {'place': 0}"}, "state must be a dtype with a field for each thing"),
        ({"more": "state = np.dtype([('names', 'U5')])"}, "a field holds bools, integers"),
        ({"more": "parameters = {'place': 1}"}, "both a field of the state and a parameter"),
        ({"step": "self.go()", "more": "def go(self, f=helper): pass"}, "a default argument"),
        ({"more": "def observe(self, obs, rng): pass"}, "Draw any noise in reset and step"),
        ({"more": "def step(self, a, rng): return True, 0.5"}, "It returns (a bool, a float)"),
        ({"more": "place = 0"}, "both a field and an attribute of the class"),
        ({"more": "infos = ('plcae',)"}, "Did you mean 'place'?"),
        ({"more": "infos = ('grid',)"}, "it must be one number"),
        ({"more": "observation_space = Text(5)"}, "compiled code has no text"),
        ({"more": "def __init__(self): self.place = 3"}, "set it in reset"),
    ],
)
def test_a_wrong_declaration_is_explained(parts, message):
    assert message in message_of(walk(**parts))


@pytest.mark.parametrize(
    ("line", "message"),
    [("self.grid[0, 0] += 0.5", "was given a fraction"), ("x = 2 ** -action", "write 2.0")],
)
def test_a_fraction_that_would_be_lost_is_an_error(start, line, message):
    envs = start(walk(step=line), backend="serial")
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match=message):
        envs.step([1])


def test_an_assert_works_except_where_pytest_has_rewritten_it(start):
    envs = start(walk(step="assert action == 0, 'stay put'"), backend="serial")
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match=r"AssertionError: stay put\n.*line 21"):
        envs.step([1])

    class Rewritten(Faulty):
        def reset(self, rng):
            assert self.fault == 0

    assert "pytest has rewritten this assert" in message_of(Rewritten)


class Faulty(vecenv.JitEnv):
    observation_space = Discrete(2)
    action_space = Discrete(2)
    state = np.dtype([("cells", "i1", (3,)), ("count", "i8"), ("clock", "i8")])
    parameters = {"fault": 0, "at": 0}

    def reset(self, rng):
        self.cells = 0

    def step(self, action, rng):
        self.clock += 1
        if self.fault and self.clock > self.at:
            self.commit(self.fault, rng)
        return 0.0, False

    def commit(self, fault, rng):
        far = 64 + fault % 1  # the same cell of the next env
        if fault == 1:
            self.cells[far] = 1
        elif fault == 2:
            self.cells[np.array([0, far])] = 1
        elif fault == 3:
            self.cells.flat[far] = 1
        elif fault == 4:
            self.cells[np.ones(far + 1, np.bool_)] = 1
        elif fault == 5:
            self.cells = np.ones(far + 1, np.int8)
        elif fault == 6:
            self.cells += np.ones(2, np.int8)
        elif fault == 7:
            self.cells[0] = 200 + far
        elif fault == 8:
            self.count += 0.5
        elif fault == 9:
            self.count = 1 // self.count
        elif fault == 10:
            raise RuntimeError("the bridge is out", far)
        elif fault == 11:
            np.add(self.cells, self.cells, np.zeros(far + 1, np.int8))
        elif fault == 12:
            self.count = rng.integers(self.count)
        elif fault == 13:
            if self.count:
                prize = 1
            self.count = prize

    def observe(self, obs):
        pass


FAULTS = {
    1: (IndexError, ": index 64 is out of bounds for an axis of size 3", "self.cells[far] = 1"),
    2: (IndexError, "index 64 is out of bounds", "np.array([0, far])"),
    3: (IndexError, "index 64 is out of bounds", "flat[far]"),
    4: (IndexError, "a mask of size 65 does not match an axis of size 3", "np.bool_"),
    5: (ValueError, "cannot assign slice", "self.cells = np.ones"),
    6: (ValueError, "size 2 cannot be broadcast to one of size 3", "self.cells +="),
    7: (OverflowError, "264 does not fit in the array, whose dtype is int8", "200 + far"),
    8: (ValueError, "self.count holds whole numbers, but was given a fraction", "+= 0.5"),
    9: (ZeroDivisionError, "division", "1 // self.count"),
    10: (RuntimeError, "the bridge is out', 64", "raise RuntimeError"),
    11: (ValueError, "size 3 cannot be broadcast to one of size 65", "np.add"),
    12: (ValueError, "rng.integers(0, 0) has nothing to choose from", "rng.integers"),
    13: (UnboundLocalError, "'prize' is read before it has been set", "self.count = prize"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_error_in_a_step_names_the_env_and_the_line_and_touches_no_other_env(start, fault):
    kind, text, line = FAULTS[fault]
    envs = start(Faulty, 3, backend="serial", num_workers=1, env_kwargs=[{}, {"fault": fault}, {}])
    envs.reset()
    with pytest.raises(vecenv.WorkerError) as caught:
        envs.step([0, 0, 0])
    first, *trace = str(caught.value).splitlines()
    assert first.startswith(f"env 1 raised in step: {kind.__name__}") and text in first
    assert caught.value.env_index == 1
    assert trace[0].endswith("in step") and trace[2].endswith("in commit") and line in trace[3]
    assert not envs._engine.native_envs().envs[2].cells.any()
    python = Faulty.as_python(fault=fault)
    python.reset()
    with pytest.raises(kind):
        python.step(0)


@pytest.mark.parametrize("vec", ["serial", "multiprocessing"])
def test_an_error_in_training_names_the_env_and_the_run_is_saved(vec):
    def broken():
        return Faulty(fault=1, at=40)

    with pytest.raises(vecenv.WorkerError, match=r"(?s)env 250 raised.*index 64.*in commit"):
        train([Faulty] * 250 + [broken] * 1 + [Faulty] * 5, vec=vec, run_dir="run", quiet=True)
    assert Path("run/checkpoint.pt").exists()
