import json
from types import SimpleNamespace

import pytest
import torch

from vecenv.config.launch import make_envs
from vecenv.config.settings import configure
from vecenv.train import train
from vecenv.train.run.session import Session

SMALL = {"vec": "serial", "num_envs": 4, "hidden_size": 16, "segment_length": 8, "device": "cpu"}


@pytest.fixture(autouse=True)
def _one_thread():
    """These networks are too small for a second thread to help."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def fit():
    """A short, quiet run; returns its result and its logged metrics."""

    def run(env, **settings):
        defaults = {} if settings.get("resume") else SMALL | {"total_timesteps": 96}
        result = train(env, **{"quiet": True} | defaults | settings)
        lines = (result.run_dir / "metrics.jsonl").read_text().splitlines()
        return result, [json.loads(line) for line in lines]

    return run


@pytest.fixture(params=["compiled", "torch"])
def session(request):
    """A run's parts on each path, for tests that drive the loop themselves."""
    engines = []

    def build(env, **settings):
        config = configure(
            SMALL | {"env": "unnamed", "compiled": request.param == "compiled"} | settings
        )
        engines.append(make_envs(config, env))
        run = Session(config, engines[-1])
        name, team = next(iter(run.teams.items()))
        parts = vars(run) | vars(team)  # of its first team, which is usually its only one
        return SimpleNamespace(**parts, collect=lambda: run.collector.collect()[name])

    yield build
    for envs in engines:
        envs.close()
