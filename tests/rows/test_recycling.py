"""A copied batch's memory is reused, but only once nobody can reach it."""

import copy
import pickle
import resource
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from tests.processes import finish, script
from vecenv.engine.make import start as start_engine
from vecenv.engine.vec_env import VecEnv
from vecenv.rows.teams import split_batch

IMAGE = spaces.Box(0, 255, (4, 84, 84), np.uint8)
COUNT = 12
ZEROS = np.zeros(COUNT, np.int64)


class Film(gymnasium.Env):
    """Each pixel is the episode's step, counted from 1. Action 1 ends the episode."""

    observation_space, action_space = IMAGE, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.frame = np.ones(IMAGE.shape, np.uint8)
        return self.frame, {}

    def step(self, action):
        self.frame += 1
        return self.frame, 0.0, bool(action), False, {}


class Crew(ParallelEnv):
    """Two teams that see images of different sizes. Each pixel is the step; the third ends it."""

    metadata = {}
    possible_agents = ("near", "far")

    def observation_space(self, agent):
        return IMAGE if agent == "near" else spaces.Box(0, 255, (64, 64), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def frames(self):
        own = {agent: self.observation_space(agent) for agent in self.possible_agents}
        return {agent: np.full(x.shape, self.t, x.dtype) for agent, x in own.items()}

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return self.frames(), {}

    def step(self, actions):
        self.t += 1
        self.agents = self.agents if self.t < 3 else []
        return self.frames(), {}, dict.fromkeys(actions, self.t == 3), {}, {}


def address(array):
    return array.__array_interface__["data"][0]


def faults_a_call(function):
    for _ in range(10):
        function()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(100):
        function()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) / 100


def test_a_batch_that_was_let_go_lends_its_memory_to_the_next(make):
    envs = make(Film, COUNT)
    first = address(envs.reset().obs)
    intruder = np.ones(COUNT * IMAGE.sample().nbytes, np.uint8)  # would take memory that was freed
    assert address(envs.step(ZEROS).obs) == first != address(intruder)


@pytest.mark.parametrize(
    "settings", [{"num_workers": 2}, {"num_workers": 4, "batch_size": 24}], ids=["all", "pool"]
)
def test_copied_images_fault_in_no_fresh_pages(start, settings):
    envs = start(Film, 48, **settings)
    envs.reset()
    actions = np.zeros(envs.agents_per_batch, np.int64)
    actions[::7] = 1
    faults = faults_a_call(lambda: envs.step(actions).final_obs.any())
    assert faults < 20  # a batch has over 300 pages


def tensor_of(array):
    import torch

    return torch.from_numpy(array)


@pytest.mark.parametrize(
    "keep",
    [lambda x: x, lambda x: x[3:, 1], lambda x: x.reshape(-1)[::5], memoryview, tensor_of],
    ids=["array", "slice", "view", "memoryview", "tensor"],
)
def test_what_the_user_keeps_never_changes(start, keep):
    envs = start(Film, COUNT, backend="serial")
    envs.reset()
    batch = envs.step(ZEROS + 1)
    obs, final_obs = keep(batch.obs), keep(batch.final_obs)
    del batch
    for _ in range(10):
        envs.step(ZEROS)
    envs.close()
    assert (np.asarray(obs) == 1).all() and (np.asarray(final_obs) == 2).all()


@pytest.mark.parametrize("count", [1, 2, COUNT, 160])  # each size is cleared in its own way
def test_final_obs_is_zero_outside_endings_whatever_was_written_into_earlier_ones(start, count):
    envs, rng = start(Film, count, backend="serial"), np.random.default_rng(0)
    pixels = envs.reset().obs[:, 0, 0, 0]
    for step in range(140):
        ends = rng.random(count) < 0.05
        batch = envs.step(ends.astype(np.int64))
        flat = batch.final_obs.reshape(count, -1)
        expected = ends * (pixels + 1)
        assert (flat.min(1) == expected).all() and (flat.max(1) == expected).all()
        flat.ravel()[[0, -1, *rng.integers(flat.size, size=3)]] = 9
        if step == 100:
            flat[:] = 9
        pixels = batch.obs[:, 0, 0, 0].copy()
        del batch, flat


def test_a_recycled_array_is_an_ordinary_one(start):
    obs = start(Film, COUNT, backend="serial").reset().obs
    assert obs.flags.owndata and obs.flags.writeable and obs.base is None
    for twin in (pickle.loads(pickle.dumps(obs)), copy.deepcopy(obs)):
        assert (twin == 1).all()
    size = obs.size
    obs.resize(2 * size, refcheck=False)
    assert obs.sum() == obs[:size].sum() == size
    obs.resize(3, refcheck=False)
    assert obs.tolist() == [1, 1, 1]


def test_spare_memory_is_bounded_and_freed_at_close():
    source = """
        import numpy as np, psutil, vecenv
        from tests.rows.test_recycling import Film

        def megabytes():
            return psutil.Process().memory_info().rss / 2**20

        envs = vecenv.make(Film, 200, backend="serial")  # 5.4 MB of observations
        envs.reset()
        block = envs.buffers  # so that closing frees only the spare memory
        before = megabytes()
        kept = [envs.step(np.zeros(200, int)).obs for _ in range(40)]
        late = kept[:4]
        del kept
        held = megabytes()
        envs.close()
        del late
        print(held - before, megabytes() - before)
    """
    code, out, err = finish(script(source))
    assert code == 0, err
    while_open, after_close = map(float, out.split())
    assert while_open < 80
    assert after_close < 3


def test_teams_get_recycled_shares_with_their_own_last_observations():
    settings = {"num_workers": 1, "text_bytes": 256, "copy": True, "timeout": None}
    engine = start_engine([Crew] * COUNT, backend="serial", teams=["near", "far"], **settings)
    with VecEnv(engine) as envs:
        spec = engine.spec
        batch = envs.reset()
        for step in (1, 2, 3, 1):
            batch = envs.step(np.zeros((2 * COUNT, spec.actions.nbytes), np.uint8))
            for team, share in zip(spec.teams, split_batch(spec, batch), strict=True):
                assert share.obs.shape == share.final_obs.shape == (COUNT, *team.spec.obs.shape)
                assert (share.obs == step % 3).all()
                assert (share.final_obs == (3 if step == 3 else 0)).all()
                share.final_obs[:] = 9
        assert faults_a_call(partial(split_batch, spec, batch)) < 20
