"""Envs that are already vectorized: what wrapping one costs, and the atari preset beside its peers.

python -m bench.vector
"""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np

from bench.arena import race
from bench.command import options, run_sections
from bench.contenders import ENVPOOL, OURS, Contender, Timer, envpool, random_actions, timed
from bench.report import Report, best, ratio
from bench.workloads import Workload
from vecenv.machine import usable_cores

ALE, GAMES = "ALE", 16


def _games(**settings: Any) -> Any:
    """Its defaults are the standard preprocessing, as are EnvPool's."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("breakout", num_envs=GAMES, **settings)


def _alone(**settings: Any) -> Contender:
    def open_() -> Timer:
        games, rows = _games(**settings), settings.get("batch_size", GAMES)
        actions = random_actions(games.single_action_space, rows)
        games.reset(seed=0)

        def step() -> float:
            _, _, terminated, truncated, _ = games.step(next(actions))
            return rows - np.count_nonzero(terminated | truncated)

        return timed(step)

    return Contender(ALE, " ".join(f"{key}={x}" for key, x in settings.items()), open_)


def _live_rows(envs: Any) -> Timer:
    envs.reset(seed=0)
    actions = random_actions(envs.single_action_space, envs.agents_per_batch)
    return timed(lambda: np.count_nonzero(envs.step(next(actions)).mask))


def _wrapped(threads: int) -> Timer:
    import vecenv

    return _live_rows(vecenv.make(partial(_games, num_threads=threads), 1, backend="serial"))


def _preset(batch: int) -> Timer:
    from vecenv.config.launch import make_envs
    from vecenv.config.settings import configure

    settings = {"env": "BreakoutNoFrameskip-v4", "preset": "atari", "vec": "multiprocessing"}
    pool = {"env_batch_size": batch} if batch < GAMES else {}
    return _live_rows(make_envs(configure(settings | pool | {"num_envs": GAMES})))


def wrapping(report: Report, args: Namespace) -> None:
    """With `make`'s defaults, so each batch is a copy and has its infos."""
    for threads in sorted({1, usable_cores()}):
        mine = Contender(OURS, "serial", partial(_wrapped, threads))
        title = f"ALE's vector env with num_threads={threads}"
        found = race([_alone(num_threads=threads), mine], args.seconds, args.repeats)
        report.aim(f"{title}: time when wrapped", ratio(*report.add(title, found)), at_most=1.1)


def breakout(report: Report, args: Namespace) -> None:
    """Each engine is tried synchronous and pooled, and ALE with its own choice of threads too."""
    contenders = []
    for batch in (GAMES, GAMES // 2):
        contenders += [
            Contender(OURS, f"--preset atari, batches of {batch}", partial(_preset, batch)),
            *(_alone(batch_size=batch, num_threads=threads) for threads in (0, usable_cores())),
            envpool(Workload("", envpool=("Breakout-v5", {})), GAMES, batch),
        ]
    scores = report.add("Breakout", race(contenders, args.seconds, args.repeats))
    for peer in (ALE, ENVPOOL):
        found = ratio(best(scores, OURS), best(scores, peer))
        report.aim(f"Breakout: over {peer}'s best", found, at_least=1)


if __name__ == "__main__":
    run_sections("vector", options(__doc__, seconds=0.4, repeats=31), wrapping, breakout)
