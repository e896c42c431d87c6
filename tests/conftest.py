import contextlib
import gc
import os
import signal
import sys
from collections import Counter

# Torch's threads spin while they wait for each other. On a busy machine, a test with two of them
# can take a hundred times as long. Tests of threads set their own number.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

import vecenv
from tests.gates import limit_only_timed_work
from tests.loopback import two_nodes
from tests.processes import ROOT

os.environ["VECENV_CACHE_DIR"] = str(ROOT / "build/jit-cache")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# Ray runs its workers at a niceness of 15, so on a busy machine they would hardly run at all.
os.environ.setdefault("RAY_worker_niceness", "0")
# The tests start hundreds of interpreters, which should not each compile what they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# A background job ignores SIGINT and nohup SIGHUP, and so would every script that a test signals.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_addoption(parser):
    parser.addoption("--sanitized", action="store_true", help="require the sanitized extension")
    parser.addoption("--ray", action="store_true", help="use the Ray backend, and only that")
    parser.addoption("--port-seeds", type=int, default=2, help="seeds for each check of a port")


def pytest_configure(config):
    if config.getoption("--sanitized") and "sanitized" not in vecenv._C.__file__:
        raise pytest.UsageError(f"{vecenv._C.__file__} is not the sanitized build")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    # The command line adds the current folder, where every later worker would look for each module.
    sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(str(tmp_path))]


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "ray" and not config.getoption("--ray")) or None


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if sampled := item.get_closest_marker("sampled"):
            if sampled.kwargs.get("in_workers") and item.callspec.params["backend"] == "serial":
                continue
            if cases[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.slow)
            cases[item.function] += 1
    # Each engine takes seconds to start on Ray, whose workers are the same as the others'.
    on_ray = [x for x in items if x.path.name == "test_conformance.py" and "[ray" in x.name]
    for place, item in enumerate(on_ray):
        if place % 3:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would scan all that the tests have imported


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["ray"] if metafunc.config.getoption("--ray") else ["serial", "multiprocessing"]
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


@pytest.fixture(scope="session")
def cluster():
    with two_nodes() as nodes:
        yield nodes


@pytest.fixture
def only_timed_work_is_limited(monkeypatch):
    limit_only_timed_work(monkeypatch)


@pytest.fixture
def start():
    """vecenv.make, for engines that are closed when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(vecenv.make(*args, **kwargs))


@pytest.fixture
def make(start, backend):
    """The same, once on each backend."""
    return lambda *args, **kwargs: start(*args, backend=backend, **kwargs)
