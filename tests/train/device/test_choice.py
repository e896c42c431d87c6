from types import SimpleNamespace

import pytest
import torch

import vecenv
from tests.train.device.cases import CASES, NUMBERS
from vecenv.config.settings import Config
from vecenv.train.device.choice import pick_device


@pytest.fixture
def two_gpus(monkeypatch):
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
    monkeypatch.setattr("vecenv.train.device.choice.usable_cores", lambda: 8)
    monkeypatch.setattr(
        "vecenv.train.run.team.pick_device",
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
