"""The checkpoint file: tensors and plain values only, so that loading it runs no pickled code."""

import io
import os
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch

from vecenv.config.settings import Config, completed
from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space
from vecenv.train.folder import CHECKPOINT_NAME, write_atomically
from vecenv.train.isolation import initialising
from vecenv.train.memory import require_room_to_load
from vecenv.train.model.features import Features
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy, Slot
from vecenv.train.saved_spaces import decode_space, encode_space

FORMAT = 4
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
        "encoders": policy.features.kinds,
        "weights": policy.state_dict(),
    }


@dataclass(frozen=True)
class SavedPolicy:
    observation_space: Space
    action_space: Space
    slots: list[Slot]
    joint_bounds: bool
    has_masks: bool | None
    encoders: dict[str, str]
    weights: dict[str, torch.Tensor]

    @classmethod
    def decode(cls, saved: dict[str, Any]) -> "SavedPolicy":
        values = {field.name: saved[field.name] for field in fields(cls)}
        for name in ("observation_space", "action_space"):
            values[name] = decode_space(values[name])
        values["slots"] = [Slot(x, *map(decode_space, own)) for x, *own in values["slots"]]
        return cls(**values)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    architecture: str
    config: Config
    policies: dict[str, SavedPolicy]  # by team
    training: dict[str, Any]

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
        with initialising(config.seed, parts.any_own(config)):
            policy = Policy(config, observations, actions, parts, saved.slots, saved.joint_bounds)
        policy.has_masks = saved.has_masks
        try:
            policy.load_state_dict(saved.weights)
        except RuntimeError as error:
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
        return Checkpoint(file, contents["architecture"], config, policies, contents["training"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is not a whole checkpoint: {error!r}") from error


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


# Each changes the contents of a checkpoint of this format into those of the next.
_MIGRATIONS = {1: _from_format_1, 2: _from_format_2, 3: _from_format_3}
