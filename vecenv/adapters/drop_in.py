"""Gymnasium envs behind vecenv.compat, treated as the classes that it stands in for treat them.

This reads no action masks, and makes each final info {"final_obs": ..., "final_info": ...}, with
the observation in the env's own types. What fits in no row takes a slower route:

- An observation of such a space travels with its info, as {"obs": ..., "info": ...}.
- An action of such a space is delivered by `give_action` before the step. So is a lone
  scalar that is not of its space's dtype, since Python's own functions take only a float64.
- A reward of several numbers is an info {"reward": ...} of the env's row plus `REWARD_ROWS`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.base import Binding
from vecenv.adapters.gymnasium import GymnasiumAdapter
from vecenv.adapters.results import conform_result, reward_codec
from vecenv.rows.nodes import Branch, Leaf
from vecenv.rows.plan import MAX_ENVS
from vecenv.rows.spaces import ARRAY_SPACES, Space, children, is_text
from vecenv.rows.spec import Agents

REWARD_ROWS = MAX_ENVS
_GIVEN_ACTIONS: dict[int, Any] = {}  # by id(env)


def fits_a_row(space: Space) -> bool:
    """True also for what is no Gymnasium space at all, which the layout then refuses."""
    if (parts := children(space)) is not None:
        return all(map(fits_a_row, parts.values()))
    return isinstance(space, ARRAY_SPACES) or is_text(space) or not isinstance(space, spaces.Space)


def is_scalar_box(space: Space) -> bool:
    return isinstance(space, spaces.Box) and not space.shape


def give_action(env: Any, action: Any) -> None:
    _GIVEN_ACTIONS[id(env)] = action


def _row_space(space: Space) -> Space:
    return space if fits_a_row(space) else spaces.Discrete(1)


class _Detour:
    """An env whose observations or actions go around the block."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _row_space(env.observation_space)
        self.obs_fits = fits_a_row(env.observation_space)

    def reset(self, **kwargs: Any) -> tuple[Any, ...]:
        _GIVEN_ACTIONS.pop(id(self.env), None)
        return self._rerouted(*conform_result("reset", 2, self.env.reset(**kwargs)))

    def step(self, action: Any) -> tuple[Any, ...]:
        action = _GIVEN_ACTIONS.pop(id(self.env), action)
        return self._rerouted(*conform_result("step", 5, self.env.step(action)))

    def _rerouted(self, obs: Any, *rest: Any) -> tuple[Any, ...]:
        if self.obs_fits:
            return obs, *rest
        *outcome, info = rest
        return 0, *outcome, {"obs": obs, "info": info}


class DropInAdapter(GymnasiumAdapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        assert binding.drop_in
        keywords = binding.drop_in.reset_keywords
        obs, action = envs[0].observation_space, envs[0].action_space
        direct = fits_a_row(obs) and fits_a_row(action) and not is_scalar_box(action)
        super().__init__(envs if direct else [_Detour(env) for env in envs], binding)
        self.always_passed = [_accepted(env.reset, keywords) for env in envs]

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        return {None: (_row_space(env.observation_space), _row_space(env.action_space))}, 1

    def codecs(self) -> tuple[_C.Codec, _C.Codec, _C.Codec]:
        infos, current_env, spec = self.infos, self.current_env, self.spec

        def divert(reward: NDArray[Any]) -> None:
            infos.add(REWARD_ROWS + int(current_env[0]), {"reward": np.array(reward)}, False)

        return (
            _C.Codec(_ignoring_extra_keys(spec.obs.root), spec.obs.nbytes),
            _C.Codec(_with_scalars(spec.actions.root), spec.actions.nbytes),
            reward_codec(divert),
        )

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        super().reset(index, self.always_passed[index] | kwargs)


def _accepted(reset: Callable[..., Any], keywords: Sequence[str]) -> dict[str, None]:
    """The keywords, each as None, if `reset` takes them all; or else no keywords."""
    try:
        inspect.signature(reset).bind_partial(**dict.fromkeys(keywords))
    except (TypeError, ValueError):
        return {}
    return dict.fromkeys(keywords)


def _ignoring_extra_keys(node: Leaf | Branch) -> tuple[Any, ...]:
    """The node's codec spec, changed to pass over the keys that a Dict space lacks."""
    if isinstance(node, Leaf):
        return node.codec_spec()
    kind, conform, keys, _, declared = node.codec_spec()

    def lenient(value: Any) -> Any:
        if node.is_dict and isinstance(value, Mapping):
            value = {key: value[key] for key in keys if key in value}
        return conform(value)

    return kind, lenient, keys, tuple(map(_ignoring_extra_keys, node.parts.values())), declared


def _with_scalars(node: Leaf | Branch) -> tuple[Any, ...]:
    """An action of shape () is built as a NumPy scalar, as indexing a batch would give."""
    if isinstance(node, Branch):
        kind, conform, keys, _, declared = node.codec_spec()
        return kind, conform, keys, tuple(map(_with_scalars, node.parts.values())), declared
    kind, *rest = node.codec_spec()
    if kind == "array" and not node.shape:
        kind = "discrete"  # the only kind for which the codec builds scalars
    return kind, *rest
