"""--feed: wherever a policy acts, it gets exactly its row's previous action and reward."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pettingzoo import AECEnv

from tests.games import Table
from vecenv import InputError
from vecenv.config.settings import Config
from vecenv.errors import NotFiniteError
from vecenv.train import evaluate, export, load_agent
from vecenv.train.inference.agent import parts_of
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.feed import RewardUnit
from vecenv.train.model.torch_network import TorchNetwork
from vecenv.train.ranks.base import ALONE
from vecenv.train.run import session as session_module

BOTH = ("action", "reward")
NO_REWARD = 500  # the id of a reward of 0
# What the envs below show: their previous choice plus one, their previous push, and the reward.
ECHO = spaces.MultiDiscrete([5, 201, 1000])


class Echo(gymnasium.Env):
    observation_space = ECHO
    action_space = spaces.Tuple([spaces.Box(2, 3, (1,)), spaces.Discrete(4, start=7)])

    def __init__(self, scale=1.0):
        self.scale = scale

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([0, 100, NO_REWARD]), {}

    def step(self, action):
        (push,), choice = action
        reward = int(self.np_random.integers(-3, 9)) + int(choice == 8)
        obs = np.array([choice - 6, round(200 * (float(push) - 2)), NO_REWARD + reward])
        return obs, self.scale * reward, *(self.np_random.random(2) < 0.15).tolist(), {}


class EchoTable(Table):
    def observation_space(self, agent):
        return ECHO

    def observe(self, agent):
        if agent not in self.last_moves:
            return np.array([0, 100, NO_REWARD])
        return np.array([self.last_moves[agent] + 1, 100, NO_REWARD + int(self.since[agent])])

    def reset(self, seed=None, options=None):
        self.last_moves, self.since = {}, dict.fromkeys(self.possible_agents, 0)
        super().reset(seed, options)

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        if action is not None:
            self.last_moves[mover], self.since[mover] = int(action), 0
            for agent, reward in self.rewards.items():
                self.since[agent] += reward


class EchoDuel(EchoTable):
    possible_agents = ("north", "south")


@pytest.fixture
def checked(monkeypatch):
    """Compares what any network is fed with what its env shows. Gives each such row's reward.

    test_compiled_collector.py shows that the collector in C stores the same.
    """
    rewards = []

    def watch(form, real):
        def act(network, inputs, *rest):
            shown, choices, *pushes, fed_rewards = inputs
            assert np.array_equal(choices[:, 0], shown[:, 0])
            for push in pushes:
                assert push[:, 0] == pytest.approx(shown[:, 1] / 100 - 1, abs=0.0051)
            paid, unit = shown[:, 2] - NO_REWARD, network.policy.feed.reward_unit.size
            # The first actions after an update were read with the unit of before it.
            units = units_seen.setdefault(id(network.policy), [0.0])
            units += [] if unit == units[-1] else [unit]
            expected = (np.arcsinh(paid / x) if x else np.sign(paid) for x in units[-2:])
            assert any(np.allclose(fed_rewards[:, 0], x, atol=1e-6) for x in expected)
            rewards.extend(paid.tolist())
            return real(network, inputs, *rest)

        monkeypatch.setattr(form, "act", act)

    units_seen = {}
    for form in (CompiledNetwork, TorchNetwork):
        watch(form, form.act)
    monkeypatch.setattr(session_module, "can_compile", lambda _: False)
    return rewards


CASES = {
    "one agent": (Echo, {}),
    "torch": (Echo, {"compiled": False, "core": "gru"}),
    "no memory": (Echo, {"lstm_layers": 0}),
    "a pool": (Echo, {"env_batch_size": 2, "num_workers": 2, "core": "lru"}),
    "turns": (EchoTable, {}),
    "teams": (EchoDuel, {"teams": ["north", "south"]}),
    "self-play": (EchoDuel, {"self_play": True, "snapshot_every": 50}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_and_evaluation_feed_what_the_env_saw(fit, checked, case):
    """That is also so of a truncated episode's final observation, and of self-play's opponents."""
    env, settings = CASES[case]
    result, _ = fit(env, feed=BOTH, total_timesteps=400, **settings)
    assert len(checked) > 400 and len(set(checked)) > 8
    checked.clear()
    evaluate(result.agent, env, episodes=12, vec="serial", num_envs=4)
    assert len(set(checked)) > 4


def test_an_agent_is_fed_the_rewards_of_last_in_a_turn_based_game(fit, checked):
    agent, env = fit(EchoTable, feed=BOTH)[0].agent, EchoTable(leaving=0)
    checked.clear()
    env.reset(seed=0)
    states = {}
    for name in env.agent_iter():
        obs, reward, terminated, truncated, info = env.last()
        action = None
        if not (terminated or truncated):
            action, states[name] = agent.act(obs, states.get(name), reward=reward, **info)
        env.step(action)
    assert len(checked) == 9


@pytest.mark.parametrize(
    "settings", [{"core": "lru", "feed": BOTH}, {"lstm_layers": 0, "feed": ["action"]}]
)
@pytest.mark.sampled(2)
def test_the_exported_file_acts_as_the_agent_does(fit, settings):
    agent = load_agent(fit(Echo, learning_rate=0.02, **settings)[0].run_dir)
    names = export(agent, "agent.onnx")["inputs"]
    assert names == ["obs", *(["reward"] if "reward" in settings["feed"] else []), "state"]
    file, env = onnxruntime.InferenceSession("agent.onnx"), Echo()
    file_state = np.zeros((1, file.get_inputs()[-1].shape[1]), np.float32)
    for step in range(12):
        if step % 6 == 0:  # a start ignores its reward
            (obs, _), state, reward, file_state = env.reset(seed=0), None, 1e3, 0 * file_state
        elif step == 3:  # a push far beyond the Box
            state[0, -2] = file_state[0, -2] = 7
        given = {"obs": obs[None], "reward": np.float32([reward]), "state": file_state}
        push, choice, file_state = file.run(None, {name: given[name] for name in names})
        action, state = agent.act(obs, state, reward=reward, deterministic=True)
        assert (push[0], choice[0]) == (pytest.approx(action[0], abs=1e-5), action[1])
        np.testing.assert_allclose(file_state, state, atol=1e-4)
        obs, reward, *_ = env.step(action)


def test_a_missing_or_wrong_reward_or_state_is_refused(fit):
    agent, obs = fit(Echo, feed=BOTH)[0].agent, Echo().reset()[0]
    _, state = agent.act(obs)
    with pytest.raises(InputError, match="needs reward="):
        agent.act(obs, state)
    for wrong in (float("nan"), [1, 2], "1"):
        with pytest.raises(InputError, match="reward"):
            agent.act(obs, state, reward=wrong)
    for wrong in (state[:, 1:], state + 4):
        with pytest.raises(InputError, match="state must be"):
            agent.act(obs, wrong, reward=0)
    starts = (agent.act(obs, x, reward=5, deterministic=True)[1] for x in (None, 0 * state))
    assert torch.equal(*starts)
    with pytest.raises(NotFiniteError, match="the reward is nan"):
        evaluate(agent, lambda: Echo(float("nan")), episodes=4, vec="serial")


@pytest.mark.parametrize("scale", [2.0**-30, 2.0**30])
def test_learning_does_not_depend_on_the_scale_of_fed_rewards(fit, scale):
    def weights(scale):
        result, _ = fit(Echo, env_kwargs={"scale": scale}, feed=BOTH, total_timesteps=320)
        return dict(parts_of(result.agent)[1][0].named_parameters())

    torch.testing.assert_close(weights(scale), weights(1.0))


def test_the_unit_is_the_mean_size_of_the_raw_rewards_each_counted_once(session):
    sizes = {"feed": BOTH, "batch_size": 120}
    raw, clipped = (session(EchoTable, reward_clip=x, **sizes) for x in (None, 0.01))
    rewards = []
    for _ in range(4):  # with no update, both play alike
        clipped.collect()
        segments = raw.collect()
        rewards += [abs(x) for x in segments.rewards[segments.live].tolist() if x]
    for run in (raw, clipped):
        assert run.policy.feed.reward_unit.moments == pytest.approx(
            [np.mean(rewards), len(rewards)]
        )


class Cancelling(AECEnv):
    """Each round pays every player 1, 2 and -3, and every fifth round 1 more."""

    metadata, possible_agents = {}, ["a", "b", "c"]

    def __init__(self, scale):
        self.scale = scale

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = [*self.possible_agents], "a", 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, value) for value in (0.0, 0.0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        self._cumulative_rewards[self.agent_selection] = 0
        reward = (1, 2, -3)[self.moves % 3] + (self.moves % 15 == 0)
        self.rewards = dict.fromkeys(self.agents, self.scale * reward)
        self._accumulate_rewards()
        self.moves += 1
        self.agent_selection = self.agents[self.moves % 3]


def test_rewards_that_cancel_between_turns_give_the_same_unit_at_any_scale(fit):
    units = []
    for scale in (1.0, 0.1):
        agent = fit(Cancelling, env_kwargs={"scale": scale}, feed=["reward"])[0].agent
        units.append(parts_of(agent)[1][0].feed.reward_unit.size / scale)
    assert units == pytest.approx([1, 1])


def test_an_outlier_barely_moves_the_unit_and_a_new_run_finds_its_own(fit):
    unit = RewardUnit()
    unit.add(np.float32([0, 0, 1e20, *[2] * 1000]), ALONE)
    assert 2 < unit.size < 2.3

    small, _ = fit(Echo, feed=BOTH)
    large, _ = fit(Echo, init_from=small.run_dir, env_kwargs={"scale": 1e6})
    sizes = [parts_of(x.agent)[1][0].feed.reward_unit.size for x in (small, large)]
    assert 0.7e6 < sizes[1] / sizes[0] < 1.4e6


def test_rare_large_rewards_stay_apart_beside_a_small_cost_of_each_step():
    unit = RewardUnit()
    unit.add(np.float32([50, 100, *[-0.001] * 500]), ALONE)
    fed = unit.forward(np.array([50.0, 100.0]))
    assert fed[1] - fed[0] == pytest.approx(np.log(2), 1e-4)


def test_starting_from_another_network_warns_that_the_presets_is_not_used(fit):
    old, _ = fit(Echo)
    with pytest.warns(UserWarning, match="the preset's core and feed will not be used"):
        fit(Echo, preset="popgym", init_from=old.run_dir)


def test_the_setting_has_one_spelling_and_cannot_change_in_a_run(fit):
    assert Config(feed=["reward", "action", "reward"]).feed == BOTH
    with pytest.raises(InputError, match="Did you mean 'action'"):
        Config(feed=["actions"])
    with pytest.raises(InputError, match="must be a list"):
        Config(feed="action")
    result, _ = fit(Echo, feed=["action"])
    with pytest.raises(InputError, match="cannot change feed"):
        fit(Echo, run_dir=result.run_dir, resume=True, feed=BOTH)


class Bandit(gymnasium.Env):
    """One of three arms pays, for ten pulls. Nothing shows which."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.paying, self.pulls = self.np_random.integers(3), 0
        return 0, {}

    def step(self, action):
        self.pulls += 1
        return 0, float(action == self.paying), self.pulls == 10, False, {}


@pytest.mark.parametrize(("feed", "least", "most"), [((), 2.5, 4.2), (BOTH, 8.4, 9.3)])
def test_a_bandit_is_solved_only_with_feed(fit, feed, least, most):
    """A blind player makes 3.3, and the best one 9."""
    settings = {"num_envs": 32, "segment_length": 10, "minibatch_size": 160, "gamma": 0.8}
    _, log = fit(Bandit, feed=feed, total_timesteps=30_000, learning_rate=0.01, **settings)
    assert least < log[-1]["episode_return"] < most
