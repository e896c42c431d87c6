"""The checkpoint file: tensors and plain values only, so that loading it runs no pickled code."""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from vecenv.config.formats import RUN_FORMAT
from vecenv.config.saved import completed
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space
from vecenv.rows.spec import Team
from vecenv.train.metrics.progress import Progress
from vecenv.train.model.description import Description
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import MaskUse, Origin, Policy, Slot
from vecenv.train.model.reader import OWN
from vecenv.train.runtime.isolation import initialising
from vecenv.train.runtime.memory_check import memory_of, require_memory
from vecenv.train.runtime.seeds import derived_seed
from vecenv.train.saving.folder import CHECKPOINT_NAME, holds_seeds, write_atomically
from vecenv.train.saving.migrations import MIGRATIONS
from vecenv.train.saving.spaces import decode_space, encode_space

_COPIES_TO_LOAD = 2  # of each weight: the file's and the network's
# The network of model/policy.py. A change to what its weights mean needs a new name.
ARCHITECTURE = "residual-lstm"


def save(path: Path, config: Config, policies: Sequence[Policy], training: dict[str, Any]) -> None:
    """`training` is what only resuming needs."""
    contents = {
        "format": RUN_FORMAT,
        "architecture": ARCHITECTURE,
        "config": asdict(config),
        **by_team(config, [_encoded(policy) for policy in policies]),
        "training": training,
    }
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_atomically(path, buffer.getvalue())


def by_team(config: Config, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """How each policy's entries are saved: by their teams' names, or without teams as they are."""
    return {"teams": dict(zip(config.teams, entries, strict=True))} if config.teams else entries[0]


def _encoded(policy: Policy) -> dict[str, Any]:
    return {
        "observation_space": encode_space(policy.features.layout.space),
        "action_space": encode_space(policy.actions.layout.space),
        "central": {name: encode_space(x) for name, x in policy.description.central.items()},
        "slots": [[name, *map(encode_space, own)] for name, *own in policy.slots],
        "joint_bounds": policy.joint_bounds,
        "has_masks": policy.mask_use.has_masks,
        "masks_only_pad": policy.mask_use.only_padding,
        "encoders": policy.features.kinds,
        "origin": list(policy.origin),
        "weights": policy.state_dict(),
    }


@dataclass(frozen=True)
class SavedPolicy:
    observation_space: Space
    action_space: Space
    central: dict[str, Space]  # what a central critic reads
    slots: list[Slot]
    joint_bounds: bool
    has_masks: bool | None
    masks_only_pad: bool
    encoders: dict[str, str]
    origin: Origin
    weights: dict[str, torch.Tensor]

    @classmethod
    def decode(cls, saved: dict[str, Any]) -> "SavedPolicy":
        values = {field.name: saved[field.name] for field in fields(cls)}
        for name in ("observation_space", "action_space"):
            values[name] = decode_space(values[name])
        values["central"] = {name: decode_space(x) for name, x in values["central"].items()}
        values["slots"] = [Slot(x, *map(decode_space, own)) for x, *own in values["slots"]]
        for name in ("joint_bounds", "has_masks", "masks_only_pad", "encoders", "origin"):
            values[name] = _converted(name, values[name], cls.__annotations__[name])
        if not isinstance(values["weights"], dict):
            raise TypeError("its 'weights' are no table of tensors")
        return cls(**values)

    def observations(self, config: Config) -> Layout:
        return Layout(
            self.observation_space, "observation", config.text_bytes, (), config.max_items
        )


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"its {name!r}: {error}") from None


class _Training(dict[str, Any]):
    """What only resuming needs. A file that was stripped of it for sharing still acts."""

    def __init__(self, path: Path, entries: Any) -> None:
        super().__init__(entries if isinstance(entries, dict) else {})
        self.path = path

    def __missing__(self, name: str) -> Any:
        raise InputError(_cannot_resume(self.path, f"it lacks the entry {name!r}"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Training, (self.path, dict(self))


def _cannot_resume(path: Path, why: str) -> str:
    return f"{path} cannot be resumed: {why}. To start a new run from its weights, use --init-from"


def _reason(error: Exception) -> str:
    return f"it lacks the entry {error}" if isinstance(error, KeyError) else str(error)


# What reading a file's plain values raises where they are not what was saved.
_DAMAGE = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    architecture: str
    config: Config
    policies: list[SavedPolicy]  # one, or one for each of `config.teams`
    training: dict[str, Any]

    @contextlib.contextmanager
    def resuming(self) -> Iterator[None]:
        """Around whatever reads `training`, so that damage there is reported with the file."""
        try:
            yield
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(_cannot_resume(self.path, _reason(error))) from error

    def progress(self) -> Progress:
        with self.resuming():
            saved = self.training["progress"]
            counters = {field.name: saved[field.name] for field in fields(Progress)}
            progress: Progress = _converted("progress", counters, Progress)
            if min(progress.step, progress.update, progress.env_seeds) < 0:
                raise ValueError("a counter in its 'progress' is negative")
            if not all({"return", "length"} <= sums.keys() for sums in progress.history):
                raise ValueError("its 'progress' has episodes without returns or lengths")
            return progress

    def learner_state(self, team: Team | None) -> dict[str, Any]:
        return self.training["teams"][team.name] if team else self.training

    def policy_of(self, team: Team | None) -> SavedPolicy:
        return self.policies[self.config.teams.index(team.name) if team else 0]

    def policy_to_train(self, config: Config, parts: Parts, team: Team | None) -> Policy:
        saved = self.policy_of(team)
        seed, built_in_format, _ = saved.origin
        if team and built_in_format < 5 and seed == self.config.seed:
            # Format 4 built a team's modules from the team's own seed, but saved only the run's.
            origin = saved.origin._replace(seed=derived_seed(seed, team.slots[0]))
            saved = replace(saved, origin=origin)
        return self.policy(saved, config, parts)

    def policy(self, saved: SavedPolicy, config: Config, parts: Parts) -> Policy:
        """`config` is the checkpoint's own, but may name its encoder and core in another way."""
        if self.architecture != ARCHITECTURE:
            raise InputError(
                f"{self.path} holds a network of the kind {self.architecture!r}, which this vecenv "
                "does not know: upgrade vecenv"
            )
        own = OWN in saved.encoders.values()
        if own != parts.has_encoder(config):
            raise InputError(
                f"{self.path} was trained with your own encoder: load it from Python, with encoder="
                if own
                else f"{self.path} was not trained with an encoder of your own: leave encoder= out"
            )
        config = config.updated({"encoders": saved.encoders})
        observations = saved.observations(config)
        actions = Layout(saved.action_space, "action", config.text_bytes)
        description = Description(config, observations, actions, own, saved.central)
        origin = saved.origin
        needs = {description.size_settings: _COPIES_TO_LOAD * 4 * description.num_weights}
        if observations.varies:
            needs[f"an observation with max_items={config.max_items:,}"] = observations.nbytes
        require_memory("this agent", needs, memory_of(torch.device("cpu")))
        with initialising(origin.seed, description.has_own_modules, origin.built_in_format):
            policy = Policy(description, parts, saved.slots, saved.joint_bounds)
        policy.mask_use = MaskUse(saved.has_masks, saved.masks_only_pad)
        policy.set_origin(origin)
        try:
            policy.load_weights(saved.weights)
        except ValueError as error:
            raise InputError(
                f"the weights in {self.path} do not fit the network: {error}"
            ) from None
        return policy


def find(path: str | os.PathLike[str]) -> Path:
    """A checkpoint file, or the one in a run folder."""
    file = Path(path) / CHECKPOINT_NAME if Path(path).is_dir() else Path(path)
    if not file.is_file():
        seeds = ". Choose one of its seed-N folders" if holds_seeds(Path(path)) else ""
        raise InputError(f"there is no checkpoint at {file}{seeds}")
    return file


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Read what `find` finds. An older format is migrated in memory."""
    file = find(path)
    try:
        with zipfile.ZipFile(file) as archive:  # torch does not verify the checksums
            intact = archive.testzip() is None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error}") from None
    except Exception:
        intact = False
    if not intact:
        raise InputError(f"{file} is truncated, damaged, or not a checkpoint")
    try:
        contents = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(
            f"{file} is not a vecenv checkpoint: it holds more than tensors and plain values"
        ) from error
    version = contents.pop("format", None) if isinstance(contents, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{file} is not a vecenv checkpoint: it states no format")
    if version > RUN_FORMAT:
        raise InputError(
            f"{file} has format {version}, newer than this vecenv's {RUN_FORMAT}: upgrade vecenv"
        )
    try:
        for older in range(version, RUN_FORMAT):
            MIGRATIONS[older](contents)
        config = Config().updated(completed(contents["config"]))
        entries = [contents["teams"][team] for team in config.teams] or [contents]
        policies = [SavedPolicy.decode(entry) for entry in entries]
        training = _Training(file, contents.get("training"))
        return Checkpoint(file, contents["architecture"], config, policies, training)
    except _DAMAGE as error:
        raise InputError(f"{file} is not a whole checkpoint: {_reason(error)}") from error
