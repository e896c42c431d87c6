"""The encoder for observations that hold a Sequence, a Graph or a OneOf.

Only what is present is picked out and encoded, so padding changes neither output nor gradient, and
the weights do not depend on `max_items`. Each module here takes every leaf's inputs, by path.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from vecenv.rows.nodes import Branch, Leaf
from vecenv.rows.spaces import Path
from vecenv.rows.variable import GraphNode, OneOfNode, SequenceNode
from vecenv.train.model.description import LeafEncoder
from vecenv.train.model.encoders import build_encoder, linear

Inputs = Mapping[Path, Tensor]
Leaves = Mapping[Path, LeafEncoder]


class PoolingEncoder(nn.Module):
    def __init__(
        self, roots: Sequence[Leaf | Branch], leaves: Sequence[LeafEncoder], width: int
    ) -> None:
        """Of all that lies under `roots`, it encodes only `leaves`."""
        super().__init__()
        by_path = {layers.feature.leaf.path: layers for layers in leaves}
        self.paths = list(by_path)
        self.root = _Sum(Branch("", (), False, dict(enumerate(roots)), ()), by_path, width)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        by_path = dict(zip(self.paths, inputs, strict=True))
        return self.root(by_path, len(inputs[0]))  # type: ignore[no-any-return]


class _Sum(nn.Module):
    """A node's parts, each encoded as (rows, size), and added up."""

    zero: Tensor

    def __init__(self, node: Leaf | Branch, leaves: Leaves, size: int) -> None:
        super().__init__()
        self.path = node.path
        self.parts = nn.ModuleList(_parts(node, leaves, size))
        self.register_buffer("zero", torch.zeros(size), persistent=False)

    def forward(self, inputs: Inputs, rows: int) -> Tensor:
        encoded = (part(inputs) for part in self.parts) if rows else ()
        return sum(encoded, self.zero.expand(rows, -1))

    def at(self, inputs: Inputs, *index: Tensor) -> Tensor:
        """For only some rows, or some (row, item) pairs."""
        depth = len(self.path)
        own = {path: x[index] for path, x in inputs.items() if path[:depth] == self.path}
        return self(own, len(index[0]))  # type: ignore[no-any-return]


def _parts(node: Leaf | Branch, leaves: Leaves, size: int) -> list[nn.Module]:
    if not any(path[: len(node.path)] == node.path for path in leaves):
        return []
    if isinstance(node, Leaf):
        return [_Leaf(leaves[node.path])]
    if isinstance(node, SequenceNode):
        return [_Sequence(node, leaves, size)]
    if isinstance(node, GraphNode):
        return [_Graph(node, leaves, size)]
    if isinstance(node, OneOfNode):
        return [_OneOf(node, leaves, size)]
    return [module for part in node.parts.values() for module in _parts(part, leaves, size)]


class _Leaf(nn.Module):
    def __init__(self, layers: LeafEncoder) -> None:
        super().__init__()
        self.path = layers.feature.leaf.path
        self.encoder = build_encoder(layers, center_images=False)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.encoder(inputs[self.path])  # type: ignore[no-any-return]


def _present(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the place of each item, where row r has `counts[r]`."""
    rows = torch.repeat_interleave(counts)
    return rows, torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]


class _Pool(nn.Module):
    """Each row's items as one vector, from their mean, their maximum and their number."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.out = linear(2 * size + 1, size, gain=1.0)

    def forward(self, items: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
        """`items` are not negative, so the maximum of none is 0."""
        zeros, number = items.new_zeros(len(counts), items.shape[1]), counts[:, None].float()
        mean = zeros.index_add(0, rows, items) / number.clamp(min=1)
        most = zeros.scatter_reduce(0, rows[:, None].expand_as(items), items, "amax")
        return self.out(torch.cat([mean, most, number.log1p()], 1))  # type: ignore[no-any-return]


class _Sequence(nn.Module):
    def __init__(self, node: SequenceNode, leaves: Leaves, size: int) -> None:
        super().__init__()
        self.length = node.parts["length"].path
        self.items = _Sum(node.parts["items"], leaves, size)
        # How near an item is to each end. From zero, order counts only once it proves useful.
        self.order = nn.Parameter(torch.zeros(2, size))
        self.hidden = linear(size, size)
        self.pool = _Pool(size)

    def forward(self, inputs: Inputs) -> Tensor:
        counts = inputs[self.length]
        rows, places = _present(counts)
        nearness = 1 / torch.stack([places + 1, counts[rows] - places], 1)
        items = torch.relu(self.items.at(inputs, rows, places) + nearness @ self.order)
        return self.pool(torch.relu(self.hidden(items)), rows, counts)  # type: ignore[no-any-return]


class _Graph(nn.Module):
    """One round of message passing: each edge sends a message to each of its two nodes."""

    def __init__(self, node: GraphNode, leaves: Leaves, size: int) -> None:
        super().__init__()
        self.links, self.num_nodes, self.num_edges = (node.parts[k].path for k in node.structure)
        self.nodes = _Sum(node.parts["nodes"], leaves, size)
        self.edges = _Sum(node.parts["edges"], leaves, size) if "edges" in node.parts else None
        self.messages = linear(2 * size + (size if self.edges else 0), 2 * size)
        self.update = linear(2 * size, size)
        self.pool = _Pool(size)

    def forward(self, inputs: Inputs) -> Tensor:
        counts = inputs[self.num_nodes]
        rows, places = _present(counts)
        nodes = torch.relu(self.nodes.at(inputs, rows, places))

        edges = _present(inputs[self.num_edges])
        first_node = counts.cumsum(0) - counts
        sources, targets = (inputs[self.links][edges] + first_node[edges[0], None]).unbind(1)
        seen = [nodes.index_select(0, sources), nodes.index_select(0, targets)]
        if self.edges:
            seen.append(torch.relu(self.edges.at(inputs, *edges)))
        forward, backward = torch.relu(self.messages(torch.cat(seen, 1))).chunk(2, 1)
        received = torch.zeros_like(nodes).index_add(0, targets, forward)
        received = received.index_add(0, sources, backward)
        # The root keeps a hub's sum near the size of the others, and still tells its degree.
        degrees = torch.bincount(torch.cat([sources, targets]), minlength=len(nodes))
        received = received / degrees.clamp(min=1).sqrt()[:, None]
        nodes = torch.relu(self.update(torch.cat([nodes, received], 1)))
        return self.pool(nodes, rows, counts)  # type: ignore[no-any-return]


class _OneOf(nn.Module):
    def __init__(self, node: OneOfNode, leaves: Leaves, size: int) -> None:
        super().__init__()
        self.index = node.parts["index"].path
        self.choices = nn.ModuleList(_Sum(choice, leaves, size) for choice in node.choices)
        self.table = nn.Parameter(torch.randn(len(node.choices), size))

    def forward(self, inputs: Inputs) -> Tensor:
        index = inputs[self.index]
        encoded = self.table.index_select(0, index)
        for number, choice in enumerate(self.choices):
            assert isinstance(choice, _Sum)
            (rows,) = torch.where(index == number)
            encoded = encoded.index_add(0, rows, choice.at(inputs, rows))
        return encoded
