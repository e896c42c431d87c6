"""A trained policy, acting on the raw observations of one ordinary env."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vecenv.config.names import split_parts
from vecenv.config.settings import Config
from vecenv.config.trust import check_names
from vecenv.errors import InputError, suggest
from vecenv.train import checkpoint
from vecenv.train.device.choice import gains_from_gpu, pick_device
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy
from vecenv.train.raw_policy import RawPolicy


class Agent:
    """A trained policy, or one for each team, from `train` or `load_agent`. Normalisers are frozen.

    It can be pickled, and so sent to an env in a worker. A copy has weights of its own.
    """

    def __init__(
        self,
        config: Config,
        policy: Policy | dict[str, Policy],
        file: Path | None = None,
        trusted: bool = False,
    ) -> None:
        self._config, self._file, self._trusted = config, file, trusted
        self._policies = policy if isinstance(policy, dict) else {"": policy}
        self._raw = {team: RawPolicy(config, own) for team, own in self._policies.items()}
        device = next(iter(self._policies.values())).device
        self._generator = torch.Generator(device).manual_seed(config.seed)

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self._config, self._policies, self._file, self._trusted)
        return Agent, arguments, self._generator.get_state()

    def __setstate__(self, random_state: torch.Tensor) -> None:
        self._generator.set_state(random_state)

    def __copy__(self) -> "Agent":
        return copy.deepcopy(self)

    @torch.no_grad()
    def act(
        self,
        obs: Any,
        state: torch.Tensor | None = None,
        *,
        action_mask: Any = None,
        deterministic: bool = False,
        agent: Any = None,
        team: str | None = None,
    ) -> tuple[Any, torch.Tensor]:
        """Choose the action for one observation.

        Args:
            obs: What the env's `reset` or `step` returned, with no batch axis.
            state: None at the start of each episode; after that, what the last call returned.
                In a turn-based game keep one for each player, and call this only on its turns.
            action_mask: The legal actions, from the info or from `action_masks()`. A mask in the
                observation is found without this.
            deterministic: Take the likeliest action instead of sampling.
            agent: The name of the PettingZoo agent that acts. It is needed only where agents with
                observations of one shape have actions with different bounds.
            team: Whose policy acts, if it was trained with `teams`. `agent` also says that.

        Returns:
            The action, ready for the env's `step`, and the recurrent state for the next call.

        Raises:
            InputError: `obs`, `state` or `action_mask` does not fit the agent's spaces.
            ObservationError: `obs` is not finite, or holds a category outside its space.
        """
        if team is None and agent is not None and self._config.teams:
            team = next((x for x in self._config.teams if str(agent).startswith(x)), str(agent))
        generator = None if deterministic else self._generator
        return self._raw[team_of(self, team)].act(obs, state, action_mask, generator, agent)


def parts_of(agent: Agent) -> tuple[Config, dict[str, Policy]]:
    """Its settings and each team's policy. A function, so that these are not public names."""
    return agent._config, agent._policies  # noqa: SLF001


def team_of(agent: Agent, team: str | None) -> str:
    """The key of a policy, from a user's `team`."""
    teams = parts_of(agent)[0].teams
    if team is None and len(teams) <= 1:
        return teams[0] if teams else ""
    if not teams:
        raise InputError(f"this agent was trained without teams, so it has none called {team!r}")
    if team is None:
        raise InputError(f"this agent has a policy for each of {list(teams)}: say which, with team")
    if team not in teams:
        raise InputError(f"the team {team!r} is not among {list(teams)}.{suggest(team, teams)}")
    return team


def file_of(agent: Agent) -> Path | None:
    """The checkpoint that it was loaded from, which may be somebody else's."""
    return agent._file  # noqa: SLF001


def is_trusted(agent: Agent) -> bool:
    """Whether it was loaded with `trust=True`, which lets its checkpoint name any factory."""
    return agent._trusted  # noqa: SLF001


def load_agent(
    path: str | os.PathLike[str],
    *,
    encoder: nn.Module | str | None = None,
    core: nn.Module | str | None = None,
    device: str = "cpu",
    max_items: int | None = None,
    trust: bool = False,
) -> Agent:
    """Load a trained agent, from this release or an earlier one.

    The file is read as data. All that it can have imported is a core or an encoder that it names
    as "module:factory", and that is announced on standard error.

    Args:
        path: A checkpoint file or a run folder.
        encoder: A new instance of your own module, or "module:factory", if the run had one that
            has no such name. It gets the saved weights.
        core: Likewise.
        device: "cpu", "cuda", "cuda:N", "mps" or "auto".
        max_items: In place of the run's. The weights do not depend on it.
        trust: Let the file name any factory. The agent remembers this for `evaluate` and `export`,
            which build the env that the file names. Use it only for a file whose author you trust.

    Returns:
        The agent.

    Raises:
        InputError: The file is missing, damaged or from a newer release, or a module is missing or
            does not fit.
    """
    saved = checkpoint.load(path)
    given = {name: x for name, x in (("encoder", encoder), ("core", core)) if x is not None}
    names, objects = split_parts(given)
    config = saved.config.updated(names | {"device": device})
    if max_items is not None:
        config = config.updated({"max_items": max_items})
    check_names(config, saved.path, own=[*given, "env", "wrappers", "extra_loss"], trust=trust)
    parts = Parts(**objects)
    policies = {
        team: saved.policy(config, parts.for_a_team() if team else parts, team)
        for team in saved.policies
    }
    rows = config.eval_episodes
    large = any(gains_from_gpu(config, x.features, x.actor.layout, rows) for x in policies.values())
    target = pick_device(config.device, large)
    placed = {team: policy.to(target).eval() for team, policy in policies.items()}
    return Agent(config, placed, saved.path, trust)
