"""Sends factories and arguments to a fresh interpreter, with the registrations they may rely on."""

import contextlib
import functools
import io
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from vecenv.adapters.arguments import is_env, shared_owner
from vecenv.errors import InputError
from vecenv.rows import pickling
from vecenv.validation import describe

_HOW_TO_SHARE = (
    "To share memory, pass an np.memmap of a named file, a multiprocessing.Manager proxy, or a "
    "SharedMemory that the env wraps in an array. To give each env a copy, pass a copy"
)


class _Pickler(pickling.Pickler):
    def __init__(self, lasting: bool) -> None:
        """`lasting` says that envs keep what is sent, so a copy cannot do for shared memory."""
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.lasting = lasting
        # Each worker gets its own copy of these envs, which would hide that factories share one.
        self.instances: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if (owner := shared_owner(value)) is not None:
            if isinstance(owner, np.memmap) and _can_reopen(owner):
                return _reduce_map(value, owner)
            if self.lasting and not _is_private_map(owner):
                raise ValueError(
                    f"{describe(value)} is in shared memory, of which a worker would get a "
                    f"private copy. {_HOW_TO_SHARE}"
                )
        if type(value) is np.ndarray and not value.flags.writeable:
            return _read_only, (value.copy(),)
        if type(value) is EnvSpec and (named := _named_in_script(value)):
            return _spec_with, (vars(value), named)
        if is_env(value):
            self.instances[id(value)] = value
        return super().reducer_override(value)


class Shipper:
    """Pickles for one engine's workers, and keeps alive the classes that their results may name."""

    def __init__(self) -> None:
        self.classes: set[type] = set()

    def dumps(self, value: Any, lasting: bool) -> bytes:
        pickler = _Pickler(lasting)
        pickler.dump(value)
        self.classes.update(pickler.classes)
        return pickler.file.getvalue()

    def pack_factories(self, factories: Sequence[Callable[[], Any]]) -> bytes:
        pickler = _Pickler(lasting=True)
        try:
            pickler.dump(factories)
            pickler.dump(dict(pickler.instances))
        except Exception as error:
            remedy = "Create such objects inside the factory"
            if "inheritance" in str(error):  # multiprocessing's locks, queues and values
                remedy = _HOW_TO_SHARE
            raise InputError(
                f"the env factory or its env_kwargs cannot be sent to a worker: {error}. "
                + ("" if _HOW_TO_SHARE in str(error) else f"{remedy}. ")
                + "Or use backend='serial'"
            ) from error
        self.classes.update(pickler.classes)
        return pickler.file.getvalue()

    @functools.cached_property
    def registry(self) -> list[bytes]:
        """Each spec by itself, so that one which cannot travel fails only envs that ask for it."""
        packed = []
        for spec in gymnasium.registry.values():
            with contextlib.suppress(Exception):
                packed.append(self.dumps(spec, lasting=True))
        return packed


def unpack_factories(packed: bytes) -> tuple[Sequence[Callable[[], Any]], dict[int, Any]]:
    """The factories, and the env instances that they hold, by their address in the parent."""
    unpickler = pickle.Unpickler(io.BytesIO(packed))
    return unpickler.load(), unpickler.load()


def install_registry(packed: Sequence[bytes]) -> None:
    # Importing an env's package registers again what the parent has sent.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for entry in packed:
        with contextlib.suppress(Exception):
            spec = pickle.loads(entry)
            gymnasium.registry[spec.id] = spec


def _named_in_script(spec: EnvSpec) -> dict[str, Any]:
    """What a spec's entry points name as `__main__:Name`. A worker does not run the script."""
    points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    names = (str(p).partition(":")[2] for p in points if str(p).startswith("__main__:"))
    script = vars(sys.modules["__main__"])
    return {name: script[name] for name in names if name in script}


def _spec_with(fields: dict[str, Any], named: dict[str, Any]) -> EnvSpec:
    """An EnvSpec, with what it names in the script put into this process's `__main__`."""
    vars(sys.modules["__main__"]).update(named)
    spec = object.__new__(EnvSpec)
    vars(spec).update(fields)
    return spec


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array


def _is_private_map(owner: Any) -> bool:
    return isinstance(owner, np.memmap) and owner.mode == "c"


def _can_reopen(whole: np.memmap[Any, Any]) -> bool:
    if not whole.filename or not os.path.isfile(whole.filename):
        return False
    # A copy-on-write map may no longer say what its file does.
    return whole.mode != "c" or _open_map(*_file_span(whole), "r").data == _bytes_of(whole).data


def _bytes_of(whole: np.memmap[Any, Any]) -> NDArray[np.uint8]:
    return whole.ravel("K").view(np.uint8)


def _file_span(whole: np.memmap[Any, Any]) -> tuple[str, int, int]:
    return str(whole.filename), whole.offset, whole.nbytes


def _open_map(path: str, offset: int, nbytes: int, mode: Any) -> np.memmap[Any, Any]:
    return np.memmap(path, np.uint8, mode, offset, (nbytes,))


def _reduce_map(view: NDArray[Any], whole: np.memmap[Any, Any]) -> tuple[Any, ...]:
    """Pickle a view of a memmap as where it lies in the file, which the worker maps again."""
    opening = *_file_span(whole), "r+" if whole.mode == "w+" else whole.mode
    start = view.ctypes.data - whole.ctypes.data
    layout = view.shape, view.dtype, start, view.strides
    return _view_of_map, (opening, layout, isinstance(view, np.memmap), view.flags.writeable)


def _view_of_map(opening: Any, layout: Any, as_memmap: bool, writeable: bool) -> NDArray[Any]:
    whole, (shape, dtype, start, strides) = _open_map(*opening), layout
    view = np.ndarray.__new__(
        np.memmap if as_memmap else np.ndarray, shape, dtype, whole, start, strides
    )
    if as_memmap:
        vars(view).update(vars(whole))
    return view if writeable else _read_only(view)
