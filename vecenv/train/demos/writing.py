"""Writes episodes in Minari's HDF5 format.

Minari's own writer makes every array resizable, which takes several times as long as playing a
short episode does. So this uses HDF5's plain calls, and Minari only for the metadata.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import minari
import numpy as np
from gymnasium import spaces
from minari.serialization import serialize_space
from numpy.typing import NDArray

from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import Branch, Leaf, TextLeaf
from vecenv.rows.spec import SpaceSpec
from vecenv.train.demos.finding import datasets_folder


class Episode(NamedTuple):
    obs: NDArray[Any]  # rows, with the final observation last
    actions: NDArray[Any]  # rows
    rewards: NDArray[np.float64]
    action_mask: NDArray[np.bool_] | None  # one for each observation
    terminated: bool
    truncated: bool


class DatasetWriter:
    """`folder` holds a dataset only once `finish` has returned."""

    def __init__(self, folder: Path, spec: SpaceSpec) -> None:
        _require_storable(spec.obs)
        _require_storable(spec.actions)
        self.spec, self.data = spec, folder / "data"
        self.data.mkdir()
        self.file = h5py.File(self.data / "main_data.hdf5", "w")
        self.episodes = self.steps = 0
        self.characters = set[str]()  # of all the strings
        self.scalar = h5py.h5s.create(h5py.h5s.SCALAR)
        self.types: dict[np.dtype[Any], Any] = {}  # HDF5's for each of NumPy's

    def add(self, episode: Episode) -> None:
        steps, obs, actions = len(episode.rewards), self.spec.obs, self.spec.actions
        group = h5py.h5g.create(self.file.id, b"episode_%d" % self.episodes)
        for name, number in ((b"id", self.episodes), (b"total_steps", steps)):
            attribute = h5py.h5a.create(group, name, h5py.h5t.STD_I64LE, self.scalar)
            attribute.write(np.array(number, np.int64), h5py.h5t.NATIVE_INT64)
        self._write_nested(group, b"observations", obs.root, obs.unpack(episode.obs))
        self._write_nested(group, b"actions", actions.root, actions.unpack(episode.actions))
        self._write(group, b"rewards", episode.rewards)
        endings = np.zeros((2, steps), np.bool_)
        endings[:, -1] = episode.terminated, episode.truncated
        self._write(group, b"terminations", endings[0])
        self._write(group, b"truncations", endings[1])
        if episode.action_mask is not None:
            self._write(h5py.h5g.create(group, b"infos"), masks.KEY.encode(), episode.action_mask)
        self.episodes, self.steps = self.episodes + 1, self.steps + steps

    def _write_nested(self, group: Any, name: bytes, node: Leaf | Branch, values: Any) -> None:
        if isinstance(node, Branch):
            inner = h5py.h5g.create(group, name)
            for key, part in node.parts.items():
                own = str(key) if node.is_dict else f"_index_{key}"
                self._write_nested(inner, own.encode(), part, values[key])
        elif isinstance(node, TextLeaf):
            texts = values.tolist()
            self.characters.update(*(text.decode() for text in set(texts)))
            h5py.Group(group).create_dataset(name, data=texts, dtype=h5py.string_dtype())
        else:
            self._write(group, name, np.ascontiguousarray(values))

    def _write(self, group: Any, name: bytes, values: NDArray[Any]) -> None:
        if (kind := self.types.get(values.dtype)) is None:
            kind = self.types[values.dtype] = h5py.h5t.py_create(values.dtype, logical=True)
        dataset = h5py.h5d.create(group, name, kind, h5py.h5s.create_simple(values.shape))
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values, kind)

    def close(self) -> None:
        self.file.close()

    def finish(self, destination: Path, more: dict[str, Any]) -> None:
        """`destination` is where the folder will be, which gives the dataset its id."""
        self.close()
        metadata = {
            "dataset_id": _dataset_id(destination),
            "total_episodes": self.episodes,
            "total_steps": self.steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": serialize_space(self._stored_space(self.spec.obs.root)),
            "action_space": serialize_space(self._stored_space(self.spec.actions.root)),
            "minari_version": minari.__version__,
            "dataset_size": round((self.data / "main_data.hdf5").stat().st_size / 1e6, 1),
        }
        (self.data / "metadata.json").write_text(json.dumps(metadata | more))

    def _stored_space(self, node: Leaf | Branch) -> Any:
        """A string space that states no length, such as MiniGrid's mission, becomes Text."""
        if isinstance(node, Branch):
            parts: Any = [(key, self._stored_space(part)) for key, part in node.parts.items()]
            return spaces.Dict(parts) if node.is_dict else spaces.Tuple(x for _, x in parts)
        if isinstance(node, TextLeaf) and not isinstance(node.space, spaces.Text):
            charset = "".join(sorted(self.characters | {" "}))
            return spaces.Text(node.dtype.itemsize, min_length=0, charset=charset)
        return node.space


def _require_storable(layout: Layout) -> None:
    if layout.varies:
        raise InputError("a Minari dataset cannot hold a Sequence, Graph or OneOf observation")
    _require_storable_keys(layout.root)


def _require_storable_keys(node: Leaf | Branch) -> None:
    if not isinstance(node, Branch):
        return
    for key, part in node.parts.items():
        is_name = isinstance(key, str) and key not in ("", ".") and not {"/", "\0"} & set(key)
        if node.is_dict and not is_name:
            raise InputError(
                f"{node.name} has the key {key!r}, but a Minari dataset's keys must be "
                "strings without a slash"
            )
        _require_storable_keys(part)


def _dataset_id(folder: Path) -> str:
    """Minari's ids end in a version. Inside its own folder of datasets, an id is a path."""
    folder, root = folder.resolve(), datasets_folder().resolve()
    path = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    name = re.sub(r"[^\w/-]", "-", path)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
