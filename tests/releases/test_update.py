"""An update gives what release 1's gave.

Each run's update.pt holds a batch of segments, and the metrics and flat parameters that release 1
made of it, from that run's checkpoint and optimiser state, at a learning rate of 0.01.
"""

import pytest
import torch

from tests.processes import ROOT
from tests.releases.record import RUNS, encoder_for
from vecenv.train.learn import ppo
from vecenv.train.model.compiled_network import CompiledNetwork, why_not_compiled
from vecenv.train.model.parts import Parts
from vecenv.train.model.segments import Segments
from vecenv.train.model.torch_network import TorchNetwork
from vecenv.train.saving import checkpoint


@pytest.mark.parametrize("in_c", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_the_same_weights_and_samples_give_the_same_losses_and_new_weights(name, in_c):
    folder = ROOT / "tests/fixtures/release-1/runs" / name
    saved, recorded = checkpoint.load(folder), torch.load(folder / "update.pt")
    policy = saved.policy(saved.policies[0], saved.config, Parts(encoder_for(name)))
    segments = Segments(
        **recorded["segments"], rows=torch.arange(len(recorded["segments"]["live"]))
    )
    compiled = in_c and not why_not_compiled(policy)
    network = CompiledNetwork(policy, 2, 2) if compiled else TorchNetwork(policy)
    learner = ppo.Learner(network, saved.config, segments.live.numel(), 0)
    learner.load_state_dict(saved.training)
    metrics = learner.update(segments.map(torch.Tensor.numpy), learning_rate=0.01)
    assert metrics == pytest.approx(recorded["metrics"], rel=1e-4, abs=1e-6)
    weights = torch.nn.utils.parameters_to_vector(policy.parameters())
    torch.testing.assert_close(weights, recorded["weights"], rtol=1e-5, atol=1e-5)
