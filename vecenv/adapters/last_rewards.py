"""Finds the rewards that a turn-based env shows only through `last()`.

PettingZoo shows a reward twice: in `env.rewards` after the move that caused it, and in `env.last()`
at the agent's next turn, summed since its previous one. The engine pays from `rewards`. But an env
that empties `rewards` before its step returns still works in PettingZoo's own loop, which reads
only `last()`. Such a reward is paid when `last()` shows it.
"""

import inspect
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from vecenv.adapters.agents import agent_error
from vecenv.adapters.attributes import owner
from vecenv.adapters.results import scalar_codec
from vecenv.errors import InputError

# The attribute of an env that says how its `rewards` and `last()` first disagreed, for check_env.
DISAGREEMENT = "vecenv_reward_disagreement"
# PettingZoo puts these around its games. They keep no rewards or infos of their own.
_PLAIN_WRAPPERS = ("OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper")


class LastRewards:
    """For one env, compares what `rewards` has paid each agent with what `last()` shows it."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.read = _reader(env)
        self.paid: dict[Any, float] = {}  # from `rewards`, since the agent's last turn; no zeros
        self.paid_before: dict[Any, float] = {}  # the same, for the turn before
        self.agrees = True  # so far in this game
        self.codec, self.number = scalar_codec("last()'s reward", np.float64), np.zeros(1)

    def begin_game(self, mover: Any) -> None:
        self.paid, self.paid_before, self.agrees = {}, {}, True
        if shown := self.unpaid(mover):
            self._disagree(mover, shown, "nobody has moved yet")

    def add_paid(self, agent: Any, reward: float) -> None:
        self.paid[agent] = self.paid.get(agent, 0.0) + reward

    def unpaid(self, agent: Any) -> float:
        """What only `last()` shows. Call this once at each turn of the agent, and when it ends."""
        paid, before = self.paid.pop(agent, None), self.paid_before.pop(agent, None)
        shown = self.read(agent)
        if shown is None or not self.agrees:
            return 0.0
        if type(shown) is not int and type(shown) is not float:
            shown = self._as_float(agent, shown)
        if paid is not None:
            self.paid_before[agent] = paid
            if not _alike(shown, paid):
                self._disagree(agent, shown, f"`rewards` has given it {paid:g} since its last turn")
            return 0.0
        if shown and before is not None and _alike(shown, before):
            self._disagree(agent, shown, "it was given that before its last turn")
            return 0.0
        if shown and self._rewards_are_rewritten:
            self._disagree(agent, shown, "a wrapper has left that out of `rewards`")
            return 0.0
        return float(shown)

    @cached_property
    def _rewards_are_rewritten(self) -> bool:
        """A wrapper has its own `rewards`, while `last()` still shows those of the env inside."""
        summing = owner(self.env, "_cumulative_rewards")
        return summing is not None and summing is not owner(self.env, "rewards")

    def _as_float(self, agent: Any, reward: Any) -> float:
        try:
            self.codec.pack(reward, self.number, 0)
        except InputError as error:
            raise agent_error(agent, error) from None
        return self.number.item()

    def _disagree(self, agent: Any, shown: float, why: str) -> None:
        """Nothing tells which is right, so `rewards` alone counts for the rest of the game."""
        self.agrees = False
        vars(self.env).setdefault(
            DISAGREEMENT, f"last() gives agent {agent!r} a reward of {shown:g}, but {why}"
        )


def _alike(first: float, second: float) -> bool:
    """Loosely, as the env may have added its rewards up in float32."""
    return math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-5)


def _reader(env: Any) -> Callable[[Any], Any]:
    """A function that gives the reward in `last()` for an agent, or None if that cannot be known.

    PettingZoo's own `last` reads `_cumulative_rewards`. Reading that directly is much faster.
    """
    last = getattr(env, "last", None)
    if last and not _is_from(last, "pettingzoo.utils."):
        if "observe" in inspect.signature(last).parameters:
            last = partial(last, observe=False)
        return lambda agent: last()[1] if env.agents and env.agent_selection == agent else None
    inner = inside_plain_wrappers(env)
    return lambda agent: getattr(inner, "_cumulative_rewards", {}).get(agent)


def inside_plain_wrappers(env: Any) -> Any:
    """The env under any `_PLAIN_WRAPPERS`, each of which is slow to pass a lookup on."""
    while type(env).__name__ in _PLAIN_WRAPPERS and _is_from(type(env), "pettingzoo."):
        env = env.env
    return env


def _is_from(thing: Any, package: str) -> bool:
    return str(getattr(thing, "__module__", "")).startswith(package)
