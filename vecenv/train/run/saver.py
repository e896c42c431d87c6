"""Writes a run's checkpoints, always as of the last complete update."""

import hashlib
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train.collect.self_play import Opponents
from vecenv.train.learn.ppo import Learner
from vecenv.train.metrics.progress import Progress
from vecenv.train.model.kinds import keys_of_planes
from vecenv.train.run.callbacks import Run, state_of
from vecenv.train.run.exact_resume import CollectorState
from vecenv.train.saving import checkpoint
from vecenv.train.saving.folder import CHECKPOINT_NAME, write_atomically
from vecenv.train.saving.history import UNKNOWN, Event, as_text, read_events, write_events


class Saver:
    def __init__(
        self,
        folder: Path,
        config: Config,
        learners: Sequence[Learner],
        progress: Progress,
        opponents: Opponents | None,
        collector_state: CollectorState | None,
        writes: bool,
    ) -> None:
        """A rank that does not own the folder only keeps count."""
        self.writes = writes
        self.path = folder / CHECKPOINT_NAME
        self.config = config
        self.learners, self.opponents = learners, opponents
        self.collector_state = collector_state
        self.policies = [learner.network.policy for learner in learners]
        self.progress = progress
        self.counters = progress.to_dict()  # `progress` moves on while the next batch is collected
        self.mid_update = False
        self.saved_update = progress.update
        self.saved_at = -math.inf
        self.config_is_due = writes
        self.pid = os.getpid()
        self.reached_target: float | None = None  # the target_return at which the run stopped
        self.best_name: str | None = None  # the file that eval_every keeps
        self.written_events = read_events(folder) if writes else []
        self.events = self._events_so_far() if writes else []

    @property
    def step(self) -> int:
        return int(self.counters["step"])

    def before_update(self) -> None:
        self.mid_update = True

    def after_update(self) -> None:
        self.counters, self.mid_update = self.progress.to_dict(), False
        if self.collector_state:
            self.collector_state.after_update()

    def save_if_due(self, run: Run, is_ending: bool) -> None:
        for name, value in state_of(run).given_to_envs.items():
            if not any(x.kind == "callback" and x.name == name for x in self.events):
                self.events.append(Event(self.step, "callback", name, value))
        self._write_events()
        is_due = time.perf_counter() - self.saved_at >= self.config.checkpoint_seconds
        if self.collector_state and self.collector_state.ranks.count > 1:
            is_due = self.collector_state.gather_if(is_due or is_ending)  # a rank cannot save alone
        if is_due:
            self.save()

    def make_due(self) -> None:
        """Save once this update has been logged."""
        self.saved_at = -math.inf

    def save_first(self) -> None:
        """If this fails, it leaves the folder fit for another try."""
        try:
            self._write()
        except OSError:
            self.path.unlink(missing_ok=True)
            raise

    def save(self) -> None:
        """An update that was cut short has spoilt the weights, so the last checkpoint is kept."""
        if os.getpid() != self.pid:
            return  # a child that a callback forked is leaving through the run's clean-up
        if not self.mid_update and self.counters["update"] > self.saved_update:
            self._write()

    def save_as(self, name: str) -> Path:
        """For a callback."""
        if name == self.best_name:
            raise InputError(f"save: eval_every keeps {name}, so choose another name")
        if name == CHECKPOINT_NAME:
            self.make_due()  # again, as the callback may go on to change the run
        return self.write_copy(name)

    def write_copy(self, name: str, **more: Any) -> Path:
        path = self.path.with_name(name)
        if not self.writes:
            return path
        self._write_events()  # first, as the checkpoint forgets the earlier settings
        training = checkpoint.by_team(self.config, [x.state_dict() for x in self.learners])
        if self.opponents:
            training["snapshots"] = self.opponents.kept_weights()
        if self.collector_state and name != self.best_name:
            training |= self.collector_state.entries()
        training |= {"progress": self.counters, "reached_target": self.reached_target, **more}
        checkpoint.save(path, self.config, self.policies, training)
        return path

    def _write(self) -> None:
        self.saved_at = time.perf_counter()
        self.write_copy(CHECKPOINT_NAME)
        self.saved_update = self.counters["update"]
        if self.config_is_due:
            write_atomically(self.path.with_name("config.toml"), self.config.to_toml().encode())
            self.config_is_due = False

    def _write_events(self) -> None:
        if self.writes and self.events != self.written_events:
            write_events(self.path.parent, self.events)
            self.written_events = list(self.events)

    def _events_so_far(self) -> list[Event]:
        if not self.step:
            init_from = self.config.init_from
            origin = [Event(0, "init_from", "weights", self._digest())] if init_from else []
            # A run that has only cloned is resumed at step 0.
            is_resumed = self.path.exists()
            cloned = [x for x in self.written_events if x.kind == "demos" and is_resumed]
            return origin + cloned + self._default_boards()
        kept = [event for event in self.written_events if event.step < self.step]
        try:
            before = checkpoint.load(self.path).config
        except InputError:  # the run is resumed from a file of another name
            return [*kept, Event(self.step, "resume", "settings", UNKNOWN)]
        # Runs that differ only in their seeds pass their last step by different amounts.
        step = min(self.step, before.total_timesteps)
        changes = [
            Event(step, "resume", name, as_text(value))
            for name, value in vars(before).items()
            if value != getattr(self.config, name)
        ]
        return list(dict.fromkeys(kept + changes))

    def _default_boards(self) -> list[Event]:
        return [
            Event(0, "encoder", key, policy.features.kinds[key])
            for policy in self.policies
            for key in keys_of_planes(policy.features.layout, self.config)
            if policy.features.kinds[key].startswith("board")
        ]

    def _digest(self) -> str:
        """Of the weights: the file that `init_from` names may hold others for the next run."""
        digest = hashlib.sha256()
        for policy in self.policies:
            for weights in policy.parameters():
                digest.update(weights.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()[:8]
