"""A sweep's trials, in an Optuna study that several processes may share.

The study is a journal, study.log, which a process locks for each change. A trial that is under way
belongs to the process that holds the lock of its claim file. The locks are `flock`s, which end with
their process, so a killed process leaves its trial for the next one to take over.
"""

import contextlib
import fcntl
import itertools
import math
import os
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from vecenv.config.search import Choices, Range
from vecenv.train.saving.folder import FolderInUseError, locked
from vecenv.train.saving.history import as_text

JOURNAL_NAME = "study.log"
_NAME = "sweep"
_DONE = (TrialState.COMPLETE, TrialState.PRUNED)
_MOST_COMBINATIONS = 100_000  # up to this many are listed, so that each is tried once

Space = Mapping[str, Range | Choices]


class JournalLock:
    """It may be taken again while it is held. Optuna's own is a file, which a kill would leave."""

    def __init__(self, path: Path) -> None:
        self.path, self.depth, self.descriptor = path, 0, -1

    def acquire(self) -> bool:
        if not self.depth:
            self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            size = os.fstat(self.descriptor).st_size
            if size and os.pread(self.descriptor, 1, size - 1) != b"\n":  # a kill left half a line
                os.ftruncate(self.descriptor, self.path.read_bytes().rfind(b"\n") + 1)
        self.depth += 1
        return True

    def release(self) -> None:
        self.depth -= 1
        if not self.depth:
            os.close(self.descriptor)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


class Claimed(NamedTuple):
    trial: optuna.Trial
    values: dict[str, Any]  # of the searched settings


class Study:
    def __init__(self, folder: Path, lock: JournalLock, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.folder, self.lock, self.seed = folder, lock, seed
        with lock:
            self.storage = JournalStorage(JournalFileBackend(str(lock.path), lock))  # type: ignore[arg-type]
            self.optuna = optuna.create_study(
                study_name=_NAME,
                storage=self.storage,
                pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3),
                direction="maximize",
                load_if_exists=True,
            )

    def count(self, *states: TrialState) -> int:
        return len(self.optuna.get_trials(deepcopy=False, states=states))

    @property
    def trials_done(self) -> int:
        return self.count(*_DONE)

    @contextlib.contextmanager
    def next_trial(self, space: Space, trials: int) -> Iterator[Claimed | None]:
        """One that was cut short, or else a new one. None if others have all that are left."""
        with contextlib.ExitStack() as claim:
            with self.lock:
                trial = self._take_over(space, claim) if self.trials_done < trials else None
                if not trial and self.count(*_DONE, TrialState.RUNNING) < trials:
                    trial = self._new(space)
                    claim.enter_context(self._claiming(trial.number))
            yield Claimed(trial, values_of(trial.params, space)) if trial else None

    def _claiming(self, number: int) -> contextlib.AbstractContextManager[Any]:
        return locked(self.folder / f".trial-{number}.claim")

    def _take_over(self, space: Space, claim: contextlib.ExitStack) -> optuna.Trial | None:
        """A trial whose process has died, if there is one. Its lock is added to `claim`."""
        study_id = self.storage.get_study_id_from_name(_NAME)
        for trial in self.optuna.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if trial.params.keys() != space.keys():  # killed while its values were being drawn
                self.optuna.tell(trial.number, state=TrialState.FAIL)
                continue
            with contextlib.suppress(FolderInUseError):
                claim.enter_context(self._claiming(trial.number))
                trial_id = self.storage.get_trial_id_from_study_id_trial_number(
                    study_id, trial.number
                )
                return optuna.Trial(self.optuna, trial_id)
        return None

    def _new(self, space: Space) -> optuna.Trial:
        # Seeded by the count too, or each process, and each resume, would draw the same trials.
        seed = (self.seed + len(self.optuna.get_trials(deepcopy=False))) % 2**32
        self.optuna.sampler = optuna.samplers.TPESampler(seed=seed)
        if (untried := self._untried(space)) and not self.count(TrialState.WAITING):
            self.optuna.enqueue_trial(random.Random(seed).choice(untried))
        return self.optuna.ask({name: _distribution(values) for name, values in space.items()})

    def _untried(self, space: Space) -> list[dict[str, Any]]:
        """Where every setting has choices, Optuna would try some twice before it has tried all."""
        count = combinations(space)
        if count is None or count > _MOST_COMBINATIONS:
            return []
        trials = self.optuna.get_trials(deepcopy=False, states=[*_DONE, TrialState.RUNNING])
        tried = {tuple(trial.params[name] for name in space) for trial in trials}
        every = itertools.product(*(map(_label, choices) for choices in space.values()))
        return [dict(zip(space, x, strict=True)) for x in every if x not in tried]


def combinations(space: Space) -> int | None:
    """How many different trials there can be, if no setting has a range."""
    if any(isinstance(values, Range) for values in space.values()):
        return None
    return math.prod(map(len, space.values()))


def values_of(params: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """The settings that a trial's parameters stand for."""
    settings = {}
    for name, values in space.items():
        if isinstance(values, Range):
            settings[name] = params[name]
        else:
            settings[name] = next(choice for choice in values if _label(choice) == params[name])
    return settings


def _label(choice: Any) -> Any:
    """Optuna stores only plain values, so it knows a list or a table by its text."""
    return as_text(choice) if isinstance(choice, list | tuple | dict) else choice


def _distribution(values: Range | Choices) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(list(map(_label, values)))
    if isinstance(values.low, int):
        return IntDistribution(values.low, int(values.high), log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)
