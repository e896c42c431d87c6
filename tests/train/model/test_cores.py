import pytest
import torch

from vecenv.train.model.cores.lstm import ResettingLSTM

SIZE = 8


def fused(lstm, x, state, first):
    return lstm(x.flatten(0, 1), state, first, first).view_as(x)


def loop_over_time(lstm, x, state, first):
    outputs = []
    for t in range(x.shape[1]):
        output, state = lstm.step(x[:, t], state, first[:, t])
        outputs.append(output)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    ("rows", "steps", "share"), [(5, 9, 0), (13, 9, 0.3), (2, 6, 1), (1, 1, 1)]
)
def test_the_fused_call_equals_a_loop_in_outputs_and_gradients(layers, rows, steps, share):
    torch.manual_seed(0)
    lstm = ResettingLSTM(SIZE, layers)
    for parameter in lstm.parameters():
        torch.nn.init.normal_(parameter, std=1.4 / SIZE**0.5)
    x = torch.randn(rows, steps, SIZE, requires_grad=True)
    state = torch.randn(rows, layers, 2, SIZE, requires_grad=True)
    first, weights = torch.rand(rows, steps) < share, torch.randn(rows, steps, SIZE)
    results = []
    for output in (fused(lstm, x, state, first), loop_over_time(lstm, x, state, first)):
        gradients = torch.autograd.grad((output * weights).sum(), [x, state, *lstm.parameters()])
        results.append([output, *gradients])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_nothing_at_all_crosses_a_start():
    torch.manual_seed(0)
    lstm, first = ResettingLSTM(SIZE, 2), torch.tensor([[False, False, True, False]])
    x = (100 * torch.randn(1, 4, SIZE)).requires_grad_()
    after = fused(lstm, x, torch.randn(1, 2, 2, SIZE), first)[:, 2:]
    assert not torch.autograd.grad(after.sum(), x)[0][:, :2].any()
    x = torch.cat([-x[:, :2], x[:, 2:]], 1)
    assert torch.equal(fused(lstm, x, torch.randn(1, 2, 2, SIZE), first)[:, 2:], after)
