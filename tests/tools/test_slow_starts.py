"""An env's first reset and steps may be far slower than the rest, as when Numba compiles them.

The envs here move the tools' clock on instead of sleeping, so no test depends on real time.
"""

import json
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from vecenv.cli import main

CLOCK = SimpleNamespace(now=0.0, perf_counter=lambda: CLOCK.now)


@pytest.fixture(autouse=True)
def _the_envs_clock(monkeypatch):
    for module in ("check_env", "autotune"):
        monkeypatch.setattr(f"vecenv.tools.{module}.time", CLOCK)


class Steady(gymnasium.Env):
    """Its first steps take `slow_steps` seconds each, and the later ones `step_seconds`."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
    slow_steps, first_reset_seconds, step_seconds, nan_at = (), 0.0, 0.002, None

    def __init__(self):
        self.waits = iter(self.slow_steps)

    def reset(self, *, seed=None, options=None):
        CLOCK.now += self.first_reset_seconds + 0.001
        self.t = self.first_reset_seconds = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        CLOCK.now += next(self.waits, self.step_seconds)
        self.t += 1
        return np.float32([np.nan if self.t == self.nan_at else 0]), 0.0, self.t == 400, False, {}


class SlowReset(Steady):
    first_reset_seconds = 25.0


class SlowStep(Steady):
    slow_steps = (25.0,)


class SlowSteps(Steady):
    slow_steps = (0.002, 3.0, 3.0, 0.002, 3.0, 0.5)


class AlwaysSlow(Steady):
    step_seconds = 1.0


def check(factory, *flags):
    main(["--mode", "check", "--vec", "serial", "--env", f"{__name__}:{factory.__name__}", *flags])


@pytest.mark.parametrize("factory", [SlowReset, SlowStep, SlowSteps])
def test_check_plays_on_and_times_the_later_steps(capfd, monkeypatch, factory):
    monkeypatch.setattr(factory, "nan_at", 300)
    with pytest.raises(SystemExit, match="1"):
        check(factory, "--json")
    report = json.loads(capfd.readouterr().out)
    (fault,) = report["faults"]
    assert "nan" in fault and "at step 300" in fault
    assert (report["step_us"], report["reset_us"]) == pytest.approx((2000, 1000))


def test_check_of_an_env_that_stays_slow_ends_and_is_inconclusive(capfd):
    started = CLOCK.now
    check(AlwaysSlow)
    out = capfd.readouterr().out
    assert "inconclusive" in out and "no faults found" not in out
    assert CLOCK.now - started < 25


@pytest.mark.parametrize("factory", [SlowReset, SlowStep, SlowSteps])
def test_autotune_times_the_later_steps_and_keeps_its_time_for_them(factory):
    def tune(env):
        started = CLOCK.now
        (trial,) = vecenv.autotune(env, backend="serial", seconds=2).trials
        return trial["steps_per_second"], CLOCK.now - started

    rate, seconds = tune(factory)
    assert rate == pytest.approx(500)
    slow_start = sum(factory.slow_steps) + factory.first_reset_seconds
    assert seconds - slow_start == pytest.approx(tune(Steady)[1], abs=0.05)
