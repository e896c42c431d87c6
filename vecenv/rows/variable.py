"""Sequence, Graph and OneOf values in rows of a fixed size. What is absent is zero.

Each lies in the row as a Dict, with `max_items` as an extra axis of every leaf of its items:

    Sequence  items, length
    Graph     nodes, edges (if they have a space), edge_links, num_nodes, num_edges
    OneOf     index, values (a Tuple with a part for each choice)
"""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vecenv.errors import InputError
from vecenv.rows.nodes import Branch, Leaf, TextLeaf
from vecenv.rows.spaces import Path, Space
from vecenv.validation import as_numbers, cast, describe, require_shape

Flags = NDArray[np.bool_]
Index = tuple[int, ...]


@dataclass(frozen=True)
class Variable(Branch):
    """A Sequence, a Graph or a OneOf."""

    space: Space
    max_items: int
    span: slice  # its bytes in the row
    structure: ClassVar[tuple[str, ...]]  # the parts that hold no value of the env's spaces

    def codec_spec(self) -> tuple[Any, ...]:
        row = np.zeros((1, self.span.stop), np.uint8)
        views, own = self.view(row), row[0, self.span]

        def pack(value: Any) -> NDArray[np.uint8]:
            own.fill(0)
            self.write(views, (0,), value)
            return own

        return "variable", pack, self.span.start, own.dtype, own.shape, (), 0

    def write(self, views: Any, at: Index, value: Any) -> None:
        """Check one value, and write it to `at` in each of these views of zeros."""
        raise NotImplementedError

    def present(self, views: Any) -> dict[Any, Any]:
        """For each part that may be absent, where it is not. It is nested like the parts."""
        raise NotImplementedError

    def _checked_count(self, items: Sequence[Any], what: str) -> int:
        if len(items) > self.max_items:
            raise InputError(
                f"{self.name} has {len(items):,} {what}, but max_items is {self.max_items:,}. "
                f"Pass max_items={len(items)} or more (--max-items on the command line)"
            )
        return len(items)

    def _within(self, counts: NDArray[Any]) -> Flags:
        """Which of the `max_items` places come before each count."""
        return np.arange(self.max_items) < counts[..., None]


class SequenceNode(Variable):
    structure = ("length",)

    def write(self, views: Any, at: Index, value: Any) -> None:
        node, stacked = self.parts["items"], getattr(self.space, "stack", False)
        items = _unstacked(node, value, self.name) if stacked else _listed(value, self.name)
        views["length"][at] = self._checked_count(items, "items")
        _write_all(node, views["items"], at, items)

    def present(self, views: Any) -> dict[Any, Any]:
        return {"items": self._within(views["length"])}


class GraphNode(Variable):
    structure = ("edge_links", "num_nodes", "num_edges")

    def write(self, views: Any, at: Index, value: Any) -> None:
        if not isinstance(value, tuple) or len(value) != 3:
            raise InputError(f"{self.name}: expected a GraphInstance, got {describe(value)}")
        given_nodes, given_edges, given_links = value
        nodes = _unstacked(self.parts["nodes"], given_nodes, f"{self.name}.nodes")
        views["num_nodes"][at] = self._checked_count(nodes, "nodes")
        _write_all(self.parts["nodes"], views["nodes"], at, nodes)

        links = () if given_links is None else _listed(given_links, f"{self.name}.edge_links")
        views["num_edges"][at] = count = self._checked_count(links, "edges")
        _write_all(self.parts["edge_links"], views["edge_links"], at, links)
        ends = views["edge_links"][at][:count]
        if (wrong := (ends < 0) | (ends >= len(nodes))).any():
            raise InputError(
                f"{self.name}: an edge links node {ends[wrong][0]}, but there are {len(nodes)}"
            )

        if (node := self.parts.get("edges")) is None:
            if given_edges is not None and np.size(given_edges):
                raise InputError(f"{self.name} has edges, but its space has no edge_space")
            return
        edges = () if given_edges is None else _unstacked(node, given_edges, f"{self.name}.edges")
        if len(edges) != count:
            raise InputError(f"{self.name} has {len(edges)} edges but {count} edge_links")
        _write_all(node, views["edges"], at, edges)

    def present(self, views: Any) -> dict[Any, Any]:
        edges = self._within(views["num_edges"])
        return {"nodes": self._within(views["num_nodes"]), "edges": edges, "edge_links": edges}


class OneOfNode(Variable):
    structure = ("index",)

    @property
    def choices(self) -> list[Leaf | Branch]:
        values = self.parts["values"]
        assert isinstance(values, Branch)
        return list(values.parts.values())

    def write(self, views: Any, at: Index, value: Any) -> None:
        choices = self.choices
        is_pair = isinstance(value, tuple | list) and len(value) == 2
        if not (is_pair and isinstance(value[0], numbers.Integral)):
            raise InputError(f"{self.name}: expected (index, value), got {describe(value)}")
        if not 0 <= (index := int(value[0])) < len(choices):
            raise InputError(f"{self.name}: the index is {index}, not 0 to {len(choices) - 1}")
        views["index"][at] = index
        _write_one(choices[index], views["values"][index], at, value[1])

    def present(self, views: Any) -> dict[Any, Any]:
        return {"values": {k: views["index"] == k for k in range(len(self.choices))}}


def _write_one(node: Leaf | Branch, views: Any, at: Index, value: Any) -> None:
    if isinstance(node, Variable):
        node.write(views, at, value)
    elif isinstance(node, Branch):
        value = node.conform(value)
        for key, part in node.parts.items():
            _write_one(part, views[key], at, value[key])
    elif isinstance(node, TextLeaf):
        views[at] = node.conform(value).encode()
    else:
        views[at] = _numbers(node, value, ())


def _write_all(node: Leaf | Branch, views: Any, at: Index, items: Sequence[Any]) -> None:
    """`_write_one` for each item, along the next axis, but a whole leaf at a time."""
    if isinstance(node, Variable | TextLeaf):
        for place, item in enumerate(items):
            _write_one(node, views, (*at, place), item)
    elif isinstance(node, Branch):
        items = [node.conform(item) for item in items]
        for key, part in node.parts.items():
            _write_all(part, views[key], at, [item[key] for item in items])
    elif len(items):
        views[at][: len(items)] = _numbers(node, items, (len(items),))


def _numbers(leaf: Leaf, value: Any, count: tuple[int, ...]) -> NDArray[Any]:
    array = as_numbers(value, leaf.name)
    require_shape(array, (*count, *leaf.shape[len(leaf.outer) :]), leaf.name)
    return array if array.dtype == leaf.dtype else cast(array, leaf.dtype, leaf.name)


def _listed(value: Any, name: str) -> Sequence[Any]:
    if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0:
        return value  # type: ignore[no-any-return]
    raise InputError(f"{name}: expected a tuple or an array of items, got {describe(value)}")


def _unstacked(node: Leaf | Branch, batch: Any, name: str) -> Sequence[Any]:
    """The items of a batch as Gymnasium makes one: for a Dict or Tuple, a batch of each part."""
    if isinstance(node, Leaf | Variable):
        return _listed(batch, name)
    batch = node.conform(batch)
    columns = [_unstacked(part, batch[key], part.name) for key, part in node.parts.items()]
    if len(counts := set(map(len, columns))) > 1:
        raise InputError(f"{name}: its parts have different numbers of items: {sorted(counts)}")
    items = zip(*columns, strict=True)
    return [dict(zip(node.parts, x, strict=True)) for x in items] if node.is_dict else list(items)


def structure_of(node: Leaf | Branch) -> set[Path]:
    """The paths of all the lengths, indices and links."""
    if isinstance(node, Leaf):
        return set()
    own = {node.parts[key].path for key in node.structure} if isinstance(node, Variable) else set()
    return own.union(*map(structure_of, node.parts.values()))


def presence(node: Leaf | Branch, views: Any, live: Flags) -> Iterator[tuple[Path, Flags]]:
    """Each leaf's path, and where it holds a value: (rows, *outer), from `live` rows of `views`."""
    return _presence(node, views, live, {})


def _presence(
    node: Leaf | Branch, views: Any, here: Flags, limits: Any
) -> Iterator[tuple[Path, Flags]]:
    """`limits` is what the enclosing Variable's `present` says of this node, or of its parts."""
    if isinstance(limits, np.ndarray):
        has_item_axis = limits.ndim > here.ndim
        here = limits & (here[..., None] if has_item_axis else here)
        limits = {}
    if isinstance(node, Leaf):
        yield node.path, here
        return
    if isinstance(node, Variable):
        limits = node.present(views)
    for key, part in node.parts.items():
        yield from _presence(part, views[key], here, limits.get(key, {}))
