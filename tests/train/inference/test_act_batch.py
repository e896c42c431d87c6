"""Agent.act_batch. The mixed test compares it with `act` on every kind of space."""

import copy

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tests.train.inference.test_export import Noise
from tests.train.model.test_privileged import Windy
from vecenv import InputError, ObservationError
from vecenv.train import Agent, evaluate


@pytest.fixture(params=[True, False], ids=["compiled", "torch"])
def agent_of(request, fit):
    return lambda env, **settings: fit(env, compiled=request.param, **settings)[0].agent


def test_first_clears_a_rows_memory_and_a_box_has_its_density(session, start):
    run = session("Pendulum-v1", feed=["action", "reward"], env_kwargs={"max_episode_steps": 3})
    run.learner.update(run.collect(), 0.01)
    agent, envs = Agent(run.config, [run.policy]), start("Pendulum-v1", 3, backend="serial")
    batch = envs.reset(seed=0)
    first = agent.act_batch(batch.obs, seed=1)
    batch = envs.step(first.actions)
    later = agent.act_batch(batch.obs, first.state, first=[0, 1, 0], reward=batch.rewards, seed=1)
    afresh = agent.act_batch(batch.obs, seed=1)
    assert (later.values == afresh.values).tolist() == [False, True, False]
    assert later.probabilities is None
    std = run.policy.actor.log_std.exp().item()
    z = (afresh.actions - agent.act_batch(batch.obs, deterministic=True).actions)[:, 0] / 2 / std
    expected = -0.5 * z**2 - np.log(std * np.sqrt(2 * np.pi))
    unclipped = np.abs(afresh.actions[:, 0]) < 2
    assert unclipped.any()
    np.testing.assert_allclose(afresh.log_probs[unclipped], expected[unclipped], atol=1e-4)


def test_actions_are_drawn_with_the_probabilities_that_it_gives(agent_of):
    agent = agent_of(lambda: Noise(Box(-1, 1, (2,)), MultiDiscrete([2, 3])), learning_rate=0.1)
    mask = np.tile([True, True, True, False, True], (20_000, 1))
    out = agent.act_batch(np.full((20_000, 2), 0.5), action_mask=mask, seed=3)
    shares = [
        np.bincount(x, minlength=n) / len(x) for x, n in zip(out.actions.T, (2, 3), strict=True)
    ]
    np.testing.assert_allclose(np.concatenate(shares), out.probabilities[0], atol=0.015)
    assert out.probabilities[0, 3] == 0
    taken = np.take_along_axis(out.probabilities, out.actions + np.array([0, 2]), 1).prod(1)
    np.testing.assert_allclose(np.exp(out.log_probs), taken, rtol=1e-5)


def test_a_seed_repeats_its_draws_and_leaves_the_agents_own(agent_of):
    agent, obs = agent_of("CartPole-v1"), np.zeros((50, 4))
    twin = copy.copy(agent)
    same, again, other = (agent.act_batch(obs, seed=seed).actions for seed in (1, 1, 2))
    assert same.tolist() == again.tolist() != other.tolist()
    assert agent.act_batch(obs).actions.tolist() == [twin.act(row)[0] for row in obs]


def test_values_need_the_critics_keys_in_either_form(agent_of, start):
    agent = agent_of(Windy, critic_keys=["secret"])
    full, bare = (start(Windy, 5, backend="serial", drop_keys=keys) for keys in ((), ["secret"]))
    rows = full.reset(seed=0).obs
    packed, nested = (agent.act_batch(x, seed=0) for x in (rows, full.unpack(rows)))
    without = agent.act_batch(bare.reset(seed=0).obs, seed=0)
    assert packed.values.tolist() == nested.values.tolist()
    assert without.values is None
    assert without.probabilities.tolist() == packed.probabilities.tolist()


def test_the_zeros_of_an_absent_agent_are_no_fault(fit):
    agent = fit(lambda: Noise(Dict(a=Discrete(3, start=1), b=Discrete(2)), Discrete(2)))[0].agent
    assert len(agent.act_batch({"a": [0, 2], "b": [0, 1]}).actions) == 2
    with pytest.raises(ObservationError, match="outside"):
        agent.act_batch({"a": [0, 2], "b": [1, 1]})


@pytest.mark.parametrize(
    ("obs", "arguments", "message"),
    [
        (np.zeros((2, 9), np.uint8), {}, "rows of 9 bytes.*unpack"),
        (np.zeros((2, 2)), {}, "must be a Batch.obs"),
        ({"cue": 1}, {}, r"expected shape \(rows\)"),
        ({"cue": [0.5]}, {}, "does not fit"),
        ({"cue": []}, {}, "at least one row"),
        ({"queue": [0]}, {}, r"observation\['cue'\] is missing"),
        ({"cue": [0], "secret": {"wind": [[0], [1]], "kind": [5]}}, {}, "has 2 rows"),
        ({"cue": [0, 1]}, {"first": [True]}, "first: expected shape"),
        ({"cue": [0, 1]}, {"action_mask": [True, True]}, "action_mask: expected shape"),
        ({"cue": [0, 1]}, {"state": np.zeros((3, 1, 2, 16))}, "state must be"),
        ({"cue": [0, 1]}, {"seed": -1}, "seed must be"),
    ],
)
def test_a_misfit_is_refused(fit, obs, arguments, message):
    agent = fit(Windy, critic_keys=["secret"], total_timesteps=1)[0].agent
    with pytest.raises(InputError, match=message):
        agent.act_batch(obs, **arguments)


def test_an_evaluation_has_each_episode(fit):
    result = evaluate(fit("CartPole-v1")[0].agent, episodes=7)
    assert result.returns == result.lengths
    assert (len(result.returns), np.mean(result.returns)) == (7, result.mean_return)
