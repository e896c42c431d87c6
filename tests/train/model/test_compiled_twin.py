"""The compiled network against torch, on seeded random networks and samples."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.train.model.twins import (
    CORES,
    assert_acts_as_torch,
    assert_close,
    assert_gradient_is_torchs,
    assert_no_bit_depends_on_the_machine,
    assert_updates_as_torch,
    case_of,
    compiled_copy,
    compiled_gradient,
    each_instruction_set,
    first_step,
)
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.network import Network
from vecenv.train.model.segments import Minibatches, Samples
from vecenv.train.model.torch_network import TorchNetwork
from vecenv.train.ranks.base import ALONE

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")
each_case = pytest.mark.parametrize("seed", range(36))
each_core = pytest.mark.parametrize("core", CORES)


def random_leaf(rng, kind):
    if kind == 0:
        return spaces.Box(-1, 1, (int(rng.choice([0, 1, 4, 17, 130])),))
    if kind == 1:
        return spaces.MultiDiscrete(rng.choice([1, 3, 300], rng.integers(1, 4)))
    if kind == 2:
        channels = [(), (2,), (3,), (4,), (7,)][rng.integers(5)]
        return spaces.Box(0, rng.choice([1, 5, 254]), (*rng.integers(1, 11, 2), *channels), "u1")
    return spaces.Text(int(rng.choice([1, 5, 40])))


def random_case(seed, shape=None, **settings):
    """From seed 24 on, the observations are only ids, and are drawn from a few."""
    rng = np.random.default_rng(seed)
    kinds = [seed % 4, *rng.integers(4, size=rng.integers(3))]
    if repeats := seed >= 24:
        kinds = [kind or 2 for kind in kinds]
    space = spaces.Tuple([random_leaf(rng, kind) for kind in kinds])
    return case_of(space, seed, rng, shape, repeats, **settings)


@each_instruction_set
@each_case
@pytest.mark.parametrize("sample", [False, True])
def test_acting_equals_torchs(seed, instruction_set, sample):
    assert_acts_as_torch(random_case(seed), instruction_set, seed if sample else None)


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
    assert_gradient_is_torchs(random_case(seed), instruction_set, seed)


@each_instruction_set
@pytest.mark.parametrize("seed", range(8))
def test_an_update_gives_torchs_metrics_weights_and_optimiser_state(seed, instruction_set):
    case = random_case(seed, (6, 5), max_grad_norm=[0.1, 1e3][seed % 2])
    assert_updates_as_torch(case, instruction_set)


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


@pytest.mark.parametrize(
    "seed",
    [1, 3, 4, 5, 7, 25, 27, 30, *(pytest.param(x, marks=pytest.mark.slow) for x in (0, 2, 6))],
)
def test_no_bit_depends_on_the_threads_or_on_the_width_of_fused_vectors(seed):
    assert_no_bit_depends_on_the_machine(random_case(seed, (150, 9), hidden_size=50))


@each_core
def test_the_first_minibatch_sees_exactly_the_policy_that_acted(core):
    case = random_case(2, (200, 1), lstm_layers=2, core=core)
    network = compiled_copy(case.policy)
    decision = network.act(*first_step(case.segments), torch.Generator().manual_seed(0))
    for name in ("discrete", "continuous", "log_probs"):
        getattr(case.segments, name)[:, 0] = getattr(decision, name)
    (*_, approx_kl, clip_fraction), _ = compiled_gradient(network, case, np.arange(200))
    assert approx_kl == clip_fraction == 0


@each_instruction_set
@pytest.mark.parametrize("scale", [1e-4, 1e4])
@pytest.mark.parametrize("core", ["lstm", "gru"])
def test_tiny_and_saturated_gates_equal_torchs(instruction_set, scale, core):
    _, policy, segments, *_ = random_case(0, (9, 1), lstm_layers=1, hidden_size=32, core=core)
    inputs, state, first, mask = first_step(segments)
    with torch.no_grad():
        for name, parameter in policy.core.named_parameters():
            parameter *= scale * ("bias" in name)
        expected = TorchNetwork(policy).act(inputs, 0 * state, first, mask, None).next_state
    actual = compiled_copy(policy, instruction_set).act(inputs, 0 * state, first, mask, None)
    np.testing.assert_allclose(actual.next_state, expected, rtol=1e-5, atol=1e-6 * min(scale, 1))


@each_instruction_set
def test_an_lru_that_is_steered_hard_equals_torchs_and_forgets_all_at_a_start(instruction_set):
    _, policy, segments, *_ = random_case(0, (9, 1), lstm_layers=1, hidden_size=33, core="lru")
    inputs, state, first, mask = first_step(segments)
    never, always = np.zeros_like(first), np.ones_like(first)
    with torch.no_grad():
        policy.core.module.cells[0].gates.bias[66:].normal_(std=500)  # leaks and angles
        expected = TorchNetwork(policy).act(inputs, state, never, mask, None).next_state
    network = compiled_copy(policy, instruction_set)
    assert_close(network.act(inputs, state, never, mask, None).next_state, expected, 2e-5)
    one, other = (network.act(inputs, x, always, mask, None) for x in (state, 1e9 * state))
    assert np.array_equal(one.next_state, other.next_state)


@each_instruction_set
@pytest.mark.parametrize("name", ["encoder", "core", "hidden", "actor.out", "critic"])
@each_core
def test_a_nan_in_any_layer_reaches_the_gradients_norm(instruction_set, name, core):
    case = random_case(0, (4, 3), lstm_layers=1, hidden_size=20, core=core)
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
