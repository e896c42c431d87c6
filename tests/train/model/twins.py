"""Random networks and samples, and checks that the compiled network treats them as torch does."""

import copy
import math
from dataclasses import astuple
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.train.networks import policy_of
from vecenv import _C
from vecenv.config.settings import Config
from vecenv.rows.layout import Layout
from vecenv.train.learn import ppo
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.model.compiled_network import CompiledNetwork, by_name
from vecenv.train.model.features import VOCABULARY, Ids, Vector, Words
from vecenv.train.model.policy import Policy
from vecenv.train.model.segments import Minibatches, Samples, Segments
from vecenv.train.model.torch_network import TorchNetwork

each_instruction_set = pytest.mark.parametrize("instruction_set", _C.instruction_sets())
CORES = ("lstm", "gru", "lru")


class Case(NamedTuple):
    config: Config
    policy: Policy
    segments: Segments
    advantages: np.ndarray
    returns: np.ndarray


def random_actions(rng, kind):
    discrete = spaces.MultiDiscrete(rng.choice([1, 2, 7, 70], rng.integers(1, 4)))
    continuous = spaces.Box(-1, 1, (int(rng.choice([1, 3, 19])),))
    return [discrete, continuous, spaces.Tuple([continuous, discrete])][kind]


def random_input(rng, part, shape):
    if isinstance(part, Ids):
        return rng.integers(part.counts, size=(*shape, *part.shape)).astype(part.dtype)
    if isinstance(part, Words):
        words = [0, 0, VOCABULARY - 1, *rng.integers(VOCABULARY, size=5)]
        return rng.choice(words, (*shape, part.size)).astype(np.int16)
    if isinstance(part, Vector):
        return rng.standard_normal((*shape, part.size), np.float32)
    image = part.leaf.space
    low, high = (0, 3) if np.isinf(image.high).any() else (image.low, image.high)
    return rng.uniform(low, high, (*shape, *image.shape)).astype(image.dtype)


def case_of(space, seed, rng, shape=None, repeats=False, **settings):
    """With `repeats`, the observations are drawn from a few."""
    torch.manual_seed(seed)
    drawn = {
        "hidden_size": int(rng.choice([1, 7, 16, 33, 50, 64, 100, 144])),
        "lstm_layers": int(rng.choice([0, 1, 1, 2, 3])),
        "core": CORES[seed // 3 % 3],
        "feed": [[], ["action"], [], ["action", "reward"], ["reward"]][seed % 5],
        "update_epochs": 2,
        "ent_coef": 0.05,
        "value_init": "zero",
    }
    config = Config(**drawn | settings)
    layouts = Layout(space, "observation", 64), Layout(random_actions(rng, seed % 3), "action", 64)
    policy = policy_of(config, *layouts)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += torch.randn_like(parameter) * 0.3 / math.sqrt(parameter.shape[-1] + 1)
        for part in policy.encoder.parts:
            if getattr(part, "centred", False):
                part.mean.uniform_()
        policy.critic.mean.fill_(3)
        policy.critic.std.fill_(2)

    shape = shape or [(2, 1), (6, 5), (26, 3), (40, 13), (2, 150), (300, 2)][rng.integers(6)]
    actor = policy.actions

    def numbers(*more):
        return rng.standard_normal((*shape, *more), np.float32)

    inputs = [random_input(rng, part, shape) for part in policy.features.parts]
    for fed in policy.description.fed:
        is_ids = fed.name == "discrete"
        values = (
            rng.integers(fed.layer.counts, size=(*shape, fed.size)) if is_ids else numbers(fed.size)
        )
        inputs.append(values.astype(fed.dtype))
    if repeats:
        chosen = rng.integers(min(rng.choice([1, 5, 60]), math.prod(shape)), size=shape)
        inputs = [part.reshape(-1, *part.shape[2:])[chosen] for part in inputs]
    state = torch.randn_like(policy.initial_state(shape[0]))
    first = rng.random(shape) < rng.choice([0, 0.2, 0.9])
    action_mask = rng.random((*shape, actor.num_logits)) < rng.choice([0.6, 1])
    live = rng.random(shape) < rng.choice([0.5, 1])
    live[:, 0] = True
    with torch.no_grad():
        tensors = map(torch.from_numpy, (first, action_mask))
        distribution, *_ = policy(list(map(torch.from_numpy, inputs)), state, *tensors)
        action = distribution.sample(torch.Generator().manual_seed(seed))
        log_probs = distribution.log_prob(action).numpy().reshape(shape)
    segments = Segments(
        inputs=inputs,
        state=state.numpy(),
        first=first,
        live=live,
        action_mask=action_mask,
        discrete=action.discrete.numpy().reshape(*shape, actor.num_discrete),
        continuous=action.continuous.contiguous().numpy().reshape(*shape, actor.num_continuous),
        # Ratios on both sides of the clip, and none so near it that rounding would decide.
        log_probs=log_probs + rng.choice(np.float32([-0.5, -0.1, 0, 0.1, 0.5]), shape),
        values=numbers(),
        version=np.zeros(shape, np.int64),
        rewards=numbers(),
        dones=rng.random(shape) < 0.1,
        next_values=numbers(),
        rows=np.arange(shape[0]),
    )
    return Case(config, policy, segments, numbers(), numbers())


def compiled_copy(policy, instruction_set=None, threads=2):
    return CompiledNetwork(copy.deepcopy(policy), threads, threads, instruction_set)


def first_step(s):
    *inputs, first, mask = (x[:, 0].copy() for x in (*s.inputs, s.first, s.action_mask))
    return inputs, s.state, first, mask


def compiled_gradient(network, case, chosen, loss=None):
    """The terms of the loss, and the gradient's norm."""
    network.loss = loss or PPOLoss(case.config)
    (minibatch,) = network.load_minibatches(Samples(*case[2:]), Minibatches(chosen[None]))
    return list(network.gradient(minibatch).values()), network.norm


def assert_close(actual, expected, share):
    """Within a share of the largest entry: a sum's rounding follows its terms, not its result."""
    actual, expected = (torch.as_tensor(x).detach().double() for x in (actual, expected))
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * largest + 2e-7)


def _slack(policy):
    """An image's sums have thousands of terms, and so more rounding."""
    return 10 if any(x.kind in ("image", "board") for x in policy.description.encoders) else 1


def assert_acts_as_torch(case, instruction_set, seed):
    """Without a seed, both take the likeliest actions."""
    policy, (inputs, state, first, mask) = case.policy, first_step(case.segments)
    mine, its = (None if seed is None else torch.Generator().manual_seed(seed) for _ in range(2))
    actual = compiled_copy(policy, instruction_set).act(inputs, state, first, mask, mine, True)
    with torch.no_grad():
        expected = TorchNetwork(policy).act(inputs, state, first, mask, its, True)
    assert np.array_equal(actual.discrete, expected.discrete)
    for got, wanted in zip(astuple(actual), astuple(expected), strict=True):
        assert_close(got, wanted, 5e-6 * _slack(policy))


def assert_gradient_is_torchs(case, instruction_set, seed, objective=None):
    config, policy, segments, advantages, returns = case
    objective = objective or PPOLoss(config)
    chosen = np.random.default_rng(seed).permutation(len(returns))[1:]
    network = compiled_copy(policy, instruction_set)
    compiled_gradient(network, case, np.arange(len(returns)))  # which must leave nothing behind
    terms, norm = compiled_gradient(network, case, chosen, objective)

    minibatch = segments.map(lambda array: torch.from_numpy(array[chosen]))
    targets = (torch.from_numpy(array[chosen]) for array in (advantages, returns))
    loss, expected = objective(policy, Samples(minibatch, *targets))
    assert terms == pytest.approx([expected[n].item() for n in objective.terms], 2e-5, 2e-6)
    loss.backward()
    gradients = by_name(policy, network.flat_gradient)
    for name, parameter in policy.named_parameters():
        if parameter.numel():
            assert_close(gradients[name], parameter.grad, 3e-5 * _slack(policy))
    assert norm == pytest.approx(np.linalg.norm(network.flat_gradient.astype(float)), 1e-6)


def assert_updates_as_torch(case, instruction_set):
    config, policy, segments, *_ = case
    network = compiled_copy(policy, instruction_set)
    mine, its = (ppo.Learner(x, config, 15, 0) for x in (network, TorchNetwork(policy)))
    for learning_rate in (1e-4, 3e-4):
        expected = its.update(segments, learning_rate)
        assert mine.update(segments, learning_rate) == pytest.approx(expected, 1e-4, 1e-5)
    torch.testing.assert_close(
        network.policy.state_dict(), policy.state_dict(), rtol=1e-6, atol=5e-6
    )
    states = (learner.network.optimizer_state()["state"].values() for learner in (mine, its))
    for actual, expected in zip(*states, strict=True):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_close(actual[name], expected[name], 2e-4)


def everything(case, instruction_set, threads):
    network = compiled_copy(case.policy, instruction_set, threads)
    learner = ppo.Learner(network, case.config, case.returns.size, 0)
    metrics = learner.update(case.segments, 1e-3)
    decision = network.act(*first_step(case.segments), torch.Generator().manual_seed(0), True)
    return metrics, [x.tobytes() for x in (network.policy.flat_weights, *astuple(decision))]


def assert_no_bit_depends_on_the_machine(case):
    expected = everything(case, None, 1)
    for threads in (2, 3, 16, 64):
        assert everything(case, None, threads) == expected
    for instruction_set in _C.instruction_sets()[1:-1]:
        assert everything(case, instruction_set, 2) == expected
