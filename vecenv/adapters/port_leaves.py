"""Where a port finds each leaf of each agent's observation and action, among a worker's rows."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.ports import ANY, PortInstance
from vecenv.errors import InputError
from vecenv.rows.block import Rows
from vecenv.rows.layout import Layout, round_up
from vecenv.rows.masks import KEY, mask_in_observation
from vecenv.rows.nodes import Leaf
from vecenv.rows.spaces import Space, mask_size
from vecenv.rows.spec import SpaceSpec


class Place(NamedTuple):
    array: NDArray[np.uint8]  # (envs, bytes)
    offset: int  # in each env's bytes
    nbytes: int


class PortLeaves:
    """What `_C.NativeStepper` needs to know of the rows.

    `spaces` has each agent's own observation and action space, before any key is dropped.
    """

    def __init__(
        self,
        instance: PortInstance,
        spaces: Sequence[tuple[Space, Space]],
        spec: SpaceSpec,
        rows: Rows,
    ) -> None:
        port, agents = instance.port, spec.agents_per_env
        count = len(rows.mask) // agents
        own = [
            (Layout(obs, "observation", spec.text_bytes), Layout(action, "action", spec.text_bytes))
            for obs, action in spaces
        ]
        # The port writes every leaf. Those of `drop_keys` go here, where nobody reads them.
        drops = not instance.choose_leaves and any(x.spec.drop_keys for x in spec.groups)
        aside_bytes = max(round_up(obs.nbytes, 16) for obs, _ in own) if drops else 0
        self.aside = np.zeros((count, agents * aside_bytes), np.uint8)
        obs_rows, action_rows = rows.obs_bytes().reshape(count, -1), rows.actions.reshape(count, -1)
        group_of = {slot: group.spec for group in spec.groups for slot in group.slots}

        by_agent = []
        for agent, (obs, action) in enumerate(own):
            in_row, obs_start = group_of[agent], agent * spec.obs.nbytes
            if instance.choose_leaves:
                chosen = instance.choose_leaves(in_row.obs.leaves)
                keys = [key for key, _, _ in port.observations]
                starts = [chosen[key].offset if key in chosen else 0 for key in keys]
                places = [Place(obs_rows, start, 0) for start in starts]
            else:
                found = {
                    x.key: Place(self.aside, agent * aside_bytes + x.offset, x.nbytes)
                    for x in obs.leaves
                }
                found |= _places(obs, in_row.obs, obs_rows, obs_start)
                places = _as_declared(port.observations, obs, found)
            found = _places(action, in_row.actions, action_rows, agent * spec.actions.nbytes)
            by_agent.append(places + _as_declared(port.actions, action, found))
        # In the order of a vecenv_batch: for each leaf, each agent's.
        self.places = tuple(place for leaf in zip(*by_agent, strict=True) for place in leaf)

        choices = [mask_size(action) if spec.mask_size else 0 for _, action in spaces]
        self.choices = np.array(choices, np.int64)
        self.mask_leaf, self.mask_is_float = -1, False  # which of the port's leaves is the mask
        masks = [leaf for leaf in own[0][0].leaves if leaf.key == KEY]
        if masks and all(map(mask_in_observation, (obs for obs, _ in spaces), choices)):
            self.mask_leaf = [key for key, _, _ in port.observations].index(KEY)
            self.mask_is_float = masks[0].dtype.kind == "f"


def _places(own: Layout, in_row: Layout, rows: NDArray[np.uint8], start: int) -> dict[str, Place]:
    """Where each leaf that the row keeps lies. An agent's smaller Box begins the padded one."""
    leaves = {leaf.key: leaf for leaf in own.leaves}
    for leaf in in_row.leaves:
        if leaves[leaf.key].shape[1:] != leaf.shape[1:]:
            raise InputError(
                f"the {own.role} spaces of a port's agents may differ only in their first axis, "
                f"but one has the shape {leaves[leaf.key].shape}. Train them apart with --teams"
            )
    return {x.key: Place(rows, start + x.offset, leaves[x.key].nbytes) for x in in_row.leaves}


def _as_declared(
    declared: Sequence[tuple[str, str, int]], layout: Layout, places: Mapping[str, Place]
) -> list[Place]:
    """In the order of the leaves that the port declares, once the space is seen to agree."""
    any_size = {key for key, _, size in declared if size == ANY and layout.role == "observation"}

    def described(leaf: Leaf) -> tuple[str, str, int]:
        return leaf.key, str(leaf.dtype), ANY if leaf.key in any_size else leaf.nbytes

    if sorted(found := list(map(described, layout.leaves))) != sorted(declared):
        raise InputError(
            f"the port's {layout.role} leaves, as (key, dtype, bytes), are {list(declared)}, "
            f"but those of the {layout.role} space are {found}".replace(str(ANY), "VECENV_ANY")
        )
    return [places[key] for key, _, _ in declared]
