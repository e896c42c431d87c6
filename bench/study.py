"""The parts of a study: privileged critics, act_batch, recording, cloning, and a search's jobs.

python -m bench.study [SECTION ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from argparse import Namespace
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import vecenv
from bench.command import options, run_sections
from bench.report import Report
from vecenv.train import Result, evaluate, train
from vecenv.train.demos.recording import record

SEEDS = range(301, 306)  # settings were chosen on seeds 1 to 9


class Tolls(vecenv.JitEnv):
    """Walk to a goal. Each step also pays a toll, which is drawn for the episode and hidden."""

    observation_space = Dict(way=Box(-1, 1, (2,)), hidden=Box(-9, 9, (2,)))
    action_space = Discrete(4)
    state = np.dtype([("way", "f8", (2,)), ("toll", "f8"), ("time", "i8")])
    parameters = {"spread": 3.0}
    max_episode_steps = 100

    def reset(self, rng):
        self.way = rng.uniform(-1, 1, 2)
        self.toll, self.time = self.spread * rng.uniform(-1, 1), 0

    def step(self, action, rng):
        axis, move = action // 2, 0.2 * (action % 2) - 0.1
        self.way[axis] = min(max(self.way[axis] + move, -1.0), 1.0)
        self.time += 1
        arrived = abs(self.way[0]) + abs(self.way[1]) < 0.3
        return float(arrived) - self.toll, self.time == 32

    def observe(self, obs):
        obs["way"] = self.way
        obs["hidden"][0], obs["hidden"][1] = self.toll, self.time / 32


def _train(env: Any, folder: Path, **settings: Any) -> Result:
    return train(env, run_dir=tempfile.mkdtemp(dir=folder), quiet=True, **settings)


def _log(folder: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def _scores(
    title: str, env: Any, folder: Path, testing: dict[str, Any], **settings: Any
) -> tuple[float, float]:
    """The means over the seeds of the final return, and of the last tenth's explained variance."""
    returns, explained = [], []
    for seed in SEEDS:
        result = _train(env, folder, seed=seed, **settings)
        returns.append(evaluate(result.agent, episodes=2000, **testing).mean_return)
        log = _log(result.run_dir)
        explained.append(fmean(x["explained_variance"] for x in log[-len(log) // 10 :]))
    error = stdev(returns) / len(returns) ** 0.5
    print(f"{title}: return {fmean(returns):.2f} ± {error:.2f}; explained {fmean(explained):.2f}")
    return fmean(returns), fmean(explained)


def critic_keys(report: Report, args: Namespace) -> None:
    """The return is measured without the tolls, whose mean is 0."""
    common = {"total_timesteps": 200_000, "num_envs": 64, "hidden_size": 64, "lstm_layers": 0}
    testing = {"env_kwargs": {"spread": 0.0}}
    blind, seeing = (
        _scores(name, "bench.study:Tolls", args.folder, testing, **common, **{name: ["hidden"]})
        for name in ("drop_keys", "critic_keys")
    )
    report.aim("critic_keys: gain in return", seeing[0] - blind[0])
    report.aim("critic_keys: gain in explained variance", seeing[1] - blind[1])


def central_critic(report: Report, args: Namespace) -> None:
    forage = {"total_timesteps": 1_000_000, "num_envs": 64, "hidden_size": 64, "lstm_layers": 0}
    forage |= {"minibatch_size": 1024, "update_epochs": 2, "learning_rate": 3e-3, "gamma": 0.95}
    for env, settings in (("spread", {"native": True}), ("examples.jit_envs:Forage", forage)):
        without, central = (
            _scores(f"{env}, central={x}", env, args.folder, {}, central_critic=x, **settings)
            for x in (False, True)
        )
        report.aim(f"central_critic on {env}: gain in return", central[0] - without[0])


def acting(report: Report, args: Namespace) -> None:
    """Beside `act_seconds` of a run on the same native envs, which also stores the samples."""
    shapes = {
        "CartPole, no memory, width 64": ("CartPole-v1", {"lstm_layers": 0, "hidden_size": 64}),
        "CartPole, LSTM, width 128": ("CartPole-v1", {}),
        "minigrid": ("minigrid", {}),
    }
    for title, (env, settings) in shapes.items():
        for rows in (256, 4096):
            ratios = [_acting_ratio(env, rows, settings, args) for _ in range(args.repeats)]
            report.aim(
                f"act_batch over the trainer: {title}, {rows} rows", median(ratios), at_least=0.5
            )


def _acting_ratio(env: str, rows: int, settings: dict[str, Any], args: Namespace) -> float:
    sizes = {"num_envs": rows, "segment_length": 8, "minibatch_size": 1024, "update_epochs": 1}
    result = _train(env, args.folder, native=True, total_timesteps=130_000, **sizes, **settings)
    trainer = 8 * rows / median(line["act_seconds"] for line in _log(result.run_dir)[1:])
    name, dropped = ("MiniGrid-LavaGapS7-v0", ["mission"]) if env == "minigrid" else (env, [])
    with vecenv.make(name, rows, native=True, backend="serial", drop_keys=dropped) as envs:
        batch, state, times = envs.reset(seed=1), None, []
        for _ in range(130_000 // rows):
            started = time.perf_counter()
            out = result.agent.act_batch(batch.obs, state, first=batch.first)
            times.append(time.perf_counter() - started)
            batch, state = envs.step(out.actions), out.state
    return rows / median(times) / trainer


_ACROBOT = {"native": True, "total_timesteps": 500_000, "num_envs": 64, "hidden_size": 64}


def recording(report: Report, args: Namespace) -> None:
    """Each time is from the first reset to a dataset on disk, with the same agent."""
    agent = _train("Acrobot-v1", args.folder, **_ACROBOT).agent
    ours, theirs = [], []
    for repeat in range(args.repeats):
        started = time.perf_counter()
        steps = record(agent, args.folder / f"ours-{repeat}", 2000).steps
        ours.append(steps / (time.perf_counter() - started))
        theirs.append(_minaris_rate(agent, f"theirs-v{repeat}", args.folder))
    print(f"recording: {median(ours):,.0f} steps/s; Minari's collector {median(theirs):,.0f}")
    report.aim("recording over Minari's collector", median(np.divide(ours, theirs)), at_least=20)


def _minaris_rate(agent: Any, name: str, folder: Path) -> float:
    import minari

    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    env, started = minari.DataCollector(gymnasium.make("Acrobot-v1")), time.perf_counter()
    for seed in range(30):
        obs, state, done = env.reset(seed=seed)[0], None, False
        while not done:
            action, state = agent.act(obs, state)
            obs, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
    with warnings.catch_warnings(action="ignore"):  # that it has no author, and the like
        steps = env.create_dataset(name).total_steps
    return steps / (time.perf_counter() - started)


# The env, the teacher's settings, and those of the clone and of PPO after it.
_CLONED = {
    "Acrobot": ("Acrobot-v1", _ACROBOT, {"native": True}),
    "Pendulum": ("pendulum", {"native": True}, {"native": True}),
    "memory": ("memory", {"vec": "serial"}, {"vec": "serial"}),
}


def cloning(report: Report, args: Namespace) -> None:
    """Each score is a share of the teacher's gain over random play. The worst seed counts."""
    for title, (env, teaching, settings) in _CLONED.items():
        teacher = _train(env, args.folder, **teaching).agent
        untrained = _train(env, args.folder, **settings, total_timesteps=1, learning_rate=0).agent
        low, high = (evaluate(x, episodes=300).mean_return for x in (untrained, teacher))
        record(teacher, demos := args.folder / title, 200)
        clones, lowest = [], []
        for seed in SEEDS[:2]:
            clone = _train(env, args.folder, **settings, seed=seed, demos=demos, total_timesteps=0)
            clones.append(evaluate(clone.agent, episodes=300).mean_return)
            more = {"total_timesteps": 100_000, "eval_every": 4000, "eval_episodes": 50}
            log = _log(train(run_dir=clone.run_dir, resume=True, quiet=True, **more).run_dir)
            lowest.append(min(line["eval_return"] for line in log if "eval_return" in line))
        print(f"{title}: random {low:.4g}, teacher {high:.4g}, clones {clones}, lowest {lowest}")
        report.aim(f"{title}: the clone", (min(clones) - low) / (high - low), at_least=0.9)
        report.aim(f"{title}: PPO's lowest", (min(lowest) - low) / (high - low), at_least=0.5)


def jobs(report: Report, args: Namespace) -> None:
    """Whole commands. Their order decides which trials stop early, so times are per step."""
    for flags in (
        "--env minigrid --vec serial --total-timesteps 60000",
        "--env cartpole --total-timesteps 100000",
        "--env cartpole --native",
    ):
        ratios = [_search(flags, 2, args) / _search(flags, 1, args) for _ in range(args.repeats)]
        report.aim(f"{flags}: the time of two jobs over that of one", median(ratios), at_most=0.6)


def _search(flags: str, count: int, args: Namespace) -> float:
    folder = Path(tempfile.mkdtemp(dir=args.folder))
    command = [sys.executable, "-m", "vecenv", "--mode", "sweep", *flags.split(), "--trials", "8"]
    command += ["--search", '{"learning_rate": {"low": 1e-3, "high": 5e-3}}', "--jobs", str(count)]
    started = time.perf_counter()
    subprocess.run([*command, "--run-dir", folder], check=True, capture_output=True)
    seconds = time.perf_counter() - started
    steps = sum(_log(trial)[-1]["step"] for trial in folder.glob("trial-*"))
    print(f"{flags}, {count} at once: {steps:,} steps in {seconds:.1f} s", flush=True)
    return seconds / steps


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parser = options(__doc__, seconds=0, repeats=3)
        parser.set_defaults(folder=Path(scratch))
        run_sections("study", parser, critic_keys, central_critic, acting, recording, cloning, jobs)
