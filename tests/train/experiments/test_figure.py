"""A comparison's statistics, its figure and its tables."""

import csv
import itertools
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from tests.train.experiments.test_compare import write_run
from vecenv.cli import main
from vecenv.train.experiments.comparison import compare
from vecenv.train.saving.history import Event, write_events

ENVS, CORES = ("cartpole", "pendulum", "doorkey"), ("lstm", "gru")


@pytest.fixture
def scores():
    """Of envs by cores by seeds. Each named task has settings of its own."""
    final = np.random.default_rng(0).normal(size=(3, 2, 8)) * np.reshape([1, 50, 900], (3, 1, 1))
    for (env, core, seed), score in np.ndenumerate(final):
        own = {"env": ENVS[env], "core": CORES[core], "seed": seed, "gamma": 0.9 + env / 100}
        write_run(f"{env}/{core}/seed-{seed}", score / 10, **own)
    return final


def interval(samples, statistic):
    found = stats.bootstrap(samples, statistic, n_resamples=20_000, method="percentile", rng=1)
    return found.confidence_interval


def test_the_intervals_and_the_interquartile_mean_are_scipys(scores):
    def iqm(*by_env, axis=-1):
        return stats.trim_mean(np.concatenate(by_env, axis), 0.25, axis)

    found = compare([Path("runs")], "recent_return")
    for group, own in zip(found.groups, scores.reshape(6, 8), strict=True):
        assert group.scores == pytest.approx(own)
        expected = interval([own], np.mean)
        assert (group.low, group.high) == pytest.approx(expected, abs=0.03 * np.ptp(expected))
    logged = np.concatenate([scores / 10, scores], 2)  # each run's first value, and its last
    lows, highs = (f(logged, axis=(1, 2), keepdims=True) for f in (np.min, np.max))
    assert list(found.aggregates) == ["core=lstm", "core=gru"]
    for core, aggregate in enumerate(found.aggregates.values()):
        for own, figures in (
            (scores, aggregate[:3]),
            ((scores - lows) / (highs - lows), aggregate[3:]),
        ):
            assert figures[0] == pytest.approx(iqm(*own[:, core]))
            expected = interval(list(own[:, core]), iqm)
            assert figures[1:] == pytest.approx(expected, abs=0.04 * np.ptp(expected))


def test_a_method_that_lacks_an_env_has_no_mean_across_them():
    for env, core, seed in itertools.product(ENVS[:2], CORES, (1, 2)):
        if (env, core) != ("pendulum", "gru") and (env, seed) != ("pendulum", 2):
            write_run(f"{env}-{core}-{seed}", seed, env=env, core=core, seed=seed)
    found = compare([Path("runs")], "recent_return")
    assert list(found.aggregates) == ["core=lstm"]
    assert found.aggregates["core=lstm"].iqm_low is None
    assert ["no runs in pendulum" in found.notes[0], "more seeds" in found.notes[1]] == [True] * 2


def test_every_format_is_written_and_a_name_stays_text_in_each(capsys):
    names = ["=1+$\\frac{$<b>&\x07", "_hidden$x$"]
    for (number, env), seed in itertools.product(enumerate(names), (1, 2)):
        write_run(f"{number}-{seed}", seed + number, env=env, seed=seed)
    files = [f"out.{suffix}" for suffix in ("png", "pdf", "svg", "csv", "json")]
    main(["--mode", "compare", "--runs", "runs", "--json", "--output", *files])
    table = json.loads(Path("out.json").read_text())
    assert table == json.loads(capsys.readouterr().out)
    assert [(x["env"], x["scores"], x["iqm"]) for x in table] == [
        (names[0], [10, 20], 20),
        (names[1], [20, 30], 20),
    ]
    with Path("out.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["env"] for row in rows] == ["'=1+$\\frac{$<b>&?", "_hidden$x$"]
    assert [float(row["mean"]) for row in rows] == [15, 25]
    texts = set(ElementTree.parse("out.svg").getroot().itertext())
    assert {"=1+$\\frac{$<b>&?", "_hidden$x$", "all runs (2 seeds)"} <= texts
    assert Path("out.pdf").read_bytes().startswith(b"%PDF")
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_a_method_names_every_difference_within_its_env():
    for env, core in itertools.product(ENVS[:2], CORES):
        rate = 0.1 if (env, core) == ("cartpole", "gru") else 0.001
        write_run(f"{env}-{core}", 1, env=env, core=core, learning_rate=rate)
    found = compare([Path("runs")], "recent_return")
    assert found.groups[0].label == "env=cartpole core=gru learning_rate=0.1"
    assert not found.aggregates


def test_a_dataset_for_each_env_is_one_method_and_other_data_is_no_seed():
    for number, (env, data) in enumerate(itertools.product(ENVS[:2], (None, "a", "a"))):
        evaluations = {"eval_every": 100 + number}  # which do not change recent_return
        write_run(str(number), 1, env=env, seed=number, demos=data and f"{number}/a", **evaluations)
        if data:
            write_events(Path("runs", str(number)), [Event(0, "demos", "data", f"a-{env}")])
    assert list(compare([Path("runs")], "recent_return").aggregates) == ["demos=None", "demos=yes"]
    write_events(Path("runs/1"), [Event(0, "demos", "data", "a-again")])
    assert len(compare([Path("runs")], "recent_return").groups) == 5


def test_a_sweeps_trials_and_a_run_with_no_update_are_left_out():
    for name in ("run", "sweep/trial-0", "clone"):
        write_run(name, 1)
    Path("runs/clone/metrics.jsonl").write_text("")
    found = compare([Path("runs")], "recent_return")
    assert [Path(x).name for group in found.groups for x in group.runs] == ["run"]
    assert found.notes == ["runs/clone is left out, as it has made no update"]
