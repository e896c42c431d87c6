"""The tests that CI runs on macOS use nothing that only Linux has, unless they check for it."""

import ast
import re
import tomllib

import pytest

from tests.processes import ROOT

LINUX_ONLY = re.compile(
    r"/proc/|/sys/|/dev/shm|/bin/(true|false)|unshare|prctl|loopback\.py"
    r"|\bos\.(sched_(?!yield|get_priority)|pipe2|memfd_create|eventfd|pidfd_|waitid|posix_fa)"
    r"|\.(memory_maps|cpu_affinity|cpu_num|io_counters|ionice|rlimit|prlimit|pss|epoll)\b"
    r"|STATUS_SLEEPING|RUSAGE_THREAD|SIGRTMIN"
)
CHECKS_THE_SYSTEM = re.compile(r"hasattr\(|psutil\.(LINUX|MACOS)|sys\.platform|raising=False")
HELPERS = ["tests/conftest.py", "tests/envs.py", "tests/gates.py", "tests/processes.py"]


def files_run_on_macos():
    """Those of cibuildwheel's test command, and of `make portable`."""
    wheels = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    makefile = (ROOT / "Makefile").read_text().replace("\\\n", " ")
    portable = re.search(r"^SUITES \?=(.*)", makefile, re.MULTILINE)[1]
    for name in {*re.findall(r"tests/\S+", f"{wheels['test-command']} {portable}"), *HELPERS}:
        path = ROOT / name
        yield from path.rglob("*.py") if path.is_dir() else [path]


def unchecked_uses(source):
    """What is used by the functions and other top-level statements that make no check."""
    statements = map(ast.unparse, ast.parse(source).body)
    unchecked = (code for code in statements if not CHECKS_THE_SYSTEM.search(code))
    return [found[0] for code in unchecked for found in LINUX_ONLY.finditer(code)]


def test_no_test_that_runs_on_macos_needs_linux():
    uses = {path: unchecked_uses(path.read_text()) for path in files_run_on_macos()}
    assert ROOT / "tests/backends/test_process_faults.py" in uses
    assert {str(path): found for path, found in uses.items() if found} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def test(): return psutil.Process().memory_maps()", [".memory_maps"]),
        ("def test(): return os.pipe2(0), open('/proc/self/maps')", ["os.pipe2", "/proc/"]),
        ("def test(me): return me.memory_maps() if hasattr(me, 'memory_maps') else []", []),
    ],
)
def test_a_use_is_found_unless_its_function_checks_the_system(source, expected):
    assert unchecked_uses(source) == expected
