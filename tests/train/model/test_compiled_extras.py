"""The compiled network against torch, with privileged inputs and with cloning's loss."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from tests.train.model import twins
from tests.train.model.test_compiled_twin import random_leaf
from vecenv.train.learn.loss import CloningLoss

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


def random_case(seed, **settings):
    """From seed 8 on the observations repeat. Seed 7 has an image."""
    rng = np.random.default_rng(seed)
    kinds = [seed % 4 or 2 * (seed >= 8), *rng.integers(seed >= 8, 4, size=3)]
    leaves = [random_leaf(rng, kind) for kind in kinds]
    if seed == 7:
        leaves[0] = Box(0, 255, (33, 34, 2), np.uint8)
    space = Dict(dict(zip("abcd", leaves, strict=True)))
    shape = (6, 5) if seed == 7 else None
    return twins.case_of(
        space, seed, rng, shape, seed >= 8, critic_keys=("a", "c")[: 1 + seed % 2], **settings
    )


@twins.each_instruction_set
@pytest.mark.parametrize("seed", range(12))
def test_the_compiled_network_equals_torchs(seed, instruction_set):
    twins.assert_acts_as_torch(random_case(seed), instruction_set, seed)
    twins.assert_gradient_is_torchs(random_case(seed), instruction_set, seed)


@pytest.mark.parametrize("seed", [1, 2, 7, 9])
@pytest.mark.parametrize("form", [twins.compiled_copy, twins.TorchNetwork])
@torch.no_grad()
def test_a_privileged_input_changes_the_value_but_neither_an_action_nor_the_state(seed, form):
    _, policy, segments, *_ = random_case(seed, hidden_size=16)
    network, (inputs, *rest) = form(policy), twins.first_step(segments)
    changed = [x[::-1].copy() if k in (0, 2)[: 1 + seed % 2] else x for k, x in enumerate(inputs)]
    one, other = (
        network.act(x, *rest, torch.Generator().manual_seed(0), True) for x in (inputs, changed)
    )
    for name in ("discrete", "continuous", "log_probs", "next_state", "probabilities"):
        assert getattr(one, name).tobytes() == getattr(other, name).tobytes(), name
    assert not np.array_equal(one.values, other.values)


@twins.each_instruction_set
@pytest.mark.parametrize("seed", range(6))
def test_the_gradient_of_cloning_is_torchs(seed, instruction_set):
    twins.assert_gradient_is_torchs(random_case(seed), instruction_set, seed, CloningLoss(0.3))
