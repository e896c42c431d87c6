import os
import sys
from pathlib import Path

import pytest

import vecenv
from tests.loopback import RANK_SETTINGS, SETTINGS, require_rank_settings
from tests.processes import ROOT, finish, launch


def test_a_ray_test_refuses_to_run_outside_its_wrapper(monkeypatch):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    code, out, _ = finish(launch("-m", "pytest", "-x", "--ray", ROOT / "tests/backends/ray"))
    assert code == 1
    assert "refusing to start: run this through tests/loopback.py" in out


def test_where_no_namespace_is_allowed_the_wrapper_runs_no_command(monkeypatch, tmp_path):
    Path("unshare").write_text("#!/bin/sh\necho not permitted >&2\nexit 1\n")
    Path("unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    code, _, err = finish(launch(ROOT / "tests/loopback.py", "touch", "ran"))
    assert (code, err, Path("ran").exists()) == (1, "not permitted\n", False)


@pytest.mark.parametrize("name", [*RANK_SETTINGS, "MASTER_ADDR"])
def test_a_rank_refuses_to_start_with_a_setting_that_leaves_the_loopback(monkeypatch, name):
    for each, value in (RANK_SETTINGS | {"MASTER_ADDR": "127.0.0.1"}).items():
        monkeypatch.setenv(each, value)
    require_rank_settings()
    monkeypatch.setenv(name, "other")
    with pytest.raises(RuntimeError, match="refusing to start"):
        require_rank_settings()


def test_without_ray_installed_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match="pip install ray"):
        vecenv.make("CartPole-v1", backend="ray")
