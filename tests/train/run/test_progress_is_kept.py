"""No resume, sweep or shutdown destroys progress."""

import faulthandler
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
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import vecenv
from tests.envs import Counter, on
from tests.processes import finish, launch, script
from vecenv.backends.process.spawn import Launcher
from vecenv.cli import main
from vecenv.train.run.loggers import TensorBoardLog
from vecenv.train.saving import checkpoint
from vecenv.train.saving.folder import locked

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


# Each round forks from one interpreter, which has imported everything. It signals itself just
# before its nth use of a file in the test's folder, which does not depend on the machine's speed.
ROUNDS = """
    import itertools, os, signal, sys
    import vecenv.train.run.session, vecenv.train.experiments.sweep
    from vecenv.cli import main

    def signal_at(nth, number):
        here, uses = os.getcwd(), itertools.count(1)

        def count(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.mkdir"):
                is_ours = os.path.abspath(str(arguments[0])).startswith(here)
                if is_ours and next(uses) == nth:
                    signal.raise_signal(number)

        sys.addaudithook(count)

    for line in sys.stdin:
        nth, number, *flags = line.split()
        if not os.fork():
            os.dup2(os.open("out", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
            signal_at(int(nth), int(number))
            main(flags)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture
def killed_at_random():
    """Runs a command line, and ends it at a seeded moment. Returns its exit code."""

    Path("rounds.py").write_text(textwrap.dedent(ROUNDS))
    server, rng = launch("rounds.py", stdin=subprocess.PIPE), random.Random(0)

    def run(line, most_file_uses):
        number = rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGHUP])
        print(rng.randint(1, most_file_uses), int(number), line, file=server.stdin, flush=True)
        return int(server.stdout.readline())

    yield run
    assert "Traceback" not in finish(server)[2]


# The exit code of a process that one of those signals ended: at once, or after it had saved.
SIGNALLED = {
    *(-number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)),
    *(128 + number for number in (signal.SIGTERM, signal.SIGHUP)),
}


@pytest.mark.slow
def test_a_run_that_is_killed_at_random_moments_only_ever_gains(killed_at_random):
    reached = [0]
    for _ in range(24):
        saved = Path("run/checkpoint.pt").exists()
        line = "--resume run" if saved else f"{TINY} --run-dir run --total-timesteps 100000000"
        assert killed_at_random(f"{line} --checkpoint-seconds 0", 40) in SIGNALLED
        reached.append(updates("run") if Path("run/checkpoint.pt").exists() else 0)
    assert reached == sorted(reached)
    assert len(set(reached)) >= 8
    main(["--resume", "run", "--total-timesteps", str(32 * (reached[-1] + 1))])
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    logged = [json.loads(line)["update"] for line in lines]
    assert logged == list(range(1, reached[-1] + 2))


@pytest.mark.slow
def test_a_sweep_that_is_killed_at_random_moments_loses_no_trial(killed_at_random):
    new = f"{TINY} --gamma 0.9 --total-timesteps 640 --checkpoint-seconds 0 --run-dir sweep"
    reached, kills = {}, 0
    while code := killed_at_random(
        f"--mode sweep --trials 5 {'--resume sweep' if Path('sweep/sweep.toml').exists() else new}",
        20 * (kills + 1),
    ):
        assert code in SIGNALLED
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


def logged_updates(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["update"] for line in lines]


def resume_from(file, fit, folder, total_timesteps):
    """As after a kill: the logs have gone on, and the checkpoint is still `file`."""
    shutil.copy(file, f"{folder}/checkpoint.pt")
    fit(None, run_dir=folder, resume=True, total_timesteps=total_timesteps)


@pytest.mark.parametrize("lines_copied", [0, 2, 4, 6])
def test_a_branch_that_is_killed_and_resumed_logs_each_update_once(fit, monkeypatch, lines_copied):
    def save(run):
        run.save(f"update-{run.metrics['update']}")

    fit("cartpole", run_dir="run", total_timesteps=6 * 32, tensorboard=True, callback=save)
    Path("branch").mkdir()
    shutil.copy("run/update-4.pt", "branch/checkpoint.pt")
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("branch/metrics.jsonl").write_text("".join(lines[:lines_copied]))
    fit(None, run_dir="branch", resume=True, total_timesteps=9 * 32, callback=save)
    drawn = []
    monkeypatch.setattr(
        "vecenv.train.run.loggers.draw_curve", lambda _, points: drawn.extend(points) or b""
    )
    resume_from("branch/update-6.pt", fit, "branch", 8 * 32)
    assert logged_updates("branch") == [*range(1, min(lines_copied, 4) + 1), 5, 6, 7, 8]
    assert [step for step, _ in drawn if step > 4 * 32] == [160, 192, 224, 256]
    assert board_steps("branch") == [160, 192, 224, 256]


def board_steps(folder):
    events = EventAccumulator(folder, {"tensors": 0})
    events.Reload()
    return [event.step for event in events.Tensors("entropy")]


def test_a_kill_before_the_second_checkpoint_leaves_nothing_twice_in_tensorboard(fit):
    def keep_the_first(run):
        if run.step == 32:
            shutil.copy("run/checkpoint.pt", "first.pt")

    fit("cartpole", run_dir="run", tensorboard=True, callback=keep_the_first)
    assert updates("first.pt") == 0
    resume_from("first.pt", fit, "run", 64)
    assert (logged_updates("run"), board_steps("run")) == ([1, 2], [32, 64])


def test_a_new_event_file_is_read_after_one_from_the_same_second(tmp_path):
    TensorBoardLog(tmp_path / "to load its package", steps_done=0).close()
    Path("run").mkdir()
    earlier = Path("run", f"events.out.tfevents.{int(time.time())}.~last-of-its-second")
    earlier.touch()
    TensorBoardLog(Path("run"), steps_done=0).close()
    assert [file == earlier for file in sorted(Path("run").iterdir())] == [True, False]


def test_a_resume_removes_the_updates_that_an_earlier_release_logged_twice(fit):
    fit("cartpole", run_dir="run", total_timesteps=4 * 32)
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    lost = [json.dumps(json.loads(line) | {"entropy": -1}) + "\n" for line in lines[1:3]]
    Path("run/metrics.jsonl").write_text("".join([lines[0], *lost, *lines[1:]]))
    fit(None, run_dir="run", resume=True, total_timesteps=5 * 32)
    assert Path("run/metrics.jsonl").read_text().startswith("".join(lines))
    assert logged_updates("run") == [1, 2, 3, 4, 5]


def test_a_child_that_outlives_a_killed_run_does_not_keep_its_lock():
    process = script("""
        import os, signal
        from pathlib import Path
        from vecenv.train.saving.folder import locked

        with locked(Path("log")):
            if not os.fork():
                print(os.getpid(), flush=True)
                signal.pause()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    child = int(process.stdout.readline())
    try:
        assert process.wait() == -signal.SIGKILL
        with locked(Path("log")) as file:
            assert file.writable()
    finally:
        os.kill(child, signal.SIGKILL)
        finish(process)


def test_a_forked_child_has_no_part_in_the_run_even_as_it_exits():
    code, out, err = finish(script("""
        import os, signal, sys
        from pathlib import Path
        from vecenv import InputError
        from vecenv.train import train
        from vecenv.train.saving.folder import locked

        def handlers():
            return [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]

        def files():
            return {path: path.read_bytes() for path in Path("run").iterdir()}

        def callback(run):
            before = files()
            if not os.fork():
                sys.exit(0 if handlers() == original else 1)  # through all of train's clean-up
            assert os.wait()[1] == 0
            assert files() == before
            try:
                with locked(Path("run/metrics.jsonl")):
                    pass
            except InputError:
                print("locked", flush=True)

        original = handlers()
        small = dict(vec="serial", num_envs=1, hidden_size=4, total_timesteps=64, quiet=True)
        train("cartpole", run_dir="run", callback=callback, **small)
    """))  # fmt: skip
    assert (code, out) == (0, "locked\nlocked\n"), err
    assert logged_updates("run") == [1, 2]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_schedulers_warning_to_the_whole_job_saves_the_run(fit, number):
    def warn_everyone(run):
        if run.step == 64:
            workers = set(run.envs.call("pid"))
            for pid in workers:
                os.kill(pid, number)
            assert set(run.envs.call("pid")) == workers
            assert callable(signal.getsignal(number))  # or it would end pytest itself
            signal.raise_signal(number)

    with pytest.raises(SystemExit, match=str(128 + number)):
        fit(Counter, vec="multiprocessing", num_workers=1, run_dir="run", callback=warn_everyone)
    assert (updates("run"), logged_updates("run")) == (2, [1, 2])
    assert signal.getsignal(number) is signal.SIG_DFL


def test_a_worker_survives_a_warning_that_comes_while_it_starts(start, monkeypatch):
    launch_worker = Launcher.launch

    def launch_and_warn(launcher, arguments):
        process = launch_worker(launcher, arguments)
        process.send_signal(signal.SIGUSR1)
        return process

    monkeypatch.setattr(Launcher, "launch", launch_and_warn)
    assert start(Counter, num_envs=1, backend="multiprocessing").reset().first.all()


def test_the_users_own_handlers_of_those_warnings_stay(fit):
    heard = []

    def callback(run):
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)

    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
    with Path("stacks").open("w") as stacks:
        faulthandler.register(signal.SIGUSR2, stacks, all_threads=False)
        try:
            fit("cartpole", callback=callback)
        finally:
            faulthandler.unregister(signal.SIGUSR2)
            signal.signal(signal.SIGUSR1, before)
    assert len(heard) == Path("stacks").read_text().count("in callback") == 3
