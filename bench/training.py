"""The trainer's speed on MiniGrid beside SB3's, and the time that each needs to reach 0.90.

python -m bench.training [SECTION ...]
"""

import statistics
import tempfile
import time
from argparse import Namespace
from functools import partial
from typing import Any

import gymnasium

from bench.arena import Score
from bench.command import options, run_sections
from bench.contenders import OURS
from bench.learning_tasks import FIVE_SEEDS
from bench.report import Report, ratio
from bench.workloads import minigrid
from vecenv.train import train

STEPS, ENVS, MINIBATCH, EPOCHS, WIDTH = 128, 48, 768, 4, 128
SHARED = {"learning_rate": 2.5e-4, "gamma": 0.95, "ent_coef": 0.025}
POOL = ENVS // 2
GOAL, EPISODES = 0.90, 200


def sb3(recurrent: bool, seed: int) -> Any:
    """On DummyVecEnv, which is SB3's faster class for MiniGrid."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    envs = make_vec_env(lambda: gymnasium.wrappers.FlattenObservation(minigrid()), ENVS, seed)
    sizes = {"n_steps": STEPS, "batch_size": MINIBATCH, "n_epochs": EPOCHS}
    settings = sizes | SHARED | {"seed": seed, "stats_window_size": EPISODES, "device": "cpu"}
    if not recurrent:
        return PPO("MlpPolicy", envs, **settings)
    memory = {"lstm_hidden_size": WIDTH, "shared_lstm": True, "enable_critic_lstm": False}
    return RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=memory, **settings)


def logged(**settings: Any) -> list[dict[str, Any]]:
    """The metrics of a run of the minigrid task, up to the update that reaches the goal."""
    log = []

    def note(metrics: dict[str, Any]) -> None:
        log.append(metrics | {"clock": time.perf_counter()})
        if metrics["episodes"] >= EPISODES and metrics["episode_return"] >= GOAL:
            raise StopIteration

    with tempfile.TemporaryDirectory() as folder:
        try:
            train("minigrid", run_dir=folder, quiet=True, on_update=note, device="cpu", **settings)
        except StopIteration:
            log[-1]["reached"] = True
    return log


def rate(**settings: Any) -> float:
    """Steps a second, the first update aside."""
    return statistics.harmonic_mean(metrics["sps"] for metrics in logged(**settings)[1:])


def speed(report: Report, args: Namespace) -> None:
    sizes = {"segment_length": STEPS, "minibatch_size": MINIBATCH, "update_epochs": EPOCHS}
    alike = partial(rate, **sizes | SHARED, hidden_size=WIDTH, total_timesteps=3 * STEPS * ENVS)
    model = sb3(recurrent=True, seed=1).learn(STEPS * ENVS)  # warm, as ours is

    def theirs() -> float:
        started = time.perf_counter()
        model.learn(STEPS * ENVS, reset_num_timesteps=False)
        return STEPS * ENVS / (time.perf_counter() - started)

    runs = {
        (OURS, "LSTM, synchronous"): alike,
        (OURS, f"LSTM, env_batch_size={POOL}"): partial(alike, env_batch_size=POOL),
        ("SB3", "RecurrentPPO"): theirs,
        (OURS, "the minigrid task with --native"): partial(rate, native=True),
        (OURS, f"no memory, env_batch_size={POOL}"): partial(
            alike, env_batch_size=POOL, lstm_layers=0
        ),
    }
    scores = [Score(*name) for name in runs]
    for _ in range(args.repeats):
        for score, run in zip(scores, runs.values(), strict=True):
            score.rates.append(run())
    _, pooled, peer, native, plain = report.add("training, steps/s", scores)
    report.aim("training: steps/s over RecurrentPPO's", ratio(pooled, peer), at_least=6)
    report.aim("training: time with the LSTM over without", ratio(plain, pooled), at_most=1.6)
    name = "training: --native over RecurrentPPO on the Python env (not like for like)"
    report.aim(name, ratio(native, peer), at_least=30)


def our_seconds(seed: int, native: bool) -> float:
    started = time.perf_counter()
    last = logged(seed=seed, native=native)[-1]
    return last["clock"] - started if "reached" in last else float("inf")


def sb3_seconds(seed: int, most: float) -> float:
    started = time.perf_counter()
    model = sb3(recurrent=False, seed=seed)

    def go_on(*_: Any) -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        reached = len(returns) == EPISODES and statistics.fmean(returns) >= GOAL
        return not reached and time.perf_counter() - started < most

    model.learn(10**9, callback=go_on)
    return min(most, time.perf_counter() - started)


def goal(report: Report, args: Namespace) -> None:
    """Start-up counts, imports aside. An SB3 run that is cut off counts as if it had arrived."""
    logged(native=True, total_timesteps=1)  # torch imports much on first use
    python, native = Score(OURS, "the minigrid task"), Score(OURS, "the same with --native")
    peer = Score("SB3", f"PPO, cut off at {args.cut_off:g} s")
    for seed in FIVE_SEEDS:
        python.rates.append(our_seconds(seed, native=False))
        native.rates.append(our_seconds(seed, native=True))
        peer.rates.append(sb3_seconds(seed, args.cut_off))
    report.add(f"seconds to a mean return of {GOAL}", [python, native, peer])
    report.aim("time to 0.90 over SB3 PPO's", python.median / peer.median, at_most=0.5)
    name = "time to 0.90 with --native over without"
    report.aim(name, native.median / python.median, at_most=0.333)


if __name__ == "__main__":
    parser = options(__doc__, seconds=0, repeats=5)
    parser.add_argument("--cut-off", type=float, default=120, help="seconds for a run of SB3 PPO")
    run_sections("training", parser, speed, goal)
