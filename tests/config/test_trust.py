"""A checkpoint or a config from someone else is data."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import vecenv
from tests.processes import ROOT
from vecenv.cli import main
from vecenv.config import trust
from vecenv.config.settings import Config
from vecenv.train import evaluate, load_agent, train

SMALL = {"vec": "serial", "num_envs": 2, "hidden_size": 4, "total_timesteps": 1, "quiet": True}


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("mine.py").write_text(
        "import functools, os, gymnasium\n"
        "from os import mkdir\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "def make(): return gymnasium.make('CartPole-v1')\n"
        "bound = functools.partial(gymnasium.make, 'CartPole-v1')\n"
        "alias = 'os:mkdir'\n"
    )
    yield
    sys.modules.pop("mine", None)


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    "env",
    [
        *("os:mkdir", "this:CartPole-v1", "test.support:unlink", "numpy:save", "sympy:sympify"),
        *("torch.hub:load", "pip._internal.cli.main:main", "vecenv.train:train", "PIL.Image:open"),
        *("gymnasium:make", "gymnasium.wrappers:RecordVideo", "minigrid.benchmark:benchmark"),
        *("mine:mkdir", "mine:os.mkdir", "mine:os.environ.update", "mine:alias", "__main__:x"),
    ],
)
def test_a_file_may_not_name_what_everyone_has(env):
    with pytest.raises(vecenv.InputError, match="a file may not name"):
        trust.check_names(Config(env=env), "theirs.pt", own=())
    assert "this" not in sys.modules


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    "env",
    [
        *("mine:make", "mine:bound", "mine:CartPoleEnv", "minigrid:MiniGrid-Empty-5x5-v0"),
        *("gymnasium.envs.classic_control:CartPoleEnv", "mpe2.simple_spread_v4:parallel_env"),
    ],
)
def test_a_users_own_factory_evaluates_and_resumes(env, capsys):
    folder = train(env, env_kwargs={}, **SMALL).run_dir
    bounded = {"env_kwargs": {"max_steps": 5}} if "minigrid" in env else {}
    assert evaluate(load_agent(folder), episodes=3, **bounded).episodes == 3
    train(run_dir=folder, resume=True, total_timesteps=200, quiet=True)
    said = capsys.readouterr().err.count(f"importing {env.partition(':')[0]!r}")
    assert said == (0 if env.startswith(("gymnasium", "minigrid")) else 2)


def test_no_route_calls_what_a_file_names(capsys):
    main(
        [
            "--mode",
            "sweep",
            "--env",
            "cartpole",
            "--vec",
            "serial",
            "--total-timesteps",
            "2000",
            "--trials",
            "1",
            "--run-dir",
            "s",
        ]
    )
    planted = {"env": "os:mkdir", "env_kwargs": {"path": "made"}}
    contents = torch.load("s/trial-0/checkpoint.pt")
    contents["config"] |= planted
    torch.save(contents, "s/trial-0/checkpoint.pt")
    Path("s/sweep.toml").write_text('env = "os:mkdir"\nenv_kwargs = {path = "made"}')
    for line in (
        "--mode eval --checkpoint s/trial-0",
        "--resume s/trial-0 --total-timesteps 9999",
        "--mode sweep --resume s --trials 2",
        *(f"--mode {mode} --config s/sweep.toml" for mode in ("train", "check", "autotune")),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(line.split())
        assert "a file may not name" in capsys.readouterr().err
    assert not Path("made").exists()
    assert evaluate(load_agent("s/trial-0"), "CartPole-v1", env_kwargs={}, episodes=1).episodes == 1


@pytest.mark.usefixtures("mine")
def test_loading_imports_no_env_and_allocates_only_what_fits():
    file = train("mine:make", **SMALL).run_dir / "checkpoint.pt"
    del sys.modules["mine"]
    load_agent(file)
    assert "mine" not in sys.modules
    contents = torch.load(file)
    contents["config"] |= {"hidden_size": 8192, "lstm_layers": 64}
    torch.save(contents, file)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(vecenv.InputError, match="GiB"):
        patch.setattr("vecenv.train.memory.usable_memory", lambda: 64 << 30)
        load_agent(file)


def test_every_dependency_is_listed():
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.split("[<>=]", line)[0] for line in needs} <= set(trust.DISTRIBUTIONS)


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    "name",
    [
        *("os:mkdir", "mine:mkdir", "gymnasium:make", "gymnasium.wrappers:RecordVideo"),
        *("stable_baselines3.common.monitor:Monitor", "torch:save", "functools:partial"),
    ],
)
def test_a_file_may_not_name_just_anything_as_a_wrapper(name):
    config = Config(wrappers=[{"name": name, "path": "made"}])
    with pytest.raises(vecenv.InputError, match="as its wrappers, but a file may not name"):
        trust.check_names(config, "theirs.pt", own=["env"])
    trust.check_names(config, "theirs.pt", own=["wrappers"])


def test_no_route_calls_a_wrapper_that_a_file_may_not_name(capsys):
    folder = train("CartPole-v1", **SMALL).run_dir
    contents = torch.load(folder / "checkpoint.pt")
    contents["config"]["wrappers"] = ({"name": "torch:save", "f": "made"},)
    torch.save(contents, folder / "checkpoint.pt")
    Path("c.toml").write_text('wrappers = [{name = "torch:save", f = "made"}]')
    for line in (
        f"--mode eval --checkpoint {folder} --env CartPole-v1",
        f"--resume {folder} --total-timesteps 9999",
        "--config c.toml --env CartPole-v1",
    ):
        with pytest.raises(SystemExit, match="2"):
            main(line.split())
        assert "a file may not name" in capsys.readouterr().err
    assert not Path("made").exists()
    assert evaluate(load_agent(folder), wrappers=[], episodes=1).episodes == 1
