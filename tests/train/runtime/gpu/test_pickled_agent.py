"""An agent on a GPU, pickled for a process that may have none."""

import copy
import io
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.train.runtime.gpu.cases import CASES
from vecenv.train import load_agent
from vecenv.train.inference.agent import is_trusted, parts_of

OBS = np.float32([0.1, -0.2, 0.3])


def pickled(agent):
    """The pickle, and the kinds of device that its tensors were on."""
    devices = set()

    class Watching(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, torch.Tensor):
                devices.add(value.device.type)
            return NotImplemented

    with mock.patch("torch.save", torch.serialization.save):  # which the pretended GPU replaces
        Watching(file := io.BytesIO()).dump(agent)
    return file.getvalue(), devices


def policy_of(agent):
    return parts_of(agent)[1][0]


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("case", ["no memory", "own parts"])
def test_a_pickle_holds_only_cpu_tensors_and_acts_alike(fit, case):
    env, settings = CASES[case]
    agent = fit(env, device="cuda", **settings)[0].agent
    policy_of(agent).core.cache = {"unregistered": [torch.ones(2, device="cuda")]}
    data, devices = pickled(agent)
    assert devices == {"cpu"}

    loaded = pickle.loads(data)
    assert parts_of(loaded)[0].device == "cpu"
    assert policy_of(agent).device.type == policy_of(copy.deepcopy(agent)).device.type == "cuda"
    theirs, ours = (x.act(OBS, deterministic=True)[0] for x in (loaded, agent))
    np.testing.assert_allclose(theirs, ours, atol=1e-5)


def test_the_state_of_a_gpus_generator_becomes_a_seed_for_the_cpus(fit):
    agent = fit(CASES["no memory"][0])[0].agent

    def sample_after_pickling(byte):
        state = torch.full((16,), byte, dtype=torch.uint8)  # CUDA's is a seed and an offset
        agent._generator = SimpleNamespace(device=torch.device("cuda"), get_state=lambda: state)
        return pickle.loads(pickle.dumps(agent)).act(OBS)[0].tolist()

    assert sample_after_pickling(1) == sample_after_pickling(1) != sample_after_pickling(2)


@pytest.mark.parametrize("trust", [False, True])
def test_a_pickle_and_a_copy_remember_trust(fit, trust):
    agent = load_agent(fit(CASES["no memory"][0])[0].run_dir, trust=trust)
    copies = agent, copy.deepcopy(agent), pickle.loads(pickle.dumps(agent))
    assert [is_trusted(x) for x in copies] == [trust] * 3
