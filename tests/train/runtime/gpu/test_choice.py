from types import SimpleNamespace

import pytest
import torch

import vecenv
from tests.train.runtime.gpu.cases import CASES, NUMBERS
from vecenv.config.settings import Config
from vecenv.train import load_agent
from vecenv.train.model.policy import Policy
from vecenv.train.runtime.device import is_available, pick_device

LAUNCHERS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


@pytest.fixture
def two_gpus(monkeypatch):
    for name in LAUNCHERS:
        monkeypatch.delenv(name, raising=False)
    answers = {"is_available": True, "device_count": 2, "current_device": 1}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (("auto", False), "cpu"),
        (("auto", True), "cuda:1"),
        (("cpu", True), "cpu"),
        (("cuda:0", False, 1), "cuda:0"),
        (("cuda", False, 0), "cuda:0"),
        (("auto", True, 3), "cuda:1"),
    ],
)
def test_ranks_take_the_gpus_in_turn(two_gpus, asked, expected):
    assert pick_device(*asked) == torch.device(expected)


@pytest.mark.parametrize(
    ("variables", "current", "expected"),
    [
        ({}, 0, 0),
        *(({name: "1"}, 0, 1) for name in LAUNCHERS),
        ({"LOCAL_RANK": "2"}, 0, 0),
        ({"LOCAL_RANK": "0", "SLURM_LOCALID": "1"}, 0, 0),
        ({"LOCAL_RANK": "-1", "SLURM_LOCALID": "1"}, 0, 1),
        ({"LOCAL_RANK": ""}, 0, 0),
        ({"LOCAL_RANK": "0"}, 1, 1),
    ],
)
def test_ranks_that_work_apart_take_the_gpus_in_turn_unless_the_program_chose(
    two_gpus, monkeypatch, variables, current, expected
):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert pick_device("cuda", False) == pick_device("auto", True) == torch.device("cuda", expected)
    assert pick_device("cuda:0", False).index == 0


def test_a_rank_loads_an_agent_onto_its_own_gpu(fit, request, monkeypatch):
    fit(NUMBERS, run_dir="run", total_timesteps=1)
    request.getfixturevalue("two_gpus")
    targets = []
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(Policy, "to", lambda policy, target: targets.append(target) or policy)
    monkeypatch.setenv("LOCAL_RANK", "1")
    load_agent("run", device="cuda")
    assert targets == [torch.device("cuda:1")]


def test_the_refusal_of_a_missing_gpu_gives_the_remedy(fit, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(vecenv.InputError, match="Pass --device cpu, or device='cpu'"):
        fit(NUMBERS, device="cuda")
    assert [is_available(x) for x in ("cuda", "cuda:0", "cpu", "auto")] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("version", "works"), [("2.4.0", False), ("2.9.1", False), ("2.10.0", True), ("2.13.0+x", True)]
)
def test_mps_is_refused_on_a_torch_that_lacks_its_kernels(monkeypatch, version, works):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", version)
    assert is_available("mps") == works
    if not works:
        with pytest.raises(vecenv.InputError, match=f"torch 2.10 or later, and this is {version}"):
            pick_device("mps", True)


def test_a_device_that_is_not_there_is_named(two_gpus, monkeypatch):
    with pytest.raises(vecenv.InputError, match="the last CUDA device here is cuda:1"):
        pick_device("cuda:2", True)
    for name, module in (("cuda:0", torch.cuda), ("mps", torch.backends.mps)):
        monkeypatch.setattr(module, "is_available", lambda: False)
        with pytest.raises(vecenv.InputError, match=f"is {name}, but .* no (CUDA|MPS) device"):
            pick_device(name, True)
    assert pick_device("auto", True).type == "cpu"


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:0\n", "mps:0", "CUDA", 0])
def test_another_name_is_refused(name):
    with pytest.raises(vecenv.InputError, match="device must be"):
        Config(device=name)


@pytest.mark.parametrize("session", ["compiled"], indirect=True)
@pytest.mark.parametrize(
    ("env", "settings", "expected"),
    [
        (NUMBERS, {}, False),
        (NUMBERS, {"hidden_size": 512, "segment_length": 512, "minibatch_size": 2048}, True),
        (*CASES["images and mixed actions"], True),
        (*CASES["own parts"], True),
    ],
)
def test_auto_wants_a_gpu_only_for_large_work(session, monkeypatch, env, settings, expected):
    asked = []
    monkeypatch.setattr("vecenv.train.model.description.usable_cores", lambda: 8)
    monkeypatch.setattr(
        "vecenv.train.run.session.pick_device",
        lambda *args: asked.append(args) or torch.device("cpu"),
    )
    session(env, device="auto", **settings)
    assert asked == [("auto", expected, None)]


def test_a_run_too_large_for_the_gpu_is_refused(fit, two_gpus, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**27)
    )
    with pytest.raises(vecenv.InputError, match=r"on cuda:1 needs about .* hidden_size=2048"):
        fit(NUMBERS, device="cuda", hidden_size=2048)
