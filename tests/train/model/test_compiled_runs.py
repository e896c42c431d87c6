"""Whole runs on the compiled path."""

import math
import os
import signal
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

import vecenv
from tests.envs import Constant, Sampler
from tests.processes import PATIENCE_SECONDS, eventually, finish, script
from tests.train.model.test_compiled_twin import random_case
from tests.train.model.twins import compiled_copy, compiled_gradient
from tests.train.run.test_runs import untimed
from tests.versions import NEEDS_BABYAI
from vecenv.train.saving import checkpoint

IMAGES = partial(Sampler, spaces.Box(0, 255, (32, 32, 3), np.uint8), spaces.Discrete(2))


@pytest.mark.parametrize(
    ("env", "settings", "line"),
    [
        ("cartpole", {}, f"network: compiled for {vecenv._C.instruction_sets()[0]}, on 1 thread"),
        ("cartpole", {"compiled": False}, "network: torch, not compiled, because --no-compiled"),
        (IMAGES, {}, "network: compiled for"),
        ("cartpole", {"encoder": torch.nn.Linear(4, 4)}, "because the encoder is your own"),
    ],
)
def test_the_first_lines_say_which_path_runs_and_why(fit, capsys, env, settings, line):
    fit(env, quiet=False, **settings)
    assert line in capsys.readouterr().out.splitlines()[2]


def test_a_network_too_large_to_copy_takes_the_torch_path(fit, capsys, monkeypatch):
    monkeypatch.setattr("vecenv.train.model.compiled_network.usable_memory", lambda: 10_000)
    fit("cartpole", quiet=False)
    assert "because its extra copies of the weights would not fit" in capsys.readouterr().out


def test_a_finished_run_leaves_no_helper_threads(fit, monkeypatch):
    monkeypatch.setattr("vecenv.train.run.trainer.usable_cores", lambda: 8)
    torch.set_num_threads(8)
    during = []
    fit("cartpole", on_update=lambda _: during.append(psutil.Process().num_threads()))
    torch.set_num_threads(1)  # as during the run: older torches keep a pool of this size
    assert eventually(lambda: psutil.Process().num_threads() == during[-1] - 7)


@pytest.mark.parametrize(
    "env", ["cartpole", "pendulum", pytest.param("BabyAI-GoToLocal-v0", marks=NEEDS_BABYAI), "Taxi"]
)
def test_both_paths_draw_the_same_actions_and_log_the_same_metrics(fit, env):
    settings = {"env_kwargs": {"max_episode_steps": 5}, "update_epochs": 2, "learning_rate": 1e-3}
    settings |= {"condition_on_text": True, "native": True} if "BabyAI" in env else {}
    in_c, in_torch = (untimed(fit(env, compiled=c, **settings)[1]) for c in (True, False))
    assert in_c == [pytest.approx(metrics, rel=1e-3, abs=1e-5) for metrics in in_torch]


def test_a_seed_gives_one_result_whatever_the_backend_and_the_threads(fit, monkeypatch):
    monkeypatch.setattr("vecenv.train.run.trainer.usable_cores", lambda: 8)
    sizes = {"num_envs": 64, "hidden_size": 64, "minibatch_size": 512, "total_timesteps": 1536}

    def run(threads, **settings):
        torch.set_num_threads(threads)
        result, metrics = fit("minigrid", native=True, **sizes, **settings)
        weights = checkpoint.load(result.run_dir).policies[0].weights
        return untimed(metrics), [tensor.tolist() for tensor in weights.values()]

    with pytest.warns(UserWarning, match="num_workers=4 has no effect"):
        in_four_parts = run(2, num_workers=4)
    assert run(1) == in_four_parts == run(5, vec="multiprocessing", num_workers=2)


def test_a_run_saved_on_either_path_resumes_on_the_other(fit):
    ends = []
    for paths in ([False] * 3, [True, False, True], [False, True, False]):
        folder = "".join(map(str, paths))
        fit("pendulum", run_dir=folder, compiled=paths[0], total_timesteps=32, update_epochs=2)
        for steps, compiled in zip((64, 96), paths[1:], strict=True):
            fit(None, run_dir=folder, resume=True, compiled=compiled, total_timesteps=steps)
        saved = checkpoint.load(folder)
        ends.append((saved.policies[0].weights, saved.training["optimizer"]["state"]))
    for end in ends[1:]:
        torch.testing.assert_close(end, ends[0], rtol=1e-3, atol=2e-5)


def test_a_new_revision_of_the_weights_is_acted_on(session):
    run = session(Constant)
    run.learner.update(run.collect(), 1e-3)
    for action in (0, 1):
        run.policy.actor.out.bias.data[action] += 100 * (1 + action)
        run.policy.mark_changed()
        assert (run.collect().discrete == action).all()


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("env", ["cartpole", "pendulum"])
def test_a_run_that_diverges_names_the_learning_rate_and_keeps_a_checkpoint(fit, env, compiled):
    with pytest.raises(vecenv.NotFiniteError, match="not finite; lower learning_rate"):
        fit(env, compiled=compiled, learning_rate=1e30, update_epochs=1, run_dir="run")
    assert all(
        tensor.isfinite().all() for tensor in checkpoint.load("run").policies[0].weights.values()
    )


def test_a_signal_ends_a_long_pass_that_other_threads_run_beside():
    case = random_case(0, (40, 13), hidden_size=256, lstm_layers=2)
    network, endless = compiled_copy(case.policy), np.arange(4_000_000) % 40
    before = compiled_gradient(network, case, endless[:40])

    def interrupt():
        while True:  # it can only get in while the pass has released the GIL
            time.sleep(0.05)
            try:
                network.kernel.gradient_norm()
            except RuntimeError:
                return os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        compiled_gradient(network, case, endless)
    assert compiled_gradient(network, case, endless[:40]) == before
    assert math.isfinite(before[1])


def test_a_forked_child_works_without_the_helper_threads():
    case = random_case(0, (150, 9), hidden_size=50)
    network, chosen = compiled_copy(case.policy, threads=3), np.arange(150)
    expected = compiled_gradient(network, case, chosen)
    if (child := os.fork()) == 0:
        signal.alarm(PATIENCE_SECONDS)
        try:
            same = compiled_gradient(network, case, chosen) == expected
            del network.kernel
            os._exit(not same)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_run_starts_its_workers_before_torch_and_loads_no_other_heavy_library():
    code, out, err = finish(script("""
        import sys, psutil
        from vecenv.train import train

        def note(event, arguments):
            if event == "import" and arguments[0] == "torch":
                print(len(psutil.Process().children()))

        sys.addaudithook(note)
        train("cartpole", num_workers=2, total_timesteps=1, quiet=True, device="cpu")
        print(*{"matplotlib", "torch._dynamo", "sympy"} & set(sys.modules))
    """))  # fmt: skip
    assert (code, out, err) == (0, "2\n\n", "")
