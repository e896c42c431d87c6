"""What a central critic reads beside a row's own observation (MAPPO).

It is one of two sets of inputs, which have these names:

    state, slot          the env's `state()`, and which of its agents the row is
    1, 2, ..., present   each other agent's observation, and which of them have one

The row's teammates come first, in a circle from the row's own slot, and then all the others. Its
own observation is left out, so that the critic goes on reading that through the shared layers.
"""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.adapters.states import STATE_KEY
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spaces import Space, difference
from vecenv.rows.spec import EnvKind, Group, SpaceSpec
from vecenv.train.model.reader import CentralRows, CentralSpaces, central_layouts
from vecenv.train.model.segments import Indices

MAX_AGENTS = 64  # each row holds every agent's observation, so memory grows with the square


def central_spaces(spec: SpaceSpec, group: Group, saved: CentralSpaces | None) -> dict[str, Space]:
    """`saved` are a checkpoint's, whose critic goes on reading what it has learnt from."""
    count = spec.agents_per_env
    if count < 2 or spec.kind is EnvKind.VECTOR:
        raise InputError(
            "central_critic needs an env of several agents. To give a lone agent's critic more to "
            "read, add it to the observation, and name it in critic_keys"
        )
    found: dict[str, Space]
    if spec.state_space is not None and (not saved or "state" in saved):
        found = {"state": spec.state_space, "slot": spaces.Discrete(count)}
    elif saved and "state" in saved:
        raise InputError(
            "the checkpoint's critic reads the env's state(), but this env gives none. A native "
            "env never does"
        )
    elif count > MAX_AGENTS:
        raise InputError(
            f"central_critic reads the observations of at most {MAX_AGENTS} agents, but this env "
            f"has {count:,}. Give it a state() method, or use critic_keys"
        )
    else:
        own = {slot: x.spec.observation_space for x in spec.groups for slot in x.slots}
        found = {str(place): own[slot] for place, slot in enumerate(_orders(spec, group)[0, 1:], 1)}
        found["present"] = spaces.MultiBinary(count - 1)
    if saved and (differs := difference(spaces.Dict({**saved}), spaces.Dict(found), "its input")):
        raise InputError(f"the checkpoint's central critic does not fit this env: {differs}")
    return found


def _orders(spec: SpaceSpec, group: Group) -> Indices:
    """For each agent of the group, its own slot, and then the others in the order it reads them."""
    others = [slot for slot in range(spec.agents_per_env) if slot not in group.slots]
    return np.array([[*np.roll(group.slots, -place), *others] for place in range(len(group.slots))])


class CentralInputs:
    """Those of one group's rows. `spec` is the whole env's."""

    def __init__(
        self, spec: SpaceSpec, group: Group, central: CentralSpaces, config: Config
    ) -> None:
        self.layouts, self.reads_state = central_layouts(central, config), "state" in central
        self.count, self.orders = spec.agents_per_env, _orders(spec, group)
        self.batch: Batch

    def take(self, batch: Batch) -> None:
        """Call this with each whole batch, before the group's share of it is observed."""
        self.batch = batch

    def rows(self, places: Indices | slice, final: bool) -> CentralRows:
        """For these places in the group's share. With `final`, as they were before any reset."""
        if isinstance(places, slice):
            places = np.arange(len(self.batch.ids) // self.count * len(self.orders))
        envs, members = np.divmod(places, len(self.orders))
        always = np.ones(len(places), np.bool_)
        if self.reads_state:
            slots = self.orders[members, :1].astype(np.int64).view(np.uint8)
            return [(self._states(final)[envs], always), (slots, always)]
        obs, present = self._observations(final)
        others = envs[:, None] * self.count + self.orders[members, 1:]  # their places in the batch
        present = present[others]
        each = [
            (obs[others[:, place], : layout.nbytes], present[:, place])
            for place, layout in enumerate(self.layouts[:-1])
        ]
        return [*each, (present.view(np.uint8), always)]

    def _states(self, final: bool) -> NDArray[np.uint8]:
        batch = self.batch
        pairs = [batch.infos[row][STATE_KEY] for row in range(0, len(batch.ids), self.count)]
        chosen = b"".join(before if final and before else now for now, before in pairs)
        return np.frombuffer(chosen, np.uint8).reshape(len(pairs), -1)

    def _observations(self, final: bool) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """Every row's as bytes, and whether it has one."""
        batch = self.batch
        if not final:
            return _as_bytes(batch.obs), batch.mask
        cut_short = batch.truncated & ~batch.terminated
        plays_on = batch.mask & ~batch.first
        obs = np.where(plays_on[:, None], _as_bytes(batch.obs), 0).astype(np.uint8)
        obs[cut_short] = _as_bytes(batch.final_obs)[cut_short]
        return obs, cut_short | plays_on


def _as_bytes(rows: NDArray[Any]) -> NDArray[np.uint8]:
    return rows.reshape(len(rows), -1).view(np.uint8)
