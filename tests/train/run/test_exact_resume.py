"""A run of native or JIT envs that is stopped and resumed ends as the unbroken run does."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.processes import eventually, finish, launch
from vecenv.train import train
from vecenv.train.collect.collector import Collector

SMALL = {"num_envs": 6, "segment_length": 8, "hidden_size": 16, "total_timesteps": 2400}
GRID = {"env": "MiniGrid-Empty-Random-5x5-v0", "native": True}
FEED = ["action", "reward"]
LONG = ("workers", "torch", "self-play")  # the mixed test also resumes such runs
CASES = {
    "lockstep": {"env": "CartPole-v1", "native": True, "core": "gru"},
    "a warm-up that ends with the batch": {
        "env": "CartPole-v1",
        "native": True,
        "segment_length": 7,
        "feed": FEED,
    },
    "bonuses": GRID | {"episodic_bonus": 0.1, "exploration_bonus": 0.1, "scale_rare_ids": True},
    "uneven batch": {
        "env": "Pendulum-v1",
        "native": True,
        "batch_size": 64,
        "lstm_layers": 0,
        "feed": FEED,
    },
    "workers": {"env": "examples.jit_envs:Maze", "vec": "multiprocessing", "num_workers": 2},
    "torch": {"env": "tests.jit.envs:Nested", "core": "gru", "compiled": False, "update_epochs": 1},
    "agents that die": {
        "env": "examples.jit_envs:Forage",
        "log_infos": ["eaten"],
        "env_kwargs": {"stamina": 3},
    },
    "teams": {"env": "examples.jit_envs:Forage", "teams": ["red", "blue_0", "blue_1"]},
    "turns": {"env": "tests.jit.envs:Nim", "total_timesteps": 1200, "feed": FEED, "core": "lru"},
    "self-play": {
        "env": "tests.jit.envs:Duel",
        "self_play": True,
        "snapshot_every": 40,
        "feed": FEED,
    },
}


def ending_of(folder):
    """The weights and the optimiser's state, and what was logged apart from times."""
    contents = torch.load(Path(folder, "checkpoint.pt"), weights_only=True)
    policies = contents["teams"].values() if "teams" in contents else [contents]
    weights = [{name: x.tolist() for name, x in policy["weights"].items()} for policy in policies]
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return weights, [
        {k: x for k, x in line.items() if k != "sps" and "seconds" not in k} for line in lines
    ]


def stop_at(*updates):
    return lambda run: run.stop() if run.metrics["update"] in updates else None


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x in LONG)) for x in CASES]
)
def test_a_run_that_is_stopped_many_times_ends_as_an_unbroken_one(case, capsys):
    settings, stops = SMALL | CASES[case], (7,) if case == "workers" else (1, 2, 7, 13, 14, 19)
    train(run_dir="whole", quiet=True, **settings)
    train(run_dir="broken", quiet=True, callback=stop_at(*stops), **settings)
    for _ in stops:
        train(run_dir="broken", resume=True, callback=stop_at(*stops))
    assert ending_of("broken") == ending_of("whole")
    assert "new episodes" not in capsys.readouterr().out


def test_so_does_one_that_moves_to_workers_or_was_saved_only_at_its_start():
    settings = SMALL | CASES["lockstep"]
    train(run_dir="whole", quiet=True, **settings)

    def keep_first_checkpoint(run):
        Path("first").mkdir()
        shutil.copy("moved/checkpoint.pt", "first")
        run.stop()

    train(run_dir="moved", quiet=True, callback=keep_first_checkpoint, **settings)
    train(run_dir="moved", resume=True, quiet=True, num_workers=2, max_restarts=1)
    train(run_dir="first", resume=True, quiet=True)
    assert ending_of("moved")[0] == ending_of("first")[0] == ending_of("whole")[0]


@pytest.mark.parametrize("moment", ["collecting", "callback"])
def test_ctrl_c_waits_until_the_update_and_its_callback_are_done(monkeypatch, moment):
    def curriculum(run):
        if moment == "callback" and armed and run.metrics["update"] == 5:
            os.kill(os.getpid(), signal.SIGINT)
        if run.metrics["update"] == 5:
            run.envs.set_attr("length", 4)

    def interrupted(self, collect=Collector.collect):
        ready = collect(self)
        if moment == "collecting" and armed and self.collections == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return ready

    monkeypatch.setattr(Collector, "collect", interrupted)
    settings, armed = SMALL | {"env": "tests.jit.envs:Corridor", "callback": curriculum}, True
    with pytest.raises(KeyboardInterrupt):
        train(run_dir="broken", quiet=True, **settings)
    armed = False
    train(run_dir="broken", resume=True, quiet=True, callback=curriculum)
    train(run_dir="whole", quiet=True, **settings)
    assert ending_of("broken") == ending_of("whole")


def test_a_run_that_is_killed_ends_as_an_unbroken_one():
    settings = GRID | SMALL | {"total_timesteps": 20_000}
    flags = [f"--{name.replace('_', '-')}={x}" for name, x in settings.items() if name != "native"]
    process = launch(
        "-m", "vecenv", *flags, "--native", "--run-dir=broken", "--checkpoint-seconds=0.01"
    )
    log = Path("broken/metrics.jsonl")
    assert eventually(lambda: log.exists() and log.read_text().count("\n") > 30)
    process.kill()
    finish(process)
    train(run_dir="broken", resume=True, quiet=True, checkpoint_seconds=60)
    train(run_dir="whole", quiet=True, **settings)
    assert ending_of("broken") == ending_of("whole")


def test_a_snapshot_that_does_not_fit_gives_new_episodes_and_a_note(capsys):
    settings = SMALL | CASES["lockstep"] | {"total_timesteps": 96}
    train(run_dir="run", quiet=True, **settings)
    contents = torch.load("run/checkpoint.pt", weights_only=True)
    for number, (changes, reason) in enumerate(
        [
            ({"num_envs": 4}, "num_envs has changed"),
            (
                {"env_kwargs": {"sutton_barto_reward": True}},
                "the snapshot is of envs that were made",
            ),
            ({"native": False}, "only native envs and JitEnvs can be saved"),
            ({"env_batch_size": 3}, "the steps of a pool have no fixed order"),
            ({}, "the checkpoint has no snapshot"),
        ]
    ):
        if not changes:
            del contents["training"]["collecting"]
        (folder := Path(f"copy-{number}")).mkdir()
        torch.save(contents, folder / "checkpoint.pt")
        train(run_dir=folder, resume=True, total_timesteps=200, **changes)
        assert f"the envs begin new episodes, because {reason}" in " ".join(
            capsys.readouterr().out.split()
        )
