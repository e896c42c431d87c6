"""Plays an agent, and writes its episodes as a Minari dataset."""

import contextlib
import copy
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.factories import Registered
from vecenv.config.launch import env_factory, make_envs
from vecenv.config.names import env_list
from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.rows.arrays import pack_rows
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.demos.reading import TEAM_KEY
from vecenv.train.demos.writing import DatasetWriter, Episode
from vecenv.train.evaluation.evaluate import checked_eval_config
from vecenv.train.evaluation.matches import moves
from vecenv.train.evaluation.quotas import MAX_EPISODE_STEPS, endless, shares_of
from vecenv.train.inference.agent import Agent, parts_of, policy_index
from vecenv.train.runtime.isolation import torch_threads
from vecenv.train.runtime.seeds import recording_seed
from vecenv.validation import require_int

_NATIVE_ENVS = 256  # with fewer, Python's work for each batch outweighs the envs' and the agent's


class Recorded(NamedTuple):
    episodes: int
    steps: int
    mean_return: float


def record(
    agent: Agent,
    folder: Path,
    episodes: int,
    *,
    env: Any = None,
    deterministic: bool = False,
    team: str | None = None,
    settings: dict[str, Any] | None = None,
    trust: bool = False,
) -> Recorded:
    """The agent plays every seat. `env` and `settings` are as for `evaluate`."""
    episodes, group = require_int("episodes", episodes), policy_index(agent, team)
    trained, settings = parts_of(agent)[0], settings or {}
    config = checked_eval_config(agent, episodes, env, settings, trust)
    factory = None if isinstance(env, str) else env
    own = {"seed": recording_seed(trained.seed)}
    if config.native and not env_list(config.env):
        own["num_envs"] = min(episodes, _NATIVE_ENVS)
    config = config.updated(own | settings)
    with _in_place_of(folder) as partial, make_envs(config, factory, copy=False) as envs:
        spec = engine_of(envs).spec.groups[group].spec
        with contextlib.closing(DatasetWriter(partial, spec)) as writer, torch_threads(1):
            returns = []
            for episode in _play(agent, envs, config.seed, deterministic, group, episodes):
                writer.add(episode)
                returns.append(episode.rewards.sum())
            writer.finish(folder, _about(config, group, is_named=factory is None))
    return Recorded(writer.episodes, writer.steps, fmean(returns))


@contextlib.contextmanager
def _in_place_of(folder: Path) -> Iterator[Path]:
    """A new folder, which takes the name of `folder` only if all goes well."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty: choose a new folder for the dataset")
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".recording-", dir=folder.absolute().parent))
    except OSError as error:
        raise InputError(f"cannot write a dataset to {folder}: {error.strerror}") from None
    try:
        (partial := scratch / "dataset").mkdir()
        yield partial
        partial.replace(folder)
    finally:
        shutil.rmtree(scratch)


def _about(config: Config, group: int, is_named: bool) -> dict[str, Any]:
    """More metadata. Minari can rebuild only a registered env with its own observations."""
    about = {"algorithm_name": "vecenv PPO", "description": f"Episodes of {config.env}"}
    if config.teams:
        about[TEAM_KEY] = config.teams[group]
    if not is_named or config.drop_keys or env_list(config.env):
        return about
    if isinstance(factory := env_factory(config), Registered):
        spec = copy.deepcopy(factory.spec)
        spec.kwargs |= config.env_kwargs
        spec.max_episode_steps = spec.kwargs.pop("max_episode_steps", spec.max_episode_steps)
        with contextlib.suppress(TypeError, ValueError):  # such as an entry point that is a class
            about["env_spec"] = spec.to_json()
    return about


def _play(
    agent: Agent, envs: VecEnv, seed: int, greedy: bool, group: int, episodes: int
) -> Iterator[Episode]:
    """Each row's first few, or in a game each env's, so that short episodes are not favoured."""
    spec = engine_of(envs).spec.groups[group].spec
    rows = envs.num_envs * spec.agents_per_env
    sharing = spec.agents_per_env if spec.agents else 1  # the rows that have one quota
    remaining, open_episodes = shares_of(episodes, rows // sharing), _OpenEpisodes(spec, rows)
    waited, patience = 0, MAX_EPISODE_STEPS * envs.num_agents / envs.agents_per_batch
    for _, shares, actions in moves(agent, envs, seed, greedy):
        batch, waited = shares[group], waited + 1
        for row, episode in open_episodes.add_outcomes(batch):
            if remaining[row // sharing]:
                remaining[row // sharing] -= 1
                waited = 0
                yield episode
        if not remaining.any():
            return
        if waited > patience:
            raise endless()
        wanted = batch.acting & (remaining[batch.ids // sharing] > 0)
        open_episodes.add_actions(batch, wanted, pack_rows(spec.actions, actions[group]))


class _OpenEpisodes:
    """Each row's episode so far. With turns, a step's reward is all that came before the next."""

    def __init__(self, spec: SpaceSpec, rows: int) -> None:
        self.lengths, self.has_masks = np.zeros(rows, np.int64), False
        self.obs = np.zeros((rows, 2, *spec.obs.shape), spec.obs.dtype)
        self.actions = np.zeros((rows, 2, *spec.actions.shape), spec.actions.dtype)
        self.masks = np.zeros((rows, 2, spec.mask_size), np.bool_)
        self.rewards = np.zeros((rows, 2))

    def add_actions(self, batch: Batch, wanted: NDArray[np.bool_], actions: NDArray[Any]) -> None:
        ids = batch.ids[wanted]
        steps = self.lengths[ids]
        if steps.max(initial=0) + 2 > self.rewards.shape[1]:  # this step, and a final observation
            self.obs, self.actions = _doubled(self.obs), _doubled(self.actions)
            self.masks, self.rewards = _doubled(self.masks), _doubled(self.rewards)
        self.obs[ids, steps], self.actions[ids, steps] = batch.obs[wanted], actions[wanted]
        self.masks[ids, steps] = True if batch.action_mask is None else batch.action_mask[wanted]
        self.rewards[ids, steps] = 0
        self.lengths[ids] += 1
        self.has_masks |= batch.action_mask is not None

    def add_outcomes(self, batch: Batch) -> Iterator[tuple[int, Episode]]:
        """Yields the episodes that have ended, with their rows, as views that are soon reused."""
        lengths = self.lengths[batch.ids]
        begun = lengths > 0
        self.rewards[batch.ids[begun], lengths[begun] - 1] += batch.rewards[begun]
        for place in np.flatnonzero((batch.terminated | batch.truncated) & begun).tolist():
            row, steps = int(batch.ids[place]), int(lengths[place])
            self.lengths[row] = 0
            if batch.restarted[place]:
                continue
            self.obs[row, steps], self.masks[row, steps] = batch.final_obs[place], False
            yield (
                row,
                Episode(
                    self.obs[row, : steps + 1],
                    self.actions[row, :steps],
                    self.rewards[row, :steps],
                    self.masks[row, : steps + 1] if self.has_masks else None,
                    bool(batch.terminated[place]),
                    bool(batch.truncated[place]),
                ),
            )


def _doubled(steps: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([steps, np.zeros_like(steps)], 1)
