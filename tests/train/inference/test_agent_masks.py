"""Agent.act with a mask that is missing, or that allows nothing."""

import warnings
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from tests.envs import OneLegal
from tests.games import Table
from vecenv.train import load_agent

ZEROS = np.zeros(1, np.float32)


class Pair(ParallelEnv):
    """Two agents with these numbers of actions. Those in `masked` may not take their first."""

    metadata = {}
    possible_agents = agents = ("left", "right")

    def __init__(self, sizes, masked=()):
        self.sizes, self.masked = dict(zip(self.agents, sizes, strict=True)), masked

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(self.sizes[agent])

    def reset(self, seed=None, options=None):
        infos = {name: {"action_mask": np.arange(self.sizes[name]) > 0} for name in self.masked}
        return dict.fromkeys(self.agents, ZEROS), infos

    def step(self, actions):
        obs, infos = self.reset()
        return obs, {}, {}, {}, infos


def warnings_from(agent, obs, /, **keywords):
    """What three calls of `act` warn of."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            agent.act(obs, **keywords)
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("source", ["info", "method"])
def test_a_missing_mask_is_warned_of_once(fit, source):
    result = fit(partial(OneLegal, source, 5))[0]
    for agent in (result.agent, load_agent(result.run_dir)):
        assert warnings_from(agent, {"t": 0}, action_mask=np.ones(5, bool)) == []
        (message,) = warnings_from(agent, {"t": 0}, deterministic=True)
        assert "action_mask=" in message


def test_a_mask_in_the_observation_is_missed_only_when_it_is_left_out(fit):
    agent = fit(partial(OneLegal, "obs", 5), drop_keys=["action_mask"])[0].agent
    assert warnings_from(agent, {"t": 0, "action_mask": np.ones(5, np.int8)}) == []
    assert len(warnings_from(agent, {"t": 0})) == 1


def test_a_missing_mask_is_warned_of_in_a_turn_based_game(fit):
    assert len(warnings_from(fit(Table)[0].agent, np.zeros(3, np.float32))) == 1


def test_a_missing_mask_is_warned_of_where_the_agents_actions_are_unequal(fit):
    result = fit(partial(Pair, (3, 6), Pair.agents))[0]
    for agent in (result.agent, load_agent(result.run_dir)):
        assert len(warnings_from(agent, ZEROS, agent="left")) == 1


def test_each_team_warns_of_its_own_missing_mask(fit):
    agent = fit(partial(Pair, (3, 6), Pair.agents), teams=list(Pair.agents))[0].agent
    for team in Pair.agents:
        (message,) = warnings_from(agent, ZEROS, agent=team)
        assert repr(team) in message


@pytest.mark.parametrize("sizes", [(3, 3), (3, 6)])
def test_an_agent_that_had_no_masks_does_not_warn(fit, sizes):
    assert warnings_from(fit(partial(Pair, sizes))[0].agent, ZEROS, agent="left") == []


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_padded_choice_is_never_returned(fit, deterministic):
    agent = fit(partial(Pair, (2, 9), Pair.agents))[0].agent

    def choices(mask, name):
        act = partial(agent.act, ZEROS, action_mask=mask, deterministic=deterministic, agent=name)
        return {int(act()[0]) for _ in range(30)}

    own = {0} if deterministic else {0, 1}
    assert choices(np.zeros(2, bool), "left") == own
    assert choices(np.zeros(9, bool), "left") == own
    assert choices(np.zeros(9, bool), None) == own  # it may be either agent
    assert choices(np.arange(9) > 0, "left") == {1}
    assert choices(np.arange(9) == 7, "right") == {7}
