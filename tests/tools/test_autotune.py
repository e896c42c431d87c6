"""These envs differ severalfold between settings, so no test here depends on a fine timing."""

import time
from functools import partial

import psutil
import pytest

import vecenv
from tests.envs import Counter, OneLegal, on

SLEEPER = partial(Counter, hook=on("step", partial(time.sleep, 0.05)))


@pytest.fixture(autouse=True)
def _a_short_warm_up(monkeypatch):
    monkeypatch.setattr("vecenv.tools.autotune._MOST_WARM_UP_ROUNDS", 1)


@pytest.mark.slow
def test_envs_that_sleep_get_more_workers_and_nothing_is_left_running(start, monkeypatch):
    monkeypatch.setattr("vecenv.tools.autotune.usable_cores", lambda: 2)
    # However slowly workers start, each candidate is raced.
    monkeypatch.setattr("vecenv.tools.autotune._Search._has_time_to_start", lambda *_: True)
    earlier = set(psutil.Process().children())  # such as multiprocessing's resource tracker
    tuning = vecenv.autotune(SLEEPER, 8, seconds=4)
    assert set(psutil.Process().children()) <= earlier
    assert tuning.best["num_workers"] >= 4
    assert tuning.trials[0]["backend"] == "serial"
    assert 0 < tuning.trials[0]["steps_per_second"] <= 20
    assert start(SLEEPER, 8, **tuning.best).reset().mask.all()


def test_the_memory_cap_rules_settings_out(monkeypatch):
    monkeypatch.setattr("vecenv.tools.autotune.usable_cores", lambda: 2)
    tuning = vecenv.autotune(SLEEPER, 8, seconds=1, max_memory_mb=30)
    assert all("memory cap" in t["skipped"] for t in tuning.trials if t["num_workers"] > 1)
    with pytest.raises(ValueError, match="no setting fits max_memory_mb=1"):
        vecenv.autotune(Counter, 2, backend="multiprocessing", max_memory_mb=1)


def test_settings_that_there_is_no_time_for_are_skipped():
    first, *rest = vecenv.autotune(SLEEPER, 8, seconds=0.01).trials
    assert (first["skipped"], {trial["skipped"] for trial in rest}) == (None, {"out of time"})


def test_a_given_setting_is_held_and_masks_are_obeyed():
    tuning = vecenv.autotune(partial(OneLegal, "info", 5), 4, seconds=1, batch_size=2)
    assert {trial["batch_size"] for trial in tuning.trials} == {2}


@pytest.mark.parametrize("arguments", [{"seconds": 0}, {"max_memory_mb": "1"}, {"batch_size": 9}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        vecenv.autotune(Counter, 4, **arguments)
