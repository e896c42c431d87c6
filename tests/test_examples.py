"""Each program in examples/ runs as its docstring says. tests/train checks what they teach."""

import json
import re
from pathlib import Path

import pytest

from tests.processes import ROOT, finish, launch, script
from vecenv.train import export, train


def run(*arguments):
    code, out, err = finish(launch(*arguments))
    assert code == 0, err
    return out


def metrics():
    (log,) = Path("runs").glob("*/metrics.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_the_bots_demonstrations_are_cloned(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").resolve()))
    assert "60 episodes" in run(ROOT / "examples/babyai_demos.py", "--episodes", "60")
    settings = {"preset": "babyai", "native": True, "total_timesteps": 0, "clone_epochs": 30}
    result = train("BabyAI-GoToLocal-v0", demos="babyai/GoToLocal-v0", quiet=True, **settings)
    last = json.loads((result.run_dir / "cloning.jsonl").read_text().splitlines()[-1])
    assert last["accuracy"] > 0.8


def test_the_batched_env():
    assert "arrivals" in run(ROOT / "examples/batched_env.py")


@pytest.mark.slow
def test_the_jit_envs():
    assert run(ROOT / "examples/jit_envs.py").count("equals") == 4


def test_the_curriculum_reaches_its_last_level():
    assert "success rate" in run("-m", "examples.curriculum")
    assert metrics()[-1]["level"] == 6


@pytest.mark.slow
def test_the_attention_core():
    run("-m", "examples.attention_core")
    assert metrics()[-1]["recent_return"] >= 0.9


@pytest.mark.slow
def test_the_auxiliary_loss_falls():
    run("-m", "examples.auxiliary_loss")
    first, *_, last = metrics()
    assert last["prediction"] < first["prediction"] / 4


@pytest.mark.slow
def test_the_custom_loop_learns():
    first, *_, last = re.findall(r"return (\d+)", run("-m", "examples.custom_loop"))
    assert int(first) < 150 < 400 < int(last)


@pytest.mark.slow
def test_the_exported_policy_needs_neither_vecenv_nor_torch():
    export(train("cartpole", native=True, vec="serial", quiet=True).agent, "pole.onnx")
    source = f"""
        import runpy, sys
        sys.modules.update(vecenv=None, torch=None)
        sys.argv.append("pole.onnx")
        runpy.run_path({str(ROOT / "examples/exported_policy.py")!r}, run_name="__main__")
    """
    code, out, err = finish(script(source))
    assert code == 0, err
    assert int(out.split()[1]) > 300


@pytest.mark.slow
def test_dqn_learns():
    returns = list(map(int, re.findall(r"return (\d+)", run(ROOT / "examples/dqn.py"))))
    assert returns[0] < 100 < 150 < max(returns)
