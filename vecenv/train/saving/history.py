"""What a run's folder says of its past: the updates that it logged, and what config.toml omits.

config.toml holds only a run's latest settings. Anything else that shaped the run is an `Event` in
history.json. A run that has no events has no such file.
"""

import json
import math
import numbers
import pprint
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from vecenv.errors import InputError
from vecenv.train.saving.folder import LOG_NAME, write_atomically

HISTORY_NAME = "history.json"
UNKNOWN = "<unknown>"
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError)


class Event(msgspec.Struct, frozen=True):
    """Something that took effect after `step` steps. Its `kind` says what `value` is.

    resume: the value that the setting `name` had until a resume changed it.
    callback: the first value that a callback gave to the envs' attribute or method `name`.
    init_from: a digest of the weights that the run started from.
    demos: the name and a digest of the dataset that it cloned.
    encoder: the kind of board that `convolve_boards` made of the observation's key `name`.
    seeds: a token of the call of `train` that made this run and others, if its settings cannot show
        that they differ only in their seeds.
    """

    step: int
    kind: Literal["resume", "callback", "init_from", "encoder", "seeds", "demos"]
    name: str
    value: str


def read_events(folder: Path) -> list[Event]:
    try:
        return msgspec.json.decode((folder / HISTORY_NAME).read_bytes(), type=list[Event])
    except FileNotFoundError:
        return []
    except msgspec.DecodeError as error:
        raise InputError(f"{folder / HISTORY_NAME} is damaged: {error}") from None


def write_events(folder: Path, events: Sequence[Event]) -> None:
    write_atomically(folder / HISTORY_NAME, msgspec.json.format(msgspec.json.encode(events)))


def as_text(setting: object) -> str:
    """Equal settings give the same text, whatever the order of their keys."""
    return setting if isinstance(setting, str) else pprint.pformat(setting, width=sys.maxsize)


def logged_updates(folder: Path, last: float = math.inf) -> Iterable[tuple[bytes, dict[str, Any]]]:
    """The log's lines up to the update `last`, each with its metrics.

    The log of a run that was branched from a checkpoint begins part way, or has a gap. An earlier
    release could log such a run's updates twice; the later lines are the ones that count.
    """
    path = folder / LOG_NAME
    kept: dict[int, tuple[bytes, dict[str, Any]]] = {}  # by update
    with path.open("rb") as lines:
        # A run that is still going, or was killed, may have half a line at the end.
        for line in (line for line in lines if line.endswith(b"\n") and line.strip()):
            latest = next(reversed(kept), 0)
            try:
                metrics = json.loads(line)
                update = int(metrics.get("update", latest + 1))
                metrics["step"] = int(metrics["step"])
            except _DAMAGE as error:
                if latest >= last:
                    continue  # this update will be done again
                raise InputError(f"{path} is damaged: {error!r}") from None
            if update <= last:
                while kept and next(reversed(kept)) >= update:
                    kept.popitem()
                kept[update] = line, metrics
    return kept.values()


def number(metrics: Mapping[str, Any], name: str) -> float | None:
    """A metric, if it is a number. A callback may have put anything under any name."""
    value = metrics.get(name)
    try:
        return float(value) if isinstance(value, float | int | numbers.Real) else None
    except OverflowError:
        return None


def mean_return(metrics: Mapping[str, Any]) -> float | None:
    """Release 1 did not log recent_return."""
    return number(metrics, "recent_return" if "recent_return" in metrics else "episode_return")
