"""Gathers the numbers in episodes' last infos, and warns of a key that gives none."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vecenv.config.launch import FOUND_INFOS
from vecenv.errors import suggest
from vecenv.rows.batch import Batch
from vecenv.rows.summaries import KEYS_SEEN

_MOST_KEYS = 200


class InfoReader:
    def __init__(self, asked: Sequence[str], known: Sequence[str] = ()) -> None:
        """`known` are the keys that have given a number before."""
        self.logged = {*asked, *FOUND_INFOS}
        self.missing = [key for key in asked if key not in known]
        self.types: dict[str, str] = {}  # of the values that were no numbers
        self.seen: set[str] = set()

    def numbers(self, batch: Batch, rows: NDArray[np.bool_]) -> list[tuple[int, str, float]]:
        """Each row, key and value in the last infos of these rows."""
        found = []
        for row, info in batch.final_infos.items():
            if not rows[row]:
                continue
            for key, value in info.items():
                if key == KEYS_SEEN:
                    if self.missing and len(self.seen) < _MOST_KEYS:
                        self.seen.update(value.split("\n"))
                elif isinstance(value, str):
                    self.types[key] = value
                elif math.isfinite(value):
                    if key in self.missing:
                        self.missing.remove(key)
                    found.append((row, key, value))
        return found

    def note_key(self, key: str, has_number: bool) -> bool:
        """For infos that were summed in C. Returns whether this key's sum is to be logged."""
        self.seen.add(key)
        if has_number and key in self.missing:
            self.missing.remove(key)
        return has_number and key in self.logged

    def warn_of_missing(self) -> None:
        for key in self.missing:
            if key in self.types:
                problem = f"is a {self.types[key]}, not a number"
            else:
                had = ", ".join(sorted(self.seen)) or "no keys"
                problem = (
                    f"has not had a number in any episode's last info.{suggest(key, self.seen)} "
                    f"Those had: {had}"
                )
            warnings.warn(f"log_infos: {key!r} {problem}", stacklevel=2)
        self.missing = []


def as_metrics(means: dict[str, float], asked: Sequence[str]) -> dict[str, float | None]:
    found = {name: means[key] for key, name in FOUND_INFOS.items() if key in means}
    return found | {f"info/{key}": means.get(key) for key in asked}
