import sys

import pytest

import vecenv
from tests.loopback import SETTINGS
from tests.processes import ROOT, finish, launch


def test_a_ray_test_refuses_to_run_outside_its_wrapper(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    code, out, _ = finish(launch("-m", "pytest", "-x", "--ray", ROOT / "tests/backends/ray"))
    assert code == 1
    assert "refusing to start: run this through tests/loopback.py" in out


def test_without_ray_installed_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match="pip install ray"):
        vecenv.make("CartPole-v1", backend="ray")
