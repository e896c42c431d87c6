"""What a run measures of its rewards, observations and actions never ends its learning."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import vecenv
from vecenv.train import load_agent
from vecenv.train.inference.agent import parts_of
from vecenv.train.model.features import Normalizer
from vecenv.train.model.reward_scale import RewardScale, RewardSizes

QUICK = {"num_envs": 1, "lstm_layers": 0, "learning_rate": 3e-3, "minibatch_size": 128}


class Cue(vecenv.BatchedEnv):
    """Repeating the cue pays `scale`. One step pays `outlier` instead, in some or all rows."""

    num_agents = 16
    single_observation_space = single_action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, scale=1.0, outlier=0.0, at=None, rows=1, silent_until=0, length=1):
        self.scale, self.silent_until, self.length = scale, silent_until, length
        self.outlier, self.at, self.rows, self.steps = outlier, at, rows, 0

    def reset(self, agents, options):
        self.obs[agents] = self.np_random.integers(4, size=len(agents))

    def step(self, actions):
        self.steps += 1
        self.rewards[:] = self.scale * (actions == self.obs) * (self.steps > self.silent_until)
        self.terminated[:] = self.steps % self.length == 0
        self.obs[:] = self.np_random.integers(4, size=16)
        if self.steps == self.at:
            self.rewards[: self.rows] = self.outlier


def critic_of(result):
    return parts_of(result.agent)[1][0].critic


@pytest.mark.parametrize(
    "spoiler",
    [
        {"outlier": -1e6, "at": 20},
        {"outlier": 1e30, "at": 60, "length": 5},
        {"outlier": 1e9, "at": 2, "length": 5},  # in the first batch
        {"outlier": -1e9, "at": 44, "rows": 16},
        {"outlier": -1e12, "at": 2, "silent_until": 40, "length": 5},  # the first reward of all
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:a reward of size .* is far beyond the others")
def test_learning_goes_on_after_an_outlier(fit, spoiler):
    result, _ = fit(partial(Cue, **spoiler), total_timesteps=20_000, gamma=0.5, **QUICK)
    assert result.recent_return > 0.9 * spoiler.get("length", 1)
    assert critic_of(result).rewards.typical == pytest.approx(1, 0.01)


@pytest.mark.parametrize("old_scale", [1e8, 50, 1e-8])
def test_a_new_run_takes_its_own_rewards_scale_and_not_that_of_its_weights(fit, old_scale):
    fit(partial(Cue, old_scale, length=5), run_dir="old", total_timesteps=600, gamma=0.5, **QUICK)
    settings = {"init_from": "old", "total_timesteps": 12_000, "gamma": 0.5}
    result, _ = fit(partial(Cue, length=5), **settings, **QUICK)
    assert result.recent_return > 4.5
    assert critic_of(result).rewards.typical == pytest.approx(1, 1e-4)
    assert critic_of(result).std < 1


def test_large_rewards_that_keep_coming_are_soon_counted_whole():
    scale, limits = RewardScale(), []
    for rewards in [[1.0]] + [[1.0, 1e5]] * 3:
        limits.append(scale.limit(RewardSizes.of(np.array(rewards))))
        scale.add(RewardSizes.of(np.minimum(rewards, limits[-1])), steps=2, episodes=0)
    assert limits == [100, 100, 1e4, 1e6]


def test_a_far_outlier_is_warned_of_once(fit):
    def again(run):
        run.envs.set_attr("steps", 0)

    with pytest.warns(UserWarning, match=r"size 1e\+09 .* about 1, .* min_return_std") as caught:
        fit(partial(Cue, outlier=1e9, at=2), callback=again, total_timesteps=400, **QUICK)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_an_envs_first_reward_is_not_warned_of_beside_a_small_bonus(fit):
    env = partial(Cue, scale=0.0, outlier=1.0, at=20)
    assert fit(env, exploration_bonus=1e-6, total_timesteps=500, **QUICK)[0].episode_return > 0


@pytest.mark.parametrize("large_until", [3, 12])
def test_learning_goes_on_when_a_curriculum_shrinks_the_rewards(fit, large_until):
    def curriculum(run):
        is_large = large_until - 3 <= run.metrics["update"] <= large_until
        run.envs.set_attr("scale", -1e4 if is_large else 1.0)

    result, _ = fit(
        partial(Cue, length=5), callback=curriculum, total_timesteps=25_000, gamma=0.9, **QUICK
    )
    assert result.recent_return > 4.5


class Goal(Cue):
    """Each step costs a little, and an episode's last pays 1."""

    def step(self, actions):
        self.steps += 1
        self.terminated[:] = self.steps % 50 == 0
        self.rewards[:] = np.where(self.terminated, 1, -0.001)


def test_the_small_costs_at_an_episodes_start_do_not_shrink_the_critic(fit):
    trained = critic_of(fit(Goal, run_dir="old", total_timesteps=16_000, **QUICK)[0]).mean.item()
    means = []

    def note_mean(run):
        means.append(critic_of(run).mean.item())

    fit(Goal, init_from="old", total_timesteps=4000, callback=note_mean, **QUICK)
    assert trained > 0.3 and min(means) > 0.7 * trained


class Idle(gymnasium.Env):
    observation_space = Box(-9, 9, (2,))

    def __init__(self, bound=1.0):
        self.action_space = Box(-bound, bound, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.np_random.random(), 0.3]), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("bound", [1, np.inf])
def test_the_spread_of_actions_is_bounded_while_nothing_is_paid(fit, compiled, bound):
    settings = {"learning_rate": 0.1, "anneal_lr": False, "total_timesteps": 640}
    result, _ = fit(partial(Idle, bound), compiled=compiled, **settings)
    assert parts_of(result.agent)[1][0].actor.log_std.exp().tolist() == pytest.approx([2, 2])


def test_a_feature_that_was_constant_in_training_is_not_magnified(fit):
    agent = load_agent(fit(Idle)[0].run_dir)
    usual, moved, varied = (
        agent.act(np.float32(obs), deterministic=True)[0]
        for obs in ([0.5, 0.3], [0.5, 0.301], [0.6, 0.3])
    )
    assert np.array_equal(usual, moved) and not np.array_equal(usual, varied)


def learnt(normalizer, values):
    """The values, as normalised once they have joined the statistics."""
    live = np.ones(len(values), bool)
    if not len(normalizer.sums):
        normalizer.start_learning(len(values))
    normalizer(values, live, np.arange(len(values)))
    normalizer.update()
    return normalizer(values, live)


@pytest.mark.parametrize("constant", [0, 0.1, -7e11])
def test_a_constant_of_any_size_is_normalised_to_zero_until_it_varies(constant):
    normalizer, live = Normalizer(5), np.ones(7, bool)
    for _ in range(3):
        learnt(normalizer, np.full((7, 5), float(constant)))
    moved = constant + np.arange(35.0).reshape(7, 5)
    assert not normalizer(moved, live).any() and not normalizer.scales().any()
    assert learnt(normalizer, moved)[-1].min() > 1


def test_one_outlying_observation_does_not_shrink_its_feature_for_good():
    normalizer, rng = Normalizer(5), np.random.default_rng(0)
    for batch in range(500):
        values = rng.normal(size=(1000, 5))
        if batch == 3:
            values[0, [1, 4]] = 1e12
        normalized = learnt(normalizer, values)
    assert (normalized.std(0) > 0.5).all() and (abs(normalized.mean(0)) < 0.2).all()

    for _ in range(20):  # a change that lasts is followed
        normalized = learnt(normalizer, rng.normal(0, 1e9, (1000, 5)))
    assert abs(normalized).mean() < 6
