"""Apple's GPU has no float64. These run on a pretended one."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from tests.envs import Sampler
from tests.games import Needle
from tests.train.runtime.gpu.cases import CASES
from tests.train.runtime.gpu.pretend import pretended_gpu
from tests.versions import needs
from vecenv.train import evaluate, load_agent
from vecenv.train.runtime.transfer import download, upload

MPS = torch.device("mps")


class Casting(nn.Linear):
    def forward(self, obs):
        return super().forward(obs.float())


def doubles(*shape):
    return partial(
        Sampler, spaces.Box(0, 1, shape, np.float64), spaces.Box(-1, 1, (2,), np.float64)
    )


RUNS = {
    "float64 images": (doubles(32, 32, 1), {}),
    "an own encoder": (doubles(3), {"encoder": f"{__name__}:encoder"}),
    "a grid": CASES["a grid"],
    "own parts": CASES["own parts"],
    "a Sequence": (Needle, {}),
}


def encoder(space):
    return Casting(*space.shape, 4)


@needs("torch", 2, 10)  # `pick_device` refuses MPS with an older one
@pytest.mark.parametrize("case", RUNS)
def test_a_run_trains_and_evaluates_with_no_float64_on_the_device(fit, case):
    env, settings = RUNS[case]
    with pretended_gpu(MPS):
        result, log = fit(env, device="mps", total_timesteps=32, update_epochs=1, **settings)
        assert math.isfinite(log[-1]["policy_loss"])
        agent = load_agent(result.run_dir, device="mps", trust=True)
        assert agent._policies[0].device == MPS
        assert math.isfinite(evaluate(agent, env, episodes=1, vec="serial").mean_return)


def test_only_float64_is_narrowed_on_the_way():
    arrays = [np.array([1 / 3, 2]).astype(dtype) for dtype in ("f8", "f4", "f2", "i8")]
    with pretended_gpu(MPS):
        back = download(*upload(MPS, *arrays))
        with pytest.raises(TypeError, match="no float64"):
            torch.zeros(1, device=MPS).double()
    for actual, expected in zip(back, [arrays[1], *arrays[1:]], strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
