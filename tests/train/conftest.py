import json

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


class HandDrivenRun:
    """The parts of a run's first policy, which is usually its only one."""

    def __init__(self, session):
        self.envs, self.collector = session.envs, session.collector
        self.config, self.progress = session.config, session.progress
        self.opponents, self.trainer = session.opponents, session.trainers[0]
        self.policy, self.learner = self.trainer.policy, self.trainer.learner
        self.writer = self.trainer.writer

    def collect(self, done=1.0):
        """`done` is the share of the run that is over. By default, any bonus has ended."""
        self.collector.collect()
        return self.trainer.take_batch(done)


@pytest.fixture(params=["compiled", "torch"])
def session(request):
    """A run's parts on each path, for tests that drive the loop themselves."""
    engines = []

    def build(env, **settings):
        config = configure(
            SMALL | {"env": "unnamed", "compiled": request.param == "compiled"} | settings
        )
        engines.append(make_envs(config, env, with_states=config.central_critic))
        return HandDrivenRun(Session(config, engines[-1]))

    yield build
    for envs in engines:
        envs.close()
