"""An agent at play in an engine's envs: in every seat, or in some against an opponent."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, suggest
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind, SpaceSpec, Team
from vecenv.rows.teams import join_actions, split_batch, teams_of
from vecenv.tools.random_actions import random_actions
from vecenv.train.collect.actor import Player
from vecenv.train.inference.agent import Agent, file_of, parts_of

Opponent = Agent | Literal["random"]
Flags = NDArray[np.bool_]


class Match(NamedTuple):
    """The agent plays `slots`, and `opponent` all the others."""

    seat: str
    slots: tuple[int, ...]
    opponent: Opponent


def matches(spec: SpaceSpec, opponent: Opponent, seat: str | None) -> list[Match]:
    """One for `seat`, which begins its agents' names; or else for each team, or for each agent."""
    names = spec.agent_names
    if len(names) < 2:
        raise InputError("an opponent needs a PettingZoo env of two agents or more")
    seats = {team.name: team.slots for team in spec.teams if len(spec.teams) > 1}
    seats = seats or {name: (slot,) for slot, name in enumerate(names)}
    if seat is not None:
        exact = [slot for slot, name in enumerate(names) if name == seat]
        slots = tuple(exact or (i for i, name in enumerate(names) if name.startswith(seat)))
        if not 0 < len(slots) < len(names):
            raise InputError(
                f"seat must begin the names of some, but not all, of {list(names)}, got {seat!r}."
                + suggest(seat, names)
            )
        seats = {seat: slots}
    return [Match(name, slots, opponent) for name, slots in seats.items()]


class _Trained:
    def __init__(self, agent: Agent, team: Team, envs: int, seed: int | None) -> None:
        config, policies = parts_of(agent)
        if team.name not in policies:
            raise InputError(
                f"the agent and its opponent must have the same teams, but it has {[*config.teams]}"
            )
        (policy := policies[team.name]).require_spaces(team.spec)
        generator = None if seed is None else torch.Generator(policy.device).manual_seed(seed)
        self.player = Player(policy, team.spec, envs * len(team.slots), generator)

    def __call__(self, batch: Batch, chosen: Flags) -> Any:
        moves = self.player.no_moves(len(chosen))
        self.player.play(batch, chosen, moves)
        return self.player.decode(*moves)


class _Random:
    def __init__(self, team: Team, seed: int) -> None:
        self.spec, self.rng = team.spec, np.random.default_rng(seed)

    def __call__(self, batch: Batch, chosen: Flags) -> Any:
        return random_actions(self.spec, len(chosen), batch.action_mask, self.rng)


class _Lineup:
    """Who acts for each of a team's slots."""

    def __init__(
        self, agent: Agent, match: Match | None, team: Team, envs: int, seed: int, greedy: bool
    ) -> None:
        self.spec = team.spec
        self.agent = _Trained(agent, team, envs, None if greedy else seed)
        self.own = np.isin(team.slots, match.slots if match else team.slots)
        self.opponent: _Trained | _Random | None = None
        if match and isinstance(match.opponent, Agent):
            try:
                self.opponent = _Trained(match.opponent, team, envs, None if greedy else seed + 1)
            except InputError as error:
                which = f" from {file}" if (file := file_of(match.opponent)) else ""
                raise InputError(f"the opponent{which} cannot play in this env: {error}") from None
        elif match:
            self.opponent = _Random(team, seed)

    def actions(self, batch: Batch) -> Any:
        rows = len(batch.ids)
        # Absent rows draw too, so that an agent's luck does not hang on when the others end.
        acting = batch.acting if self.spec.kind is EnvKind.TURN_BASED else np.ones(rows, np.bool_)
        if self.opponent is None:
            return self.agent(batch, acting)
        own, layout = np.resize(self.own, rows), self.spec.actions
        ours = layout.flatten(self.agent(batch, acting & own))
        for values, theirs in zip(
            ours, layout.flatten(self.opponent(batch, acting > own)), strict=True
        ):
            values[~own] = np.asarray(theirs)[~own]
        return layout.nest(ours)


@torch.no_grad()
def play(
    agent: Agent, envs: VecEnv, seed: int, greedy: bool, match: Match | None = None
) -> Iterator[Batch]:
    """Each batch of `envs`, from a reset on, before it is acted on."""
    spec = engine_of(envs).spec
    lineups = [
        _Lineup(agent, match, team, envs.num_envs, seed + 2 * number, greedy)
        for number, team in enumerate(teams_of(spec))
    ]
    batch = envs.reset(seed=seed)
    while True:
        yield batch
        actions = list(map(_Lineup.actions, lineups, split_batch(spec, batch)))
        batch = envs.step(join_actions(spec, actions, len(batch.ids)))
