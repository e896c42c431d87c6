"""The base class for envs that simulate many agents at once, and its adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.arrays import ArrayAdapter, assign
from vecenv.adapters.base import Binding
from vecenv.adapters.ports import agent_names
from vecenv.errors import InputError, StateError
from vecenv.rows.block import Rows
from vecenv.rows.spaces import Space
from vecenv.rows.spec import Agents
from vecenv.validation import as_numbers, describe, require_shape


class _View:
    """An attribute that stays a view of the block: assigning to it copies into the block."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: Any, owner: type | None = None) -> Any:
        if env is None:
            return self
        if self.name not in env.__dict__:
            raise StateError(f"self.{self.name} exists from the first reset on, not in __init__")
        return env.__dict__[self.name]

    def __set__(self, env: Any, value: Any) -> None:
        _copy_into(self.__get__(env), value, self.name)


def _copy_into(target: Any, value: Any, name: str) -> None:
    if isinstance(target, np.ndarray):
        if value is not target:  # as it is after `self.obs += 1`
            assign(target, value, name)
        return
    leaves = list(_leaves_to_assign(target, value, name))
    views = [view for view, _, _ in leaves]
    # In `obs = {"now": new, "before": obs["now"]}`, one write must not change the next value.
    values = [new.copy() if _is_part_of(new, views) else new for _, new, _ in leaves]
    for (view, _, path), new in zip(leaves, values, strict=True):
        assign(view, new, path)


def _leaves_to_assign(
    target: Any, value: Any, name: str
) -> Iterator[tuple[NDArray[Any], Any, str]]:
    """Each view in `target` that gets another value, with that value and the view's name."""
    if value is target:
        return
    if isinstance(target, np.ndarray):
        yield target, value, name
        return
    keys = list(target) if isinstance(target, Mapping) else list(range(len(target)))
    if not isinstance(value, Mapping | tuple | list) or len(value) != len(keys):
        raise InputError(f"{name}: expected a value for each of {keys}")
    for key in keys:
        yield from _leaves_to_assign(target[key], value[key], f"{name}[{key!r}]")


def _is_part_of(value: Any, views: list[NDArray[Any]]) -> bool:
    is_view = isinstance(value, np.ndarray) and value.base is not None
    return is_view and any(np.may_share_memory(value, view) for view in views)


class _DictOfViews(dict[Any, Any]):
    """A Dict's `obs`. Its entries stay views of the block: assigning to one copies into it."""

    def __setitem__(self, key: Any, value: Any) -> None:
        _copy_into(self[key], value, f"obs[{key!r}]")

    # dict's own versions of these two do not call __setitem__.

    def update(self, other: Any = (), /, **entries: Any) -> None:
        values = dict(other, **entries)
        _copy_into({key: self[key] for key in values}, values, "obs")

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def _refuse_to_remove(self, *_: Any) -> NoReturn:
        raise InputError("obs keeps the keys of its space: assign to an entry, but remove none")

    __delitem__ = pop = popitem = clear = _refuse_to_remove


def _guarded(views: Any) -> Any:
    if isinstance(views, dict):
        return _DictOfViews({key: _guarded(view) for key, view in views.items()})
    return tuple(map(_guarded, views)) if isinstance(views, tuple) else views


class BatchedEnv(ABC):
    """An env of `num_agents` agents that writes straight into its slice of the block.

    Set the first three attributes, in the class or in `__init__`, and write `reset` and `step`.
    Each agent has episodes of its own: the engine keeps the totals and the final observations, and
    calls `reset` for the agents that ended. An `action_masks()` method, if there is one, returns
    (num_agents, choices). An `episode_infos()` method returns a dict of arrays of shape
    (num_agents,). It is called after a step in which an episode ended, and before that reset. Each
    agent that ended gets its own entries as its episode's last info.

    Attributes:
        num_agents: How many agents, and so rows, the env has.
        single_observation_space: One agent's.
        single_action_space: One agent's.
        agent_names: A list with a name of its own for each agent. Only `teams` needs it.
        obs: (num_agents, *shape), or a Dict's or Tuple's nesting of such arrays. This and the next
            three are views of the block, from the first reset on; assigning to one copies into it.
        rewards: (num_agents,) float64; zero when `step` begins.
        terminated: (num_agents,) bool; false when `step` begins.
        truncated: (num_agents,) bool; false when `step` begins.
        np_random: A generator that the engine seeds before `reset`.
    """

    num_agents: int
    single_observation_space: Space
    single_action_space: Space
    agent_names: Sequence[str] | None = None

    obs = _View()
    rewards = _View()
    terminated = _View()
    truncated = _View()
    np_random: np.random.Generator

    @abstractmethod
    def reset(self, agents: NDArray[np.intp], options: dict[str, Any] | None) -> None:
        """Begin a new episode for some agents, and write their `obs`.

        Args:
            agents: Their indices.
            options: Those given to the engine's `reset`; None for an automatic reset.
        """

    @abstractmethod
    def step(self, actions: Any) -> dict[str, Any] | None:
        """Advance every agent and write `obs`, `rewards`, `terminated` and `truncated`.

        Args:
            actions: A fresh (num_agents, *shape) array, or the space's nesting of such arrays.

        Returns:
            None, or a dict to be delivered as the info of the env's first row.
        """

    def close(self) -> None:  # noqa: B027
        """Release whatever the env holds."""


class BatchedAdapter(ArrayAdapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        own = self.spec.groups[0].spec  # every team has the same spaces
        if own.drop_keys:
            raise InputError("drop_keys cannot apply to a BatchedEnv, which writes its own rows")
        self.actions = [own.actions.root.view(rows.actions) for rows in self.env_rows]
        has_infos = callable(getattr(envs[0], "episode_infos", None))
        self.delivers_infos = has_infos and binding.wants_final_infos
        for env, rows in zip(envs, self.env_rows, strict=True):
            env.np_random = np.random.default_rng()
            vars(env).update(
                obs=_guarded(own.obs.root.view(rows.obs_bytes())),
                rewards=rows.rewards,
                terminated=rows.terminated,
                truncated=rows.truncated,
            )

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        for_all, count = ArrayAdapter.spaces(env)
        try:
            names = agent_names(env.agent_names)
        except InputError:
            names = ()  # an env may have an attribute of that name for its own use
        if len(names) != count:
            return for_all, count
        return dict.fromkeys(names, for_all[None]), count

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        env = self.envs[index]
        if "seed" in kwargs:
            env.np_random = np.random.default_rng(kwargs["seed"])
        env.reset(np.arange(self.count), kwargs.get("options"))
        self.episodes[index].clear_outcomes()  # the env's reset may have written some
        self.episodes[index].begin_where(np.ones(self.count, np.bool_))
        self.fill_action_mask(index)

    def step_env(self, index: int, rows: Rows, episodes: _C.Episodes) -> None:
        env = self.envs[index]
        info = env.step(_copied(self.actions[index]))
        if info is not None:
            self.infos.add(index * self.count, info, False)
        any_done = episodes.record_all()
        if self.spec.agents:
            rows.game_over[:] = any_done and (rows.terminated | rows.truncated).all()
        if any_done:
            done = rows.terminated | rows.truncated
            if self.delivers_infos:
                self._add_final_infos(index, np.flatnonzero(done))
            episodes.begin_where(done)
            # The env's reset may zero these fields, for any agent, which would lose the outcome.
            outcome = (rows.rewards, rows.terminated, rows.truncated)
            kept = [field.copy() for field in outcome]
            env.reset(np.flatnonzero(done), None)
            for field, values in zip(outcome, kept, strict=True):
                field[:] = values

    def _add_final_infos(self, index: int, ended: NDArray[np.intp]) -> None:
        infos = self.envs[index].episode_infos()
        if not isinstance(infos, Mapping):
            raise InputError(f"episode_infos must return a dict of arrays, got {describe(infos)}")
        columns = {}
        for key, values in infos.items():
            name = f"episode_infos()[{key!r}]"
            array = as_numbers(values, name)
            require_shape(array, (self.count,), name)
            columns[key] = array[ended].tolist()
        for place, agent in enumerate(ended.tolist()):
            info = {key: values[place] for key, values in columns.items()}
            self.infos.add(index * self.count + agent, info, True)


def _copied(views: Any) -> Any:
    if isinstance(views, dict):
        return {key: _copied(view) for key, view in views.items()}
    return tuple(map(_copied, views)) if isinstance(views, tuple) else views.copy()
