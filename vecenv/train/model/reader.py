"""From rows of observations to the network's inputs: one array for each leaf of the space.

An input is privileged if only the critic reads it. Those are the leaves under `critic_keys`, and
with `central_critic` some more, which follow the observation's and come from rows of their own.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.config.settings import Config
from vecenv.rows.dropping import declared_paths, declares
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import Leaf
from vecenv.rows.spaces import Path, Space, select
from vecenv.rows.variable import presence
from vecenv.train.model.features import (
    Feature,
    Ids,
    Items,
    Vector,
    Words,
    build_feature,
    item_of,
    leaf_key,
    one_item,
)
from vecenv.train.model.kinds import choose_kinds
from vecenv.train.model.segments import Flags, Indices

OWN = "own"  # the kind of a leaf that the user's encoder reads
CentralSpaces = Mapping[str, Space]  # by name; collect/central.py chooses them
CentralRows = Sequence[tuple[NDArray[np.uint8], Flags]]  # for each: its rows, and which are live


def central_layouts(central: CentralSpaces, config: Config) -> list[Layout]:
    """Their leaves have keys such as "central.state", which `encoders` can name."""
    nested = (spaces.Dict(central=spaces.Dict({name: space})) for name, space in central.items())
    return [Layout(x, "input", config.text_bytes, (), config.max_items) for x in nested]


class Features:
    """`parts` has a Feature for each leaf of the observation, and then for each central input."""

    def __init__(
        self,
        layout: Layout,
        kinds: Mapping[str, str],
        critic_paths: Sequence[Path] = (),
        central: Sequence[Layout] = (),
    ) -> None:
        self.layout, self.kinds, self.critic_paths = layout, dict(kinds), critic_paths
        self.central = [Features(own, kinds) for own in central]
        self.parts: list[Feature] = []
        for leaf in layout.leaves:
            part = build_feature(one_item(leaf), kinds[leaf_key(leaf)])
            self.parts.append(Items(leaf, part) if layout.varies else part)
        self.parts += [part for features in self.central for part in features.parts]
        self.is_privileged = [is_under(leaf, critic_paths) for leaf in layout.leaves]
        self.is_privileged += [True for own in central for _ in own.leaves]
        self.varies = any(own.varies for own in (layout, *central))
        vectors = (part for part in map(item_of, self.parts) if isinstance(part, Vector))
        self.normalizers = [vector.normalizer for vector in vectors]
        self.all_ids = all(isinstance(part, Ids | Words) for part in self.parts)
        # The layout of the rows that are read, and in it each leaf, or None for one that is not.
        self.source = layout
        self.sources: list[Leaf | None] = [*layout.leaves]

    @classmethod
    def choose(
        cls, layout: Layout, config: Config, own_encoder: bool, central: CentralSpaces
    ) -> "Features":
        paths = _outermost(declared_paths(config.critic_keys, layout.space), layout)
        layouts = central_layouts(central, config)
        if not own_encoder:
            return cls(layout, choose_kinds([layout, *layouts], config), paths, layouts)
        own = {leaf_key(leaf): OWN for leaf in layout.leaves if not is_under(leaf, paths)}
        if not (paths or layouts):
            return cls(layout, own)
        others = {key: kind for key, kind in config.encoders.items() if key not in own}
        kinds = choose_kinds([layout, *layouts], config.updated({"encoders": others}))
        return cls(layout, kinds | own, paths, layouts)

    @property
    def actor_space(self) -> Space:
        """The observation space without the critic's keys."""
        space = self.layout.space
        return select(space, "observation", self.critic_paths) if self.critic_paths else space

    def actor_layout(self) -> Layout:
        """For rows that hold only `actor_space`."""
        whole = self.layout
        return Layout(self.actor_space, whole.role, whole.text_bytes, (), whole.max_items)

    def for_actor(self, items: Sequence[Any]) -> list[Any]:
        """Of a list that begins with an entry for each part, those that the actor reads."""
        pairs = zip(items, self.is_privileged, strict=False)
        return [item for item, is_privileged in pairs if not is_privileged]

    def only_for_critic(self, items: Sequence[Any]) -> list[Any]:
        """Likewise, those that only the critic reads."""
        pairs = zip(items, self.is_privileged, strict=False)
        return [item for item, is_privileged in pairs if is_privileged]

    def for_layout(
        self, layout: Layout, with_critic_keys: bool = True, central: Sequence[Layout] = ()
    ) -> "Features":
        """These features, read from rows of an equal space, in any order and with any max_items.

        Without `with_critic_keys`, the rows need not have those keys, and their inputs are zeros.
        """
        places = {leaf.path: leaf for leaf in layout.leaves}
        features = copy.copy(self)
        features.source = layout
        features.sources = [
            places[leaf.path] if with_critic_keys or not is_privileged else None
            for leaf, is_privileged in zip(self.layout.leaves, self.is_privileged, strict=False)
        ]
        if central:
            features.central = list(map(Features.for_layout, self.central, central))
        return features

    def __call__(
        self, obs: NDArray[Any], live: Flags, ids: Indices | None = None, central: CentralRows = ()
    ) -> list[NDArray[Any]]:
        """New arrays for a batch of rows. Given their `ids`, the normalisers learn from them.

        Without `central`, a central critic's inputs are zeros.
        """
        if not self.layout.packed:
            inputs = [self.parts[0](obs, live, ids)]
        else:
            root, inputs = self.source.root, []
            present = dict(presence(root, root.view(obs), live)) if self.layout.varies else {}
            for index, leaf in enumerate(self.sources):
                if leaf is None:
                    inputs.append(self._zeros(index, len(obs)))
                else:
                    has_value = present.get(leaf.path, live)
                    inputs.append(self.parts[index](leaf.view(obs), has_value, ids))
        if central:
            for features, (rows, has_value) in zip(self.central, central, strict=True):
                inputs += features(rows, live & has_value, ids)
        elif self.central:
            inputs += [
                self._zeros(index, len(obs)) for index in range(len(inputs), len(self.parts))
            ]
        return inputs

    def blank(self, rows: int) -> list[NDArray[Any]]:
        """Inputs of the right shapes and dtypes."""
        obs = np.zeros((rows, *self.source.shape), self.source.dtype)
        return self(obs, np.zeros(rows, np.bool_))

    def _zeros(self, index: int, rows: int) -> NDArray[Any]:
        example = self._examples[index]
        return np.zeros((rows, *example.shape[1:]), example.dtype)

    @cached_property
    def _examples(self) -> list[NDArray[Any]]:
        """One row of each input, which gives its shape and dtype."""
        examples = []
        for features in (self, *self.central):
            examples += Features(features.layout, self.kinds).blank(1)
        return examples


def _outermost(paths: list[Path], layout: Layout) -> list[Path]:
    """A Dict of which the actor would read nothing is the critic's as a whole."""
    kept = [leaf.path for leaf in layout.leaves if not is_under(leaf, paths)]

    def widened(path: Path) -> Path:
        for outer in (path[:depth] for depth in range(1, len(path))):
            is_key = declares(layout.space, outer)
            if is_key and not any(own[: len(outer)] == outer for own in kept):
                return outer
        return path

    return list(dict.fromkeys(map(widened, paths)))


def is_under(leaf: Leaf, paths: Sequence[Path]) -> bool:
    return any(leaf.path[: len(path)] == path for path in paths)
