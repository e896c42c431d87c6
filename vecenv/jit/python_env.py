"""A JitEnv's methods, uncompiled. This is the definition of what compiler/driver.py compiles."""

from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np

from vecenv.jit.definition import Definition, widened
from vecenv.jit.fields import Array, of_nested
from vecenv.rows.masks import KEY
from vecenv.validation import require_shape

FLAG = int | np.bool_ | np.integer  # what a method may return for True or False

RESET_RETURNS = "reset must return nothing: the observation comes from observe"
RETURNS_NOTHING = "{0} must fill in `{1}`, as in `{1}[:] = ...`, and return nothing"
STEP_RETURNS = (
    "step must return (reward, terminated), or (reward, terminated, truncated). The observation "
    "comes from observe, and the time limit is max_episode_steps"
)
GAME_STEP_RETURNS = "step must fill in `rewards`, and return whether the game has ended"


class Uncompiled:
    """What the Gymnasium form and the two PettingZoo forms share."""

    _field_names: Collection[str] = ()

    def __init__(self, jit_env: Any, definition: Definition) -> None:
        self.jit_env, self._definition = jit_env, definition
        self.metadata = {"name": definition.name, "render_modes": [], **jit_env.metadata}
        self.render_mode = jit_env.render_mode
        self._steps = 0
        self._field_names = {*(definition.record.names or ()), "max_episode_steps"}

    def __getattr__(self, name: str) -> Any:
        if name in self._field_names:
            return getattr(self.jit_env, name)
        raise AttributeError(f"the Python form of a JitEnv has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """So that a parameter is set in the same way in both forms."""
        if name in self._field_names:
            setattr(self.jit_env, name, value)
        else:
            super().__setattr__(name, value)

    def render(self) -> Any:
        draws = self.render_mode is not None and hasattr(type(self.jit_env), "render")
        return self.jit_env.render() if draws else None

    def _show(self) -> None:
        """In Gymnasium's human mode, an env draws itself after each reset and step."""
        if self.render_mode == "human":
            self.render()

    def close(self) -> None:
        if hasattr(type(self.jit_env), "close"):
            self.jit_env.close()

    def _call(self, method: str, *args: Any) -> Any:
        return self._definition.methods[method](self.jit_env, *args)

    def _begin(self, rng: np.random.Generator) -> None:
        self._steps = 0
        if self._call("reset", rng) is not None:
            raise TypeError(RESET_RETURNS)
        self._show()

    def _count_step(self) -> bool:
        """Returns whether the time is up."""
        self._steps += 1
        self._show()
        limit = self.jit_env.max_episode_steps
        return limit is not None and self._steps >= limit

    def _actions(self, by_agent: dict[int, Any]) -> Any:
        """As `step` gets them. They are zero for the agents that do not act."""
        layout, agents = self._definition.actions, len(self._definition.agents)
        arrays = [np.zeros((agents or 1, *x.shape), widened(x.dtype)) for x in layout.leaves]
        for agent, action in by_agent.items():
            for leaf, array, value in zip(
                layout.leaves, arrays, layout.flatten(action), strict=True
            ):
                value = np.asarray(value, leaf.dtype)
                require_shape(value, leaf.shape, leaf.name)
                array[agent] = value
        if agents:
            return of_nested("actions", layout.nest(arrays))
        action = of_nested("action", layout.nest(array[0, ...] for array in arrays))
        return action.item() if type(action) is np.ndarray else action

    def _observe(self, *agent: int) -> Any:
        layout = self._definition.obs
        arrays = [np.zeros(leaf.shape, leaf.dtype) for leaf in layout.leaves]
        obs = of_nested("obs", layout.nest(arrays) if layout.packed else np.atleast_1d(arrays[0]))
        if self._call("observe", *agent, obs) is not None:
            raise TypeError(RETURNS_NOTHING.format("observe", "obs"))
        return layout.nest(
            array[()] if isinstance(leaf.space, gymnasium.spaces.Discrete) else array
            for leaf, array in zip(layout.leaves, arrays, strict=True)
        )

    def _info_before_action(self, *agent: int) -> dict[str, Any]:
        if "action_mask" not in self._definition.methods:
            return {}
        mask = np.ones(self._definition.choices, np.bool_)
        if self._call("action_mask", *agent, mask.view(Array)) is not None:
            raise TypeError(RETURNS_NOTHING.format("action_mask", "mask"))
        return {KEY: mask.astype(np.int8)}  # as Gymnasium's spaces take it

    def _last_info(self, agent: int) -> dict[str, Any]:
        values = {name: getattr(self.jit_env, name) for name in self._definition.infos}
        return {name: x[agent] if isinstance(x, Array) else x for name, x in values.items()}


class PythonEnv(Uncompiled, gymnasium.Env[Any, Any]):
    def __init__(self, jit_env: Any, definition: Definition) -> None:
        super().__init__(jit_env, definition)
        self.observation_space = jit_env.observation_space
        self.action_space = jit_env.action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._begin(self.np_random)
        return self._observe(), self._info_before_action()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self._call("step", self._actions({0: action}), self.np_random)
        is_tuple = isinstance(result, tuple) and len(result) in (2, 3)
        if not (is_tuple and all(isinstance(flag, FLAG) for flag in result[1:])):
            raise TypeError(STEP_RETURNS)
        reward, terminated = float(result[0]), bool(result[1])
        truncated = self._count_step() or any(result[2:])
        obs = self._observe()
        info = self._last_info(0) if terminated or truncated else self._info_before_action()
        return obs, reward, terminated, truncated, info
