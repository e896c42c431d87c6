"""Compiled code is kept between runs, and is never stale."""

import linecache
import textwrap
from pathlib import Path

import pytest

from tests.processes import finish, script
from vecenv.jit import cache
from vecenv.jit.definition import Definition
from vecenv.jit.sources import Sources

SOURCE = """
import types
import numpy as np
from gymnasium.spaces import Box, Discrete
import vecenv

tools = types.ModuleType("tools")
tools.OFFSET = 101
config = types.SimpleNamespace(inner=types.SimpleNamespace(speed=102))
TABLE, COSTS, UNUSED = np.array([103, 0]), {"wall": 104}, 900

def deeper(extra=105):
    return extra + 106

def adder(amount):
    return lambda: amount + deeper()

helper = adder(107)

class Parent(vecenv.JitEnv):
    SIZE = 108
    def value(self):
        return 109

class Sum(Parent):
    observation_space = Box(0, 9999, (1,), np.int64)
    action_space = Discrete(2)
    state = np.dtype([("x", "i8")])

    def __init__(self):
        self.own = 110

    @property
    def more(self):
        return sum([111 for _ in range(1)])

    def value(self):
        return super().value() + self.SIZE + self.own + self.more

    def reset(self, rng):
        self.x = self.value() + helper() + tools.OFFSET + config.inner.speed
        self.x += TABLE[0] + COSTS["wall"]

    def step(self, action, rng):
        if action:
            print(np.arange(action, 2))
            raise ValueError("too large", self.x)
        return 0.0, False

    def observe(self, obs):
        obs[0] = self.x

    def render(self):
        return 901
"""
TOTAL = sum(range(101, 112))


def run_cell(source, name="<cell>"):
    """As a notebook does: there is no file, and the class is in `__main__`."""
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    exec(compile(source, name, "exec"), names := {"__name__": "__main__"})
    return names


def digest_of(source, name="<cell>"):
    env = run_cell(source, name)["Sum"]()
    sources = Sources(env, Definition(env))
    assert not sources.opaque
    return sources.build


@pytest.mark.parametrize("edit", [*((str(x), "7") for x in range(101, 112)), ('"i8"', '"i4"')])
def test_an_edit_to_anything_that_the_methods_read_changes_the_digest(edit):
    assert digest_of(SOURCE.replace(*edit)) != digest_of(SOURCE)


@pytest.mark.parametrize(
    ("line", "before", "after"),
    [
        ("CELL(self.x)", "import numba; CELL = numba.uint8", "import numba; CELL = numba.int64"),
        ("getattr(tools, 'FAR')", "tools.FAR = 1", "tools.FAR = 2"),
    ],
)
def test_so_does_an_edit_to_what_they_read_in_roundabout_ways(line, before, after):
    source = SOURCE.replace("obs[0] = self.x", f"obs[0] = {line}")
    assert digest_of(source + before) != digest_of(source + after)


def test_envs_share_code_that_the_digest_cannot_see_into(start):
    source = SOURCE.replace("obs[0] = self.x", "obs[0] = ABS(-self.own)")
    source = source.replace("self.own = 110", "self.own, self.action_space = 110, Discrete(2)")
    source += "import ctypes; ABS = ctypes.CDLL(None).labs; ABS.argtypes = [ctypes.c_long]"
    envs = start(run_cell(source)["Sum"], 2, backend="serial", num_workers=1)
    assert envs.reset().obs.ravel().tolist() == [110, 110]


def test_other_edits_do_not():
    edited = "\n\n" + SOURCE.replace("900", "7").replace("901", "7")
    edited = edited.replace("        return 109", "        # a remark\n        return 109")
    assert digest_of(edited, "<another cell>") == digest_of(SOURCE)


def test_a_cell_that_is_run_again_or_a_changed_global_is_compiled_again(start):
    names = run_cell(SOURCE)
    first = start(names["Sum"], 2, timeout=0.5 * 60)
    names["TABLE"][0] += 1000
    assert start(names["Sum"], backend="serial").reset().obs.item() == TOTAL + 1000
    assert first.reset().obs.ravel().tolist() == [TOTAL] * 2
    assert start(run_cell(SOURCE)["Sum"], backend="serial").reset().obs.item() == TOTAL


def test_a_later_run_compiles_nothing_until_a_helper_is_edited(monkeypatch):
    monkeypatch.setenv("VECENV_CACHE_DIR", "cache")
    ending = """
        import sys
        with vecenv.make(Sum, backend="serial") as envs:
            print(envs.reset().obs.item(), "vecenv.jit.compiler" in sys.modules)
            try:
                envs.step([1])
            except vecenv.WorkerError as error:
                assert f"ValueError: ('too large', {envs.buffers.obs.item()})" in str(error), error
    """

    def run(source):
        code, out, err = finish(script(source + textwrap.dedent(ending)))
        assert (code, err) == (0, "")
        *words, printed = out.split()
        assert printed == "[1]"  # like the error's number, it needs Python objects
        return words

    assert run(SOURCE) == [str(TOTAL), "True"]
    assert run(SOURCE) == [str(TOTAL), "False"]
    assert run(SOURCE.replace("106", "206")) == [str(TOTAL + 100), "True"]


def test_a_damaged_file_is_made_again_and_a_folder_that_cannot_be_written_gives_a_warning(
    monkeypatch,
):
    monkeypatch.setenv("VECENV_CACHE_DIR", "cache")
    assert cache.read_or_make("key", lambda: b"first") == b"first"
    assert cache.read_or_make("key", lambda: b"second") == b"first"
    file = Path("cache/key.jit")
    file.write_bytes(file.read_bytes()[:-1])
    assert cache.read_or_make("key", lambda: b"third") == b"third"
    assert cache.read_or_make("key", lambda: b"fourth") == b"third"
    monkeypatch.setenv("VECENV_CACHE_DIR", "cache/key.jit/below")
    with pytest.warns(UserWarning, match="Set VECENV_CACHE_DIR"):
        assert cache.read_or_make("key", lambda: b"fifth") == b"fifth"


def test_only_the_latest_files_are_kept(monkeypatch):
    monkeypatch.setenv("VECENV_CACHE_DIR", "cache")
    for key in range(205):
        cache.read_or_make(str(key), lambda: b"code")
    assert len(list(Path("cache").iterdir())) == 200


def test_the_python_form_needs_no_numba():
    source = "import sys; sys.modules['numba'] = None\n" + SOURCE
    source += "print(Sum.as_python().reset()[0].item())\nvecenv.make(Sum, backend='serial')"
    _, out, err = finish(script(source))
    assert out == f"{TOTAL}\n" and "needs a package: pip install numba" in err
