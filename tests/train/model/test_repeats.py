import pytest
import torch
from gymnasium import spaces

from tests.train.networks import policy_of
from vecenv.config.settings import Config
from vecenv.rows.layout import Layout
from vecenv.train.model.encoders import with_repeats, without_repeats


def policy_for(space, **settings):
    layouts = Layout(space, "observation", 64), Layout(spaces.Discrete(3), "action", 64)
    return policy_of(Config(**settings), *layouts)


@pytest.mark.parametrize("seed", range(5))
def test_every_sample_is_rebuilt_from_the_distinct_ones(seed):
    torch.manual_seed(seed)
    inputs = [
        torch.randint(2, (200, 1, 2), dtype=torch.uint8),
        torch.randint(2, (200,), dtype=torch.int16),
        65536 * torch.randint(2, (200, 2), dtype=torch.int32),
    ]
    distinct, places = without_repeats(inputs)
    whole = torch.cat([part.reshape(200, -1) for part in inputs], 1)
    assert len(distinct[0]) == len(whole.unique(dim=0))
    for part, original in zip(distinct, inputs, strict=True):
        assert torch.equal(with_repeats(part, places), original)


def test_samples_that_rarely_repeat_are_left_alone():
    inputs = [torch.arange(50, dtype=torch.int32)]
    assert without_repeats(inputs) == (inputs, None)


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_sharing_changes_no_output_or_gradient(layers):
    size = 8
    torch.manual_seed(0)
    space = spaces.Tuple([spaces.Box(0, 1, (2, 1), "uint8"), spaces.Discrete(3)])
    policy = policy_for(space, hidden_size=size, lstm_layers=layers)
    for parameter in policy.parameters():
        torch.nn.init.normal_(parameter, std=size**-0.5)
    inputs = [torch.randint(2, (5, 9, 2, 1)).byte(), torch.randint(3, (5, 9)).byte()]
    state, first = torch.randn(5, layers, 2, size), torch.rand(5, 9) < 0.2
    weights, encoded, results = torch.randn(45), [], []
    policy.encoder.register_forward_hook(lambda _, __, output: encoded.append(len(output)))
    for share in (True, False):
        policy.features.all_ids &= share
        distribution, values, *_ = policy(inputs, state, first, None)
        loss = weights @ (values + distribution.log_probs[:, 0, 0])
        gradients = torch.autograd.grad(loss, list(policy.parameters()), materialize_grads=True)
        results.append([distribution.log_probs, values, *gradients])
    assert encoded[0] <= 12
    assert encoded[1] == 45
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
