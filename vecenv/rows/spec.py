"""What the parent and every worker must agree on before the block can be laid out."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from vecenv.errors import InputError
from vecenv.rows import spaces
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Path, Space


@dataclass(frozen=True)
class SpaceSpec:
    """An env's agents and spaces. All the envs of an engine share env 0's."""

    observation_space: Space
    action_space: Space
    agents_per_env: int
    # Each slot's own (observation, action) spaces where some are padded; else empty.
    unpadded: tuple[tuple[Space, Space], ...]
    drop_keys: tuple[Path, ...]
    text_bytes: int
    agent_names: tuple[str, ...]  # each slot's, in a PettingZoo env; else empty

    def __getstate__(self) -> dict[str, Any]:
        # The cached layouts are cheaper to make again than to send.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def obs(self) -> Layout:
        return Layout(self.observation_space, "observation", self.text_bytes, self.drop_keys)

    @cached_property
    def actions(self) -> Layout:
        return Layout(self.action_space, "action", self.text_bytes)

    @cached_property
    def mask_size(self) -> int:
        return spaces.mask_size(self.action_space)

    def difference(self, other: "SpaceSpec", bounds: bool = True) -> str | None:
        """How two envs' specs differ, in words; None if they do not.

        Without `bounds`, observation spaces need only have the same layout.
        """
        if not bounds and _outline(self.obs) == _outline(other.obs):
            other = replace(other, observation_space=self.observation_space)
        if self.agents_per_env != other.agents_per_env:
            return f"one has {self.agents_per_env} agents and the other {other.agents_per_env}"
        if bool(self.unpadded) != bool(other.unpadded):
            return "the agents' spaces are all equal in one but not in the other"
        ours = self.unpadded or [(self.observation_space, self.action_space)]
        theirs = other.unpadded or [(other.observation_space, other.action_space)]
        for a, b in zip(ours, theirs, strict=True):
            for index, role in enumerate(("observation", "action")):
                if found := spaces.difference(a[index], b[index], role):
                    return found
        return None


def _outline(layout: Layout) -> dict[Path, tuple[Any, ...]]:
    return {leaf.path: (leaf.dtype, leaf.shape) for leaf in layout.leaves}


def build_spec(
    agents: dict[Any, tuple[Space, Space]], count: int, drop_keys: Sequence[Path], text_bytes: int
) -> SpaceSpec:
    """The spec of an env of `count` agents, given each one's spaces or one pair for all."""
    observations, actions = {}, {}
    for name, (observation, action) in agents.items():
        observations[name] = spaces.select(observation, "observation", drop_keys)
        actions[name] = spaces.select(action, "action")
    observation, action = spaces.pad(observations, "observation"), spaces.pad(actions, "action")
    own = tuple(zip(observations.values(), actions.values(), strict=True))
    padded = len(own) > 1 and any(
        spaces.difference(o, observation, "") or spaces.difference(a, action, "") for o, a in own
    )
    names = () if None in agents else tuple(map(str, agents))
    spec = SpaceSpec(
        observation, action, count, own if padded else (), tuple(drop_keys), text_bytes, names
    )
    if not spec.obs.nbytes:
        raise InputError(f"the observation space {observation} holds nothing to observe")
    return spec
