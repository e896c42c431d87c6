"""What the parent and every worker must agree on before the block can be laid out."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from vecenv.errors import InputError, suggest
from vecenv.rows import spaces
from vecenv.rows.layout import Layout, round_up
from vecenv.rows.spaces import MAX_ITEMS, Path, Space

# Each agent's observation and action space, by its name. Agents without names share the key None.
Agents = dict[Any, tuple[Space, Space]]


class EnvKind(enum.Enum):
    """How an env's rows relate to each other."""

    SIMULTANEOUS = enum.auto()  # every live agent acts in each step
    TURN_BASED = enum.auto()
    VECTOR = enum.auto()  # each row is an env of its own


@dataclass(frozen=True)
class Group:
    """Agents of an env that share a policy: a team, or where there are no teams, all of them."""

    slots: tuple[int, ...]
    spec: "SpaceSpec"  # as if the env had only these agents


@dataclass(frozen=True)
class Team(Group):
    name: str


@dataclass(frozen=True)
class SpaceSpec:
    """An env's agents and spaces. All the envs of an engine share env 0's.

    With `teams`, an observation and an action are plain bytes, as many as the largest needs, and
    each team's own spec says what they hold. teams.py reads and writes such rows.
    """

    observation_space: Space
    action_space: Space
    agents_per_env: int
    # Each slot's own (observation, action) spaces where some are padded; else empty.
    unpadded: tuple[tuple[Space, Space], ...]
    drop_keys: tuple[Path, ...]
    text_bytes: int
    agents: tuple[Any, ...]  # each slot's name, in a game; else empty
    max_items: int
    kind: EnvKind
    teams: tuple[Team, ...] = ()
    state_space: Space | None = None  # that of the env's `state()`, if the workers deliver it

    def __getstate__(self) -> dict[str, Any]:
        # The cached layouts are cheaper to make again than to send.
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def groups(self) -> tuple[Group, ...]:
        return self.teams or (Group(tuple(range(self.agents_per_env)), self),)

    @cached_property
    def agent_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.agents))

    @cached_property
    def obs(self) -> Layout:
        return Layout(
            self.observation_space, "observation", self.text_bytes, self.drop_keys, self.max_items
        )

    @cached_property
    def actions(self) -> Layout:
        return Layout(self.action_space, "action", self.text_bytes)

    @cached_property
    def mask_size(self) -> int:
        if self.teams:
            return max(team.spec.mask_size for team in self.teams)
        return spaces.mask_size(self.action_space)

    def difference(self, other: "SpaceSpec", bounds: bool = True) -> str | None:
        """How two envs' specs differ, in words; None if they do not.

        Without `bounds`, observation spaces need only have the same layout.
        """
        if not bounds and _outline(self.obs) == _outline(other.obs):
            other = replace(other, observation_space=self.observation_space)
        if self.agents_per_env != other.agents_per_env:
            return f"one has {self.agents_per_env} agents and the other {other.agents_per_env}"
        for one, another in zip(self.teams, other.teams, strict=True):
            if one.slots != another.slots:
                return f"the team {one.name!r} has other slots in one than in the other"
            if found := one.spec.difference(another.spec):
                return found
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
    agents: Agents,
    count: int,
    drop_keys: Sequence[Path],
    text_bytes: int,
    max_items: int = MAX_ITEMS,
    kind: EnvKind = EnvKind.SIMULTANEOUS,
    teams: Sequence[str] = (),
) -> SpaceSpec:
    """The spec of an env of `count` agents, given each one's spaces or one pair for all."""
    names = () if None in agents else tuple(agents)
    if teams:
        built = []
        for prefix, slots in _slots_by_prefix(teams, names).items():
            members = {names[slot]: agents[names[slot]] for slot in slots}
            spec = build_spec(members, len(slots), drop_keys, text_bytes, max_items, kind)
            built.append(Team(slots, spec, prefix))
        obs_row = _row_of_bytes(max(team.spec.obs.nbytes for team in built))
        action_row = _row_of_bytes(max(team.spec.actions.nbytes for team in built))
        return SpaceSpec(
            observation_space=obs_row,
            action_space=action_row,
            agents_per_env=count,
            unpadded=(),
            drop_keys=(),
            text_bytes=text_bytes,
            agents=names,
            max_items=max_items,
            kind=kind,
            teams=tuple(built),
        )
    observations, actions = {}, {}
    for name, (observation, action) in agents.items():
        observations[name] = spaces.select(observation, "observation", drop_keys)
        actions[name] = spaces.select(action, "action")
    observation, action = spaces.pad(observations, "observation"), spaces.pad(actions, "action")
    own = tuple(zip(observations.values(), actions.values(), strict=True))
    padded = len(own) > 1 and any(
        spaces.difference(o, observation, "") or spaces.difference(a, action, "") for o, a in own
    )
    spec = SpaceSpec(
        observation_space=observation,
        action_space=action,
        agents_per_env=count,
        unpadded=own if padded else (),
        drop_keys=tuple(drop_keys),
        text_bytes=text_bytes,
        agents=names,
        max_items=max_items,
        kind=kind,
    )
    if not spec.obs.nbytes:
        raise InputError(f"the observation space {observation} holds nothing to observe")
    return spec


def _row_of_bytes(count: int) -> Space:
    """Rounded up, so that every row is aligned for any dtype."""
    return Box(0, 255, (round_up(count, 16),), np.uint8)


def _slots_by_prefix(teams: Sequence[str], agents: Sequence[Any]) -> dict[str, tuple[int, ...]]:
    """Each team's slots. Every agent must be in one team, and every team must have an agent."""
    names = list(map(str, agents))
    if not names:
        raise InputError(
            "teams needs a PettingZoo env, or another whose agents have names: a JitEnv or a port "
            "with `agents`, or a BatchedEnv whose `agent_names` lists each agent once"
        )
    listed = f"The teams are {list(teams)}, and the agents are {names}"
    slots = {
        prefix: tuple(slot for slot, name in enumerate(names) if name.startswith(prefix))
        for prefix in teams
    }
    for prefix, found in slots.items():
        if not found:
            hint = suggest(prefix, [name.rstrip("0123456789_") for name in names])
            raise InputError(f"teams: no agent's name starts with {prefix!r}.{hint} {listed}")
    for name in names:
        if len(matches := [prefix for prefix in teams if name.startswith(prefix)]) != 1:
            problem = " and ".join(map(repr, matches)) or "no prefix"
            raise InputError(f"teams: the agent {name!r} matches {problem}. {listed}")
    return slots
