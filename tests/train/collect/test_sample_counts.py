"""Every step is learnt from, or is counted under a logged reason."""

import os
import warnings
from functools import partial

import pytest
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

from tests.envs import Counter, on
from tests.games import LongGame
from vecenv.train import evaluate

POOL = {"num_workers": 2, "env_batch_size": 2}


def total(log, name):
    return sum(line[name] for line in log)


def assert_every_step_is_counted(log):
    gone = sum(total(log, name) for name in ("samples", "dropped_stale", "dropped_lost"))
    assert gone + log[-1]["waiting"] == log[-1]["step"]


class RewardsSeen:
    """An extra loss that only counts the samples with a reward."""

    count = 0

    def __call__(self, batch, outputs):
        self.count += int(((batch.rewards != 0) & batch.mask).sum())
        return {}


class Mayfly(ParallelEnv):
    """The fly is paid and dies after three steps. The oak lives for 100, and is never paid."""

    metadata = {}
    possible_agents = ("fly", "oak")

    def observation_space(self, agent):
        return Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        ended = {agent: self.t == {"fly": 3, "oak": 100}[agent] for agent in self.agents}
        rewards = {agent: float(agent == "fly" and ended[agent]) for agent in ended}
        self.agents = [agent for agent in ended if not ended[agent]]
        never, infos = dict.fromkeys(ended, False), {agent: {} for agent in ended}
        return dict.fromkeys(ended, 0), rewards, ended, never, infos


@pytest.mark.parametrize("pool", [{}, POOL], ids=["together", "pool"])
def test_the_last_reward_of_each_long_game_of_self_play_reaches_the_loss(fit, pool):
    seen, game = RewardsSeen(), partial(LongGame, moves=202)
    settings = {"self_play": True, "update_epochs": 1, "extra_loss": seen, "minibatch_size": 64}
    _, log = fit(game, total_timesteps=1400, **settings, **pool)
    assert seen.count == log[-1]["episodes"] == 12
    assert total(log, "dropped_stale") == 0
    assert_every_step_is_counted(log)


def test_without_a_pool_an_agent_that_rarely_moves_has_its_old_samples_learnt_from(fit):
    seen, game = RewardsSeen(), partial(LongGame, moves=41, turns="one, then all")
    settings = {"update_epochs": 1, "extra_loss": seen, "segment_length": 4}
    _, log = fit(game, total_timesteps=4 * 41 * 4 + 100, **settings)
    assert max(line["lag"] for line in log) > 10
    assert seen.count == 4 * 4 * 2  # each player's end of each game
    assert total(log, "dropped_stale") == total(log, "dropped_share") == 0
    assert_every_step_is_counted(log)


def test_without_a_pool_a_dead_agents_last_reward_reaches_the_loss(fit):
    seen = RewardsSeen()
    settings = {
        "update_epochs": 1,
        "extra_loss": seen,
        "segment_length": 2,
        "teams": ["fly", "oak"],
    }
    _, log = fit(Mayfly, total_timesteps=4 * 103 * 2, **settings)
    assert seen.count == 4 * 2
    assert_every_step_is_counted(log)


def test_a_pool_logs_what_it_drops_and_warns_of_an_agent_that_loses_most(fit):
    game = partial(LongGame, moves=61, turns="one, then all")
    with pytest.warns(
        UserWarning, match=r"max_lag=1 has dropped .* of the steps that ended"
    ) as said:
        _, log = fit(game, total_timesteps=2500, max_lag=1, segment_length=4, **POOL)
    assert len(said) == 1
    assert max(line["lag"] for line in log) <= 1
    assert total(log, "dropped_stale") >= 24
    for line in log:
        share = line["dropped_stale"] / (line["dropped_stale"] + line["samples"])
        assert line["dropped_share"] == pytest.approx(share)
    assert_every_step_is_counted(log)


def test_a_pool_that_keeps_pace_drops_nothing_and_gives_no_warning(fit):
    with warnings.catch_warnings(action="error"):
        _, log = fit(Counter, total_timesteps=400, **POOL)
    assert total(log, "dropped_stale") == 0
    assert_every_step_is_counted(log)


@pytest.mark.filterwarnings("ignore:.*replacing it")
def test_a_step_that_a_restart_loses_is_counted(fit):
    env = partial(Counter, hook=on("step", partial(os._exit, 1), step=6))
    _, log = fit(env, vec="multiprocessing", num_envs=1, max_restarts=1, total_timesteps=8)
    assert (log[0]["dropped_lost"], log[0]["samples"], log[0]["dropped_share"]) == (1, 7, 1 / 8)


@pytest.mark.slow
def test_self_play_learns_a_game_of_300_moves_whose_last_move_alone_counts(fit):
    sizes = {"num_envs": 8, "segment_length": 32, "lstm_layers": 0, "total_timesteps": 40_000}
    result, _ = fit(LongGame, self_play=True, learning_rate=3e-3, gamma=0.9, **sizes)
    last_mover = evaluate(result.agent, episodes=16, seat="second", deterministic=True)
    assert last_mover.mean_return == 1
