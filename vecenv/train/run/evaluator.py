"""Evaluates every so many steps, in envs of its own, and keeps the best agent."""

import contextlib
import math
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vecenv.config.launch import env_factory, make_envs
from vecenv.config.names import env_list, is_unnamed
from vecenv.config.settings import Config
from vecenv.engine.vec_env import engine_of
from vecenv.errors import InputError
from vecenv.native import has_port
from vecenv.train.evaluation.evaluate import (
    default_opponent,
    equal_shares,
    eval_config,
    listed_envs,
    measure,
)
from vecenv.train.evaluation.matches import matches
from vecenv.train.inference.agent import Agent
from vecenv.train.metrics.infos import as_metrics
from vecenv.train.metrics.names import Metrics
from vecenv.train.ranks.base import Ranks
from vecenv.train.run.callbacks import Run, state_of
from vecenv.train.run.saver import Saver
from vecenv.train.saving import checkpoint
from vecenv.train.saving.folder import shown
from vecenv.train.saving.history import logged_updates, number


class Evaluator:
    """Every evaluation has the same seeds, so that their returns compare. Rank 0 plays them."""

    def __init__(self, config: Config, env: Any, saver: Saver, ranks: Ranks) -> None:
        """`env` is the factory of the eval_env, or else of the run's env, if it has no name."""
        assert config.eval_every
        self.every, self.total, self.saver = config.eval_every, config.total_timesteps, saver
        self.last_step, self.ranks = saver.step, ranks
        found: Any = None if ranks.rank else _best_so_far(saver, config)
        self.best_name, self.best = ranks.broadcast(found)
        saver.best_name = self.best_name
        if ranks.rank:
            return
        if env is None and is_unnamed(config.eval_env):
            raise InputError(
                f"the run's eval_env was {config.eval_env}, which cannot be imported: give it again"
            )
        own: dict[str, Any] = {"native": config.native, "vec": config.vec}
        agent = Agent(config, saver.policies)
        if config.eval_env is not None:
            own["native"] = config.native and _all_have_ports(config, config.eval_env, env)
        self.config = eval_config(agent, config.eval_episodes, env or config.eval_env, own)
        with _global_generators_kept():
            self.envs = make_envs(self.config, env, copy=False)
        spec, opponent = engine_of(self.envs).spec, default_opponent(config)
        try:
            for policy, group in zip(saver.policies, spec.groups, strict=True):
                policy.require_spaces(group.spec, with_critic_keys=False, name="the run")
            self.seats = matches(spec, opponent, None) if opponent else []
        except InputError as error:
            self.envs.close()
            raise InputError(f"cannot evaluate in eval_env={config.eval_env!r}: {error}") from None
        entries = listed_envs(self.config, env)
        self.episodes = equal_shares(config.eval_episodes, entries, self.envs, self.seats)

    def __call__(self, run: Run) -> None:
        due = run.step // self.every > self.last_step // self.every or run.step >= self.total
        self.last_step = run.step
        if due:
            state_of(run).best_name = self.best_name
            run.metrics |= self.ranks.broadcast({} if self.ranks.rank else self._evaluate(run))

    def _evaluate(self, run: Run) -> Metrics:
        config = self.config
        with _global_generators_kept():
            result = measure(
                run.agent, self.envs, config.seed, self.episodes, False, (), self.seats
            )
        if result.mean_return > self.best:
            self.saver.write_copy(self.best_name, eval_return=result.mean_return)
            self.saver.make_due()  # so that a kill does not take this update from the log
            self.best = result.mean_return
        return {
            "eval_return": result.mean_return,
            **{f"eval_return/{team}": mean for team, mean in result.teams.items()},
            **{f"eval_{k}": x for k, x in as_metrics(result.infos, config.log_infos).items()},
        }

    def close(self) -> None:
        if not self.ranks.rank:
            self.envs.close()


def _all_have_ports(config: Config, name: str, factory: Any) -> bool:
    """A native run evaluates natively only if it can."""
    if factory is not None:
        return False
    return all(has_port(env_factory(config.updated({"env": x}))) for x in env_list(name) or [name])


def _best_so_far(saver: Saver, config: Config) -> tuple[str, float]:
    """The file for the best agent, and the return to beat.

    It is best.pt, unless that is somebody else's file, such as one that a callback saved, or one
    from the later updates of the run that this was branched from.
    """
    folder = saver.path.parent
    log = logged_updates(folder, saver.progress.update)
    evaluated = {number(metrics, "eval_return") for _, metrics in log}
    file, count = folder / "best.pt", 1
    while (best := _return_in(file, config, evaluated) if file.exists() else -math.inf) is None:
        count += 1
        file = folder / f"best-{count}.pt"
    if count > 1:
        warnings.warn(
            f"{shown(folder / 'best.pt')} does not come from this run's evaluations in this env, "
            f"so it is left as it is. eval_every keeps its best agent in {file.name}",
            stacklevel=2,
        )
    return file.name, best


def _return_in(file: Path, config: Config, evaluated: set[float | None]) -> float | None:
    """The eval_return of a file that this run's evaluations saved, and otherwise None."""
    try:
        saved = checkpoint.load(file)
    except InputError:
        return None
    same_run = all(
        getattr(saved.config, x) == getattr(config, x) for x in ("seed", "init_from", "eval_env")
    )
    score: float | None = saved.training.get("eval_return")
    return score if same_run and score in evaluated else None


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    """Serial envs may draw from these, and so may those that the run trains on."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
