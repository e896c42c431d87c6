"""The `Run` that a user's callback, and each of our own hooks, gets after an update."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, StateError
from vecenv.train.inference.agent import Agent
from vecenv.train.metrics.names import METRICS, Metrics


@dataclass
class RunState:
    """What the trainer's own hooks tell each other through a Run."""

    stopping: bool = False
    best_name: str | None = None  # the file in which eval_every keeps its best agent
    # The first value that a callback gave to each of the envs' attributes or methods.
    given_to_envs: dict[str, str] = field(default_factory=dict)


class _TrainersEnvs(VecEnv):
    """A step or reset from outside would break the segments that are being filled."""

    def __init__(self, envs: VecEnv, given: dict[str, str]) -> None:
        super().__init__(engine_of(envs))
        self._given = given

    def set_attr(self, name: str, values: Any) -> None:
        super().set_attr(name, values)
        if name not in self._given:
            self._given[name] = _described(values)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = super().call(name, *args, **kwargs)
        # A method that takes nothing and returns something is taken to be a question.
        is_command = args or kwargs or all(result is None for result in results)
        if is_command and name not in self._given:
            self._given[name] = _described([*args, *kwargs.values()])
        return results

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StateError(
            "the trainer steps, resets and closes these envs. A callback may use call, get_attr, "
            "set_attr and render; to play episodes, use evaluate(run.agent)"
        )

    reset = async_reset = step = send = recv = restore = close = _refuse


def _encodable(text: str) -> str:
    """A file's name that is not UTF-8 holds characters that no log can."""
    return text.encode(errors="backslashreplace").decode()


def _described(value: Any) -> str:
    """Text that is the same for the same value in another run, so without any address."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(value)
    if isinstance(value, dict):
        return _described(list(value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value))}]"
    return ascii(value) if isinstance(value, numbers.Number | str | None) else type(value).__name__


class Run:
    """A run in progress, as `train` passes it to `callback` after each update.

    Attributes:
        envs: The training envs, for `call`, `get_attr`, `set_attr` and `render`. In a pool, these
            wait for the steps in flight and lose none.
        agent: The policy as it is now. It goes on learning, so copy it to keep a snapshot.
        metrics: This update's line of metrics.jsonl.
        step: The agent steps so far, over all ranks.
        rank: Under torchrun, this process's rank, and otherwise 0. Each rank calls its own
            callback, and `envs` are that rank's. Only rank 0 logs and saves; any may stop the run.
    """

    envs: VecEnv
    agent: Agent
    metrics: Metrics
    step: int
    rank: int

    def __init__(self, envs: VecEnv, agent: Agent, save: Callable[[str], Path], rank: int) -> None:
        self._state = RunState()
        self.envs = _TrainersEnvs(envs, self._state.given_to_envs)
        self.agent = agent
        self.metrics, self.step, self.rank = {}, 0, rank
        self._save = save

    def log(self, **values: float | str | None) -> None:
        """Add these to this update's metrics, in every log that the run has.

        Raises:
            InputError: A name is one of the trainer's own, or a value is not a number or text.
        """
        for name, value in values.items():
            if name in METRICS:
                raise InputError(f"log: {name!r} is one of the trainer's own metrics")
            plain = value.item() if getattr(value, "shape", None) in ((), (1,)) else value  # type: ignore[union-attr]
            if not isinstance(plain, numbers.Real | str | None):
                raise InputError(f"log: {name!r} must be a number or text, got {value!r}")
            self.metrics[_encodable(name)] = _encodable(plain) if isinstance(plain, str) else plain

    def save(self, name: str = "checkpoint") -> Path:
        """Write a checkpoint to the run's folder now.

        Args:
            name: The file's, with or without ".pt".

        Returns:
            Its path, for `load_agent`, `--checkpoint` or `--init-from`.

        Raises:
            InputError: `name` is not that of a file in the folder itself.
        """
        if not isinstance(name, str) or name[:1] in ("", ".") or "/" in name or "\0" in name:
            raise InputError(f"save needs a plain file name, such as 'level-2', got {name!r}")
        return self._save(name.removesuffix(".pt") + ".pt")

    def stop(self) -> None:
        """End the run after this update. It is saved, and `train` returns."""
        self._state.stopping = True


def state_of(run: Run) -> RunState:
    """A function, so that this is not among a Run's public names."""
    return run._state  # noqa: SLF001
