import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from examples.batched_env import Homing
from vecenv.train import evaluate, train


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


class Updating(Tally):
    def step(self, actions):
        self.obs.update(sum=actions)
        self.obs |= {"on": actions % 2}


def test_updating_a_dict_of_observations_reaches_the_block(start):
    envs = start(Updating, backend="serial")
    envs.reset()
    obs = envs.unpack(envs.step([5, 6, 7]).obs)
    assert (obs["sum"].tolist(), obs["on"].tolist()) == ([5, 6, 7], [1, 0, 1])


class Delayed(vecenv.BatchedEnv):
    num_agents = 2
    single_observation_space = spaces.Dict(a=spaces.Discrete(9), b=spaces.Discrete(9))
    single_action_space = spaces.Discrete(9)

    def __init__(self, write):
        self.write = write

    def reset(self, agents, options):
        self.obs = {"a": [1, 2], "b": [0, 0]}

    def step(self, actions):
        self.write(self, {"a": actions, "b": self.obs["a"]})


@pytest.mark.parametrize(
    "write", [lambda env, new: env.obs.update(new), lambda env, new: setattr(env, "obs", new)]
)
def test_a_new_observation_may_hold_an_entry_of_the_last(start, write):
    envs = start(Delayed, backend="serial", env_kwargs={"write": write})
    envs.reset()
    obs = envs.unpack(envs.step([5, 6]).obs)
    assert (obs["a"].tolist(), obs["b"].tolist()) == ([5, 6], [1, 2])


def test_an_entry_cannot_be_removed(start):
    envs = start(Delayed, backend="serial", env_kwargs={"write": lambda env, _: env.obs.pop("a")})
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match="remove none"):
        envs.step([0, 0])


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


class Contest(vecenv.BatchedEnv):
    """Red is paid for choosing 1, and blue for choosing 0."""

    num_agents = 4
    agent_names = ("red_0", "blue_0", "red_1", "blue_1")
    single_observation_space = spaces.Dict(clock=spaces.Discrete(9), on=spaces.MultiBinary(1))
    single_action_space = spaces.Discrete(2)

    def __init__(self):
        self.hits = np.zeros(4, int)

    def reset(self, agents, options):
        self.obs["clock"][agents] = self.hits[agents] = 0

    def step(self, actions):
        self.rewards = actions == [1, 0, 1, 0]
        self.hits += self.rewards > 0
        self.obs["clock"] += 1
        self.terminated = self.obs["clock"] == [2, 4, 4, 4]

    def episode_infos(self):
        return {"hits": self.hits, "is_success": self.hits == self.obs["clock"]}


def test_each_agent_that_ends_gets_its_own_last_info(make):
    envs = make(Contest, 2, num_workers=1)
    envs.reset()
    assert not envs.step([1] * 8).final_infos
    batch = envs.step([1] * 4 + [0] * 4)
    assert batch.final_infos == {
        0: {"hits": 2, "is_success": True},
        4: {"hits": 1, "is_success": False},
    }
    assert envs.possible_agents == list(Contest.agent_names) and not batch.game_over.any()
    envs.step([0] * 8)
    assert envs.step([0] * 8).game_over.all()


def test_an_info_of_the_wrong_shape_is_refused(start):
    envs = start(
        type("Wrong", (Contest,), {"episode_infos": lambda _: {"hits": 1}}), backend="serial"
    )
    envs.reset()
    envs.step([0] * 4)
    with pytest.raises(vecenv.WorkerError, match=r"episode_infos\(\)\['hits'\]: expected shape"):
        envs.step([0] * 4)


@pytest.mark.parametrize("names", ["abcd", ["a", "a", "b", "c"], ["a", "b"]])
def test_an_env_may_use_those_names_for_things_of_its_own(start, names):
    own = type("Own", (Contest,), {"agent_names": names, "episode_infos": []})
    envs = start(own, backend="serial")
    envs.reset()
    envs.step([0] * 4)
    assert envs.step([0] * 4).terminated.any() and envs.possible_agents is None
    with pytest.raises(vecenv.InputError, match="`agent_names` lists each agent once"):
        train(own, teams=["a", "b"], vec="serial")


def test_teams_of_a_batched_env_each_learn_their_own_policy():
    log, settings = (
        [],
        {"total_timesteps": 12_000, "num_envs": 8, "segment_length": 4, "hidden_size": 16},
    )
    result = train(
        Contest, teams=["red", "blue"], vec="serial", quiet=True, on_update=log.append, **settings
    )
    assert log[-1]["success_rate"] > 0.9
    evaluation = evaluate(result.agent, episodes=16, deterministic=True)
    assert evaluation.infos["is_success"] == 1 and evaluation.teams["blue"] == 4
