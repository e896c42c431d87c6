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
import torch

from bench.arena import Score
from bench.contenders import OURS
from bench.learning import SEEDS
from bench.report import Report, machine
from bench.throughput import options
from bench.workloads import minigrid
from vecenv.train import train

STEPS, ENVS, MINIBATCH, EPOCHS, WIDTH = 128, 48, 768, 4, 128
SHARED = {"learning_rate": 2.5e-4, "gamma": 0.95, "ent_coef": 0.025}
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
    """The metrics of a run of the minigrid preset, up to the update that reaches the goal."""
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


def speed(report: Report, args: Namespace) -> None:
    def our_rate(layers: int) -> float:
        sizes = {"segment_length": STEPS, "minibatch_size": MINIBATCH, "update_epochs": EPOCHS}
        network = {"hidden_size": WIDTH, "lstm_layers": layers, "total_timesteps": 3 * STEPS * ENVS}
        return statistics.harmonic_mean(m["sps"] for m in logged(**sizes | network | SHARED)[1:])

    model = sb3(recurrent=True, seed=1).learn(STEPS * ENVS)  # warm, as ours is

    def their_rate() -> float:
        started = time.perf_counter()
        model.learn(STEPS * ENVS, reset_num_timesteps=False)
        return STEPS * ENVS / (time.perf_counter() - started)

    scores = [Score(OURS, "LSTM"), Score(OURS, "no memory"), Score("SB3", "RecurrentPPO")]
    for _ in range(args.repeats):
        for score, rate in zip(
            scores, (partial(our_rate, 1), partial(our_rate, 0), their_rate), strict=True
        ):
            score.rates.append(rate())
    lstm, plain, theirs = report.add("training, steps/s", scores)
    report.aim("training: steps/s over RecurrentPPO's", lstm.median / theirs.median, at_least=4)
    report.aim("training: time with the LSTM over without", plain.median / lstm.median, at_most=1.6)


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
    mine, theirs = (
        Score(OURS, "the minigrid preset"),
        Score("SB3", f"PPO, cut off at {args.cut_off:g} s"),
    )
    for seed in SEEDS:
        started = time.perf_counter()
        last = logged(seed=seed)[-1]
        mine.rates.append(last["clock"] - started if "reached" in last else float("inf"))
        theirs.rates.append(sb3_seconds(seed, args.cut_off))
    report.add(f"seconds to a mean return of {GOAL}", [mine, theirs])
    report.aim("training: time to 0.90 over SB3 PPO's", mine.median / theirs.median, at_most=0.5)


def main() -> None:
    parser = options(__doc__, seconds=0, repeats=5)
    parser.add_argument("sections", nargs="*", help="speed, goal")
    parser.add_argument(
        "--cut-off", type=float, default=300, help="seconds for each run of SB3 PPO"
    )
    args = parser.parse_args()
    sections = {"speed": speed, "goal": goal}
    if unknown := set(args.sections) - set(sections):
        parser.error(f"no such section: {', '.join(unknown)}")
    print(f"{machine()}; {torch.get_num_threads()} torch threads")
    report = Report()
    for name in args.sections or sections:
        sections[name](report, args)
    report.finish(args.out, "training")


if __name__ == "__main__":
    main()
