"""--search, --jobs, --seeds and --resume-or-start."""

import importlib
import json
import os
import signal
import sys
import time
import tomllib
from pathlib import Path

import optuna
import psutil
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from tests.envs import Counter
from tests.processes import finish, launch
from tests.train.conftest import SMALL
from vecenv import InputError
from vecenv.cli import main
from vecenv.config.settings import Config
from vecenv.train import train
from vecenv.train.experiments.jobs import first_line, side_by_side

TINY = "--vec serial --num-envs 4 --hidden-size 4 --segment-length 8 --device cpu"


def sweep(search, *flags):
    line = f"--mode sweep --env CartPole-v1 {TINY} --total-timesteps 256 --run-dir s"
    main([*line.split(), "--search", json.dumps(search), *flags])


def trials():
    storage = JournalStorage(JournalFileBackend("s/study.log"))
    return optuna.load_study(study_name="sweep", storage=storage).trials


def config_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def wait_for(condition):
    """pytest's timeout ends a wait that is in vain."""
    while not (found := condition()):
        time.sleep(0.01)
    return found


def test_a_search_draws_any_setting_from_its_range():
    rates = {"low": 1e-4, "high": 1e-2, "log": True}
    search = {
        "feed": [[], ["action"]],
        "learning_rate": rates,
        "update_epochs": {"low": 1, "high": 2},
    }
    sweep(search, "--trials", "4")
    for trial in trials():
        config = config_of(f"s/trial-{trial.number}")
        assert 1e-4 <= config["learning_rate"] == trial.params["learning_rate"] <= 1e-2
        assert (config["update_epochs"], config["search"]) in [(1, {}), (2, {})]
        assert config["gamma"] == Config().gamma
    assert {str(config_of(f"s/trial-{n}")["feed"]) for n in range(4)} == {"[]", "['action']"}


def test_choices_are_each_tried_once_and_a_misfit_does_not_end_the_search(capsys):
    sweep({"preset": [None, "mujoco"], "batch_size": [32, 33]}, "--trials", "4")
    assert capsys.readouterr().out.count("failed: batch_size=33") == 2
    configs = map(config_of, (file.parent for file in Path("s").glob("*/config.toml")))
    assert {(x.get("preset"), x["vf_coef"]) for x in configs} == {(None, 0.5), ("mujoco", 2)}


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"hiden_size": [1]}, "no setting 'hiden_size'.*hidden_size"),
        ({"hidden_size": [0]}, "hidden_size must be above 0"),
        ({"hidden_size": []}, "needs a list of 1 to"),
        ({"hidden_size": 3}, "needs a list of 1 to"),
        ({"hidden_size": {"low": 1.5, "high": 3}}, "a whole number"),
        ({"gamma": {"low": 0.9, "high": 0.1}}, "at most its high"),
        ({"gamma": {"low": 0, "high": 1, "log": True}}, "a low above 0"),
        ({"core": {"low": "a", "high": "b"}}, "not a number"),
    ],
)
def test_a_wrong_search_is_refused(search, message):
    with pytest.raises(InputError, match=f"search: .*{message}"):
        Config(search=search)


def test_a_files_choices_are_checked_like_its_settings(capsys):
    Path("c.toml").write_text('env_kwargs = {path = "made"}\nsearch = {env = ["os:mkdir"]}')
    with pytest.raises(SystemExit):
        main(["--mode", "sweep", "--config", "c.toml"])
    assert "may not name" in capsys.readouterr().err
    assert not Path("made").exists()


class Gated(Counter):
    """In each process it says when it has begun to step, and then waits for the file "go"."""

    def step(self, action):
        Path(f"stepping-{os.getpid()}").touch()
        wait_for(Path("go").exists)
        return super().step(action)


def stepping(count):
    def found():
        pids = [int(file.name.split("-")[1]) for file in Path().glob("stepping-*")]
        return len(pids) >= count and pids

    return wait_for(found)


GATED = f"-m vecenv --env {__name__}:Gated {TINY} --total-timesteps 256 --resume-or-start"


@pytest.mark.slow
def test_a_killed_jobs_trial_is_taken_over_and_none_is_lost_or_repeated():
    line = f"{GATED} --mode sweep --trials 5 --run-dir s".split()
    with_jobs, joined = launch(*line, "--jobs", "2"), launch(*line)
    jobs = set(stepping(3)) - {joined.pid}
    os.kill(jobs.pop(), signal.SIGKILL)
    Path("go").touch()
    (code, out, err), (other_code, other_out, _) = finish(with_jobs), finish(joined)
    assert (code, other_code) == (0, 0), err
    assert "was killed by signal 9" in err
    reports = [x.split(":")[0] for x in (out + other_out).splitlines() if x.startswith("trial")]
    assert sorted(reports) == [f"trial {number}" for number in range(5)]
    assert len({trial.params["gamma"] for trial in trials() if trial.state.is_finished()}) == 5


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_seeds_stop_with_their_parent_and_the_same_command_finishes_them(number):
    line = f"{GATED} --seeds 1 2 --jobs 2 --run-dir r".split()
    parent = launch(*line)
    jobs = list(map(psutil.Process, stepping(2)))
    parent.send_signal(number)
    finish(parent)  # whose output ends only with the jobs'
    psutil.wait_procs(jobs, timeout=1)
    Path("go").touch()
    code, out, err = finish(launch(*line))
    assert code == 0, err
    assert out.count("finished with a mean return") == 2


def test_seeds_make_the_runs_that_each_would_alone_and_compare_them(capsys):
    def env():
        return Counter()

    results = train(env, seeds=[4, 2], run_dir="r", total_timesteps=256, **SMALL)
    alone = train(env, seed=2, total_timesteps=256, quiet=True, **SMALL)
    assert [x.run_dir for x in results] == [Path("r/seed-4"), Path("r/seed-2")]
    obs = Counter().reset()[0]
    assert results[1].agent.act(obs)[1].tolist() == alone.agent.act(obs)[1].tolist()
    assert results[0].agent.act(obs)[1].tolist() != alone.agent.act(obs)[1].tolist()
    assert "95% interval" in capsys.readouterr().out
    assert Path("r/compare.png").exists()
    assert len(Path("r/compare.csv").read_text().splitlines()) == 2
    with pytest.raises(InputError, match="seed-2 already holds a run"):
        train(env, seeds=[3, 2], run_dir="r", **SMALL)
    with pytest.raises(InputError, match="give --seeds again"):
        train(env, resume=True, run_dir="r")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seeds": [1, 1]}, "must differ"),
        ({"seeds": []}, "a list of 1 to"),
        ({"seeds": [-1]}, "seed must be"),
        ({"seeds": [1], "seed": 2}, "either seed or seeds"),
        ({"seeds": [1], "jobs": 0}, "jobs must be"),
        ({"jobs": 2}, "give seeds too"),
        ({"resume_or_start": True}, "needs the run's folder"),
    ],
)
def test_wrong_seeds_are_refused_at_once(arguments, message):
    with pytest.raises(InputError, match=message):
        train("cartpole", **arguments)
    assert not Path("runs").exists()


def test_one_command_starts_a_run_resumes_it_and_then_does_nothing(fit):
    def requeued(**more):
        return fit("CartPole-v1", run_dir="run", resume_or_start=True, native=True, **more)[1]

    assert len(requeued(callback=lambda run: run.stop())) == 1
    log = requeued()
    assert [line["update"] for line in log] == [1, 2, 3]
    assert requeued() == log
    assert "resume_or_start" not in Path("run/config.toml").read_text()


@pytest.mark.slow
def test_a_seed_that_had_not_started_gets_the_settings_of_the_others():
    train("Acrobot-v1", seed=1, run_dir="r/seed-1", total_timesteps=64, quiet=True, **SMALL)
    main(["--resume", "r", "--seeds", "1", "2"])
    assert config_of("r/seed-2") == config_of("r/seed-1") | {"seed": 2}


def test_a_folder_of_seeds_takes_no_run_or_sweep_of_its_own(fit, capsys):
    fit("CartPole-v1", run_dir="r/seed-1")
    for flags in ("", "--resume-or-start", "--mode sweep --resume-or-start"):
        with pytest.raises(SystemExit):
            main(f"--env cartpole {TINY} --run-dir r {flags}".split())
        assert "give --seeds again" in capsys.readouterr().err


def test_a_requeued_run_that_had_reached_its_target_does_nothing(fit):
    settings = {"target_return": 1, "total_timesteps": 10_000, "resume_or_start": True}
    first, second = (fit("CartPole-v1", run_dir="run", **settings)[1] for _ in range(2))
    assert first == second


def test_a_search_passes_an_env_that_raises_but_stops_if_nothing_works(capsys):
    sweep({"env_kwargs": [{"wrong": 1}, {}]}, "--trials", "2")
    assert "failed: env 0 raised in construction" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        sweep({"batch_size": {"low": 1, "high": 7}}, "--run-dir", "hopeless")
    assert capsys.readouterr().out.count("failed: batch_size") == 4


def test_a_job_that_exits_or_raises_is_reported(capfd):
    def imports_again():
        return importlib.import_module("minigrid") and 3

    imports_again()
    functions = {"exits": sys.exit, "raises": lambda: 1 / 0, "returns": imports_again}
    outcomes = dict(side_by_side(functions, jobs=3))
    assert str(outcomes["exits"].error) == "the process of exits exited with code 0"
    assert first_line(outcomes["raises"].error) == "ZeroDivisionError('division by zero')"
    assert outcomes["returns"] == (3, None)
    assert "Overriding" not in capfd.readouterr().err
