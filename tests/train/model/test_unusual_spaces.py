"""Stacked frames, unequal choices, and Sequences that fill the memory."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

import vecenv
from tests.envs import Sampler
from tests.games import Question
from tests.train.networks import action_head
from vecenv.train import evaluate
from vecenv.train.inference.agent import parts_of
from vecenv.train.model.features import with_channels_last


def frames(*shape, high=255, dtype=np.uint8):
    return spaces.Box(0, high, shape, dtype)


@pytest.mark.parametrize(
    ("stack", "joined", "kind"),
    [
        (frames(4, 36, 40, 3), frames(36, 40, 12), "image-hwc"),
        (frames(36, 40, 3, 4), frames(36, 40, 12), "image-hwc"),
        (frames(4, 3, 36, 36), frames(12, 36, 36), "image-chw"),
        (frames(2, 36, 36, 1, high=1, dtype=np.float32), frames(36, 36, 2), "image-hwc"),
        (frames(4, 7, 7, 3), frames(7, 7, 12), "grid-stack"),
        (frames(3, 2, 5, 5, high=9), frames(6, 5, 5, high=9), "grid-chw"),
    ],
)
def test_a_stack_of_frames_is_read_as_one_frame_with_all_their_channels(fit, stack, joined, kind):
    stacked, plain = (
        parts_of(fit(partial(Sampler, space, spaces.Discrete(2)))[0].agent)[1][0]
        for space in (stack, joined)
    )
    assert stacked.features.kinds == {"obs": kind}
    assert stacked.num_parameters == plain.num_parameters


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_joining_a_stack_keeps_each_pixel_in_its_place(convert):
    stacks = np.random.default_rng(0).integers(0, 255, (2, 4, 5, 6, 3))
    expected = np.concatenate([stacks[:, frame] for frame in range(4)], -1)
    assert np.array_equal(with_channels_last(convert(stacks), False), expected)
    assert np.array_equal(with_channels_last(convert(np.moveaxis(stacks, 4, 2)), True), expected)


class Stunned(ParallelEnv):
    """On every other step the small agent has no legal action."""

    metadata = {}
    possible_agents = ("large", "small")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2 if agent == "small" else 30, start=1)

    def infos(self):
        return {"large": {}, "small": {"action_mask": np.int8([self.t % 2] * 2)}}

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), self.infos()

    def step(self, actions):
        assert all(self.action_space(agent).contains(x) for agent, x in actions.items())
        self.t += 1
        each = partial(dict.fromkeys, self.possible_agents)
        self.agents = self.agents if self.t < 5 else []
        return each(0), each(1.0), each(self.t == 5), each(False), self.infos()


@pytest.mark.parametrize("settings", [{}, {"compiled": False}, {"self_play": True}], ids=str)
def test_an_agent_with_no_legal_action_never_gets_anothers_choice(fit, settings):
    result, _ = fit(Stunned, **settings)
    for opponent in (result.agent, "random"):
        assert evaluate(result.agent, episodes=8, opponent=opponent).mean_return == 5


def test_very_unequal_choices_are_refused_with_the_limit_that_they_pass():
    space = spaces.MultiDiscrete([2] * 199 + [10_000])
    with pytest.raises(vecenv.InputError, match=r"1,048,576 .* padded to 10,000 make 2,000,000"):
        action_head(space, 4)


class Crowd(Question):
    observation_space = spaces.Sequence(spaces.Box(-1, 1, (1,)), stack=True)

    def __init__(self, items):
        self.items = items

    def ask(self, rng, answer):
        return np.ones((self.items, 1), np.float32)


class Web(Crowd):
    observation_space = spaces.Graph(spaces.Discrete(2), None)

    def ask(self, rng, answer):
        return spaces.GraphInstance(np.zeros(2, int), None, np.zeros((self.items, 2), int))


@pytest.mark.parametrize("env", [Crowd, Web])
def test_the_memory_check_counts_items(fit, monkeypatch, env):
    monkeypatch.setattr("vecenv.train.runtime.memory_check.usable_memory", lambda: 20 << 20)
    sizes = {"hidden_size": 64, "max_items": 1000, "total_timesteps": 32}
    with pytest.warns(UserWarning, match="max_items=1,000"):
        fit(partial(env, 3), **sizes)
        with pytest.raises(vecenv.InputError, match=r"the 32,\d+ items of a minibatch"):
            fit(partial(env, 1000), **sizes)
    with warnings.catch_warnings(action="error"):
        fit(partial(env, 3), **sizes | {"max_items": 10})


def test_the_memory_check_counts_what_convolutions_keep(fit, monkeypatch):
    monkeypatch.setattr("vecenv.train.runtime.memory_check.usable_memory", lambda: 8 << 20)
    with pytest.raises(vecenv.InputError, match="lower minibatch_size"):
        fit(partial(Sampler, frames(64, 64, 3), spaces.Discrete(2)), hidden_size=4)
