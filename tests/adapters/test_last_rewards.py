"""A turn-based env's rewards are paid once, whether `rewards` or only `last()` shows them."""

from functools import partial

import numpy as np
import pytest
from pettingzoo.utils.wrappers import BaseWrapper, OrderEnforcingWrapper
from pettingzoo.utils.wrappers.clip_reward import ClipRewardV1

from tests.games import Table
from vecenv.cli import main


class Emptying(Table):
    """It empties `rewards` once they are added up."""

    def deal(self):
        self._clear_rewards()
        super().deal()


class OwnLast(Emptying):
    """It keeps its rewards to itself, for a `last` of its own."""

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.owed = dict.fromkeys(self.agents, 0.0)

    def step(self, action):
        self.owed[self.agent_selection] = 0.0
        super().step(action)

    def _accumulate_rewards(self):
        self.owed = {agent: self.owed[agent] + self.rewards[agent] for agent in self.agents}

    def last(self):
        obs, _, *rest = super().last()
        return obs, np.float32(self.owed[self.agent_selection]), *rest


class PaysAtTheEnd(Table):
    """Only the move that ends the game pays, and only through `last()`."""

    def _accumulate_rewards(self):
        if all(self.truncations.values()):
            super()._accumulate_rewards()
        self._clear_rewards()


class NeverAdding(Table):
    def _accumulate_rewards(self):
        pass


class RunningTotal(Table):
    """`last()` shows the sum of the whole game's rewards."""

    def step(self, action):
        self.earlier = self.agent_selection, self._cumulative_rewards[self.agent_selection]
        super().step(action)

    def _accumulate_rewards(self):
        mover, total = self.earlier
        self._cumulative_rewards[mover] += total
        super()._accumulate_rewards()


class Doubling(Table):
    def _accumulate_rewards(self):
        super()._accumulate_rewards()
        super()._accumulate_rewards()


class Ante(Table):
    def reset(self, seed=None, options=None):
        super().reset(seed)
        self._cumulative_rewards = dict.fromkeys(self.agents, -1.0)


class Tenths(Table):
    """A sound env, whose float32 sums are not quite the engine's."""

    def _accumulate_rewards(self):
        for agent in self.agents:
            self.rewards[agent] = np.float32(self.rewards[agent] / 10)
        super()._accumulate_rewards()


class GainsOnly(BaseWrapper):
    @property
    def rewards(self):
        return {agent: max(reward - 2, 0) for agent, reward in self.env.rewards.items()}


def clipped():
    return OrderEnforcingWrapper(ClipRewardV1(Table()))


def wrapped(factory):
    return OrderEnforcingWrapper(factory())


def play(envs):
    """The rewards, episode returns, endings and movers of 300 seeded steps."""
    batch, batches = envs.reset(seed=3), []
    for _ in range(300):
        batch = envs.step(batch.action_mask.argmax(1))
        done = batch.terminated | batch.truncated
        batches.append([batch.rewards, batch.episode_returns, done, batch.acting])
    return np.array(batches).swapaxes(0, 1)


@pytest.mark.parametrize("factory", [Emptying, OwnLast, partial(wrapped, Emptying)])
def test_rewards_that_only_last_shows_are_paid_at_the_next_turn_or_the_end(start, factory):
    rewards, returns, done, acting = play(start(factory, 2, backend="serial"))
    plain_rewards, plain_returns, _, _ = play(start(Table, 2, backend="serial"))
    assert plain_returns.any() and (returns == plain_returns).all()
    due = (done + acting).astype(bool)
    assert (rewards.cumsum(0) == plain_rewards.cumsum(0))[due].all()
    assert not rewards[~due].any()


def test_a_reward_that_a_wrapper_removed_is_not_paid_late(start):
    rewards = play(start(lambda: GainsOnly(Table()), backend="serial"))[0]
    plain = play(start(Table, backend="serial"))[0]
    assert ((plain != 0) & (plain <= 2)).any() and (rewards == np.maximum(plain - 2, 0)).all()


def test_a_reward_for_the_last_move_alone_is_paid(start):
    rewards, returns, done, _ = play(start(PaysAtTheEnd, 2, backend="serial"))
    assert returns.any() and (rewards == returns).all() and not rewards[done == 0].any()


@pytest.mark.parametrize("factory", [NeverAdding, RunningTotal, Doubling, Ante])
def test_where_last_disagrees_rewards_alone_is_paid_and_check_says_so(start, capfd, factory):
    assert (play(start(factory, backend="serial")) == play(start(Table, backend="serial"))).all()
    with pytest.raises(SystemExit, match="1"):
        main(["--mode", "check", "--vec", "serial", "--env", f"{__name__}:{factory.__name__}"])
    assert "FAULT         last() gives agent" in capfd.readouterr().out


@pytest.mark.parametrize(
    "env",
    [
        *(f"{__name__}:{name}" for name in ("Emptying", "Tenths", "clipped")),
        "pettingzoo.classic.rps.rps:env",
    ],
)
def test_check_passes_an_env_whose_rewards_are_all_paid(capfd, monkeypatch, env):
    monkeypatch.setattr("vecenv.tools.check_env._MOST_STEPS", 200)
    main(["--mode", "check", "--vec", "serial", "--env", env])
    assert "no faults found" in capfd.readouterr().out
