"""An agent at play in an engine's envs: in every seat, or in some against an opponent."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, suggest
from vecenv.machine import usable_cores
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind, Group, SpaceSpec, Team
from vecenv.rows.teams import join_actions, split_batch
from vecenv.tools.random_actions import random_actions
from vecenv.train.collect.actor import Actor
from vecenv.train.inference.agent import Agent, file_of, parts_of, policy_index
from vecenv.train.model.compiled_network import network_for_acting
from vecenv.train.runtime.isolation import program_threads

Opponent = Agent | Literal["random"]


class Match(NamedTuple):
    """The agent plays `slots`, and `opponent` all the others."""

    seat: str
    slots: tuple[int, ...]
    opponent: Opponent


def matches(spec: SpaceSpec, opponent: Opponent, seat: str | None) -> list[Match]:
    """A match for each team, or without teams for each agent. With `seat`, only that match.

    `seat` is an agent's name, or the start of several names.
    """
    names = spec.agent_names
    if len(names) < 2:
        raise InputError("an opponent needs a PettingZoo env of two agents or more")
    if seat is not None:
        return [Match(seat, _slots_of(seat, names), opponent)]
    if len(spec.teams) > 1:
        seats = {team.name: team.slots for team in spec.teams}
    else:
        seats = {name: (slot,) for slot, name in enumerate(names)}
    return [Match(name, slots, opponent) for name, slots in seats.items()]


def _slots_of(seat: str, names: Sequence[str]) -> tuple[int, ...]:
    exact = [slot for slot, name in enumerate(names) if name == seat]
    slots = exact or [slot for slot, name in enumerate(names) if name.startswith(seat)]
    if not 0 < len(slots) < len(names):
        raise InputError(
            f"seat must begin the names of some, but not all, of {list(names)}, got {seat!r}."
            + suggest(seat, names)
        )
    return tuple(slots)


def _actor(agent: Agent, group: Group, envs: VecEnv, seed: int | None) -> Actor:
    """With no `seed`, it takes the likeliest actions."""
    config, policies = parts_of(agent)
    team = group.name if isinstance(group, Team) else None
    if team not in (config.teams or [None]):
        raise InputError(
            f"the agent and its opponent must have the same teams, but it has {[*config.teams]}"
        )
    policy = policies[policy_index(agent, team)]
    policy.require_spaces(group.spec, with_critic_keys=False)
    generator = None if seed is None else torch.Generator(policy.device).manual_seed(seed)
    # If the envs step in other processes, those need the cores.
    threads = 1 if engine_of(envs).pool.backend.remote else min(program_threads(), usable_cores())
    network = network_for_acting(policy, threads)
    return Actor(network, group.spec, envs.num_envs * len(group.slots), generator)


class _Lineup:
    """Who acts for each of a group's slots: the agent, another agent, or chance."""

    def __init__(
        self, agent: Agent, match: Match | None, group: Group, envs: VecEnv, seed: int, greedy: bool
    ) -> None:
        self.spec = group.spec
        self.agent = _actor(agent, group, envs, None if greedy else seed)
        self.own = np.isin(group.slots, match.slots) if match else None
        self.opponent, self.rng = None, np.random.default_rng(seed)
        if match and isinstance(match.opponent, Agent):
            try:
                self.opponent = _actor(match.opponent, group, envs, None if greedy else seed + 1)
            except InputError as error:
                which = f" from {file}" if (file := file_of(match.opponent)) else ""
                raise InputError(f"the opponent{which} cannot play in this env: {error}") from None

    def actions(self, batch: Batch) -> Any:
        # Absent rows draw too, so that an agent's draws do not depend on when the others end.
        acting = batch.acting if self.spec.kind is EnvKind.TURN_BASED else None
        if self.own is None:
            return self.agent.decode(*self.agent.play(batch, acting))
        rows, layout = len(batch.ids), self.spec.actions
        acting = np.ones(rows, np.bool_) if acting is None else acting
        own = np.resize(self.own, rows)
        ours = layout.flatten(self.agent.decode(*self.agent.play(batch, acting & own)))
        if self.opponent:
            theirs = self.opponent.decode(*self.opponent.play(batch, acting & ~own))
        else:
            theirs = random_actions(self.spec, rows, batch.action_mask, self.rng)
        for values, others in zip(ours, layout.flatten(theirs), strict=True):
            values[~own] = np.asarray(others)[~own]
        return layout.nest(ours)


def play(
    agent: Agent, envs: VecEnv, seed: int, greedy: bool, match: Match | None = None
) -> Iterator[Batch]:
    """Each batch of `envs`, from a reset on, before it is acted on."""
    return (batch for batch, _, _ in moves(agent, envs, seed, greedy, match))


def moves(
    agent: Agent, envs: VecEnv, seed: int, greedy: bool, match: Match | None = None
) -> Iterator[tuple[Batch, list[Batch], list[Any]]]:
    """As `play`, with each group's share of the batch, and the actions that it will take."""
    spec = engine_of(envs).spec
    lineups = [
        _Lineup(agent, match, group, envs, seed + 2 * number, greedy)
        for number, group in enumerate(spec.groups)
    ]

    @torch.no_grad()
    def batches() -> Iterator[tuple[Batch, list[Batch], list[Any]]]:
        batch = envs.reset(seed=seed)
        while True:
            shares = split_batch(spec, batch)
            actions = [lineup.actions(share) for lineup, share in zip(lineups, shares, strict=True)]
            yield batch, shares, actions
            batch = envs.step(join_actions(spec, actions, len(batch.ids)))

    return batches()
