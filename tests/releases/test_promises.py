"""Programs and files from each release keep working. record.py made the fixtures."""

import json
import shutil
import subprocess
import tomllib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import vecenv
from tests.processes import ROOT
from tests.releases import record
from vecenv.cli import main
from vecenv.config.files import read_toml
from vecenv.config.formats import RUN_FORMAT
from vecenv.config.launch import env_factory
from vecenv.config.settings import configure
from vecenv.train import load_agent, train
from vecenv.train.inference.agent import parts_of
from vecenv.train.saving import checkpoint

FIXTURES = ROOT / "tests/fixtures"
each_release = pytest.mark.parametrize(
    "release", sorted(FIXTURES.glob("release-*")), ids=lambda path: path.name
)
each_run = pytest.mark.parametrize(
    "run",
    sorted(path.parent for path in FIXTURES.rglob("behaviour.json")),
    ids=lambda path: str(path.relative_to(FIXTURES)),
)


def accepts_the_same_calls(old, new):
    """Whether `new` only adds optional parameters, after the positional ones of `old`."""
    positional = [p for p in old if p[1].startswith("POSITIONAL")]
    added = [p for p in new if p not in old]
    return (
        new[: len(positional)] == positional
        and all(p in new for p in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_a_changed_signature_is_noticed():
    old = record.parameters(lambda a, b=1, *, c=2: None)
    assert accepts_the_same_calls(old, record.parameters(lambda a, b=1, d=0, *, c=2: None))
    for broken in (
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, b=1, *, c=3: None,
        lambda a, b=1, *, c=2, d: None,
        lambda a, b=1: None,
    ):
        assert not accepts_the_same_calls(old, record.parameters(broken))


@each_release
def test_every_public_name_signature_and_flag_remains(release):
    old, new = json.loads((release / "interface.json").read_text()), record.interface()
    assert set(old["flags"]) <= set(new["flags"])
    for name, members in old["names"].items():
        assert members.keys() <= new["names"][name].keys(), name
        for member, parameters in members.items():
            if parameters is not None:
                assert accepts_the_same_calls(parameters, new["names"][name][member]), member


@each_run
def test_an_old_agent_acts_and_evaluates_as_it_did(run):
    now = record.behaviour(run, run.name)
    for name, expected in json.loads((run / "behaviour.json").read_text()).items():
        np.testing.assert_allclose(now[name], expected, rtol=1e-4, atol=1e-5, err_msg=name)


@each_run
def test_an_old_run_resumes_with_its_settings_and_log(run):
    folder = shutil.copytree(run, Path("run"))
    encoder = partial(record.encoder_for, run.name)
    train(run_dir=folder, resume=True, encoder=encoder(), total_timesteps=160, quiet=True)
    log = (folder / "metrics.jsonl").read_text()
    assert log.startswith((run / "metrics.jsonl").read_text())
    assert [json.loads(line)["step"] for line in log.splitlines()] == [32, 64, 96, 128, 160]
    before, after = (tomllib.loads((at / "config.toml").read_text()) for at in (run, folder))
    assert after.items() >= (before | {"total_timesteps": 160, "format": RUN_FORMAT}).items()
    assert load_agent(folder, encoder=encoder())


@each_release
def test_an_old_sweep_resumes_and_its_best_config_trains(release, capsys):
    shutil.copytree(release / "sweep", "sweep")
    main(["--mode", "sweep", "--resume", "sweep", "--trials", "3"])
    trials = [line for line in capsys.readouterr().out.splitlines() if line.startswith("trial")]
    assert [line.partition(":")[0] for line in trials] == ["trial 2"]
    assert "gamma" not in trials[0]
    main(["--config", str(release / "sweep/best.toml"), "--run-dir", "best"])
    assert tomllib.loads(Path("best/config.toml").read_text())["gamma"] == 0.9


@each_release
def test_a_port_built_on_an_old_header_plays_as_it_did(release, make):
    port, library = release / "port", Path("corridor.so").resolve()
    command = ["cc", "-shared", "-fPIC", "-I", port, port / "corridor.c", "-o", library]
    subprocess.run(command, check=True)
    env = partial(vecenv.NativeEnv, library, "corridor", Discrete(10), Discrete(2))
    envs = make(env, 4, env_kwargs={"max_episode_steps": 6})
    assert envs.reset(seed=1).obs.tolist() == [4, 7, 7, 6]
    batches = [envs.step([1] * 4) for _ in range(20)]
    assert sum(batch.terminated for batch in batches).tolist() == [2, 2, 1, 4]
    assert sum(batch.truncated for batch in batches).tolist() == [2, 2, 3, 1]
    assert batches[-1].obs.tolist() == [1, 4, 8, 1]


def test_format_3_keeps_each_agents_own_spaces():
    folder = shutil.copytree(FIXTURES / "run-format-3/unequal", Path("run"))
    agent = load_agent(folder)
    for width, action in zip(
        (2, 3), json.loads((folder / "expected.json").read_text()), strict=True
    ):
        np.testing.assert_allclose(agent.act(np.ones(width), deterministic=True)[0], action, 1e-5)
    train(run_dir=folder, resume=True, total_timesteps=192, quiet=True)
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    "expected",
    sorted(FIXTURES.rglob("games.json")),
    ids=lambda path: str(path.parent.relative_to(FIXTURES)),
)
def test_an_old_run_of_a_game_or_of_variable_sizes_plays_as_it_did_and_resumes(expected):
    folder = shutil.copytree(expected.parent, Path(expected.parent.name))
    assert record.games(folder) == pytest.approx(json.loads(expected.read_text()), rel=1e-4)
    before = checkpoint.load(folder).training
    train(run_dir=folder, resume=True, total_timesteps=400, quiet=True)
    after = checkpoint.load(folder).training
    assert before["progress"]["step"] < 400 <= after["progress"]["step"]
    for old, new in zip(before.get("snapshots", ()), after.get("snapshots", ()), strict=False):
        torch.testing.assert_close(new, old)


@each_run
def test_a_saved_config_means_what_its_checkpoint_does(run):
    saved = checkpoint.load(run).config
    assert configure(read_toml(run / "config.toml")) == saved
    written_in = torch.load(run / "checkpoint.pt")["format"]
    assert saved.whole_segments == (written_in < 6)
    if written_in < 4:
        assert (saved.value_init, saved.min_return_std) == ("zero", 0.1)


@pytest.mark.parametrize("env", ["pong", "carracing", "bipedal"])
def test_a_retuned_preset_does_not_reach_an_old_config(env):
    text = (FIXTURES / "release-1/runs/continuous/config.toml").read_text()
    Path("old.toml").write_text(text.replace("Pendulum-v1", env))
    config = configure(read_toml("old.toml"))
    assert (config.preset, config.reward_clip, config.batch_size) == (None, None, None)
    if env == "pong":
        assert env_factory(config)().observation_space.shape == (80, 80)


def test_a_file_with_a_few_settings_takes_todays_defaults():
    Path("mine.toml").write_text('env = "Acrobot-v1"\ngamma = 0.9')
    assert configure(read_toml("mine.toml")) == configure({"env": "Acrobot-v1", "gamma": 0.9})


def test_the_teams_of_release_2_resume_with_the_modules_that_they_trained_with():
    folder = shutil.copytree(FIXTURES / "release-2/runs/teams-with-draws", Path("run"))
    expected = json.loads((folder / "offsets.json").read_text())
    for steps in (200, 300):
        agent = train(run_dir=folder, resume=True, total_timesteps=steps, quiet=True).agent
        config, policies = parts_of(agent)
        offsets = [policy.encoder.module.offset.tolist() for policy in policies]
        assert dict(zip(config.teams, offsets, strict=True)) == expected
