import json
import os
import pty
import shutil
import signal
import sys
import tomllib
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage
from PIL import Image

import vecenv
from tests.processes import ROOT, eventually, finish, launch
from vecenv.cli import main
from vecenv.train.saving import checkpoint

DEMO = ROOT / "demo.py"


def run(capfd, line, *more):
    try:
        main([*line.split(), *map(str, more)])
        code = 0
    except SystemExit as exit:
        code = exit.code
    return code, *capfd.readouterr()


@pytest.mark.parametrize(
    ("flags", "summary"),
    [
        ("", "(multiprocessing)"),
        ("--vec serial", "envs in this process (serial)"),
        (
            "--vec multiprocessing --num-envs 48 --num-workers 6 --env-batch-size 8",
            "block (6, 8, 160), policy input (8, 160)",
        ),
    ],
)
def test_the_main_job_runs_and_says_what_to_do_next(capfd, flags, summary):
    code, out, err = run(capfd, f"--env minigrid --mode train --total-timesteps 1500 {flags}")
    assert (code, err) == (0, "")
    (folder,) = Path("runs").iterdir()
    assert summary in out
    assert f"--mode eval --checkpoint {folder}" in out
    assert "\x1b" not in out


def test_eval_needs_only_a_checkpoint(capfd):
    run(capfd, "--env cartpole --total-timesteps 512 --run-dir run")
    code, out, _ = run(
        capfd, "--mode eval --checkpoint run --episodes 7 --num-envs 3 --json --gif a.gif"
    )
    assert (code, json.loads(out)["episodes"]) == (0, 7)
    assert json.loads(out)["mean_return"] > 5
    assert Image.open("a.gif").n_frames > 10
    assert "mean return" in run(capfd, "--mode eval --checkpoint run/checkpoint.pt --vec serial")[1]
    assert "has no effect" in run(capfd, "--mode eval --checkpoint run --gamma 0.5")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-env 4", "Did you mean '--num-envs'"),
        ("--env minigird", "Did you mean 'minigrid'"),
        ("--env CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("--env [bold]x[/]", "'[bold]x[/]' is neither"),
        ("--env nowhere:thing", "No module named 'nowhere'"),
        ("--num-envs 0", "num_envs must be above 0"),
        ("--learning-rate nan", "learning_rate must be a number"),
        ("--num-workers 5 --env-batch-size 8", "num_workers=6"),
        ("--mode eval", "needs --checkpoint"),
        ("--checkpoint run", "--checkpoint is for --mode eval"),
        ("--resume", "needs the run's folder"),
        ("--config absent.toml", "cannot read the config absent.toml"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(capfd, line, message):
    code, out, err = run(capfd, line)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not Path("runs").exists()


def test_a_missing_package_gives_the_install_command(capfd, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert "pip install ale-py" in run(capfd, "--env pong")[2]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.sampled(3)
def test_a_signal_saves_the_run_and_it_resumes(capfd, backend, number, code):
    flags = ("--vec", backend, "--total-timesteps", 10**8, "--run-dir", "my run")
    process = launch(DEMO, *flags, "--num-envs", 4)
    log = Path("my run/metrics.jsonl")
    assert eventually(lambda: log.exists() and log.read_text().count("\n") >= 2)
    assert "still going" in run(capfd, "--resume", "my run")[2]
    os.killpg(process.pid, number)
    returncode, out, err = finish(process)
    assert returncode == code
    assert "--resume 'my run'" in out
    assert "Traceback" not in err
    progress = checkpoint.load("my run").training["progress"]
    assert progress["update"] == log.read_text().count("\n")
    assert run(capfd, f"--total-timesteps {progress['step'] + 1} --resume", "my run")[0] == 0
    assert log.read_text().count("\n") == progress["update"] + 1


def test_a_terminal_gets_the_live_panel_with_the_users_text_intact():
    Path("mine.py").write_text("from tests.envs import Recall\nglobals()['[bold]x'] = Recall")
    ours, theirs = pty.openpty()
    process = launch(DEMO, "--env", "mine:[bold]x", "--total-timesteps", 2000, stdout=theirs)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
        while True:
            screen += terminal.read(4096)
    assert finish(process)[0] == 0
    panel = screen.decode().partition("╭")[2]
    assert all(word in panel for word in ("mine:[bold]x", "left", "steps/s", "entropy", "learning"))


def test_a_checkout_without_the_extension_borrows_the_installed_one():
    shutil.copytree(ROOT / "vecenv", "vecenv", ignore=shutil.ignore_patterns("*.so"))
    Path("site/vecenv").mkdir(parents=True)
    shutil.copy(vecenv._C.__file__, "site/vecenv")
    Path("site/vecenv/__init__.py").write_text("raise ImportError('the wrong package')")
    Path("mine.py").write_text("from gymnasium.envs.classic_control import CartPoleEnv as make")
    arguments = (shutil.copy(DEMO, "."), "--mode", "check", "--env", "mine:make")
    code, out, err = finish(launch(*arguments, env=os.environ | {"PYTHONPATH": "site"}))
    assert (code, err) == (0, "")
    assert "no faults found" in out


def test_a_sweep_prunes_resumes_and_writes_its_best_config(capfd, monkeypatch):
    line = "--mode sweep --env cartpole --hidden-size 8 --vec serial --num-envs 4 --gamma 0.9"
    assert run(capfd, f"{line} --total-timesteps 1280 --trials 3 --run-dir sweep")[0] == 0
    assert "cannot change seed" in run(capfd, "--mode sweep --resume sweep --seed 5")[2]
    assert run(capfd, "--mode sweep --resume sweep --trials 9")[0] == 0
    with monkeypatch.context() as patch:  # a trial that is sure to be below the median
        patch.setattr("vecenv.train.metrics.progress.Progress.recent_return", 0.0)
        assert "trial 9: pruned at" in run(capfd, "--mode sweep --resume sweep --trials 10")[1]
    storage = JournalStorage(JournalFileBackend("sweep/study.log"))
    study = optuna.load_study(study_name="sweep", storage=storage)
    assert len({trial.params["learning_rate"] for trial in study.trials}) == 10
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert {checkpoint.load(f"sweep/trial-{n}").config.num_envs for n in range(10)} == {4}
    best = tomllib.loads(Path("sweep/best.toml").read_text())
    assert best.items() >= (study.best_params | {"gamma": 0.9}).items()
    assert run(capfd, "--config sweep/best.toml --run-dir best")[0] == 0
    last = json.loads(Path("best/metrics.jsonl").read_text().splitlines()[-1])
    assert last["recent_return"] == study.best_value


@pytest.mark.parametrize(
    ("env", "facts"),
    [
        ("minigrid", ["160 bytes", "at 8: observation['image'], uint8 (7, 7, 3)", "reproduces"]),
        ("Taxi-v4", ["action masks  given", "bytes a step"]),
        ("spread", ["agents        3"]),
        ("examples.batched_env:Homing", ["agents        4096"]),
    ],
)
@pytest.mark.sampled(3)
def test_check_describes_a_sound_env(capfd, env, facts):
    code, out, _ = run(capfd, f"--mode check --env {env}")
    assert code == 0
    assert all(fact in out for fact in [*facts, "no faults found"])


FAULTY = """
import os, time, gymnasium, numpy as np

class Env(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, step):
        self.expression = step
        print("an env that prints")

    def reset(self, seed=None, options=None):
        return np.zeros(2), {}

    def step(self, action):
        return eval(self.expression), 0, False, False, {}
"""


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("[0, 0, 0]", "expected shape (2,), got shape (3,)"),
        ("[0, 2]", "holds 2.0, outside its space"),
        ("[0, np.nan]", "holds nan"),
        ("[0, time.time() % 1]", "the same seed and actions gave other results at step 1"),
        ("os._exit(4)", "exited with code 4"),
        ("[0, 0]", None),
    ],
)
@pytest.mark.sampled(3)
def test_check_exits_non_zero_on_a_fault(capfd, monkeypatch, step, fault):
    Path("faulty.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(Path.cwd())
    code, out, _ = run(
        capfd, "--mode check --json --env faulty:Env --env-kwargs", json.dumps({"step": step})
    )
    report = json.loads(out)
    if fault:
        assert code == 1
        assert fault in report["faults"][0]
    else:
        assert code == 0
        assert "declared float32 but comes as float64" in report["notes"][0]


def test_autotunes_flags_can_be_pasted(capfd):
    flags = json.loads(run(capfd, "--mode autotune --env cartpole --seconds 2 --json")[1])["flags"]
    assert f"({flags.split()[1]})" in run(capfd, f"--env cartpole --total-timesteps 1 {flags}")[1]


@pytest.mark.parametrize(("trained", "other"), [("--native", "--no-native"), ("", "--native")])
def test_a_checkpoint_plays_and_renders_alike_on_the_port_and_the_original(capfd, trained, other):
    code, out, _ = run(capfd, f"--env minigrid {trained} --total-timesteps 4000 --run-dir run")
    assert (code, "native envs" in out, "add --native" in out) == (0, bool(trained), not trained)
    evaluate = "--mode eval --checkpoint run --vec serial --episodes 4 --json"
    short = ("--env-kwargs", '{"max_steps": 8}')
    same = run(capfd, f"{evaluate} --gif a.gif", *short)
    assert same == run(capfd, f"{evaluate} --gif b.gif {other}", *short)
    assert json.loads(same[1])["episodes"] == 4
    assert Path("a.gif").read_bytes() == Path("b.gif").read_bytes()


def test_native_is_checked_like_any_env_and_refused_where_there_is_no_port(capfd):
    assert "no faults found" in run(capfd, "--mode check --env pendulum --native")[1]
    code, _, err = run(capfd, "--env Blackjack-v1 --native")
    assert (code, "There are ports of Acrobot" in err) == (2, True)
