"""Runs against their twins on the CPU, on a pretended GPU and on a real one if there is one."""

import copy
import math

import numpy as np
import pytest
import torch

from tests.games import Duel, Needle, Unlike
from tests.train.runtime.gpu.cases import CASES, MIXED, PICTURES
from vecenv.train import evaluate, load_agent
from vecenv.train.runtime.transfer import download, upload


@pytest.mark.parametrize("session", ["torch"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_samples_and_updates_equal_the_cpus(session, gpu, case):
    env, settings = CASES[case]
    runs = [session(env, device=x, update_epochs=1, **settings) for x in ("cpu", "cuda")]
    for run in runs:
        run.writer.actor.noise = None  # the likeliest actions, as a GPU draws other numbers
    for _ in range(3):
        expected, actual = (run.collect() for run in runs)
        for wanted, got in zip(expected.arrays(), download(*actual.arrays()), strict=True):
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got.astype(float), wanted, rtol=1e-3, atol=1e-4)
        wanted, got = (
            x.learner.update(y, 1e-3) for x, y in zip(runs, (expected, actual), strict=True)
        )
        assert got == pytest.approx(wanted, rel=1e-3, abs=1e-4)
    assert np.ptp(expected.values) > 0 or np.ptp(expected.rewards) == 0


@pytest.mark.parametrize("session", ["torch"], indirect=True)
@pytest.mark.parametrize("case", ["two layers in a pool", "images and mixed actions"])
def test_with_tf32_an_update_stays_near_the_cpus(session, gpu_with_tf32, case):
    env, settings = CASES[case]
    settings = settings | {"update_epochs": 1, "center_images": False}  # the mean image would move
    runs = [session(env, device=x, **settings) for x in ("cpu", "cuda")]
    for run in runs:
        run.writer.actor.noise = None
        rng = np.random.default_rng(0)
        for weights in run.policy.actor.parameters():  # or its outputs are near 0, and hide errors
            (noise,) = upload(weights.device, rng.normal(0, 0.2, weights.shape).astype(np.float32))
            weights.detach().add_(noise)
    expected, actual = (run.collect() for run in runs)
    for name in ("values", "log_probs", "continuous"):
        (got,) = download(getattr(actual, name))
        np.testing.assert_allclose(got, getattr(expected, name), rtol=1e-2, atol=1e-2)
    # With no learning, rounding alone must not move PPO's ratio.
    wanted, got = (x.learner.update(y, 0.0) for x, y in zip(runs, (expected, actual), strict=True))
    assert got["approx_kl"] < 1e-4
    assert got == pytest.approx(wanted, rel=2e-2, abs=2e-3)


OTHERS = {
    "bonuses": ("MiniGrid-Empty-5x5-v0", {"exploration_bonus": 0.1}),
    "teams": (Unlike, {"teams": ["cat", "mouse"]}),
    "self-play": (Duel, {"self_play": True, "snapshot_every": 40}),
    "a Sequence": (Needle, {"eval_every": 64, "eval_episodes": 2}),
    "own parts": CASES["own parts"],
}


@pytest.mark.parametrize("case", OTHERS)
@pytest.mark.sampled(3)
def test_a_run_moves_between_the_devices(fit, gpu, case):
    env, settings = OTHERS[case]
    result, _ = fit(env, device="cuda", run_dir="run", update_epochs=1, **settings)
    assert all(policy.device.type == "cuda" for policy in result.agent._policies)
    for device, steps in (("cpu", 200), ("cuda", 300)):
        _, log = fit(env, device=device, run_dir="run", resume=True, total_timesteps=steps)
        assert log[-1]["step"] >= steps and math.isfinite(log[-1]["policy_loss"])
    agent = load_agent("run", device="cuda")
    assert math.isfinite(evaluate(agent, env, episodes=2, vec="serial").mean_return)


def test_an_agent_on_a_gpu_acts_as_on_the_cpu(fit, gpu):
    fit(CASES["images and mixed actions"][0], run_dir="run", total_timesteps=32)
    space = copy.deepcopy(PICTURES)
    space.seed(0)
    observations, found = [space.sample() for _ in range(3)], []
    for agent in (load_agent("run"), load_agent("run", device="cuda")):
        state = None
        for obs in observations:
            action, state = agent.act(obs, state, deterministic=True)
        found.append((action["a"], action["b"], *download(state)))
        assert MIXED.contains(agent.act(obs, state)[0])
    for expected, actual in zip(*found, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_arrays_of_any_dtype_and_size_come_back_as_they_went(gpu):
    rng = np.random.default_rng(0)
    shapes = [(3,), (0,), (2, 0), (5, 3), ()]
    arrays = [np.asarray(rng.integers(9, size=s), t) for s in shapes for t in "?BhHifdl"]
    arrays.append(np.arange(12).reshape(3, 4).T)
    nothing, *tensors = upload(torch.device("cuda"), None, *arrays)
    assert nothing is None and all(tensor.is_cuda for tensor in tensors)
    for actual, expected in zip(download(*tensors), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
