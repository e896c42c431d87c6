"""Small tasks that each encoder and action head must solve, and what makes the defaults learn."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from tests.envs import Constant, ScaleReward
from vecenv.train import evaluate, load_agent, train

QUICK = {"num_envs": 32, "segment_length": 4, "minibatch_size": 64, "hidden_size": 32}


class Quiz(gymnasium.Env):
    """One question an episode. `ask` gives an observation and its answer, from a generator."""

    def __init__(self, space, ask, action_space=None):
        self.observation_space, self.ask = space, ask
        self.action_space = action_space or spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.answer = self.ask(self.np_random)
        return self.obs, {}

    def step(self, action):
        if isinstance(self.action_space, spaces.Box):
            width = self.action_space.high - self.action_space.low
            reward = 1 - 2 * np.abs((action - self.answer) / width).max()
        else:
            reward = action == self.answer
        return self.obs, float(reward), True, False, {}


def score(fit, env, **settings):
    result, _ = fit(env, **QUICK | {"lstm_layers": 0, "learning_rate": 3e-3} | settings)
    return evaluate(load_agent(result.run_dir), env, deterministic=True).mean_return


@pytest.mark.parametrize("axis", [0, 2])
def test_the_image_encoder_finds_the_corner_with_the_green_square(fit, axis):
    def ask(rng):
        image, (green, red) = rng.integers(0, 40, (36, 36, 3), np.uint8), rng.permutation(4)[:2]
        for corner, channel in ((green, 1), (red, 0)):
            y, x = 18 * np.array(divmod(corner, 2)) + rng.integers(0, 8, 2)
            image[y : y + 10, x : x + 10, channel] = 255
        return np.moveaxis(image, 2, axis), green

    space = spaces.Box(0, 255, ask(np.random.default_rng(0))[0].shape, np.uint8)
    assert score(fit, partial(Quiz, space, ask), total_timesteps=4000) >= 0.95


def test_the_text_encoder_reads_the_order_of_words(fit):
    def ask(rng):
        colours = ["red", "green", "blue", "grey"]
        wanted, other = rng.permutation(4)[:2]
        return f"take the {colours[wanted]} key, not the {colours[other]} one", wanted

    space = spaces.Text(48, charset="abcdefghijklmnopqrstuvwxyz ,")
    assert score(fit, partial(Quiz, space, ask), total_timesteps=8000) >= 0.95


@pytest.mark.parametrize("compiled", [True, False])
def test_box_actions_follow_a_target_within_unequal_bounds(fit, compiled):
    actions = spaces.Box(np.float32([0, -300]), np.float32([1, -100]))

    def ask(rng):
        share = rng.uniform(0.1, 0.9, 2).astype(np.float32)
        return share[::-1].copy(), actions.low + share * (actions.high - actions.low)

    env = partial(Quiz, spaces.Box(0, 1, (2,)), ask, actions)
    assert score(fit, env, total_timesteps=12_000, compiled=compiled) >= 0.9


def _board(rng):
    """One stone on each of two planes. The answer is the quadrant of the second plane's."""
    board, places = np.zeros((2, 4, 4), np.int8), rng.integers(0, 4, (2, 2))
    board[[0, 1], *places.T] = 1
    return board, places[1] // 2 @ [2, 1]


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.slow
def test_a_board_is_learnt_alike_with_its_channels_first_or_last(fit, compiled):
    def channels_last(rng):
        board, answer = _board(rng)
        return np.moveaxis(board, 0, 2), answer

    first = partial(Quiz, spaces.Box(0, 1, (2, 4, 4), np.int8), _board)
    last = partial(Quiz, spaces.Box(0, 1, (4, 4, 2), np.int8), channels_last)
    settings = QUICK | {"total_timesteps": 6000, "learning_rate": 3e-3, "compiled": compiled}
    (result, ours), (_, twin) = (fit(env, **settings) for env in (first, last))
    assert [m["policy_loss"] for m in ours] == [m["policy_loss"] for m in twin]
    assert evaluate(load_agent(result.run_dir), first, deterministic=True).mean_return >= 0.95


@pytest.mark.slow
def test_the_defaults_reach_acrobots_goal():
    settings = {"native": True, "vec": "serial", "total_timesteps": 120_000, "quiet": True}
    assert train("Acrobot-v1", **settings).recent_return > -130


@pytest.mark.parametrize("name", ["mountaincar", "mountaincar-continuous"])
def test_the_bonus_finds_the_top_of_the_hill_and_is_not_reported(name):
    settings = {"native": True, "total_timesteps": 200_000, "quiet": True}
    low, high = (-140, -83) if name == "mountaincar" else (85, 100)
    assert low < train(name, **settings).recent_return < high


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_the_scale_of_the_rewards_changes_nothing(fit, scale):
    def run(scale):
        env = lambda: ScaleReward(gymnasium.make("CartPole-v1"), scale)  # noqa: E731
        return fit(env, total_timesteps=640)[1]

    for plain, scaled in zip(run(1), run(scale), strict=True):
        for name in ("policy_loss", "value_loss", "entropy", "explained_variance"):
            assert scaled[name] == pytest.approx(plain[name], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("pool", [{}, {"vec": "multiprocessing", "env_batch_size": 2}])
def test_a_constant_reward_gives_no_advantage_from_the_first_batch_on(session, pool):
    run = session(Constant, gamma=0.9, **pool)  # whose episodes are truncated
    for _ in range(3):
        segments = run.collect()
        assert segments.dones.any()
        assert segments.values == pytest.approx(10, rel=1e-5)
        assert segments.next_values == pytest.approx(10, rel=1e-5)
        run.learner.update(segments, learning_rate=0)


def test_the_critics_start_counts_terminations_and_can_be_zero(session):
    ending = partial(Constant, length=4, terminate=True)
    assert session(ending, gamma=1).collect().values == pytest.approx(4)
    assert not session(Constant, gamma=1).collect().values.any()
    assert not session(ending, value_init="zero").collect().values.any()
