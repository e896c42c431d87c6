import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from examples.batched_env import Homing


def test_the_example_matches_its_rules_worked_by_hand(make):
    envs = make(Homing, 2, num_workers=2)
    assert envs.buffers.obs.shape == (2, 4096, 2)
    batch, totals, arrivals = envs.reset(seed=3), np.zeros(8192), 0
    starts = np.random.default_rng(4).uniform(-1, 1, (4096, 2)).astype(np.float32)
    assert np.array_equal(batch.obs[4096:], starts)
    for _ in range(30):
        actions = -5 * batch.obs
        moved = (batch.obs + 0.1 * actions.clip(-1, 1)).clip(-1, 1)
        batch = envs.step(actions)
        ended = np.hypot(*moved.T) < 0.1
        totals -= np.hypot(*moved.T)
        assert np.array_equal(batch.terminated, ended)
        assert np.array_equal(batch.first, ended)
        assert np.array_equal(batch.obs[~ended], moved[~ended])
        assert np.array_equal(batch.final_obs, np.where(ended[:, None], moved, 0))
        assert np.array_equal(batch.episode_returns, np.where(ended, totals, 0))
        totals[ended], arrivals = 0, arrivals + ended.sum()
    assert arrivals > 8192


class Tally(vecenv.BatchedEnv):
    num_agents = 3
    single_observation_space = spaces.Dict(
        sum=spaces.Box(0, 255, (), np.uint8), on=spaces.Discrete(2)
    )
    single_action_space = spaces.Discrete(200)

    def reset(self, agents, options):
        self.obs["sum"][agents] = (options or {}).get("start", 0)
        self.rewards[agents] = self.truncated[agents] = 0

    def step(self, actions):
        self.obs["sum"] = self.obs["sum"] + actions
        self.rewards += actions
        self.truncated = actions == 1
        return {"total": int(actions.sum())}

    def action_masks(self):
        return np.arange(200) >= self.obs["sum"][:, None]


def test_assignments_reach_the_block_and_are_checked(make):
    envs = make(Tally, 2, num_workers=1)
    envs.reset(options={"start": 10})
    batch = envs.step([1, 2, 3, 4, 5, 199])
    assert envs.unpack(batch.obs)["sum"].tolist() == [0, 12, 13, 14, 15, 209]
    assert envs.unpack(batch.final_obs)["sum"].tolist() == [11, 0, 0, 0, 0, 0]
    assert (batch.rewards[0], batch.truncated[0]) == (1, True)
    assert batch.action_mask.sum(1).tolist() == [200, 188, 187, 186, 185, 0]
    assert batch.infos == {0: {"total": 6}, 3: {"total": 208}}
    with pytest.raises(vecenv.WorkerError, match=r"env 1 .*obs\['sum'\]: expected uint8, got 308"):
        envs.step([0, 0, 0, 0, 0, 99])


class Eager(Tally):
    def __init__(self):
        self.obs = None


def test_the_views_do_not_exist_in_the_constructor(make):
    with pytest.raises(vecenv.WorkerError, match="from the first reset on"):
        make(Eager)


class Wiping(vecenv.BatchedEnv):
    num_agents = 3
    single_observation_space = single_action_space = spaces.Discrete(2)

    def reset(self, agents, options):
        self.rewards[:] = self.terminated[:] = 0

    def step(self, actions):
        self.rewards, self.terminated = [1, 2, 3], actions


def test_a_reset_that_clears_every_reward_wipes_none(start):
    envs = start(Wiping, backend="serial")
    envs.reset()
    batch = envs.step([0, 1, 0])
    assert (batch.rewards.tolist(), batch.terminated.tolist()) == ([1, 2, 3], [0, 1, 0])
