"""A checkpoint with an entry that is missing or damaged is refused, with the file and the entry."""

import math
import shutil
from pathlib import Path

import pytest
import torch

import vecenv
from vecenv.train import load_agent, train

RUNS = {
    "plain": ("Pendulum-v1", {}),
    "torch": ("Pendulum-v1", {"compiled": False}),
    "self-play": ("tests.games:Duel", {"self_play": True}),
    "teams": ("tests.games:Unlike", {"teams": ["cat", "mouse"]}),
}
MISSING = object()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    small = {"vec": "serial", "num_envs": 2, "hidden_size": 4, "total_timesteps": 200}
    for name, (env, settings) in RUNS.items():
        train(env, run_dir=folder / name, quiet=True, **small, **settings)
    return folder


def damage(run, path, value):
    """A copy of the run in "run". A float fills the tensor at `path`; all else replaces it."""
    shutil.copytree(run, "run")
    contents = holder = torch.load("run/checkpoint.pt")
    *outer, last = path
    for key in outer:
        holder = holder[key]
    if value is MISSING:
        del holder[last]
    elif isinstance(value, float):
        holder[last].fill_(value)
    else:
        holder[last] = value
    torch.save(contents, "run/checkpoint.pt")


@pytest.mark.parametrize(
    ("run", "path", "value"),
    [
        ("plain", ["weights", "actor.out.weight"], math.nan),
        ("plain", ["weights", "critic.std"], math.inf),
        ("plain", ["weights", "normalizers.0._extra_state"], math.nan),
        ("plain", ["weights", "normalizers.0._extra_state"], torch.ones(3, 1)),
        ("plain", ["weights", "hidden.bias"], MISSING),
        ("plain", ["weights"], None),
        ("plain", ["encoders"], MISSING),
        ("plain", ["origin"], "text"),
        ("teams", ["teams", "mouse", "weights", "actor.log_std"], math.nan),
        ("teams", ["teams", "cat"], MISSING),
    ],
)
def test_a_damaged_network_is_refused_on_loading(runs, run, path, value):
    damage(runs / run, path, value)
    with pytest.raises(vecenv.InputError, match=rf"run/checkpoint.pt.*'{path[-1]}'"):
        load_agent("run")


@pytest.mark.parametrize(
    ("run", "path", "value", "named"),
    [
        ("plain", ["training"], None, "progress"),
        ("plain", ["training", "optimizer"], MISSING, "optimizer"),
        ("plain", ["training", "optimizer", "state", 0, "exp_avg"], math.nan, "exp_avg"),
        ("torch", ["training", "optimizer", "state", 0, "exp_avg"], torch.ones(1), "exp_avg"),
        ("torch", ["training", "optimizer", "state", 0, "step"], MISSING, "step"),
        ("plain", ["training", "progress", "step"], MISSING, "step"),
        ("plain", ["training", "progress", "update"], "three", "update"),
        ("self-play", ["training", "snapshots"], MISSING, "snapshots"),
        ("self-play", ["training", "snapshots", 0, "hidden.bias"], math.nan, "hidden.bias"),
        ("teams", ["training", "teams", "cat"], MISSING, "cat"),
    ],
)
def test_damaged_training_state_is_refused_on_resuming_but_the_agent_still_loads(
    runs, run, path, value, named
):
    damage(runs / run, path, value)
    before = Path("run/checkpoint.pt").read_bytes()
    with pytest.raises(vecenv.InputError, match=rf"checkpoint.pt cannot be resumed.*{named}"):
        train(run_dir="run", resume=True, total_timesteps=400, quiet=True)
    assert Path("run/checkpoint.pt").read_bytes() == before
    assert train(init_from="run", run_dir="new", total_timesteps=1, quiet=True).agent
