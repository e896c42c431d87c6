"""What is copied and waited for on a GPU, counted on a pretended one."""

import pytest
import torch

from tests.train.runtime.gpu.cases import CASES, NUMBERS, PICTURES
from tests.train.runtime.gpu.pretend import GPU, marked, pretended_gpu

pytestmark = pytest.mark.parametrize("session", ["torch"], indirect=True)


def kinds(events):
    return [kind for kind, _ in events]


@pytest.mark.parametrize("case", CASES)
def test_a_step_has_one_copy_each_way_and_an_update_waits_only_for_its_metrics(session, case):
    env, settings = CASES[case]
    with pretended_gpu() as gpu:
        run = session(env, device="cuda", minibatch_size=8, **settings)
        recv = run.envs.recv
        run.envs.recv = lambda: gpu.events.append(("step", 0)) or recv()
        for _ in range(2):
            gpu.events.clear()
            segments = run.collect()
            collecting, gpu.events = gpu.events, []
            run.learner.update(segments, 1e-3)

            # After the last step, one more copy says which segments make the batch.
            steps = kinds(collecting[collecting.index(("step", 0)) :])
            assert steps.count("step") >= 8
            assert steps == ["step", "up", "down"] * steps.count("step") + ["up"]
            updating = kinds(gpu.events)
            after = updating.index("down") + 1
            assert set(updating[: after - 1] + updating[after:]) == {"up"}
            assert len(updating) <= 2 + 2 * len(PICTURES)

        large = (
            *run.writer.storage.data.inputs,
            run.writer.storage.data.state,
            segments.log_probs,
        )
        assert all(map(marked, (*large, run.writer.actor.states)))


def test_observations_go_up_in_their_own_dtype_and_only_actions_and_values_come_back(session):
    with pretended_gpu() as gpu:
        run = session(CASES["images and mixed actions"][0], device="cuda")
        gpu.events.clear()
        run.collect()
    (_, up), (_, down), *_ = gpu.events
    pixels = 4 * (40 * 40 * 3 + 40 * 40 * 2)
    assert pixels < up < pixels + 200
    assert down == 4 * (2 * 8 + 2 * 4 + 4)


def test_the_pretence_notices_each_kind_of_mistake(session):
    with pretended_gpu() as gpu:
        x = session(NUMBERS, device="cuda").policy.hidden.bias.detach()
        with pytest.raises(RuntimeError, match="on the CPU and on the GPU"):
            x + torch.ones(len(x))
        with pytest.raises(TypeError, match="NumPy"):
            x.numpy()
        for mistake in (lambda: int(x.max()), lambda: x[x > 0], lambda: torch.ones(2).to(GPU)):
            gpu.events.clear()
            mistake()
            assert {"down", "wait"} & set(kinds(gpu.events))
