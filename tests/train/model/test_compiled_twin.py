"""The compiled network against torch, on seeded random networks and samples."""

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
from vecenv.train.model.features import VOCABULARY, Ids, Words
from vecenv.train.model.network import LOSS_TERMS, Network
from vecenv.train.model.policy import Policy
from vecenv.train.model.segments import Minibatches, Samples, Segments
from vecenv.train.model.torch_network import TorchNetwork
from vecenv.train.ranks.base import ALONE

each_instruction_set = pytest.mark.parametrize("instruction_set", _C.instruction_sets())
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")
each_case = pytest.mark.parametrize("seed", range(36))


class Case(NamedTuple):
    config: Config
    policy: Policy
    segments: Segments
    advantages: np.ndarray
    returns: np.ndarray


def random_leaf(rng, kind):
    if kind == 0:
        return spaces.Box(-1, 1, (int(rng.choice([0, 1, 4, 17, 130])),))
    if kind == 1:
        return spaces.MultiDiscrete(rng.choice([1, 3, 300], rng.integers(1, 4)))
    if kind == 2:
        channels = [(), (2,), (3,), (4,), (7,)][rng.integers(5)]
        return spaces.Box(0, rng.choice([1, 5, 254]), (*rng.integers(1, 11, 2), *channels), "u1")
    return spaces.Text(int(rng.choice([1, 5, 40])))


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
    return rng.standard_normal((*shape, part.size), np.float32)


def random_case(seed, shape=None, **settings):
    """From seed 24 on, the observations are only ids, and are drawn from a few."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    kinds = [seed % 4, *rng.integers(4, size=rng.integers(3))]
    if repeats := seed >= 24:
        kinds = [kind or 2 for kind in kinds]
    space = spaces.Tuple([random_leaf(rng, kind) for kind in kinds])
    drawn = {
        "hidden_size": int(rng.choice([1, 7, 16, 33, 50, 64, 100, 144])),
        "lstm_layers": int(rng.choice([0, 1, 1, 2, 3])),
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
        policy.critic.mean.fill_(3)
        policy.critic.std.fill_(2)

    shape = shape or [(2, 1), (6, 5), (26, 3), (40, 13), (2, 150), (300, 2)][rng.integers(6)]
    actor = policy.actions

    def numbers(*more):
        return rng.standard_normal((*shape, *more), np.float32)

    inputs = [random_input(rng, part, shape) for part in policy.features.parts]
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


def compiled_gradient(network, case, chosen):
    """The terms of the loss, and the gradient's norm."""
    network.loss = PPOLoss(case.config)
    (minibatch,) = network.load_minibatches(Samples(*case[2:]), Minibatches(chosen[None]))
    return list(network.gradient(minibatch).values()), network.norm


def assert_close(actual, expected, share):
    """Within a share of the largest entry: a sum's rounding follows its terms, not its result."""
    actual, expected = (torch.as_tensor(x).detach().double() for x in (actual, expected))
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * largest + 2e-7)


@each_instruction_set
@each_case
@pytest.mark.parametrize("sample", [False, True])
def test_acting_equals_torchs(seed, instruction_set, sample):
    _, policy, segments, *_ = random_case(seed)
    inputs, state, first, mask = first_step(segments)
    mine, its = (torch.Generator().manual_seed(seed) if sample else None for _ in range(2))
    actual = compiled_copy(policy, instruction_set).act(inputs, state, first, mask, mine)
    with torch.no_grad():
        expected = TorchNetwork(policy).act(inputs, state, first, mask, its)
    assert np.array_equal(actual.discrete, expected.discrete)
    for got, wanted in zip(astuple(actual), astuple(expected), strict=True):
        assert_close(got, wanted, 5e-6)


@pytest.mark.parametrize("seed", range(8))
def test_noise_that_is_drawn_ahead_is_still_torchs(seed, monkeypatch):
    monkeypatch.setattr("vecenv.train.model.compiled_network._NOISE_AHEAD", 37)
    _, policy, segments, *_ = random_case(seed)
    inputs, state, first, _ = first_step(segments)
    network = compiled_copy(policy, None)
    for generator_seed in range(2):
        mine, its = (torch.Generator().manual_seed(generator_seed) for _ in range(2))
        for rows in np.random.default_rng(seed).integers(1, len(state) + 1, 20):
            some = [part[:rows] for part in inputs]
            actual = network.act(some, state[:rows], first[:rows], None, mine)
            with torch.no_grad():
                expected = TorchNetwork(policy).act(some, state[:rows], first[:rows], None, its)
            assert np.array_equal(actual.discrete, expected.discrete)
            assert_close(actual.continuous, expected.continuous, 5e-6)


@each_instruction_set
@each_case
def test_the_loss_and_its_gradient_equal_torchs(seed, instruction_set):
    config, policy, segments, advantages, returns = case = random_case(seed)
    chosen = np.random.default_rng(seed).permutation(len(returns))[1:]
    network = compiled_copy(policy, instruction_set)
    compiled_gradient(network, case, np.arange(len(returns)))  # which must leave nothing behind
    terms, norm = compiled_gradient(network, case, chosen)

    minibatch = segments.map(lambda array: torch.from_numpy(array[chosen]))
    targets = (torch.from_numpy(array[chosen]) for array in (advantages, returns))
    loss, expected = PPOLoss(config)(policy, Samples(minibatch, *targets))
    assert terms == pytest.approx([expected[n].item() for n in LOSS_TERMS], 2e-5, 2e-6)
    loss.backward()
    gradients = by_name(policy, network.flat_gradient)
    for name, parameter in policy.named_parameters():
        assert_close(gradients[name], parameter.grad, 3e-5)
    assert norm == pytest.approx(np.linalg.norm(network.flat_gradient.astype(float)), 1e-6)


@each_instruction_set
@pytest.mark.parametrize("seed", range(8))
def test_an_update_gives_torchs_metrics_weights_and_optimiser_state(seed, instruction_set):
    config, policy, segments, *_ = random_case(seed, (6, 5), max_grad_norm=[0.1, 1e3][seed % 2])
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


@pytest.mark.parametrize("seed", range(4))
def test_steps_in_one_call_equal_steps_one_by_one(seed):
    case = random_case(seed, (40, 13))
    samples, members = Samples(*case[2:]), np.arange(80).reshape(4, 20) % 40
    found = []
    for take_steps in (CompiledNetwork.take_steps, Network.take_steps):
        network = compiled_copy(case.policy)
        network.start_learning(PPOLoss(case.config), ALONE)
        terms = take_steps(network, samples, Minibatches(members), [1.0] * 4, 1e-3, 0.5)
        found.append((terms, network.adam_steps, network.policy.flat_weights.tobytes()))
    assert found[0] == found[1]


def everything(case, instruction_set, threads):
    network = compiled_copy(case.policy, instruction_set, threads)
    learner = ppo.Learner(network, case.config, case.returns.size, 0)
    metrics = learner.update(case.segments, 1e-3)
    decision = network.act(*first_step(case.segments), torch.Generator().manual_seed(0))
    return metrics, [x.tobytes() for x in (network.policy.flat_weights, *astuple(decision))]


@pytest.mark.parametrize("seed", [*range(6), 25, 26, 27])
def test_no_bit_depends_on_the_threads_or_on_the_width_of_fused_vectors(seed):
    case = random_case(seed, (150, 9), hidden_size=50)
    expected = everything(case, None, 1)
    for threads in (2, 3, 16, 64):
        assert everything(case, None, threads) == expected
    for instruction_set in _C.instruction_sets()[1:-1]:
        assert everything(case, instruction_set, 2) == expected


def test_the_first_minibatch_sees_exactly_the_policy_that_acted():
    case = random_case(2, (200, 1), lstm_layers=2)
    network = compiled_copy(case.policy)
    decision = network.act(*first_step(case.segments), torch.Generator().manual_seed(0))
    for name in ("discrete", "continuous", "log_probs"):
        getattr(case.segments, name)[:, 0] = getattr(decision, name)
    (*_, approx_kl, clip_fraction), _ = compiled_gradient(network, case, np.arange(200))
    assert approx_kl == clip_fraction == 0


@each_instruction_set
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_tiny_and_saturated_gates_equal_torchs(instruction_set, scale):
    _, policy, segments, *_ = random_case(0, (9, 1), lstm_layers=1, hidden_size=32)
    inputs, state, first, mask = first_step(segments)
    with torch.no_grad():
        for name, parameter in policy.core.named_parameters():
            parameter *= scale * ("bias" in name)
        expected = TorchNetwork(policy).act(inputs, 0 * state, first, mask, None).next_state
    actual = compiled_copy(policy, instruction_set).act(inputs, 0 * state, first, mask, None)
    np.testing.assert_allclose(actual.next_state, expected, rtol=1e-5, atol=1e-6 * min(scale, 1))


@each_instruction_set
@pytest.mark.parametrize("name", ["encoder", "core", "hidden", "actor.out", "critic"])
def test_a_nan_in_any_layer_reaches_the_gradients_norm(instruction_set, name):
    case = random_case(0, (4, 3), lstm_layers=1, hidden_size=20)
    case.segments.action_mask[:] = True
    next(case.policy.get_submodule(name).parameters()).data[0, 0] = math.nan
    network = compiled_copy(case.policy, instruction_set)
    assert math.isnan(compiled_gradient(network, case, np.arange(4))[1])


def test_arrays_that_do_not_fit_are_refused():
    case = random_case(2, (4, 3), lstm_layers=1)
    network, s = compiled_copy(case.policy), case.segments
    inputs, *rest = first_step(s)
    for at, array in enumerate(rest):
        for wrong in (array[1:], array.astype(np.float64), array[::-1], "text"):
            with pytest.raises((ValueError, TypeError)):
                network.act(inputs, *rest[:at], wrong, *rest[at + 1 :], None)
    with pytest.raises(ValueError, match="input"):
        network.act([part[1:] for part in inputs], *rest, None)
    for chosen in ([4], [-1]):
        with pytest.raises(ValueError, match=r"segment|batch"):
            compiled_gradient(network, case, np.array(chosen, np.int64))
    with pytest.raises(ValueError, match=r"segment|batch"):
        compiled_gradient(network, case, np.arange(0))
    s.discrete[0, 0, 0] = 70
    with pytest.raises(ValueError, match="action"):
        compiled_gradient(network, case, np.array([0]))
    with pytest.raises(ValueError, match="instruction set"):
        compiled_copy(case.policy, "mmx")


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_ids_outside_their_table_touch_no_other_memory(seed):
    case = random_case(seed, (4, 3))
    for part in case.segments.inputs:
        part.view(np.uint8)[:] = 0xFF if part.dtype.kind != "f" else 0
    assert math.isfinite(compiled_gradient(compiled_copy(case.policy), case, np.arange(4))[1])
