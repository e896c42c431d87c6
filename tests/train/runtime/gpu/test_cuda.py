"""What only a real GPU can show. `make gpu` runs this, and fails if there is none."""

import copy
import warnings

import pytest
import torch

from tests.train.model.test_compiled_twin import random_case
from tests.train.model.twins import assert_close
from tests.train.runtime.gpu.cases import CASES
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.model.segments import Samples

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:Initializing zero-element", "error:RNN module weights"),
]


@pytest.mark.parametrize("seed", range(24))
def test_the_loss_and_gradient_equal_the_cpus(seed):
    config, policy, segments, advantages, returns = random_case(seed)
    found = []
    for device in ("cpu", "cuda"):
        twin = copy.deepcopy(policy).to(device)
        batch = segments.map(torch.from_numpy).map(torch.Tensor.to, device)
        targets = (torch.from_numpy(x).to(device) for x in (advantages, returns))
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            _, terms = PPOLoss(config)(twin, Samples(batch, *targets))
            sum(terms.values()).backward()
        gradients = [p.grad.flatten() for p in twin.parameters() if p.grad is not None]
        found.append((torch.stack(list(terms.values())).cpu(), torch.cat(gradients).cpu()))
    for expected, actual in zip(*found, strict=True):
        assert_close(actual, expected, 1e-4)


def waits(function):
    """Its result, and where it waited for the GPU, by torch's own account."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, [(x.filename, x.lineno) for x in caught if "a synchronizing" in str(x.message)]


@pytest.mark.parametrize("session", ["torch"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_a_step_waits_once_and_so_does_an_update(session, case):
    env, settings = CASES[case]
    run = session(env, device="cuda", minibatch_size=8, **settings)
    run.learner.update(run.collect(), 1e-3)
    steps, recv = [], run.envs.recv
    run.envs.recv = lambda: steps.append(None) or recv()
    segments, collecting = waits(run.collect)
    assert len(collecting) == 1 + len(steps)  # the first choice is made again
    _, updating = waits(lambda: run.learner.update(segments, 1e-3))
    assert updating == collecting[:1]
