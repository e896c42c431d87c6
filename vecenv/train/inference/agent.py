"""A trained policy, acting on the raw observations of one ordinary env."""

import copy
import os
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from torch import nn

from vecenv.backends.worker import stream_of_calling_env
from vecenv.config.names import split_parts
from vecenv.config.settings import Config
from vecenv.config.trust import ONLY_IN_TRAINING, check_names
from vecenv.errors import InputError, suggest
from vecenv.train.inference.batch_policy import BatchPolicy, Decisions
from vecenv.train.inference.raw_policy import RawPolicy
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy
from vecenv.train.runtime.device import pick_device
from vecenv.train.saving import checkpoint
from vecenv.validation import require_int


class Agent:
    """A trained policy, or one for each team, from `train` or `load_agent`. Normalisers are frozen.

    A copy has weights of its own. An agent can also be pickled, to hand it to another process, such
    as an env's worker. The pickle holds CPU tensors and your own encoder and core, so it loads on a
    machine with no GPU, and the loaded agent acts on the CPU. Do not use a pickle for storage,
    since another release may not read it: keep the checkpoint.

    In your own loop, an agent's samples follow from its run's seed. Inside an env that vecenv runs,
    they follow from that env's seed, so opponents in different envs play differently.
    """

    def __init__(
        self,
        config: Config,
        policies: list[Policy],
        file: Path | None = None,
        trusted: bool = False,
    ) -> None:
        self._config, self._file, self._trusted = config, file, trusted
        self._policies = policies  # one, or one for each of the config's teams
        teams: Sequence[str | None] = config.teams or [None]
        self._raw = [RawPolicy(policy, team) for policy, team in zip(policies, teams, strict=True)]
        self._batched = list(map(BatchPolicy, self._raw))
        device = policies[0].device
        self._generator = torch.Generator(device).manual_seed(config.seed)
        # If an env's factory or `set_attr` made this agent, that env's stream; otherwise None.
        self._home_stream = stream_of_calling_env()
        self._home_thread = threading.get_ident()

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles copies: multiprocessing would move the weights from under a live run."""
        config, policies = self._config, [_copy_on_cpu(policy) for policy in self._policies]
        if self._policies[0].device.type != "cpu":
            config = config.updated({"device": "cpu"})
        arguments = (config, policies, self._file, self._trusted)
        return Agent, arguments, _state_for_cpu(self._generator)

    def __setstate__(self, random_state: torch.Tensor) -> None:
        self._generator.set_state(random_state)

    def __copy__(self) -> "Agent":
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Agent":
        """Unlike a pickle, a copy stays on the agent's device."""
        twin = Agent(self._config, copy.deepcopy(self._policies, memo), self._file, self._trusted)
        twin.__setstate__(self._generator.get_state())
        return twin

    def act(
        self,
        obs: Any,
        state: torch.Tensor | None = None,
        *,
        action_mask: Any = None,
        deterministic: bool = False,
        agent: Any = None,
        team: str | None = None,
        reward: SupportsFloat | None = None,
    ) -> tuple[Any, torch.Tensor]:
        """Choose the action for one observation.

        Args:
            obs: What the env's `reset` or `step` returned, with no batch axis. It need not have
                the run's `critic_keys`.
            state: None at the start of each episode; after that, what the last call returned.
                In a turn-based game keep one for each player, and call this only on its turns.
            action_mask: The legal actions, from the info or from `action_masks()`. A mask in the
                observation is found without this. An agent that was trained with masks warns, once,
                if it gets none.
            deterministic: Take the likeliest action instead of sampling.
            agent: The name of the PettingZoo agent that acts. It is needed only where agents with
                observations of one shape have actions with different bounds.
            team: Whose policy acts, if it was trained with `teams`. `agent` also says that.
            reward: What the env paid for this player's previous action; in a turn-based game, the
                sum of its rewards since then, which a correct env's `last()` gives. An agent that
                was trained with `feed` of "reward" needs it after an episode's first step. Any
                other ignores it. A fed action travels in `state`.

        Returns:
            The action, ready for the env's `step`, and the recurrent state for the next call.

        Raises:
            InputError: `obs`, `state` or `action_mask` does not fit the agent's spaces, or a
                `reward` that it needs is missing or is no finite number.
            ObservationError: `obs` is not finite, or holds a category outside its space.
        """
        if team is None and agent is not None and self._config.teams:
            team = next((x for x in self._config.teams if str(agent).startswith(x)), str(agent))
        generator = None if deterministic else self._generator_for_caller()
        policy = self._raw[policy_index(self, team)]
        return policy.act(obs, state, action_mask, generator, agent, reward)

    def act_batch(
        self,
        obs: Any,
        state: torch.Tensor | None = None,
        *,
        first: Any = None,
        action_mask: Any = None,
        deterministic: bool = False,
        seed: int | None = None,
        reward: Any = None,
        team: str | None = None,
    ) -> Decisions:
        """Choose the actions of many rows, and give their probabilities and values too.

        Where the agents that share a policy have different actions, the rows must be those of whole
        envs, in order, as a Batch has them.

        Args:
            obs: A `Batch.obs`, or arrays that are nested like the space, with the rows first, as
                `envs.unpack` gives. A string may be a str or bytes. It need not have the run's
                `critic_keys`.
            state: None at first; after that, the `state` that the last call gave for these rows.
            first: (rows,), true where an episode begins, as `Batch.first` is. The memory of those
                rows is cleared. Without it, none is.
            action_mask: (rows, choices), as `Batch.action_mask` is. A mask in the observation is
                found without this.
            deterministic: Take the likeliest actions instead of sampling.
            seed: Sample from this seed, and leave the agent's own random numbers as they are. The
                same seed draws the same numbers, so give each step of a loop another.
            reward: (rows,), what the env paid for each row's previous action, as `Batch.rewards`
                has. In a turn-based game, pass the sum of those since the row last acted. Only an
                agent that was trained with `feed` of "reward" needs it.
            team: Whose policy acts, if it was trained with `teams`. Pass only that team's rows.

        Returns:
            The actions, their log-probabilities, the values, the probabilities and the next state.

        Raises:
            InputError: An argument does not fit the agent's spaces or the number of rows, or a
                `reward` that it needs is missing.
            ObservationError: `obs` is not finite, or holds a category outside its space.
        """
        if deterministic:
            generator = None
        elif seed is None:
            generator = self._generator_for_caller()
        else:
            seed = require_int("seed", seed, 0, 2**32 - 1)
            generator = torch.Generator(self._generator.device).manual_seed(seed)
        policy = self._batched[policy_index(self, team)]
        return policy.act(obs, state, first, action_mask, generator, reward)

    def _generator_for_caller(self) -> torch.Generator:
        """Inside an env, one seeded from that env's stream; anywhere else, the agent's own.

        The env keeps the stream, so one agent can serve many envs, and an agent that replaces
        another goes on from where that one stopped.
        """
        stream = stream_of_calling_env()
        if stream is None and threading.get_ident() != self._home_thread:
            stream = self._home_stream  # the env plays in a thread of its own
        if stream is None:
            return self._generator
        return torch.Generator(self._generator.device).manual_seed(stream.next_seed())


def _copy_on_cpu(policy: Policy) -> Policy:
    """Unlike `deepcopy(policy).cpu()`, this takes no GPU memory, and moves unregistered tensors."""
    copies: dict[int, Any] = {}  # deepcopy's memo: what to use in place of each object
    for module in policy.modules():
        for tensor in _tensors_in(vars(module)):
            moved = tensor.detach().cpu().clone()
            if isinstance(tensor, nn.Parameter):
                moved = nn.Parameter(moved, tensor.requires_grad)
            copies[id(tensor)] = moved
    return copy.deepcopy(policy, copies)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _state_for_cpu(generator: torch.Generator) -> torch.Tensor:
    """A GPU's generator uses another algorithm, so its state can only serve as a seed."""
    state = generator.get_state()
    if generator.device.type == "cpu":
        return state
    return torch.Generator().manual_seed(zlib.crc32(state.numpy().tobytes())).get_state()


def parts_of(agent: Agent) -> tuple[Config, list[Policy]]:
    """Its settings and its policies. A function, so that these are not public names."""
    return agent._config, agent._policies  # noqa: SLF001


def policy_index(agent: Agent, team: str | None) -> int:
    """Which of its policies a user's `team` means."""
    teams = parts_of(agent)[0].teams
    if team is None and len(teams) <= 1:
        return 0
    if not teams:
        raise InputError(f"this agent was trained without teams, so it has none called {team!r}")
    if team is None:
        raise InputError(f"this agent has a policy for each of {list(teams)}: say which, with team")
    if team not in teams:
        raise InputError(f"the team {team!r} is not among {list(teams)}.{suggest(team, teams)}")
    return teams.index(team)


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
    # These are not built here. `evaluate` checks those that it needs.
    not_built = ["env", "env_kwargs", "wrappers", *ONLY_IN_TRAINING]
    check_names(config, saved.path, own=[*given, *not_built], trust=trust)
    parts = Parts(**objects)
    policies = [
        saved.policy(own, config, parts.for_a_team() if config.teams else parts)
        for own in saved.policies
    ]
    large = any(policy.description.gains_from_gpu(config.eval_episodes) for policy in policies)
    target = pick_device(config.device, large)
    return Agent(config, [policy.to(target).eval() for policy in policies], saved.path, trust)
