"""What every adapter is given and must do."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.rows.block import Rows
from vecenv.rows.spec import Agents, EnvKind, SpaceSpec


class Autoreset(enum.IntEnum):
    """When an env that has ended is reset. The numbers are those of csrc/step/stepper.c."""

    SAME_STEP = 0
    NEXT_STEP = 1  # in place of its next step
    DISABLED = 2


class DropIn(NamedTuple):
    """What an engine needs to know to serve vecenv.compat, through drop_in.py's adapter."""

    autoreset: Autoreset
    reset_keywords: tuple[str, ...]  # passed to a user's reset even when they are None
    same_bounds: bool  # False lets the envs' observation spaces differ in all but their layout


@dataclass(frozen=True)
class Binding:
    """A worker's place in the engine."""

    spec: SpaceSpec
    rows: Rows
    infos: _C.InfoWriter
    info_keys: tuple[Any, ...] | None  # those that `infos` keeps; None is all
    wants_final_infos: bool  # False if `infos` would drop them all
    first_env: int  # among all the engine's
    current_env: NDArray[np.int64]  # one entry: which of the worker's envs an error is about
    drop_in: DropIn | None


class Adapter(ABC):
    """Steps a worker's envs, which are all of one kind, and writes their rows."""

    env_kind = EnvKind.SIMULTANEOUS

    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        self.envs = envs
        self.spec = binding.spec
        self.rows = binding.rows
        self.infos = binding.infos
        self.current_env = binding.current_env

    @staticmethod
    @abstractmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        """Each agent's observation and action space, or one pair for all; and how many agents."""

    @classmethod
    def kind_of(cls, env: Any) -> EnvKind:
        return cls.env_kind

    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        """Raw observations from random play, if they can hold keys that the space lacks."""
        return iter(())

    @abstractmethod
    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        """Begin an episode in one env, whose outcomes are already cleared.

        `kwargs` has `seed` and `options` only where they were given.
        """

    @abstractmethod
    def step(self) -> None:
        """Step every env with the actions in the block, and reset those that end."""
