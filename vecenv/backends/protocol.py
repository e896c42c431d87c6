"""What the engine and its workers say to each other, and what a backend must do to carry it.

A worker has at most one request outstanding. A request is a step, which carries nothing, or a list
of commands. Most replies carry nothing either; the others come with one Message.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from vecenv.adapters.base import DropIn
from vecenv.errors import VecEnvError, WorkerError
from vecenv.rows.block import Block
from vecenv.rows.infos import Summarise
from vecenv.rows.plan import Plan
from vecenv.rows.spaces import Path
from vecenv.rows.spec import SpaceSpec


@dataclass(frozen=True)
class Settings:
    """What every worker needs to know of `make`'s arguments."""

    plan: Plan
    drop_keys: tuple[Path, ...]
    text_bytes: int
    info_keys: tuple[Any, ...] | None
    summarise: Summarise | None
    drop_in: DropIn | None
    close_timeout: float
    max_items: int
    teams: tuple[str, ...]


class Command(NamedTuple):
    """A method of Worker to call. The reply is that of a request's last command."""

    method: str
    args: tuple[Any, ...] = ()


class Answer(NamedTuple):
    value: Any


class Failure(NamedTuple):
    """An error to raise in the parent. It holds only text, so it can always be pickled."""

    error: VecEnvError


class DeadWorker(NamedTuple):
    """The worker died or timed out, and is gone. Backends make this; workers cannot."""

    error: WorkerError


# bytes are the infos of a step or reset, for _C.read_infos.
Message = bytes | Answer | Failure | DeadWorker


class Backend(Protocol):
    settings: Settings
    remote: bool
    """Its workers run outside this process."""

    def build_command(self, factories: Sequence[Callable[[], Any]]) -> Command:
        """The command that makes a worker build these envs."""

    def allocate(self, spec: SpaceSpec) -> Block:
        """Make the block, zeroed, for the workers to bind to."""

    def serialize(self, command: Command, lasting: bool = False) -> Command:
        """The command as it will travel: later changes to its arguments do not reach it.

        `lasting` says that the envs keep the arguments, so a copy of shared memory will not do.
        """

    def step(self, workers: tuple[int, ...], /) -> None:
        """Ask idle workers for a step, and return at once."""

    def request(self, worker: int, commands: Sequence[Command]) -> None:
        """Give an idle worker serialized commands, and return at once."""

    def wait(self, need: int, ready: list[int], /) -> Sequence[tuple[int, Message]]:
        """Append the workers that have replied to `ready`, earliest first, and return any messages.

        It waits for `need` of them, but may return sooner. A dead worker has a message, but is
        not ready.
        """

    def pending(self) -> int:
        """How many requests `wait` has yet to report on."""

    def replace(self, worker: int) -> None:
        """Start a new worker, with no envs, in a dead one's place."""

    def close(self) -> None:
        """Close every env and release everything, whatever is in flight."""
