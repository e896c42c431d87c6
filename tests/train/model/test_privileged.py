"""A critic that reads more than the actor: critic_keys and central_critic."""

from functools import partial

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from vecenv import InputError
from vecenv.train import evaluate, load_agent
from vecenv.train.inference.agent import parts_of
from vecenv.train.model.features import Vector


class Windy(gymnasium.Env):
    """One step, which pays for naming the cue. Only the critic may see the far larger wind."""

    action_space = Discrete(2)

    def __init__(self, hidden=True, items=False):
        self.hidden, self.items = hidden, items
        secret = Dict(wind=Box(-9, 9, (1,)), kind=Discrete(3, start=5))
        secret = Dict({**secret, "birds": Sequence(Discrete(4))}) if items else secret
        self.observation_space = Dict(cue=Discrete(2), **{"secret": secret} if hidden else {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.wind = self.np_random.integers(2), self.np_random.uniform(-9, 9, 1)
        secret = {"wind": self.wind, "kind": 6} | ({"birds": (1, 3)} if self.items else {})
        self.obs = {"cue": self.cue} | ({"secret": secret} if self.hidden else {})
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.cue) + self.wind[0], True, False, {}


@pytest.mark.parametrize("compiled", [True, False])
def test_the_critic_explains_what_only_it_can_see(fit, compiled):
    common = {"total_timesteps": 2048, "lstm_layers": 0, "num_envs": 16, "learning_rate": 0.01}
    _, blind = fit(Windy, drop_keys=["secret"], compiled=compiled, **common)
    _, seeing = fit(Windy, critic_keys=["secret"], compiled=compiled, **common)
    assert blind[-1]["explained_variance"] < 0.2 < 0.9 < seeing[-1]["explained_variance"]


def own_encoder(space):
    assert list(space) == ["cue"]

    class Cue(torch.nn.Embedding):
        def forward(self, obs):
            assert list(obs) == ["cue"]
            return super().forward(obs["cue"])

    return Cue(2, 3)


@pytest.mark.parametrize("items", [False, True])
@pytest.mark.parametrize("encoder", [None, f"{__name__}:own_encoder"])
def test_an_agent_plays_the_same_where_the_keys_are_missing(fit, items, encoder):
    result, _ = fit(
        partial(Windy, items=items),
        critic_keys=["secret"] if items else ["secret.wind", "secret.kind"],
        encoder=encoder,
    )
    agent = load_agent(result.run_dir)
    with_keys, without = (
        evaluate(agent, partial(Windy, hidden, items), episodes=40) for hidden in (True, False)
    )
    assert with_keys == without
    nonsense = {"cue": 1, "secret": "anything"}
    assert (
        agent.act(nonsense, deterministic=True)[0] == agent.act({"cue": 1}, deterministic=True)[0]
    )
    assert agent.act_batch({"cue": [0, 1]}).values is None


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Windy, {"critic_keys": ["secrt"]}, "no key 'secrt'.*secret.wind"),
        (Windy, {"critic_keys": ["cue", "secret"]}, "leaves the actor nothing"),
        (Windy, {"critic_keys": ["secret"], "drop_keys": ["secret"]}, "drop_keys leaves it out"),
        ("CartPole-v1", {"critic_keys": ["obs"]}, "Make it a Dict"),
        ("tictactoe", {"critic_keys": ["action_mask"]}, "the actor must obey"),
        (Windy, {"central_critic": True}, "several agents"),
    ],
)
def test_a_critic_that_cannot_be_built_is_refused(fit, env, settings, message):
    with pytest.raises(InputError, match=message):
        fit(env, **settings)


def test_a_resume_cannot_show_the_actor_the_keys(fit):
    result, _ = fit(Windy, critic_keys=["secret.wind"])
    with pytest.raises(InputError, match="cannot change critic_keys"):
        fit(Windy, resume=True, run_dir=result.run_dir, critic_keys=[])


class Clock(pettingzoo.ParallelEnv):
    """Each sees 10 * its number + the time. "b_0" dies at time 1, and time is up at 3."""

    possible_agents = ["a_0", "b_0", "a_1"]

    def observation_space(self, agent):
        return Box(0, 99, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def observe(self):
        return {x: [10 * (self.possible_agents.index(x) + 1) + self.time] for x in self.agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.possible_agents.copy()
        return self.observe(), {}

    def step(self, actions):
        self.time += 1
        obs, acted = self.observe(), self.agents
        self.agents = [x for x in acted if x != "b_0" and self.time < 3]
        dead, late = {x: x == "b_0" for x in acted}, dict.fromkeys(acted, self.time == 3)
        return obs, dict.fromkeys(acted, 1.0), dead, late, {}


class ClockWithState(Clock):
    def state(self):
        return np.array([100 + self.time])


def what_the_critic_reads(session, monkeypatch, env, **settings):
    """For the first policy: each row's inputs as lists, with the normalisers taken out."""
    monkeypatch.setattr(Vector, "__call__", lambda self, x, *_: self.flat(x).astype(np.float32))
    run = session(env, central_critic=True, num_envs=2, **settings)
    seen, decide = set(), run.writer.actor.decide

    def watched(*turns):
        for turn in filter(None, turns):
            rows = np.hstack([x.reshape(len(x), -1) for x in turn.inputs])[turn.live]
            seen.update(map(tuple, rows.astype(int).tolist()))
        return decide(*turns)

    run.writer.actor.decide = watched
    run.collect()
    return seen


def test_a_central_critic_reads_the_other_agents_in_a_circle_and_the_last_step_of_a_game(
    session, monkeypatch
):
    seen = what_the_critic_reads(session, monkeypatch, Clock)
    start = {(10, 20, 30, 1, 1), (20, 30, 10, 1, 1), (30, 10, 20, 1, 1)}
    first = {(10 + t, 0, 30 + t, 0, 1) for t in (1, 2, 3)}
    last = {(30 + t, 10 + t, 0, 1, 0) for t in (1, 2, 3)}
    assert seen == start | first | last


def test_a_teams_central_critic_reads_the_other_team_last(session, monkeypatch):
    seen = what_the_critic_reads(session, monkeypatch, Clock, teams=["a", "b"])
    assert {(10, 30, 20, 1, 1), (30, 10, 20, 1, 1), (33, 13, 0, 1, 0)} < seen


def test_a_central_critic_reads_the_state_as_it_was_before_the_reset(session, monkeypatch):
    seen = what_the_critic_reads(session, monkeypatch, ClockWithState)
    living = {(10 * slot + 10 + t, 100 + t, slot) for slot in (0, 2) for t in range(4)}
    assert seen == living | {(20, 100, 1)}


@pytest.mark.slow
def test_a_resumed_central_critic_reads_what_it_did(fit):
    result, _ = fit(Clock, central_critic=True)
    agent = fit(ClockWithState, resume=True, run_dir=result.run_dir, total_timesteps=200)[0].agent
    assert list(parts_of(agent)[1][0].description.central) == ["1", "2", "present"]
    result, _ = fit(ClockWithState, central_critic=True, vec="multiprocessing", num_workers=2)
    assert evaluate(result.agent, Clock, episodes=3, vec="serial").returns == [1, 3, 3]
    with pytest.raises(InputError, match=r"reads the env's state\(\), but this env gives none"):
        fit(Clock, resume=True, run_dir=result.run_dir, total_timesteps=200, vec="serial")
