"""The checkpoint file: tensors and plain values only, so that loading it runs no pickled code."""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import torch

from vecenv.config.formats import RUN_FORMAT
from vecenv.config.settings import Config, completed
from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space
from vecenv.train.metrics.progress import Progress
from vecenv.train.model.features import Features
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Origin, Policy, Slot
from vecenv.train.runtime.isolation import initialising
from vecenv.train.runtime.memory_check import require_room_to_load
from vecenv.train.saving.folder import CHECKPOINT_NAME, write_atomically
from vecenv.train.saving.spaces import decode_space, encode_space

FORMAT = RUN_FORMAT
# The network of model/policy.py. A change to what its weights mean needs a new name.
ARCHITECTURE = "residual-lstm"


def save(
    path: Path, config: Config, policies: Mapping[str, Policy], training: dict[str, Any]
) -> None:
    """`training` is what only resuming needs."""
    contents = {
        "format": FORMAT,
        "architecture": ARCHITECTURE,
        "config": asdict(config),
        **by_team({team: _encoded(policy) for team, policy in policies.items()}),
        "training": training,
    }
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_atomically(path, buffer.getvalue())


def by_team(entries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """How each team's entries are saved: under "teams", or in a run without teams, as they are."""
    return entries.get("", {"teams": entries})


def of_team(saved: dict[str, Any], team: str) -> dict[str, Any]:
    return saved["teams"][team] if team else saved


def _encoded(policy: Policy) -> dict[str, Any]:
    return {
        "observation_space": encode_space(policy.features.layout.space),
        "action_space": encode_space(policy.actor.layout.space),
        "slots": [[name, *map(encode_space, own)] for name, *own in policy.slots],
        "joint_bounds": policy.joint_bounds,
        "has_masks": policy.has_masks,
        "masks_only_pad": policy.masks_only_pad,
        "encoders": policy.features.kinds,
        "origin": list(policy.origin),
        "weights": policy.state_dict(),
    }


@dataclass(frozen=True)
class SavedPolicy:
    observation_space: Space
    action_space: Space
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
        values["slots"] = [Slot(x, *map(decode_space, own)) for x, *own in values["slots"]]
        for name in ("joint_bounds", "has_masks", "masks_only_pad", "encoders", "origin"):
            values[name] = _converted(name, values[name], cls.__annotations__[name])
        if not isinstance(values["weights"], dict):
            raise TypeError("its 'weights' are no table of tensors")
        return cls(**values)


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
    policies: dict[str, SavedPolicy]  # by team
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

    def policy(self, config: Config, parts: Parts, team: str = "") -> Policy:
        """`config` is the checkpoint's own, but may name its encoder and core in another way."""
        if self.architecture != ARCHITECTURE:
            raise InputError(
                f"{self.path} holds a network of the kind {self.architecture!r}, which this vecenv "
                "does not know: upgrade vecenv"
            )
        saved = self.policies[team]
        own = "own" in saved.encoders.values()
        if own != parts.has_encoder(config):
            raise InputError(
                f"{self.path} was trained with your own encoder: load it from Python, with encoder="
                if own
                else f"{self.path} was not trained with an encoder of your own: leave encoder= out"
            )
        config = config.updated({"encoders": saved.encoders})
        sizes = config.text_bytes, (), config.max_items
        observations = Layout(saved.observation_space, "observation", *sizes)
        actions = Layout(saved.action_space, "action", config.text_bytes)
        require_room_to_load(config, Features.choose(observations, saved.encoders, own), actions)
        origin = saved.origin
        with initialising(origin.seed, parts.any_own(config), origin.built_in_format):
            policy = Policy(config, observations, actions, parts, saved.slots, saved.joint_bounds)
        policy.has_masks, policy.masks_only_pad = saved.has_masks, saved.masks_only_pad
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
        raise InputError(f"there is no checkpoint at {file}")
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
    if not isinstance(contents, dict) or not isinstance(
        version := contents.pop("format", None), int
    ):
        raise InputError(f"{file} is not a vecenv checkpoint: it states no format")
    if version > FORMAT:
        raise InputError(
            f"{file} has format {version}, newer than this vecenv's {FORMAT}: upgrade vecenv"
        )
    try:
        for older in range(version, FORMAT):
            _MIGRATIONS[older](contents)
        config = Config().updated(completed(contents["config"]))
        policies = {x: SavedPolicy.decode(of_team(contents, x)) for x in config.teams or [""]}
        training = _Training(file, contents.get("training"))
        return Checkpoint(file, contents["architecture"], config, policies, training)
    except _DAMAGE as error:
        raise InputError(f"{file} is not a whole checkpoint: {_reason(error)}") from error


def _from_format_1(contents: dict[str, Any]) -> None:
    """Format 1 named no architecture, and kept the normalisers apart from the weights."""
    contents["architecture"] = "residual-lstm"
    weights = contents["weights"]
    for name in [name for name in weights if name.startswith("lstm.")]:
        weights["core." + name.removeprefix("lstm.")] = weights.pop(name)
    for index, moments in enumerate(contents.pop("normalisers").values()):
        weights[f"normalizers.{index}._extra_state"] = moments
    del contents["training"]["progress"]["env_seconds"]


def _from_format_2(contents: dict[str, Any]) -> None:
    """Format 2 knew only the padded spaces, and its agents learnt to act within those."""
    contents.update(slots=[], joint_bounds=True)


def _from_format_3(contents: dict[str, Any]) -> None:
    """Format 3 did not measure the rewards, or record whether its env gave action masks."""
    contents["has_masks"] = None
    contents["weights"]["critic.reward_moments"] = torch.zeros(2, dtype=torch.float64)


def _from_format_4(contents: dict[str, Any]) -> None:
    """Format 4 had no origin, never forgot a reward, and kept its last episodes one by one."""
    config, training = contents["config"], contents.get("training") or {}
    policies = list(contents["teams"].values()) if config.get("teams") else [contents]
    for policy in policies:
        policy.update(origin=[config["seed"], 4, 4], masks_only_pad=True)
    for weights in [*(x["weights"] for x in policies), *training.get("snapshots", ())]:
        number, squares = weights.pop("critic.reward_moments").tolist()
        if not number and completed(config)["min_return_std"] and weights["critic.moments"][0]:
            # Such a run did not measure its rewards. Its returns' spread is the nearest there is.
            number, squares = 1, weights["critic.std"].item() ** 2
        typical = (squares / number) ** 0.5 if number else 0.0
        scale = [number, squares, typical, typical]
        weights["critic.rewards._extra_state"] = torch.tensor(scale, dtype=torch.float64)
    if "returns" in (progress := training.get("progress") or {}):
        _sum_episodes(progress)


def _sum_episodes(progress: dict[str, Any]) -> None:
    """Each of format 4's games, or lone episodes, becomes an update of its own."""
    returns, lengths = progress.pop("returns"), progress.pop("lengths")
    history, start = [], 0
    for size in progress.pop("games", None) or [1] * len(returns):
        own = slice(start, start := start + size)
        history.append({"return": (size, sum(returns[own])), "length": (size, sum(lengths[own]))})
    for prefix, old_name in (("info", "infos"), ("team", "teams")):
        for key, values in progress.pop(old_name, {}).items():
            for sums, value in zip(reversed(history), reversed(values), strict=False):
                sums[f"{prefix}/{key}"] = (1, value)
    recent = Progress(step=progress["step"], history=history).count_recent_updates(rows=0)
    progress.update(env_seeds=0, ended={}, history=history, recent_updates=recent)


# Each changes the contents of a checkpoint of this format into those of the next.
_MIGRATIONS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3, 4: _from_format_4}
