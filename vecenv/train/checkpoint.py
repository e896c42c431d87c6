"""The checkpoint file: tensors and plain values only, so that loading it runs no pickled code."""

import io
import os
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space, children, difference, is_text, text_width
from vecenv.train.model.policy import Policy

FORMAT = 1
FILE_NAME = "checkpoint.pt"


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash at any moment, `path` is whole: the old file or the new."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save(path: Path, config: Config, policy: Policy, training: dict[str, Any]) -> None:
    """`training` is what only resuming needs."""
    features = policy.features
    contents = {
        "format": FORMAT,
        "config": asdict(config),
        "observation_space": _encode_space(features.layout.space),
        "action_space": _encode_space(policy.actor.layout.space),
        "encoders": features.kinds,
        "normalisers": {key: torch.tensor(part.moments) for key, part in features.vectors.items()},
        "weights": policy.state_dict(),
        "training": training,
    }
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_atomically(path, buffer.getvalue())


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    config: Config
    observation_space: Space
    action_space: Space
    encoders: dict[str, str]
    normalisers: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor]
    training: dict[str, Any]

    def policy(self, encoder: nn.Module | None) -> Policy:
        own = "own" in self.encoders.values()
        if own != (encoder is not None):
            raise InputError(
                f"{self.path} was trained with your own encoder: load it from Python, with encoder="
                if own
                else f"{self.path} was not trained with an encoder of your own: leave encoder= out"
            )
        config = self.config.updated({"encoders": self.encoders})
        observations = Layout(self.observation_space, "observation", config.text_bytes)
        actions = Layout(self.action_space, "action", config.text_bytes)
        with torch.random.fork_rng(devices=[]):
            policy = Policy(config, observations, actions, encoder)
        try:
            policy.load_state_dict(self.weights)
        except RuntimeError as error:
            raise InputError(
                f"the weights in {self.path} do not fit the network: {error}"
            ) from None
        for key, part in policy.features.vectors.items():
            part.moments = self.normalisers[key].numpy()
        return policy


def require_spaces(policy: Policy, observation_space: Space, action_space: Space) -> None:
    """Refuse an env other than the kind that `policy` was trained on."""
    differs = difference(policy.features.layout.space, observation_space, "observation")
    if differs := differs or difference(policy.actor.layout.space, action_space, "action"):
        raise InputError(f"the checkpoint and the env have different spaces: {differs}")


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Read a checkpoint file, or the one in a run folder."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise InputError(f"there is no checkpoint at {file}")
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
        contents["config"] = Config().updated(contents["config"])
        for name in ("observation_space", "action_space"):
            contents[name] = _decode_space(contents[name])
        return Checkpoint(file, **contents)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is not a whole checkpoint: {error!r}") from error


class _AnyText(spaces.Space[str]):
    """Stands for a string space that states no length, such as MiniGrid's mission."""

    def __init__(self) -> None:
        super().__init__(dtype=str)


def _encode_space(space: Any) -> dict[str, Any]:
    if (parts := children(space)) is not None:
        kind = "Dict" if isinstance(space, spaces.Dict) else "Tuple"
        # A key may be a NumPy scalar, which a weights-only load would refuse.
        keys = [key.item() if isinstance(key, np.generic) else key for key in parts]
        if not all(type(key) in (str, int) for key in keys):
            raise InputError(f"a checkpoint can hold only str and int keys, not {keys}")
        return {"kind": kind, "keys": keys, "parts": [_encode_space(p) for p in parts.values()]}
    if is_text(space):
        return {"kind": "Text", "bytes": text_width(space, 0)}
    common = {"shape": [int(n) for n in space.shape], "dtype": space.dtype.name}
    if isinstance(space, spaces.Box):
        return {"kind": "Box", "low": _compact(space.low), "high": _compact(space.high), **common}
    if isinstance(space, spaces.Discrete):
        return {"kind": "Discrete", "n": int(space.n), "start": int(space.start), **common}
    if isinstance(space, spaces.MultiDiscrete):
        return {
            "kind": "MultiDiscrete",
            "n": space.nvec.tolist(),
            "start": space.start.tolist(),
            **common,
        }
    return {"kind": "MultiBinary", **common}


def _compact(bound: Any) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def _decode_space(saved: dict[str, Any]) -> Space:
    kind = saved["kind"]
    if kind in ("Dict", "Tuple"):
        parts = [_decode_space(part) for part in saved["parts"]]
        named = list(zip(saved["keys"], parts, strict=True))
        return spaces.Dict(named) if kind == "Dict" else spaces.Tuple(parts)
    if kind == "Text":
        return spaces.Text(saved["bytes"], min_length=0) if saved["bytes"] else _AnyText()
    shape, dtype = tuple(saved["shape"]), np.dtype(saved["dtype"]).type
    if kind == "Box":
        low, high = (np.full(shape, saved[name], dtype) for name in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    if kind == "Discrete":
        typed = {} if dtype is np.int64 else {"dtype": dtype}  # older Gymnasiums have only int64
        return spaces.Discrete(saved["n"], start=saved["start"], **typed)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(saved["n"], dtype, start=saved["start"])
    return spaces.MultiBinary(shape)
