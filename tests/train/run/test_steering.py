"""Callbacks, logged infos, periodic evaluation and stopping at a target."""

import json
import os
import random
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import vecenv
from examples.corridor_env import Corridor
from examples.curriculum import Curriculum
from tests.envs import Counter
from tests.processes import ROOT, finish, launch
from tests.train.model.test_own_parts import same, weights
from vecenv.cli import main
from vecenv.train import evaluate, load_agent
from vecenv.train.metrics.names import BOOKKEEPING, METRICS
from vecenv.train.saving import checkpoint

POOL = {"vec": "multiprocessing", "num_envs": 8, "num_workers": 4, "env_batch_size": 2}


def step_of(path):
    return checkpoint.load(path).training["progress"]["step"]


def logged(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


# Which envs a pool of processes gives depends on timing, and so would the steps needed to learn.
SERIAL_POOL = {"vec": "serial", "env_batch_size": 2}


@pytest.mark.parametrize("where", [{}, {"vec": "multiprocessing"}, SERIAL_POOL])
def test_the_curriculum_raises_every_envs_level(fit, where):
    curriculum, levels = Curriculum(), []

    def callback(run):
        curriculum(run)
        levels.append(set(run.envs.get_attr("level")))

    settings = {"num_envs": 8, "segment_length": 16, "total_timesteps": 100_000} | where
    _, metrics = fit(Corridor, callback=callback, **settings)
    assert levels == [{line["level"]} for line in metrics]
    assert metrics[-1]["level"] == 6
    assert metrics[-1]["step"] < 50_000
    # Level 5 takes 10 steps. Among the last 200 episodes, each env may have one of level 4's 8.
    assert max(line["episode_length"] for line in metrics) >= 10 - 8 * (10 - 8) / 200


def test_a_callback_reaches_every_env_of_a_pool_of_processes(fit):
    levels = []

    def callback(run):
        run.envs.set_attr("level", len(levels) + 1)
        levels.append(run.envs.get_attr("level"))

    fit(Corridor, callback=callback, segment_length=16, total_timesteps=600, **POOL)
    assert len(levels) > 2
    assert [list(x) for x in levels] == [[n] * 8 for n in range(1, len(levels) + 1)]


def test_calls_lose_no_step_of_a_pool(session):
    run = session(partial(Counter, delay=0.001), **POOL)
    for _ in range(4):
        segments = run.collect()
        run.envs.set_attr("unused", 1)
        t = segments.rewards - segments.discrete[..., 0] / 8
        assert np.array_equal(t[:, 1:], np.where(segments.dones[:, :-1], 1, t[:, :-1] + 1))


def test_a_callback_logs_saves_and_stops_and_changes_nothing_else(fit, capsys):
    order = []

    def callback(run):
        order.append(("callback", run.step))
        run.log(twice=np.int64(2 * run.step), loss=torch.tensor(0.5), stage="[red]a")
        run.agent.act(np.zeros(4, np.float32))
        evaluate(run.agent, episodes=1)
        if run.step == 32:
            assert run.save("early") == Path("run/early.pt").absolute()
        if run.step == 64:
            run.stop()

    def on_update(metrics):
        order.append(("on_update", metrics["twice"] // 2))

    settings = {"anneal_lr": False, "log_infos": ["x"], "tensorboard": True}
    with pytest.warns(UserWarning, match="'x'"):
        _, metrics = fit(
            "cartpole",
            callback=callback,
            on_update=on_update,
            run_dir="run",
            quiet=False,
            **settings,
        )
    assert order == [("callback", 32), ("on_update", 32), ("callback", 64), ("on_update", 64)]
    assert [(m["twice"], m["loss"], m["stage"]) for m in metrics][1] == (128, 0.5, "[red]a")
    assert (step_of("run/early.pt"), step_of("run")) == (32, 64)
    out = capsys.readouterr().out
    assert all(text in out for text in ("network: compiled", "twice 128", "continue it"))
    plain, metrics = fit("cartpole", anneal_lr=False, total_timesteps=64)
    assert same(weights("run"), weights(plain.run_dir))
    assert metrics[0].keys() == METRICS | BOOKKEEPING - {"learning_rate_scale"}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda run: run.envs.reset(), "the trainer steps"),
        (lambda run: run.envs.close(), "the trainer steps"),
        (lambda run: run.envs.call("nothing"), "nothing"),
        (lambda run: run.log(step=1), "the trainer's own"),
        (lambda run: run.log(x=[1]), "a number or text"),
        (lambda run: run.save("../x"), "a plain file name"),
        (lambda run: run.save("best"), "eval_every keeps best.pt"),
    ],
)
def test_a_misuse_is_named_and_the_run_is_saved(fit, misuse, message):
    with pytest.raises(vecenv.VecEnvError, match=message):
        fit("cartpole", callback=misuse, run_dir="run", eval_every=1000)
    assert step_of("run") == logged("run")[-1]["step"] == 32


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_in_a_callback_is_the_users_own_and_loses_no_update(fit, kind):
    def mine(run):
        run.log(before=1)
        if run.step == 64 and kind is KeyboardInterrupt:
            os.kill(os.getpid(), signal.SIGINT)
        return 1 / (run.step - 64)

    with pytest.raises(kind) as caught:
        fit("cartpole", callback=mine, run_dir="run")
    assert "mine" in [frame.name for frame in traceback.extract_tb(caught.tb)[-2:]]
    assert [(m["step"], m["before"]) for m in logged("run")] == [(32, 1), (64, 1)]
    assert [m["step"] for m in fit(None, run_dir="run", resume=True)[1]] == [32, 64, 96]


class Reporter(gymnasium.Env):
    """Episodes of 2 steps, of which every other succeeds. Only the last infos are true."""

    observation_space = action_space = spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {"is_success": 9}

    def step(self, action):
        self.steps += 1
        if self.steps < 2:
            return 0, 0, False, False, {"is_success": 9, "coins": 9}
        self.episodes += 1
        info = {"is_success": np.bool_(self.episodes % 2), "coins": np.array([3]), "name": "x"}
        return 0, 1, True, False, info | {"episode": {"r": 7, "l": 2}, "no": (x for x in ())}


def test_last_infos_are_averaged_in_training_and_evaluation(fit, backend):
    result, metrics = fit(Reporter, vec=backend, num_envs=1, log_infos=["coins", "episode.l"])
    found = [metrics[-1][k] for k in ("success_rate", "score", "info/coins", "info/episode.l")]
    assert found == [0.5, 7, 3, 2]
    evaluation = evaluate(load_agent(result.run_dir), Reporter, episodes=6, num_envs=2)
    assert evaluation.infos == {"is_success": 4 / 6, "episode.r": 7, "coins": 3, "episode.l": 2}
    assert (evaluation.success_rate, evaluation.score) == (4 / 6, 7)
    resumed = fit(Reporter, run_dir=result.run_dir, resume=True, total_timesteps=97)[1]
    assert resumed[-1]["success_rate"] == 0.5


def test_a_key_that_gives_no_number_is_warned_of_once(fit):
    with pytest.warns(UserWarning, match="log_infos") as caught:
        _, metrics = fit(Reporter, log_infos=["coin", "name"], total_timesteps=400)
    first, second = (str(warning.message) for warning in caught)
    assert "'coins'" in first
    assert first.endswith("Those had: coins, episode.l, episode.r, is_success, name, no")
    assert "'name' is a str, not a number" in second
    assert metrics[-1]["info/coin"] is None


class Dice(gymnasium.RewardWrapper):
    """Its rewards come from every global generator."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.bias = np.random.rand()

    def reward(self, reward):
        return self.bias + random.random() + np.random.rand() + torch.rand(()).item()


@pytest.mark.parametrize("compiled", [True, False])
def test_evaluating_does_not_change_the_training(fit, compiled):
    folders = []
    for every in (None, 50):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        result, metrics = fit(Dice, eval_every=every, total_timesteps=256, compiled=compiled)
        folders.append(result.run_dir)
    assert same(*map(weights, folders))
    assert [m["step"] for m in metrics if "eval_return" in m] == [64, 128, 160, 224, 256]


def test_best_is_the_best_that_was_evaluated_across_a_resume(fit, backend):
    settings = {"eval_every": 256, "eval_episodes": 8, "learning_rate": 0.01, "vec": backend}
    fit("cartpole", total_timesteps=2048, run_dir="run", **settings)
    worse = {"extra_loss": "tests.train.parts:push_left", "anneal_lr": False}
    _, metrics = fit(None, run_dir="run", resume=True, total_timesteps=3072, **worse)
    best = max((m for m in metrics if "eval_return" in m), key=lambda m: m["eval_return"])
    assert step_of("run/best.pt") == best["step"] <= 2048
    assert evaluate(load_agent("run/best.pt"), episodes=8).mean_return == best["eval_return"]


@pytest.mark.parametrize(("every", "metric"), [(None, "recent_return"), (512, "eval_return")])
def test_a_run_stops_when_it_first_reaches_its_target(capsys, every, metric):
    flags = f"--env cartpole --native --vec serial --target-return 60 --eval-every {every}"
    main([*flags.split(), "--run-dir", "run"])
    *earlier, last = (line.get(metric) or 0 for line in logged("run"))
    assert max(earlier) < 60 <= last
    assert "Finished" in capsys.readouterr().out


def test_a_branch_does_not_take_its_parents_later_best_for_its_own(fit):
    def save_early(run):
        if run.metrics["update"] == 1:
            run.save("early")

    settings = {"eval_every": 1024, "eval_episodes": 2, "total_timesteps": 1024}
    fit("cartpole", run_dir="run", callback=save_early, **settings)
    Path("run/early.pt").replace("run/checkpoint.pt")
    with pytest.warns(UserWarning, match=r"best\.pt .* left as it is.* best-2\.pt"):
        _, metrics = fit(None, run_dir="run", resume=True, total_timesteps=64)
    assert (step_of("run/best.pt"), step_of("run/best-2.pt")) == (1024, metrics[-1]["step"])


def test_logged_text_that_is_not_utf8_is_escaped(fit):
    _, metrics = fit("cartpole", callback=lambda run: run.log(level="lv\udcff"))
    assert metrics[-1]["level"] == "lv\\udcff"


def test_a_callbacks_best_is_left_alone_when_eval_every_begins(fit, capsys):
    fit("cartpole", run_dir="run", callback=lambda run: run.save("best"))
    mine, evaluating = Path("run/best.pt").read_bytes(), {"eval_every": 32, "eval_episodes": 2}
    for total in (160, 224):
        with pytest.warns(UserWarning, match=r"best\.pt .* left as it is.* best-2\.pt"):
            _, metrics = fit(
                None, run_dir="run", resume=True, total_timesteps=total, quiet=False, **evaluating
            )
    assert Path("run/best.pt").read_bytes() == mine
    assert step_of("run/best-2.pt") == max(metrics[3:], key=lambda m: m["eval_return"])["step"]
    assert "its best:     run/best-2.pt" in capsys.readouterr().out


@pytest.mark.parametrize("value", ["[/high]", None, [1], float("nan"), 0, 10**400], ids=type)
@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_anything_under_a_known_name_leaves_the_run_whole(fit, monkeypatch, value, on_a_terminal):
    def callback(run):
        run.log(success_rate="high", eval_return="good", score="top", ranks="many", samples="few")
        run.metrics.update(dict.fromkeys(METRICS, value))

    monkeypatch.setattr(sys.stdout, "isatty", lambda: on_a_terminal)
    settings = {"callback": callback, "quiet": False, "target_return": 1e9, "tensorboard": True}
    result, metrics = fit("cartpole", run_dir="run", total_timesteps=128, **settings)
    assert result.recent_return > 0
    assert (metrics[-1]["success_rate"], metrics[-1]["ranks"]) == ("high", "many")
    _, metrics = fit(None, run_dir="run", resume=True, total_timesteps=160)
    assert [m["step"] for m in metrics] == [32, 64, 96, 128, 160]
    main(["--mode", "compare", "--runs", "run"])


def test_the_display_leaves_out_the_bookkeeping(fit, capsys):
    fit("cartpole", quiet=False, callback=lambda run: run.log(mine=1))
    (line, *_) = (x for x in capsys.readouterr().out.splitlines() if x.startswith("step "))
    assert "mine" in line.split()
    assert not BOOKKEEPING & set(line.split())


WANDB_RUNS = """
import os, shutil
from tests.loopback import require_loopback
from vecenv.train import train

require_loopback()
small = dict(vec="serial", num_envs=2, hidden_size=4, wandb=True, quiet=True)

def callback(run):
    run.log(**{f"at_{run.step}_": 1})
    run.save(str(run.step))

train("cartpole", run_dir="run", total_timesteps=128, callback=callback, **small)
shutil.copy("run/64.pt", "run/checkpoint.pt")  # as if it was killed after that checkpoint
train(run_dir="run", resume=True, total_timesteps=192, callback=callback, quiet=True)

os.mkdir("elsewhere")
os.environ.update(WANDB_DIR="elsewhere", WANDB_RUN_ID="mine", WANDB_PROJECT="my-project")
train("cartpole", run_dir="named", total_timesteps=64, **small)
os.mkdir("sweep")
open("sweep/sweep.toml", "w").close()
train("cartpole", run_dir="sweep/trial-0", total_timesteps=64, **small)
del os.environ["WANDB_RUN_ID"]
train(run_dir="named", resume=True, total_timesteps=128, quiet=True)
"""


def test_wandb_gets_each_update_once_obeys_its_variables_and_resumes_the_same_run():
    Path("script.py").write_text(WANDB_RUNS)
    code, _, err = finish(launch(ROOT / "tests/loopback.py", sys.executable, "script.py"))
    assert code == 0, err
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert first.name == second.name == f"run-{Path('run/wandb-id.txt').read_text()}.wandb"
    sent = [
        [step for step in (64, 128, 192) if b"at_%d_" % step in file.read_bytes()]
        for file in (first, second)
    ]
    assert sent == [[64, 128], [192]]
    assert all(name in first.read_bytes() for name in (b"approx_kl", b"hidden_size"))
    named = list(Path("elsewhere/wandb").glob("offline-run-*/*.wandb"))
    assert sorted(file.stem for file in named) == ["run-mine", "run-mine", "run-mine-trial-0"]
    assert all(b"my-project" in file.read_bytes() for file in named)
