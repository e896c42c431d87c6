"""No resume, sweep or shutdown destroys progress."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import textwrap
import time
from functools import partial
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import vecenv
from tests.envs import Counter, on
from tests.processes import finish, launch, script
from vecenv.cli import main
from vecenv.train import checkpoint

TINY = "--env cartpole --vec serial --num-envs 4 --segment-length 8 --hidden-size 8"


def files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def updates(folder):
    return checkpoint.load(folder).training["progress"]["update"]


def test_a_resume_that_trains_nothing_changes_nothing(fit, capsys):
    fit(Counter, run_dir="run")
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 128, "episode_return": 1}\n')
    before = files("run")
    fit(Counter, run_dir="run", resume=True, total_timesteps=32, gamma=0.5, quiet=False)
    assert "nothing was trained or changed" in capsys.readouterr().out
    with pytest.raises(vecenv.WorkerError):
        broken = partial(Counter, hook=on("step", lambda: 1 / 0))
        fit(broken, run_dir="run", resume=True, total_timesteps=999, gamma=0.5)
    assert files("run") | {"curve.png": 0} == before | {"curve.png": 0}


def test_an_older_file_is_not_resumed_over_the_newer(fit):
    fit(Counter, run_dir="run")
    shutil.copy("run/checkpoint.pt", "run/old.pt")
    fit(None, run_dir="run/old.pt", resume=True, total_timesteps=160)
    before = files("run")
    with pytest.raises(vecenv.InputError, match=r"at step 96, would overwrite .* at step 160"):
        fit(None, run_dir="run/old.pt", resume=True, total_timesteps=320)
    assert files("run") == before
    Path("run/checkpoint.pt").write_text("damaged")
    assert len(fit(None, run_dir="run/old.pt", resume=True, total_timesteps=128)[1]) == 4


def test_a_resume_holds_the_folder_before_it_reads_the_checkpoint(fit, monkeypatch):
    fit(Counter, run_dir="run")
    load, refusals = checkpoint.load, []

    def load_while_another_tries(path):
        monkeypatch.setattr(checkpoint, "load", load)
        with pytest.raises(vecenv.InputError, match="in use") as caught:
            fit(None, run_dir="run", resume=True, total_timesteps=320)
        refusals.append(caught)
        return load(path)

    monkeypatch.setattr(checkpoint, "load", load_while_another_tries)
    fit(None, run_dir="run", resume=True, total_timesteps=128)
    assert (len(refusals), updates("run")) == (1, 4)


def test_a_run_that_came_and_went_during_start_up_is_not_overwritten(fit):
    def slow_start():
        if not Path("run").exists():
            fit("cartpole", run_dir="run")
        return Counter()

    with pytest.raises(vecenv.InputError, match="already holds a run"):
        fit(slow_start, run_dir="run")
    assert checkpoint.load("run").config.env == "cartpole"


@pytest.mark.parametrize("event", ["init", "step"])
@pytest.mark.parametrize("run_dir", ["run", None])
def test_a_run_is_saved_though_its_env_changes_directory(fit, tmp_path, event, run_dir):
    (tmp_path / "elsewhere").mkdir()
    env = partial(Counter, hook=on(event, partial(os.chdir, tmp_path / "elsewhere")))
    result, metrics = fit(env, run_dir=run_dir)
    assert len(metrics) == updates(result.run_dir) == 3
    assert not list((tmp_path / "elsewhere").iterdir())


def test_a_first_save_that_fails_names_the_file_and_leaves_the_folder_usable(fit):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    code, _, err = finish(script(f"""
        import resource
        from vecenv.cli import main
        import vecenv.train.run.session
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, {limits[1]}))  # as a full disk would
        main("{TINY} --run-dir run".split())
    """))  # fmt: skip
    assert code == 1
    assert "run/checkpoint.pt" in err
    assert len(fit("cartpole", run_dir="run")[1]) == 3


# Each round forks from one interpreter, which has imported everything, and is killed by the test.
ROUNDS = """
    import os, sys
    import vecenv.train.run.session, vecenv.train.sweep
    from vecenv.cli import main

    for line in sys.stdin:
        if not (pid := os.fork()):
            os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
            main(line.split())
            os._exit(0)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def killed_at_random():
    """Runs a command line, and ends it at a seeded moment. Returns its exit code."""

    Path("rounds.py").write_text(textwrap.dedent(ROUNDS))
    server, rng = launch("rounds.py", stdin=subprocess.PIPE), random.Random(0)

    def run(line, most_seconds):
        print(line, file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        time.sleep(rng.random() * most_seconds)
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGHUP]))
        return int(server.stdout.readline())

    yield run
    assert "Traceback" not in finish(server)[2]


def test_a_run_that_is_killed_at_random_moments_only_ever_gains(killed_at_random):
    reached = [0]
    while len(reached) < 30 or len(set(reached)) < 8:
        saved = Path("run/checkpoint.pt").exists()
        line = "--resume run" if saved else f"{TINY} --run-dir run --total-timesteps 100000000"
        assert killed_at_random(f"{line} --checkpoint-seconds 0", 0.25) not in (0, 1, 2)
        reached.append(updates("run") if Path("run/checkpoint.pt").exists() else 0)
    assert reached == sorted(reached)
    main(["--resume", "run", "--total-timesteps", str(32 * (reached[-1] + 1))])
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    logged = [json.loads(line)["update"] for line in lines]
    assert logged == list(range(1, reached[-1] + 2))


def test_a_sweep_that_is_killed_at_random_moments_loses_no_trial(killed_at_random):
    new = f"{TINY} --gamma 0.9 --total-timesteps 1600 --checkpoint-seconds 0 --run-dir sweep"
    reached, kills = {}, 0
    while code := killed_at_random(
        f"--mode sweep --trials 5 {'--resume sweep' if Path('sweep/sweep.toml').exists() else new}",
        0.03 * (kills + 1),  # soon enough for a fast machine, and in the end for a slow one
    ):
        assert code not in (1, 2)
        kills += 1
        now = {file: updates(file) for file in Path("sweep").glob("*/checkpoint.pt")}
        assert all(now[file] >= count for file, count in reached.items())
        reached = now
    storage = JournalStorage(JournalFileBackend("sweep/study.log"))
    study = optuna.load_study(study_name="sweep", storage=storage)
    assert kills > 2
    assert len(list(Path("sweep").glob("*/checkpoint.pt"))) == 5
    assert not any("gamma" in trial.params for trial in study.trials)
    assert repr(study.best_params["ent_coef"]) in Path("sweep/best.toml").read_text()


def test_a_sweep_resumes_past_optunas_lock_and_half_a_line(capsys):
    main(f"--mode sweep {TINY} --total-timesteps 320 --trials 1 --run-dir sweep".split())
    Path("sweep/study.log.lock").symlink_to("sweep/study.log")
    Path("sweep/best.toml").unlink()
    with Path("sweep/study.log").open("a") as journal:
        journal.write('{"op_code": 4, "wor')
    main(["--mode", "sweep", "--resume", "sweep", "--trials", "1"])
    assert Path("sweep/best.toml").exists()
    main(["--mode", "sweep", "--resume", "sweep", "--trials", "2"])
    assert "trial 1: return" in capsys.readouterr().out
