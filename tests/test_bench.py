"""The benchmarks count the right things. No speed is asserted here."""

import importlib
import json
import pkgutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import bench
from bench import contenders, learning
from bench.arena import Score
from bench.compare import is_slower
from bench.report import Report, best_peer
from bench.workloads import Workload
from tests.envs import Counter
from tests.processes import finish, launch
from vecenv.train import train


def test_every_benchmark_imports():
    needs_a_peer = {"jax_ppo", "build_pufferlib"}
    names = {module.name for module in pkgutil.iter_modules(bench.__path__)} - needs_a_peer
    assert len([importlib.import_module(f"bench.{name}") for name in names]) > 20


def test_a_slide_is_caught_and_noise_is_not():
    rng = np.random.default_rng(0)

    def alarms(new_rate):
        runs = rng.uniform(0.75, 1.25, (500, 2, 16)) * [[50_000], [new_rate]]
        return np.mean([is_slower(old, new) for old, new in runs])

    assert alarms(35_000) > 0.99
    assert alarms(50_000) < 0.02


def test_a_call_spent_on_a_reset_is_not_counted_as_a_step(monkeypatch):
    monkeypatch.setattr(contenders, "timed", lambda step: step)
    built = []
    work = Workload(lambda: built.append(Counter()) or built[-1])
    step = contenders._gymnasium(work, 3, "SyncVectorEnv")
    counted = sum(step() for _ in range(200))
    real = sum(env.steps for env in built)
    assert real < 550
    assert abs(counted - real) <= 3  # a reset is deducted a call ahead


@pytest.mark.slow
def test_the_suite_runs_on_a_users_env_and_writes_its_results():
    arguments = "--env tests.envs:Counter --num-envs 2 --seconds 0.02 --repeats 2 --out out"
    code, out, err = finish(launch("-m", "bench.throughput", *arguments.split()))
    assert (code, err) == (int("Missed: " in out), "")
    scores = json.loads(Path("out/throughput.json").read_text())["throughput"]["tests.envs:Counter"]
    assert {score["family"] for score in scores} >= {"vecenv", "Gymnasium", "PufferLib", "limit"}
    with_defaults = {score["family"] for score in scores if score["setting"].startswith("defaults")}
    assert with_defaults >= {"vecenv", "Gymnasium", "PufferLib"}
    assert "defaults over Gymnasium's" in Path("out/throughput.md").read_text()
    assert Path("out/throughput.png").exists()


def test_default_settings_copy_and_are_shown_beside_the_best(monkeypatch):
    monkeypatch.setattr(contenders, "_all_real", lambda envs, *_: envs)
    monkeypatch.setattr(contenders, "_less_fillers", lambda _, envs, *__: envs)
    mine, gymnasiums, *_ = contenders.default_settings(Workload(Counter), 1)
    with mine.open() as envs:
        assert envs.reset().obs.flags.owndata
    assert gymnasiums.open().copy

    report = Report()
    scores = [Score("vecenv", mine.setting, [200.0]), Score("vecenv", "serial", [300.0])]
    report.add("both", scores, chart=True)
    report.add("only", scores[:1], chart=True)
    assert "| both | vecenv | 200 (200 to 200) | 300 (300 to 300) | serial |" in report.tables()
    assert "| only | vecenv | 200 (200 to 200) |  |  |" in report.tables()


@pytest.mark.slow
def test_a_short_soak_passes():
    code, out, err = finish(launch("-m", "bench.soak", "--steps", 300_000, "--kills", 6))
    assert code == 0, err
    assert "'close': 1" in out


def test_the_learning_benchmark_resumes_and_forgets_other_settings(monkeypatch):
    small = {"total_timesteps": 256, "num_envs": 2, "hidden_size": 4}
    task, folder = learning.Task("CartPole-v1", small, episodes=2), Path("run")
    settings = asdict(learning.config_of(task, 1))
    train(run_dir=folder, callback=lambda run: run.stop(), quiet=True, **settings)
    first_line = (folder / "metrics.jsonl").read_text()
    assert learning.saved_outcome(task, 1, folder) is None
    outcome = learning.run(task, 1, folder)
    assert (folder / "metrics.jsonl").read_text().startswith(first_line)
    assert (outcome.steps, learning.saved_outcome(task, 1, folder).score) == (256, outcome.score)
    assert learning.saved_outcome(task._replace(settings=small | {"gamma": 0.5}), 1, folder) is None

    monkeypatch.setattr(learning, "DOCS", Path())
    Path("images").mkdir()
    Path("reference").mkdir()
    blocks = (f"<!-- bench.learning{mark} -->\n<!-- end -->\n" for mark in ("", " --popgym"))
    Path("reference/learning.md").write_text("b\n".join(blocks))
    for name in ("Acrobot", "RepeatFirstHard-gru", "CartPole"):
        learning.publish({name: [replace(outcome, best=0.5)]})
    page = Path("reference/learning.md").read_text()
    assert page.index("CartPole-v1") < page.index("Acrobot-v1") < page.index("\nb\n")
    assert "| RepeatFirstHard | not measured | 0.500 (" in page
    assert "mean 490 (missed)" in learning.tables({"CartPole": [outcome]}, targets=True)


def test_the_best_return_is_that_of_a_whole_window_and_not_of_one_lucky_update():
    returns = [None, 0, 1, 5, 4, 4, 9]
    log = [{"step": 32_768 * (i + 1), "episode_return": x} for i, x in enumerate(returns)]
    assert learning.best_return(log) == 4


def test_the_best_peer_is_the_one_that_is_closest_round_by_round():
    ours = Score("vecenv", "", [2, 2, 8])
    higher_median = Score("PufferLib", "", [1, 1.9, 2])
    closer = Score("SuperSuit", "", [1.5, 1.5, 6])
    assert best_peer([ours, higher_median, closer, Score("EnvPool", "", [9, 9, 9])]) is closer
