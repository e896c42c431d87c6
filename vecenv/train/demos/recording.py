"""Plays an agent, and writes its episodes as a Minari dataset."""

import contextlib
import copy
import math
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
from vecenv.machine import usable_memory
from vecenv.rows.arrays import as_rows
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.demos.reading import TEAM_KEY
from vecenv.train.demos.writing import DatasetWriter, Episode
from vecenv.train.evaluation.evaluate import checked_eval_config
from vecenv.train.evaluation.matches import moves
from vecenv.train.evaluation.quotas import MAX_EPISODE_STEPS, no_ending_error, split_evenly
from vecenv.train.inference.agent import Agent, parts_of, policy_index
from vecenv.train.runtime.isolation import torch_threads
from vecenv.train.runtime.memory_check import require_memory
from vecenv.train.runtime.seeds import recording_seed
from vecenv.validation import require_int

_NATIVE_ENVS = 256  # with fewer, Python's work for each batch outweighs the envs' and the agent's
_MOST_EXTRA = 10  # episodes of each agent past a quota, while a game goes on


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
    episodes = require_int("episodes", episodes)
    group = policy_index(agent, team)
    settings = settings or {}
    config = checked_eval_config(agent, episodes, env, settings, trust)
    factory = None if isinstance(env, str) else env
    defaults = {"seed": recording_seed(parts_of(agent)[0].seed)}
    if config.native and not env_list(config.env):
        defaults["num_envs"] = min(episodes, _NATIVE_ENVS)
    config = config.updated(defaults | settings)
    with _in_place_of(folder) as partial, make_envs(config, factory, copy=False) as envs:
        spec = engine_of(envs).spec.groups[group].spec
        with contextlib.closing(DatasetWriter(partial, spec)) as writer, torch_threads(1):
            returns = []
            for episode in _play(agent, envs, config.seed, deterministic, group, episodes):
                writer.add(episode)
                returns.append(episode.rewards.sum())
            writer.finish(folder, _metadata(config, group, is_named=factory is None))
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


def _metadata(config: Config, group: int, is_named: bool) -> dict[str, Any]:
    """What the writer cannot know. Minari can rebuild only a registered env, left as it is."""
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
    whole = engine_of(envs).spec
    spec = whole.groups[group].spec
    quota, open_episodes = _Quota(spec, envs.num_envs, episodes), _OpenEpisodes(spec, envs.num_envs)
    waited = 0  # batches, since an episode last ended
    most_batches = MAX_EPISODE_STEPS * envs.num_agents / envs.agents_per_batch
    for batch, shares, actions in moves(agent, envs, seed, greedy):
        share = shares[group]
        waited += 1
        for row, episode in open_episodes.add_outcomes(share):
            quota.count(row)
            waited = 0
            yield episode
        if batch.game_over is not None:
            quota.end_games(batch.ids[batch.game_over] // whole.agents_per_env)
        if not quota.is_open.any():
            return
        if waited > most_batches:
            if quota.remaining.max() > 0:
                raise no_ending_error()
            return  # there are enough episodes, and only the end of a game was awaited
        is_wanted = quota.is_open[share.ids // quota.size]
        open_episodes.forget(share.ids[~is_wanted])
        rows = as_rows(spec.actions, actions[group])
        open_episodes.add_actions(share, share.acting & is_wanted, rows)


class _Quota:
    """Each row's first few episodes, or each env's first few games. So short ones gain nothing."""

    def __init__(self, spec: SpaceSpec, num_envs: int, episodes: int) -> None:
        self.in_games = bool(spec.agents)
        self.size = size = spec.agents_per_env if self.in_games else 1  # rows for each quota
        quotas = num_envs * spec.agents_per_env // size
        self.remaining = size * split_evenly(math.ceil(episodes / size), quotas)
        self.is_open = self.remaining > 0

    def count(self, row: int) -> None:
        """A game is recorded whole, unless its agents keep returning."""
        index = row // self.size
        self.remaining[index] -= 1
        if self.remaining[index] <= (-_MOST_EXTRA * self.size if self.in_games else 0):
            self.is_open[index] = False

    def end_games(self, envs: NDArray[np.int64]) -> None:
        self.is_open[envs] &= self.remaining[envs] > 0


class _OpenEpisodes:
    """Each row's episode so far. With turns, a step's reward is all that came before the next."""

    def __init__(self, spec: SpaceSpec, num_envs: int) -> None:
        rows = num_envs * spec.agents_per_env
        self.lengths, self.has_masks = np.zeros(rows, np.int64), False
        self.obs = np.zeros((rows, 2, *spec.obs.shape), spec.obs.dtype)
        self.actions = np.zeros((rows, 2, *spec.actions.shape), spec.actions.dtype)
        self.masks = np.zeros((rows, 2, spec.mask_size), np.bool_)
        self.rewards = np.zeros((rows, 2))

    def forget(self, ids: NDArray[np.int64]) -> None:
        self.lengths[ids] = 0

    def add_actions(self, batch: Batch, wanted: NDArray[np.bool_], actions: NDArray[Any]) -> None:
        ids = batch.ids[wanted]
        steps = self.lengths[ids]
        if steps.max(initial=0) + 2 > self.rewards.shape[1]:  # this step, and a final observation
            what = f"episodes of {steps.max():,} steps in {len(self.obs):,} rows (lower num_envs)"
            require_memory("recording", {what: 3 * self.obs.nbytes}, usable_memory())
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
            episode = Episode(
                obs=self.obs[row, : steps + 1],
                actions=self.actions[row, :steps],
                rewards=self.rewards[row, :steps],
                action_mask=self.masks[row, : steps + 1] if self.has_masks else None,
                terminated=bool(batch.terminated[place]),
                truncated=bool(batch.truncated[place]),
            )
            yield row, episode


def _doubled(steps: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([steps, np.zeros_like(steps)], 1)
