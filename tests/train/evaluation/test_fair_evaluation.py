"""An evaluation measures what was trained, over all its envs, or it says that it cannot."""

import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from pettingzoo import ParallelEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import vecenv
from tests.envs import Counter
from tests.games import Duel
from vecenv.adapters.running_statistics import normalizing_wrappers
from vecenv.train import evaluate
from vecenv.train.runtime.seeds import evaluation_seed


class Pays(gymnasium.Env):
    """An episode lasts `amount` + 1 steps, and pays `amount` in the last."""

    observation_space = action_space = spaces.Discrete(2)

    def __init__(self, amount=0):
        self.amount = amount

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        over = self.steps > self.amount
        return 0, self.amount * over, over, False, {"is_success": self.amount > 0}


def pays_six():
    return Pays(6)


class PaysSides(ParallelEnv):
    """The same for two reds, who each get `amount`, and a blue, who gets 1."""

    metadata = {}
    possible_agents = ("red_0", "red_1", "blue_0")

    def __init__(self, amount=0):
        self.amount = amount

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.steps += 1
        over = self.steps > self.amount
        pay = dict(zip(self.agents, (self.amount * over, self.amount * over, over), strict=True))
        self.agents = [] if over else self.agents
        obs, ended, truncated = (dict.fromkeys(pay, value) for value in (0, over, False))
        return obs, pay, ended, truncated, {agent: {"pay": pay[agent]} for agent in pay}


@pytest.fixture(autouse=True)
def _unexpected_warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize("episodes", [1, 4])
def test_eval_every_plays_each_of_a_lists_envs_equally(fit, episodes):
    envs = [partial(Pays, amount) for amount in (0, 0, 6)]
    _, metrics = fit(envs, num_envs=3, eval_every=1000, eval_episodes=episodes)
    assert (metrics[-1]["eval_return"], metrics[-1]["eval_success_rate"]) == (2, 1 / 3)


def test_a_list_of_names_is_played_equally_too(fit):
    names = [f"{__name__}:Pays", f"{__name__}:pays_six"]
    result, metrics = fit(names, num_envs=2, eval_every=1000, eval_episodes=1)
    assert metrics[-1]["eval_return"] == evaluate(result.agent, episodes=4).mean_return == 3
    with pytest.warns(UserWarning, match="use episodes=2"):
        evaluate(result.agent, episodes=1)


def test_evaluate_warns_if_unlike_envs_cannot_have_equal_shares(fit):
    agent, envs = fit(Pays)[0].agent, [partial(Pays, amount) for amount in (0, 0, 6)]
    with pytest.warns(UserWarning, match=r"4 episodes .* 3 envs.* use episodes=6"):
        assert evaluate(agent, envs, episodes=4).mean_return == 1.5
    assert evaluate(agent, envs, episodes=6).mean_return == 2
    assert evaluate(agent, [Pays] * 3, episodes=4).episodes == 4


def test_the_means_of_teams_seats_and_infos_are_over_all_the_envs(fit):
    envs = [partial(PaysSides, amount) for amount in (0, 6)]
    settings = {"teams": ["red", "blue"], "log_infos": ["pay"], "num_envs": 2}
    result, metrics = fit(envs, eval_every=1000, eval_episodes=2, **settings)
    assert (metrics[-1]["eval_return/red"], metrics[-1]["eval_return/blue"]) == (3, 1)
    assert metrics[-1]["eval_info/pay"] == metrics[-1]["eval_return"] == pytest.approx(7 / 3)
    with pytest.warns(UserWarning, match="use episodes=8"):
        evaluate(result.agent, envs, episodes=4, opponent="random")
    against = evaluate(result.agent, envs, episodes=8, opponent="random")
    assert against.teams == {"red": 3, "blue": 1}
    assert against.infos["pay"] == against.mean_return == 2
    red, blue = against.seats["red"], against.seats["blue"]
    assert (red.win_rate, red.opponent_return, blue.win_rate, blue.opponent_return) == (
        (0.5, 1, 0.5, 3)
    )


def test_an_evaluations_own_seed_depends_on_the_runs_and_a_given_one_is_used_as_it_is(fit):
    seeds = []

    def note_seed(env, event):
        if event == "step" and env.steps == 1:
            seeds.append(env.tag)

    agent = fit(Counter, seed=7)[0].agent
    for given in ({}, {"seed": 2}):
        evaluate(agent, partial(Counter, hook=note_seed), episodes=1, **given)
    assert seeds == [evaluation_seed(7, run_format=5), 2]


def test_a_refusal_of_an_opponents_spaces_says_whose_they_are(fit):
    agent, other = fit(Duel)[0].agent, fit("cartpole")[0].run_dir
    with pytest.raises(vecenv.InputError, match=f"the opponent from {other}.*different spaces"):
        evaluate(agent, opponent=other, episodes=2)


def cartpole():
    """With the space that NormalizeObservation gives, so that one agent plays both."""
    env = gymnasium.make("CartPole-v1")
    env.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
    return env


def cartpoles(member=cartpole):
    return gymnasium.vector.SyncVectorEnv([member] * 2)


def normalized():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(cartpole()), 50)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (None, {"wrappers": ["gymnasium.wrappers:NormalizeObservation"]}),
        (normalized, {"vec": "multiprocessing", "num_workers": 1}),
        ([cartpole, normalized], {}),
        (lambda: wrappers.vector.NormalizeObservation(cartpoles()), {}),
        (lambda: cartpoles(normalized), {}),
    ],
)
def test_evaluating_warns_once_of_a_wrapper_with_running_statistics(fit, env, settings):
    agent = fit(cartpole)[0].agent
    with pytest.warns(UserWarning, match="NormalizeObservation .* Train without") as caught:
        evaluate(agent, env, episodes=2, **settings)
    assert len(caught) == 1


def test_training_warns_of_a_wrapper_with_running_statistics(fit):
    with pytest.warns(UserWarning, match="NormalizeReward .* not the env's own. Remove") as caught:
        fit("cartpole", wrappers=["gymnasium.wrappers:NormalizeReward"], eval_every=32)
    assert len(caught) == 1


def test_only_statistics_that_still_change_are_found():
    frozen = wrappers.NormalizeObservation(cartpole())
    frozen.update_running_mean = False
    assert normalizing_wrappers(frozen) == []
    sb3 = VecNormalize(DummyVecEnv([cartpole]), norm_reward=False)
    assert normalizing_wrappers(sb3) == [("VecNormalize", "observations")]


def test_evaluations_during_training_play_the_eval_env(fit):
    def short():
        return gymnasium.make("CartPole-v1", max_episode_steps=3)

    settings = {"eval_every": 48, "eval_episodes": 2, "native": True}
    _, log = fit("CartPole-v1", eval_env=short, **settings)
    assert log[-1]["eval_return"] == 3 < log[-1]["episode_return"]
    with pytest.raises(vecenv.InputError, match=r"eval_env='Acrobot-v1'.*different spaces"):
        fit("CartPole-v1", eval_env="Acrobot-v1", **settings)
