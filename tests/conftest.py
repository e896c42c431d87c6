import contextlib
import os
import signal

import pytest

import vecenv

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# A shell's background job ignores SIGINT, and so would every script that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--sanitized", action="store_true", help="require the sanitized extension")
    parser.addoption("--port-seeds", type=int, default=2, help="seeds for each check of a port")


def pytest_configure(config):
    if config.getoption("--sanitized") and "sanitized" not in vecenv._C.__file__:
        raise pytest.UsageError(f"{vecenv._C.__file__} is not the sanitized build")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["serial", "multiprocessing"])
def backend(request):
    return request.param


@pytest.fixture
def start():
    """vecenv.make, for engines that are closed when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(vecenv.make(*args, **kwargs))


@pytest.fixture
def make(start, backend):
    """The same, once on each backend."""
    return lambda *args, **kwargs: start(*args, backend=backend, **kwargs)
