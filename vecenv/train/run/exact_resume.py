"""What a checkpoint holds, beside the networks, so that a run of native envs resumes exactly."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, VecEnvError
from vecenv.rows.batch import Batch
from vecenv.train.collect.collector import Collector
from vecenv.train.collect.state import State, saved
from vecenv.train.ranks.base import Ranks
from vecenv.train.run.trainer import PolicyTrainer
from vecenv.train.saving.checkpoint import Checkpoint

KEY = "collecting"  # in a checkpoint's `training`
# The segments that are being filled, and the random draws, depend on these.
_MUST_STAY = ("seed", "num_envs", "segment_length", "batch_size", "self_play")


def why_not_exact(envs: VecEnv, device: torch.device, ranks: Ranks) -> str | None:
    """None if this run's state can be saved and restored."""
    engine = engine_of(envs)
    if not engine.is_native:
        return "only native envs and JitEnvs can be saved"
    if engine.plan.batch_size < engine.plan.num_envs:
        return "the steps of a pool have no fixed order"
    if device.type != "cpu":
        return f"the run is on {device.type}"
    return "the run has several ranks" if ranks.count > 1 else None


def restore_envs(envs: VecEnv, config: Config, resumed: Checkpoint) -> Batch | str:
    """The last batch before the checkpoint, or else why the envs cannot be restored."""
    state = resumed.training.get(KEY)
    if not isinstance(state, dict) or not isinstance(state.get("envs"), torch.Tensor):
        return "the checkpoint has no snapshot of them"
    for name in _MUST_STAY:
        if getattr(config, name) != getattr(resumed.config, name):
            return f"{name} has changed"
    try:
        return envs.restore(msgspec.msgpack.decode(state["envs"].numpy()))
    except msgspec.DecodeError:
        return "the snapshot is damaged"
    except InputError as error:
        return str(error)


class CollectingState:
    """It can be saved only between an update and the next step of the envs."""

    def __init__(self, collector: Collector, trainers: Sequence[PolicyTrainer], seed: int) -> None:
        """`seed` is the one that the trainers were built with."""
        self.collector, self.trainers, self.seed = collector, trainers, seed
        self.collections_at_update: int | None = None

    def after_update(self) -> None:
        self.collections_at_update = self.collector.collections

    def entries(self) -> dict[str, Any]:
        """For a checkpoint's `training`. There are none if an error has cut a batch short."""
        if self.collections_at_update != self.collector.collections:
            return {}
        try:
            snapshot = self.collector.envs.snapshot()
        except VecEnvError:  # the weights must still be saved
            return {}
        state = {
            "seed": self.seed,
            "envs": saved(np.frombuffer(msgspec.msgpack.encode(snapshot), np.uint8)),
            "collector": self.collector.state_dict(),
            "trainers": [trainer.state_dict() for trainer in self.trainers],
        }
        return {KEY: state}

    def load(self, state: State, batch: Batch) -> None:
        """`batch` is what `restore_envs` gave."""
        self.collector.load_state_dict(state["collector"], batch)
        for trainer, own in zip(self.trainers, state["trainers"], strict=True):
            trainer.load_state_dict(own)
        self.after_update()
