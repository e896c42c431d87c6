"""Adapters: each steps one kind of env and fills a worker's slice of the block."""

import sys
from typing import Any

from vecenv.adapters.attributes import has_attr, layers
from vecenv.adapters.base import Adapter
from vecenv.adapters.batched import BatchedAdapter, BatchedEnv
from vecenv.adapters.envpool import EnvPoolAdapter, is_envpool
from vecenv.adapters.gymnasium import GymnasiumAdapter
from vecenv.adapters.native import NativeAdapter
from vecenv.adapters.pettingzoo import ParallelAdapter
from vecenv.adapters.ports import PortEnv
from vecenv.adapters.puffer import EmulatedPufferAdapter, NativePufferAdapter
from vecenv.adapters.turn_based import TurnBasedAdapter
from vecenv.adapters.vector import VectorAdapter
from vecenv.errors import InputError
from vecenv.validation import describe


def adapter_for(env: Any) -> type[Adapter]:
    if isinstance(env, PortEnv):
        return NativeAdapter
    if isinstance(env, BatchedEnv):
        return BatchedAdapter
    if _is_a(env, "pufferlib", "PufferEnv"):
        return NativePufferAdapter
    if _is_a(env, "pufferlib.emulation", "GymnasiumPufferEnv"):
        return EmulatedPufferAdapter
    if _is_a(env, "pettingzoo", "AECEnv"):
        return TurnBasedAdapter
    if callable(getattr(env, "observation_space", None)):
        return ParallelAdapter
    # Not hasattr, at which the wrappers of Gymnasium 0.29 warn.
    if has_attr(env, "single_observation_space") and has_attr(env, "num_envs"):
        return EnvPoolAdapter if is_envpool(layers(env)[-1]) else VectorAdapter
    if is_envpool(env):
        raise InputError("this EnvPool pool has dm_env's interface: use envpool.make_gymnasium")
    needed = ("reset", "step", "observation_space", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        raise InputError(
            f"the factory returned {describe(env)}, not an env: it has no {missing[0]}"
        )
    return GymnasiumAdapter


def _is_a(env: object, module: str, name: str) -> bool:
    """isinstance, for the class of a package that is never imported for its own sake."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(env, kind)
