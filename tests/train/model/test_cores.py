import pytest
import torch

from vecenv.train.model.cores.lru import build_lru
from vecenv.train.model.cores.lstm import ResettingLSTM

SIZE = 8
each_core = pytest.mark.parametrize("build", [ResettingLSTM, build_lru])


def fused(core, x, state, first):
    return core(x.flatten(0, 1), state, first, first).view_as(x)


def loop_over_time(core, x, state, first):
    outputs = []
    for t in range(x.shape[1]):
        output, state = core.step(x[:, t], state, first[:, t])
        outputs.append(output)
    return torch.stack(outputs, 1)


@each_core
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    ("rows", "steps", "share"), [(5, 27, 0), (13, 9, 0.3), (2, 6, 1), (1, 1, 1)]
)
def test_the_fused_call_equals_a_loop_in_outputs_and_gradients(build, layers, rows, steps, share):
    torch.manual_seed(0)
    core = build(SIZE, layers, 0)
    for parameter in core.parameters():
        torch.nn.init.normal_(parameter, std=1.4 / SIZE**0.5)
    x = torch.randn(rows, steps, SIZE, requires_grad=True)
    state = torch.randn_like(core.initial_state(rows), requires_grad=True)
    first, weights = torch.rand(rows, steps) < share, torch.randn(rows, steps, SIZE)
    results = []
    for output in (fused(core, x, state, first), loop_over_time(core, x, state, first)):
        gradients = torch.autograd.grad((output * weights).sum(), [x, state, *core.parameters()])
        results.append([output, *gradients])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@each_core
def test_nothing_at_all_crosses_a_start(build):
    torch.manual_seed(0)
    core, first = build(SIZE, 2, 0), torch.tensor([[False, False, True, False]])
    x = (100 * torch.randn(1, 4, SIZE)).requires_grad_()
    after = fused(core, x, torch.randn_like(core.initial_state(1)), first)[:, 2:]
    assert not torch.autograd.grad(after.sum(), x)[0][:, :2].any()
    x = torch.cat([-x[:, :2], x[:, 2:]], 1)
    assert torch.equal(fused(core, x, torch.randn_like(core.initial_state(1)), first)[:, 2:], after)


@each_core
def test_a_start_clears_a_given_state_that_is_not_finite(build):
    torch.manual_seed(0)
    core, first = build(SIZE, 1, 0), torch.tensor([[True, False]])
    x, zeros = torch.randn(1, 2, SIZE), core.initial_state(1)
    for run in (fused, loop_over_time):
        assert torch.equal(run(core, x, zeros + torch.nan, first), run(core, x, zeros, first))
