"""Ports built outside the package, against the header alone."""

import ctypes
import subprocess
import threading
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.adapters.test_leaks import assert_flat
from tests.processes import ROOT, eventually, finish, launch

EXAMPLE = ROOT / "examples/native_env/corridor.c"


def build(source, name="port"):
    Path(f"{name}.c").write_text(source)
    flags = ["-std=c11", "-Wall", "-Werror", "-shared", "-fPIC", "-I", vecenv.get_include()]
    subprocess.run(["cc", *flags, f"{name}.c", "-o", f"{name}.so"], check=True)
    return Path(f"{name}.so").resolve()


def corridor(library, symbol="corridor", space=None, **settings):
    space = space or spaces.Discrete(10)
    return partial(vecenv.NativeEnv, library, symbol, space, spaces.Discrete(2), **settings)


def test_the_example_builds_matches_its_original_and_runs():
    code, out, err = finish(launch(EXAMPLE.with_suffix(".py")))
    assert code == 0, err
    assert "the port matches" in out
    assert int(out.split()[-2]) > 4096


def test_the_check_reports_the_first_seed_step_and_field_that_differ():
    right = corridor(build(EXAMPLE.read_text()), max_episode_steps=30)
    wrong = corridor(build(EXAMPLE.read_text()), max_episode_steps=3)
    with pytest.raises(AssertionError, match="seed 5, step 3, truncated: the original gives False"):
        vecenv.check_port(right, wrong, seeds=[5, 6])

    def doubled():
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda r: 2 * r)

    with pytest.raises(vecenv.VecEnvError) as caught:
        vecenv.check_port("CartPole-v1", doubled, seeds=[3])
    assert (caught.value.seed, caught.value.step, caught.value.field) == (3, 1, "rewards")
    with pytest.raises(AssertionError, match=r"step 0, obs\['image'\]\[\d, \d, 0\]"):
        vecenv.check_port("MiniGrid-LavaGapS5-v0", "MiniGrid-LavaGapS7-v0")
    with pytest.raises(AssertionError, match="spaces differ"):
        vecenv.check_port("CartPole-v1", "Acrobot-v1")


def test_the_random_helpers_draw_what_numpy_draws():
    library = build("""#include <vecenv.h>
        int integers(vecenv_rng *r, int low, int high) { return vecenv_integers(r, low, high); }
        double uniform(vecenv_rng *r) { return vecenv_uniform(r, -3, 0.7); }
        void shuffle(vecenv_rng *r, int *items, int n) { vecenv_shuffle(r, items, n); }""")
    c, ours, theirs = ctypes.CDLL(library), np.random.PCG64(1), np.random.default_rng(1)
    c.uniform.restype, rng = ctypes.c_double, ours.ctypes.bit_generator
    # The wide ranges are those in which draws are often rejected.
    for low, high in [(4, 5), (0, 7), (-9, 9), (-(2**31), 2**30), (-(2**31), 2**31 - 1)] * 100:
        assert c.integers(rng, low, high) == theirs.integers(low, high)
        assert c.uniform(rng) == theirs.uniform(-3, 0.7)
        expected = list(range(theirs.integers(0, 20)))
        items = (ctypes.c_int * c.integers(rng, 0, 20))(*expected)
        c.shuffle(rng, items, len(items))
        theirs.shuffle(expected)
        assert list(items) == expected


def test_a_library_that_does_not_fit_is_refused(start):
    source = EXAMPLE.read_text()
    library = build(source + "const char text[64] = {0};")
    for factory, message in [
        (corridor("absent.so"), "cannot load the port 'corridor' from .*absent.so"),
        (corridor(library, "hall"), "undefined symbol: hall|hall.: symbol not found"),
        (corridor(library, "text"), "not a vecenv_port"),
        (corridor(build(source.replace("_ABI", "_ABI + 1"), "new")), "version 3 .* this is 2"),
        (corridor(library, space=spaces.Box(0, 9, (1,))), r"'int64', 8.*'float32', 4"),
        (corridor(library, parameters={"lenght": 3}), "Did you mean 'length'"),
        (corridor(library, parameters={"length": 0}), "env 0: length must be from 1"),
        ([corridor(library), corridor(build(source, "twin"))], "env 1: .*from one port"),
        (corridor(library)(), "an instance of NativeEnv"),
    ]:
        with pytest.raises(ValueError, match=message):
            start(factory, backend="serial", num_workers=1)


def test_an_error_from_a_step_reaches_the_user(make):
    source = EXAMPLE.read_text().replace(
        "if (vecenv_uniform", 'if (move > 0) return "a cliff";\nif (vecenv_uniform'
    )
    envs = make(corridor(build(source)))
    envs.reset()
    envs.step([0])
    with pytest.raises(vecenv.WorkerError, match="a cliff"):
        envs.step([1])


def test_a_mask_in_the_observation_is_delivered_even_if_dropped(start):
    library = build("""#include <vecenv.h>
        static const char *reset(const vecenv_batch *b, size_t env, const double *options) {
            VECENV_AT(int8_t, b->obs[1], env)[env] = 1;
            return NULL;
        }
        static const char *step(const vecenv_batch *b) { b->terminated[0] = 7; return NULL; }
        VECENV_EXPORT const vecenv_port masked = {
            VECENV_ABI, 0,
            (const vecenv_leaf[]){{"a.t", "int64", 8}, {"action_mask", "int8", 2}, {0}},
            (const vecenv_leaf[]){{"", "int64", 8}, {0}}, .reset = reset, .step = step};""")
    space = spaces.Dict(a=spaces.Dict(t=spaces.Discrete(2)), action_mask=spaces.MultiBinary(2))
    settings = {"backend": "serial", "num_workers": 1, "drop_keys": ["action_mask"]}
    envs = start(corridor(library, "masked", space), 2, **settings)
    assert envs.reset().action_mask.tolist() == [[True, False], [False, True]]
    assert envs.step([0, 1]).terminated.tobytes() == b"\1\0"


def test_the_gil_is_released_and_a_second_thread_is_turned_away(start):
    gate = "volatile int gate; static const char *step(const vecenv_batch *batch) {"
    source = EXAMPLE.read_text().replace(
        gate.partition("; ")[2], f"{gate} for (gate = 1; gate;) {{}}"
    )
    library = build(source)
    envs = start(corridor(library), backend="serial")
    envs.reset()
    flag = ctypes.c_int.in_dll(ctypes.CDLL(library), "gate")
    thread = threading.Thread(target=envs.step, args=([0],))
    thread.start()
    try:
        assert eventually(lambda: flag.value)
        with pytest.raises(ValueError, match="another thread"):
            envs._engine.pool.backend.workers[0].adapter.reset(0, {"seed": 1})
    finally:
        flag.value = 0
        thread.join()


def test_native_steps_and_resets_leak_nothing(start):
    envs = start("MiniGrid-LavaGapS5-v0", 2, backend="serial", native=True)

    def work():
        envs.reset(seed=1)
        envs.step([2, 2])

    assert_flat(work)
    with pytest.raises(ValueError, match="read-only"):
        envs.get_attr("state")[0][0] = 99
