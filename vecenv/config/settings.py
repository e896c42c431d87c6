"""Every setting of a run, and its TOML form. Each field is also a command-line flag."""

import codecs
import math
import numbers
import os
import tomllib
import types
import typing
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tomli_w

from vecenv.config.presets import PRESETS
from vecenv.errors import InputError, suggest

MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Config:
    env: str = "minigrid"
    """A preset, a Gymnasium id, or module:factory."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the env, as JSON."""
    native: bool = False
    """Run the env's C port in place of the Python original."""
    drop_keys: tuple[str, ...] = ()
    """Observation keys to leave out; a nested one as outer.inner."""
    text_bytes: int = 256
    """Width of a string observation whose space states no length."""
    vec: Literal["serial", "multiprocessing", "ray"] = "multiprocessing"
    """Where the envs run."""
    num_envs: int = 16
    """How many envs run at once."""
    num_workers: int | None = None
    """At most this many workers; None fits them to the cores."""
    env_batch_size: int | None = None
    """Envs the policy acts on at a time. Fewer than --num-envs makes a first-ready pool."""
    timeout: float | None = None
    """Seconds that a worker may take to answer."""
    max_restarts: int = 0
    """How many dead or timed-out workers to replace."""

    seed: int = 1
    """Seeds the envs, the network and its sampling."""
    total_timesteps: int = 1_000_000
    """Agent steps to train for. The update under way is finished."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the network runs; auto takes CUDA if there is one."""
    checkpoint_seconds: float = 60.0
    """Time between checkpoints. One is also saved at the end, and on Ctrl-C or SIGTERM."""
    tensorboard: bool = False
    """Also write TensorBoard events to the run folder."""

    hidden_size: int = 128
    """Width of the network's layers and of the LSTM."""
    lstm_layers: int = 1
    """Depth of the LSTM; 0 for no memory."""
    encoders: dict[str, Any] = field(default_factory=dict)
    """Overrides how observation keys are read, as JSON: vector, category, grid, image-hwc or
    image-chw. A lone array's key is obs."""

    segment_length: int = 32
    """Consecutive steps of one agent that are learnt from together."""
    batch_size: int | None = None
    """Samples in an update; None is one segment from each agent."""
    minibatch_size: int = 256
    """Samples in a gradient step. Moved, with a note, to whole segments that divide the batch."""
    update_epochs: int = 4
    """Passes over each batch."""
    learning_rate: float = 1e-3
    """Adam's step size."""
    anneal_lr: bool = True
    """Lower the learning rate linearly to zero."""
    gamma: float = 0.99
    """Discount."""
    gae_lambda: float = 0.95
    """Decay of the advantage estimate."""
    clip_coef: float = 0.2
    """How far the probability ratio may move from 1."""
    ent_coef: float = 0.01
    """Weight of the entropy bonus."""
    vf_coef: float = 0.5
    """Weight of the value loss, which is measured in standard deviations of the returns."""
    max_grad_norm: float = 0.5
    """Gradients are scaled down to this norm."""
    max_lag: int = 4
    """In a pool, samples drawn more than this many updates ago give no loss."""

    def __post_init__(self) -> None:
        for name, kind in _TYPES.items():
            value = _typed(name, getattr(self, name), kind)
            object.__setattr__(self, name, value)
            if isinstance(value, int | float) and not isinstance(value, bool):
                _check_range(name, value)

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        for name in settings:
            if name not in _TYPES:
                raise InputError(f"there is no setting {name!r}.{suggest(name, _TYPES)}")
        return replace(self, **settings)

    def to_toml(self) -> str:
        """TOML has no None, so a setting that is None is left out."""
        try:
            return tomli_w.dumps({k: v for k, v in asdict(self).items() if v is not None})
        except TypeError as error:
            raise InputError(
                f"env_kwargs cannot be saved in config.toml ({error}); pass that value in a factory"
            ) from None


_TYPES = {f.name: typing.get_type_hints(Config)[f.name] for f in fields(Config)}
_MAY_BE_ZERO = {
    *("max_restarts", "seed", "checkpoint_seconds", "lstm_layers", "learning_rate"),
    *("gamma", "gae_lambda", "ent_coef", "vf_coef"),
}
_HIGHEST = {
    "gamma": 1,
    "gae_lambda": 1,
    "seed": 2**32 - 1,
    "hidden_size": 8192,
    "lstm_layers": 64,
}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}


def _typed(name: str, value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(name, value, arguments[0])
    if origin is Literal:
        if value in arguments:
            return value
        raise InputError(
            f"{name} must be one of {arguments}, got {value!r}.{suggest(value, arguments)}"
        )
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_typed(f"each of {name}", item, arguments[0]) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return _plain(name, dict(value))
    if kind in (bool, str) and isinstance(value, kind):
        return value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if is_number and math.isfinite(value) and (kind is float or (kind is int and value % 1 == 0)):
        return kind(value)
    expected = _WORDS.get(kind) or ("a list" if origin is tuple else "a table")
    raise InputError(f"{name} must be {expected}, got {value!r}")


def _plain(name: str, value: Any) -> Any:
    """`value` in the built-in types that a checkpoint can hold and still load weights-only."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is dict:
        return {_plain(name, key): _plain(name, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(name, item) for item in value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise InputError(f"{name} cannot hold a {type(value).__name__}: pass that value in a factory")


def _check_range(name: str, value: float) -> None:
    if value < 0 or (value == 0 and name not in _MAY_BE_ZERO):
        raise InputError(
            f"{name} must be {'0 or more' if name in _MAY_BE_ZERO else 'above 0'}, got {value}"
        )
    if value > _HIGHEST.get(name, math.inf):
        raise InputError(f"{name} must be at most {_HIGHEST[name]}, got {value}")


def configure(settings: Mapping[str, Any]) -> Config:
    """The defaults, overridden by the env's preset if it is one, overridden by `settings`."""
    given = Config().updated(settings)
    preset = PRESETS.get(given.env)
    defaults = preset.settings | (preset.native_settings if given.native else {}) if preset else {}
    return Config().updated(defaults | dict(settings))


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a file, checked."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"a config may have at most {MAX_FILE_BYTES:,} bytes")
        # Notepad and PowerShell write a byte-order mark, the latter often with UTF-16.
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        settings = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
        Config().updated(settings)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (at byte {error.start}): save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, InputError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    return settings
