"""What a checkpoint holds, beside the networks, so that a run of native envs resumes exactly."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, VecEnvError
from vecenv.rows.batch import Batch
from vecenv.train.collect.collector import Collector
from vecenv.train.collect.state import State, to_tensor
from vecenv.train.ranks.base import Ranks
from vecenv.train.run.trainer import PolicyTrainer
from vecenv.train.saving.checkpoint import Checkpoint

KEY = "collecting"  # in a checkpoint's `training`
# The segments that are being filled, and the random draws, depend on these.
_MUST_STAY = ("seed", "num_envs", "segment_length", "batch_size", "self_play")


def why_not_exact(envs: VecEnv, device: torch.device) -> str | None:
    """None if this run's state can be saved and restored."""
    engine = engine_of(envs)
    if not engine.is_native:
        return "only native envs and JitEnvs can be saved"
    if engine.plan.batch_size < engine.plan.num_envs:
        return "the steps of a pool have no fixed order"
    return None if device.type == "cpu" else f"the run is on {device.type}"


class Restored(NamedTuple):
    batch: Batch  # the last before the checkpoint
    state: State  # this rank's


def restore_envs(envs: VecEnv, config: Config, resumed: Checkpoint, ranks: Ranks) -> Restored | str:
    """Or else it says why they cannot be restored. Either all the ranks' are, or none."""
    found = _restore_own_envs(envs, config, resumed, ranks)
    reasons = ranks.gather(found if isinstance(found, str) else None)
    return next(filter(None, reasons), found)


def _restore_own_envs(
    envs: VecEnv, config: Config, resumed: Checkpoint, ranks: Ranks
) -> Restored | str:
    if not (by_rank := resumed.training.get(KEY)):
        return "the checkpoint has no snapshot of them"
    for name in _MUST_STAY:
        if getattr(config, name) != getattr(resumed.config, name):
            return f"{name} has changed"
    try:
        if len(by_rank) != ranks.count:
            return "the number of ranks has changed"
        state = by_rank[ranks.rank]
        snapshot = msgspec.msgpack.decode(state["envs"].numpy())
    except (AttributeError, LookupError, TypeError, msgspec.DecodeError):
        return "the snapshot is damaged"
    try:
        return Restored(envs.restore(snapshot), state)
    except InputError as error:
        return str(error)


class CollectorState:
    """It can be saved only between an update and the next step of the envs."""

    def __init__(
        self, collector: Collector, trainers: Sequence[PolicyTrainer], seed: int, ranks: Ranks
    ) -> None:
        """`seed` is the one that the trainers were built with."""
        self.collector, self.trainers, self.seed, self.ranks = collector, trainers, seed, ranks
        self.collections_at_update: int | None = None
        self.gathered: list[State | None] = [None]

    def after_update(self) -> None:
        self.collections_at_update, self.gathered = self.collector.collections, [None]

    def gather_if(self, is_wanted: bool) -> bool:
        """Several ranks must all call this after each update. Returns whether any wants to save."""
        if is_wanted := any(self.ranks.gather(is_wanted)):
            self.gathered = self.ranks.gather(self._own())
        return is_wanted

    def entries(self) -> dict[str, Any]:
        """For a checkpoint's `training`. There are none if an error has cut a batch short."""
        if self.collections_at_update != self.collector.collections:
            return {}
        by_rank = self.gathered if self.ranks.count > 1 else [self._own()]
        return {KEY: by_rank} if all(by_rank) else {}

    def _own(self) -> State | None:
        try:
            snapshot = self.collector.envs.snapshot()
        except VecEnvError:  # the weights must still be saved
            return None
        return {
            "seed": self.seed,
            "envs": to_tensor(np.frombuffer(msgspec.msgpack.encode(snapshot), np.uint8)),
            "collector": self.collector.state_dict(),
            "trainers": [trainer.state_dict() for trainer in self.trainers],
        }

    def load(self, restored: Restored) -> None:
        self.collector.load_state_dict(restored.state["collector"], restored.batch)
        for trainer, own in zip(self.trainers, restored.state["trainers"], strict=True):
            trainer.load_state_dict(own)
        self.after_update()
