"""The step loop keeps no reference and no memory, whether it succeeds or fails."""

import contextlib
import gc
import sys
import tracemalloc

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

ARRAY, WIDE, TEXT = np.zeros(3, np.float32), np.zeros(6)[::2], "".join(["te", "xt"])
OBS = {"a": ARRAY, "b": (WIDE, TEXT)}
MASK, ITEMS, REWARD = [1, 0], [1, 2], np.array([1.5])
INFO = {"action_mask": MASK, "items": ITEMS, "array": ARRAY, "n": np.float32(2), "d": {"x": 1e9}}
RESULTS = {
    "going on": (OBS, REWARD, False, False, INFO),
    "ending": [OBS, 1.5, np.True_, 0, INFO],
    "wrong length": (OBS, REWARD, False, INFO),
    "wrong leaf": ({"a": ARRAY, "b": (ITEMS, TEXT)}, REWARD, True, False, INFO),
    "missing key": ({"a": ARRAY, "c": WIDE}, REWARD, False, False, INFO),
    "wrong reward": (OBS, ITEMS, False, False, INFO),
    "wrong flag": (OBS, REWARD, False, ITEMS, INFO),
    "wrong mask": (OBS, REWARD, False, False, {"action_mask": ARRAY}),
    "wrong info": (OBS, REWARD, False, False, {"items": ITEMS, "lock": sys.stdout}),
    "raising": None,
}
WATCHED = [
    ARRAY,
    WIDE,
    TEXT,
    OBS,
    OBS["b"],
    MASK,
    ITEMS,
    REWARD,
    INFO,
    *filter(None, RESULTS.values()),
]


class Fixed(gymnasium.Env):
    observation_space = spaces.Dict(
        a=spaces.Box(0, 1, (3,)), b=spaces.Tuple([spaces.Box(0, 1, (3,)), spaces.Text(8)])
    )

    def __init__(self, result, action_space):
        self.result, self.action_space = result, action_space

    def reset(self, *, seed=None, options=None):
        return OBS, INFO

    def step(self, action):
        return self.result or 1 / 0


def assert_flat(work):
    def measure(repeats):
        for _ in range(repeats):
            work()
        gc.collect()
        # Python's attribute cache keeps names by address, and ASan gives each a new address.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        watched = [*WATCHED, np.dtype("f4"), np.dtype("f8"), np.dtype("i8"), np.dtype("?")]
        return [sys.getrefcount(x) for x in watched], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        references, memory = measure(300)
        references_after, memory_after = measure(1000)
    finally:
        tracemalloc.stop()
    assert references_after == references
    assert memory_after - memory < 8000  # one leaked float a call would be 24,000


@pytest.mark.parametrize("case", RESULTS)
@pytest.mark.parametrize("info_keys", [None, ["items", "lock"]])
@pytest.mark.sampled(3)
def test_the_stepper_leaks_nothing(start, case, info_keys):
    envs = start(
        lambda: Fixed(RESULTS[case], spaces.Discrete(2)), backend="serial", info_keys=info_keys
    )
    envs.reset()
    adapter, outcomes = envs._engine.pool.backend.workers[0].adapter, set()

    def work():
        try:
            adapter.step()
        except (ValueError, ZeroDivisionError):
            outcomes.add("failed")
        adapter.infos.take()

    assert_flat(work)
    assert bool(outcomes) == (case not in ("going on", "ending"))


def test_whole_steps_and_refused_actions_leak_nothing(make):
    space = spaces.Dict(
        x=spaces.Box(0, 1, (3,)), y=spaces.Tuple([spaces.Discrete(2), spaces.Text(8)])
    )
    envs = make(Fixed, env_kwargs={"result": RESULTS["ending"], "action_space": space})
    envs.reset()

    def work():
        envs.step({"x": WIDE[None], "y": ([1], [TEXT])})
        with contextlib.suppress(ValueError):
            envs.step({"x": ARRAY[None], "y": ([2], [TEXT])})

    assert_flat(work)


def test_reshaping_or_dropping_the_public_arrays_cannot_move_the_block(make):
    envs = make("CartPole-v1", 2, copy=False)
    batch = envs.reset(seed=0)
    for array in (batch.obs, batch.rewards, envs.buffers.obs):
        with pytest.raises(ValueError, match="own its data"):
            array.resize(1000, refcheck=False)
    envs.buffers.obs = None
    gc.collect()
    assert envs.step([0, 1]).rewards.tolist() == [1, 1]
