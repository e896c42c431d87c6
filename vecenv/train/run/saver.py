"""Writes a run's checkpoints, always as of the last complete update."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train import checkpoint
from vecenv.train.folder import CHECKPOINT_NAME, write_atomically
from vecenv.train.ppo import Learner
from vecenv.train.progress import Progress
from vecenv.train.self_play import Opponents

BEST_NAME = "best.pt"


class Saver:
    def __init__(
        self,
        folder: Path,
        config: Config,
        learners: Mapping[str, Learner],
        progress: Progress,
        opponents: Opponents | None,
        writes: bool,
    ) -> None:
        """A rank that does not own the folder only keeps count."""
        self.writes = writes
        self.path = folder / CHECKPOINT_NAME
        self.config = config
        self.learners, self.opponents = learners, opponents
        self.progress = progress
        self.counters = progress.to_dict()  # `progress` moves on while the next batch is collected
        self.mid_update = False
        self.saved_update = progress.update
        self.saved_at = -math.inf
        self.config_is_due = writes

    @property
    def step(self) -> int:
        return int(self.counters["step"])

    def before_update(self) -> None:
        self.mid_update = True

    def after_update(self, _: object) -> None:
        self.counters, self.mid_update = self.progress.to_dict(), False

    def save_if_due(self, _: object) -> None:
        if time.perf_counter() - self.saved_at >= self.config.checkpoint_seconds:
            self.save()

    def save_first(self) -> None:
        """If this fails, it leaves the folder fit for another try."""
        try:
            self._write()
        except OSError:
            self.path.unlink(missing_ok=True)
            raise

    def save(self) -> None:
        """An update that was cut short has spoilt the weights, so the last checkpoint is kept."""
        if not self.mid_update and self.counters["update"] > self.saved_update:
            self._write()

    def save_as(self, name: str) -> Path:
        """For a callback."""
        if name == BEST_NAME and self.config.eval_every:
            raise InputError(f"save: eval_every keeps {BEST_NAME}, so choose another name")
        if name == CHECKPOINT_NAME:
            self.saved_at = -math.inf  # again once the callback is done and its update is logged
        return self.write_copy(name)

    def write_copy(self, name: str, **more: Any) -> Path:
        path = self.path.with_name(name)
        if not self.writes:
            return path
        training = checkpoint.by_team({team: x.state_dict() for team, x in self.learners.items()})
        if self.opponents:
            training["snapshots"] = self.opponents.state_dicts()
        policies = {team: learner.policy for team, learner in self.learners.items()}
        checkpoint.save(path, self.config, policies, training | {"progress": self.counters} | more)
        return path

    def _write(self) -> None:
        self.saved_at = time.perf_counter()
        self.write_copy(CHECKPOINT_NAME)
        self.saved_update = self.counters["update"]
        if self.config_is_due:
            write_atomically(self.path.with_name("config.toml"), self.config.to_toml().encode())
            self.config_is_due = False
