"""Sends factories to a fresh interpreter, with the Gymnasium registrations they may rely on."""

import contextlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import gymnasium

from vecenv.errors import InputError


class _FactoryPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Notes the env instances that factories hold: each worker gets a copy, hiding any sharing."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.instances: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "step") and hasattr(type(value), "reset"):
            self.instances[id(value)] = value
        return super().reducer_override(value)


def pack_factories(factories: Sequence[Callable[[], Any]]) -> bytes:
    file = io.BytesIO()
    pickler = _FactoryPickler(file)
    try:
        pickler.dump(factories)
        pickler.dump(dict(pickler.instances))
    except Exception as error:
        raise InputError(
            f"the env factory or its env_kwargs cannot be sent to a worker: {error}. Create such "
            "objects inside the factory, or use backend='serial'"
        ) from error
    return file.getvalue()


def unpack_factories(packed: bytes) -> tuple[Sequence[Callable[[], Any]], dict[int, Any]]:
    """The factories, and the env instances that they hold, by their address in the parent."""
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    return unpickler.load(), unpickler.load()


def pack_registry() -> list[bytes]:
    """Each spec by itself, so that one which cannot travel fails only the envs that ask for it."""
    packed = []
    for spec in gymnasium.registry.values():
        with contextlib.suppress(Exception):
            packed.append(cloudpickle.dumps(spec))
    return packed


def install_registry(packed: Sequence[bytes]) -> None:
    for entry in packed:
        with contextlib.suppress(Exception):
            spec = pickle.loads(entry)
            gymnasium.registry[spec.id] = spec
