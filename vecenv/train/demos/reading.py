"""Reads a Minari dataset as data. It downloads nothing, and builds no env that it names."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.errors import InputError, ObservationError
from vecenv.machine import usable_memory
from vecenv.rows import masks
from vecenv.rows.arrays import as_rows, part_at
from vecenv.rows.dropping import declared_paths
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space, children, difference, is_text, select
from vecenv.train.demos.finding import find_data
from vecenv.train.inference.raw_policy import bounds_differ
from vecenv.train.learn.demonstrations import Demonstrations
from vecenv.train.model.policy import Policy
from vecenv.train.runtime.memory_check import require_memory

TEAM_KEY = "vecenv_team"  # in the metadata of a dataset that holds one team's episodes
_COPIES = 3  # of each step: as it is read, as rows, and as the network's inputs
_OTHER_STEP_BYTES = 64  # an allowance for what else a step holds, such as its reward


class Dataset:
    def __init__(self, name: str) -> None:
        from minari.dataset.minari_storage import MinariStorage

        self.name, data = name, find_data(name)
        with self._reading():
            metadata = MinariStorage.read_raw_metadata(data)
            if not {"observation_space", "action_space"} <= metadata.keys():
                raise InputError("it states no spaces, and only building its env would tell them")
            self.storage: Any = MinariStorage.read(data)
            self.episodes = int(metadata["total_episodes"])
            self.steps = int(metadata["total_steps"])
        self.team = metadata.get(TEAM_KEY)

    @contextlib.contextmanager
    def _reading(self, where: str = "") -> Iterator[None]:
        """A damaged file can raise anything, from Minari, HDF5, Arrow or NumPy."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, InputError | ImportError) else repr(error)
            raise InputError(f"cannot use {where}the demos {self.name}: {cause}") from error

    def mismatch(
        self, observation_space: Space, action_space: Space, unread: tuple[str, ...]
    ) -> str | None:
        """How an env's spaces differ from the dataset's, but for the keys that need not be read."""
        with self._reading():
            stored = _without(self.storage.observation_space, unread)
            wanted = _without(observation_space, unread)
        names = ("the demos", "the env")
        differs = difference(_any_text(stored), _any_text(wanted), "observation", names=names)
        return differs or difference(self.storage.action_space, action_space, "action", names=names)

    def read(self, policy: Policy) -> Demonstrations:
        """For a policy whose spaces have no `mismatch`."""
        features, config = policy.features, policy.description.config
        if bounds_differ(list(policy.slots)):
            raise InputError(
                "demos: the agents' actions have different bounds, and a dataset does not say "
                "whose each episode is. Train them apart with teams"
            )
        layout, actions = features.layout, policy.actions.layout
        has_critic_keys = not self.mismatch(layout.space, actions.space, config.drop_keys)
        if not has_critic_keys:
            layout = features.actor_layout()
        step_bytes = layout.nbytes + actions.nbytes + policy.actions.num_logits + _OTHER_STEP_BYTES
        what = f"the {self.steps:,} steps of {self.name} (use fewer episodes)"
        require_memory("cloning", {what: _COPIES * self.steps * step_bytes}, usable_memory())

        episodes, reader = [], self.storage.get_episodes(range(self.episodes))
        with contextlib.closing(reader):
            for number in range(self.episodes):
                with self._reading(f"episode {number} of "):
                    episode = next(reader)
                    if len(episode["rewards"]):
                        episodes.append(_steps_of(episode, policy, layout, has_critic_keys))
        if not episodes:
            raise InputError(f"the demos {self.name} hold no steps")
        obs, discrete, continuous, legal, rewards, terminated = zip(*episodes, strict=True)
        all_legal = np.concatenate(legal)
        return Demonstrations(
            layout=layout,
            has_critic_keys=has_critic_keys,
            obs=np.concatenate(obs),
            discrete=np.concatenate(discrete),
            continuous=np.concatenate(continuous),
            action_mask=None if all_legal.all() else all_legal,
            rewards=np.concatenate(rewards),
            lengths=np.array([len(x) for x in rewards]),
            terminated=np.array(terminated),
        )


def _without(space: Space, keys: tuple[str, ...]) -> Space:
    return select(space, "observation", declared_paths(keys, space))


def _any_text(space: Space) -> Space:
    """Minari can hold a mission only as Text. A string that is too long is refused when read."""
    if (parts := children(space)) is None:
        return spaces.Text(1) if is_text(space) else space
    inner: Any = {key: _any_text(part) for key, part in parts.items()}
    return (
        spaces.Dict(list(inner.items()))
        if isinstance(space, spaces.Dict)
        else spaces.Tuple(inner.values())
    )


def _steps_of(
    episode: dict[str, Any], policy: Policy, layout: Layout, has_critic_keys: bool
) -> tuple[Any, ...]:
    """Its observations, two kinds of action, masks and rewards, and whether it terminated."""
    rewards = np.asarray(episode["rewards"], np.float64).reshape(-1)
    steps, actions = len(rewards), policy.actions.layout
    obs, taken = as_rows(layout, episode["observations"]), as_rows(actions, episode["actions"])
    if len(obs) != steps + 1 or len(taken) != steps:
        raise InputError(
            f"it has {steps} rewards, so it needs as many actions and one more observation, but "
            f"has {len(taken)} and {len(obs)}"
        )
    if not np.isfinite(rewards).all():
        raise InputError("a reward is not finite")
    try:  # only to check the observations
        policy.features.for_layout(layout, has_critic_keys)(obs[:-1], np.ones(steps, np.bool_))
    except ObservationError as error:
        raise InputError(f"at step {error.row}, {error}") from None
    discrete, continuous = policy.decoder([]).invert(actions.flatten(actions.unpack(taken)))
    legal = _legal_actions(episode, policy, discrete)
    return obs[:-1], discrete, continuous, legal, rewards, bool(episode["terminations"][-1])


def _legal_actions(
    episode: dict[str, Any], policy: Policy, discrete: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """From the observations or the infos, as the engine would take them. With neither, all."""
    steps, actions = len(discrete), policy.actions
    size = (steps + 1) * actions.num_logits  # there is a mask for the final observation too
    sources = (part_at(episode.get(name), (masks.KEY,)) for name in ("observations", "infos"))
    for given in sources:
        if size and isinstance(given, np.ndarray) and given.size == size:
            legal = given[:-1].reshape(steps, -1).astype(np.bool_)
            legal |= ~legal.any(1, keepdims=True)  # an agent with no legal action takes any
            counts = np.array(actions.choices)
            starts = counts.cumsum() - counts  # of each discrete action's choices, in a mask
            allowed = np.take_along_axis(legal, starts + discrete, 1).all(1)
            if not allowed.all():
                raise InputError(f"at step {allowed.argmin()}, its action_mask forbids its action")
            return legal
    return np.ones((steps, actions.num_logits), np.bool_)
