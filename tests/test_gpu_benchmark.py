"""What can be shown of `make gpu` without a GPU."""

import re
import shutil
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pytest

from bench import gpu
from tests.processes import ROOT


def test_it_installs_jax_for_cuda():
    makefile = (ROOT / "Makefile").read_text()
    stamp = re.search(r"^gpu:.*(\$\(JAX\)\S+)", makefile, re.MULTILINE)[1]
    requirements = re.search(rf"^{re.escape(stamp)}: (\S+)", makefile, re.MULTILINE)[1]
    assert re.search(r"^jax\[cuda\d+\]", (ROOT / requirements).read_text(), re.MULTILINE)


@pytest.mark.parametrize("finds_gpu", [True, False])
def test_jax_races_on_the_gpu_or_else_the_check_fails(monkeypatch, finds_gpu):
    monkeypatch.setattr(gpu, "race", lambda contenders, *_: [x.setting for x in contenders])
    monkeypatch.setattr(gpu, "ratio", lambda *pair: pair)
    report = Mock(add=lambda _, scores: scores)
    python = Path(shutil.which("true" if finds_gpu else "false"))
    gpu.learners(report, Namespace(jax=python, seconds=0))
    report.aim.assert_any_call("JAX finds the GPU", finds_gpu, at_least=1)
    compared = [x.args[1] for x in report.aim.call_args_list if "both on the GPU" in x.args[0]]
    assert len(compared) == 2 * finds_gpu
    assert all("cuda" in setting for pair in compared for setting in pair)
