"""--demos: which policies clone the dataset, on which rank, and what a user is told of it."""

import hashlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train.demos.reading import Dataset
from vecenv.train.learn.cloning import Epoch, best_epoch, clone
from vecenv.train.learn.demonstrations import Demonstrations
from vecenv.train.model.description import Description
from vecenv.train.model.network import Network
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.sums import copy_state
from vecenv.train.saving.folder import write_atomically
from vecenv.train.saving.history import Event

_REPORT_SECONDS = 5.0


class Imitation:
    """Only rank 0 reads the dataset and clones. The others then take its weights."""

    def __init__(
        self,
        config: Config,
        descriptions: Sequence[Description],
        ranks: Ranks,
        say: Callable[[str], None],
    ) -> None:
        """There is a description for each team, or just one."""
        assert config.demos is not None
        self.ranks, self.say, self.reported_at = ranks, say, time.monotonic()
        self.dataset = None if ranks.rank else Dataset(config.demos)
        self.teams = ranks.broadcast(self.dataset and _teams(self.dataset, config, descriptions))
        self.log: list[dict[str, object]] = []
        self.events: list[Event] = []  # for the run's history

    def is_for(self, team: str | None) -> bool:
        return team in (self.teams or ())

    def teach(self, network: Network, team: str | None) -> None:
        """The network is used for nothing else, so PPO's optimiser starts afresh."""
        policy = network.policy
        if self.dataset:
            demos, whose = self.dataset.read(policy), f" for the team {team}" if team else ""
            self.say(
                f"cloning {self.dataset.name}{whose}: {len(demos.rewards):,} steps in "
                f"{len(demos.lengths):,} episode{'s' if len(demos.lengths) > 1 else ''}"
            )
            self.events = [
                Event(0, "demos", "data", f"{Path(self.dataset.name).name}-{_digest(demos)}")
            ]
            epochs = clone(network, demos, self._report)
            self.say(f"cloned: kept {_described(best_epoch(epochs), len(epochs))}")
            self.log += [({"team": team} if team else {}) | epoch for epoch in epochs]
        copy_state(self.ranks, policy)
        policy.mark_changed()

    def _report(self, epoch: Epoch, epochs: int) -> None:
        if time.monotonic() - self.reported_at > _REPORT_SECONDS:
            self.reported_at = time.monotonic()
            self.say(f"cloning: {_described(epoch, epochs)}")

    def write_log(self, folder: Path) -> None:
        if self.log:
            write_atomically(
                folder / "cloning.jsonl", msgspec.json.Encoder().encode_lines(self.log)
            )


def _teams(
    dataset: Dataset, config: Config, descriptions: Sequence[Description]
) -> list[str | None]:
    """The one that the dataset names, or else all whose spaces are the dataset's."""
    names: Sequence[str | None] = config.teams or [None]
    unread = (*config.drop_keys, *config.critic_keys)
    mismatches = {
        name: dataset.mismatch(x.features.layout.space, x.actions.layout.space, unread)
        for name, x in zip(names, descriptions, strict=True)
        if name == dataset.team or dataset.team not in config.teams
    }
    if all(mismatches.values()):
        reasons = (f"for the team {name!r}, {x}" if name else x for name, x in mismatches.items())
        raise InputError(
            f"the demos {dataset.name} and the env have different spaces: "
            + "; ".join(map(str, reasons))
        )
    return [name for name, mismatch in mismatches.items() if not mismatch]


def _digest(demos: Demonstrations) -> str:
    """A folder may hold another recording for the next run."""
    digest = hashlib.sha256()
    for array in (demos.obs, demos.discrete, demos.continuous, demos.rewards, demos.lengths):
        digest.update(array.reshape(-1).data)
    return digest.hexdigest()[:8]


def _described(epoch: Epoch, epochs: int) -> str:
    prefix = "held_out_" if "held_out_loss" in epoch else ""
    names = (name for name in ("loss", "accuracy", "action_error") if name in epoch)
    figures = ", ".join(f"{name.replace('_', ' ')} {epoch[prefix + name]:.3f}" for name in names)
    where = "the held-out episodes" if prefix else "its only episode"
    return f"epoch {epoch['epoch']} of {epochs}; on {where}, {figures}"
