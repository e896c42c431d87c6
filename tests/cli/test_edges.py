"""Command lines that once failed or misled."""

import json

import numpy as np
import pytest

from tests.cli.envs import dotted
from tests.cli.test_modes import run
from vecenv.train import load_agent

HERE = "tests.cli.envs"
TINY = "--vec serial --num-envs 2 --hidden-size 4 --total-timesteps 1 --run-dir run"


def test_check_finds_a_simulator_that_is_global_to_the_process(capfd):
    code, out, _ = run(capfd, f"--mode check --env {HERE}:GlobalSimulator")
    assert code == 1
    assert "Use a worker for each env" in out
    apart = f"--mode check --env {HERE}:GlobalSimulator --num-envs 4 --num-workers 4"
    assert run(capfd, apart)[0] == 0


@pytest.mark.parametrize("name", ["GlobalGenerators", "BuiltAtRandom"])
@pytest.mark.slow
def test_check_takes_no_other_difference_for_that(capfd, name):
    assert run(capfd, f"--mode check --env {HERE}:{name}")[0] == 0


@pytest.mark.parametrize(("value", "code"), [(np.nextafter(1, 2), 0), (-1e-17, 0), (1.0001, 1)])
def test_check_takes_a_rounding_error_for_a_note(capfd, value, code):
    line = f"--mode check --json --vec serial --env {HERE}:Fixed --env-kwargs"
    got, out, _ = run(capfd, line, json.dumps({"value": value}))
    assert got == code
    assert any("rounding" in note for note in json.loads(out)["notes"]) != code


def test_check_plays_each_agent_in_its_own_space(capfd):
    assert run(capfd, f"--mode check --vec serial --env {HERE}:unequal")[0] == 0


def test_a_key_that_holds_a_dot_can_be_dropped(capfd):
    code, out, err = run(capfd, f"--env {HERE}:dotted {TINY} --drop-keys a.b x.y.c.d")
    assert code == 0, err
    assert "policy: kept as category, x.y.e as category;" in out
    assert load_agent("run").act(dotted().reset()[0])[0] in (0, 1)


def test_eval_takes_a_runs_own_config(capfd):
    assert run(capfd, f"--env cartpole {TINY} --env-batch-size 1")[0] == 0
    lines = (
        "--checkpoint run",
        "--config run/config.toml",
        "--config run/config.toml --checkpoint run",
    )
    results = {run(capfd, f"--mode eval --episodes 3 {line}") for line in lines}
    assert [code for code, *_ in results] == [0]


@pytest.mark.parametrize("flags", ["", "--json"])
def test_the_result_is_printed_though_the_gif_fails(capfd, flags):
    run(capfd, f"--env tests.envs:Constant {TINY}")
    code, out, err = run(capfd, f"--mode eval --checkpoint run --episodes 2 --gif a.gif {flags}")
    assert code == 1
    assert "NotImplementedError" in err
    assert json.loads(out)["mean_return"] == 5 if flags else "mean return 5.000" in out
