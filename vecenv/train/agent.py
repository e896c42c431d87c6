"""A trained policy, acting on the raw observations of one ordinary env."""

import copy
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import nn

from vecenv.config.names import split_parts
from vecenv.config.settings import Config
from vecenv.config.trust import check_names
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, suggest
from vecenv.rows import masks
from vecenv.rows.batch import Batch
from vecenv.rows.dropping import Dotted, declares
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import difference, mask_size
from vecenv.train import checkpoint
from vecenv.train.model.parts import Parts
from vecenv.train.model.policy import Policy, Slot, slots_of
from vecenv.validation import as_numbers


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device is cuda, but torch {torch.__version__} finds no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class Agent:
    """A trained policy, made by `train` or `load_agent`. Its normalisers are frozen.

    It can be pickled, and so sent to an env in a worker. A copy has weights of its own.
    """

    def __init__(self, config: Config, policy: Policy, file: Path | None = None) -> None:
        self._config, self._file = config, file
        self._policy = policy
        self._generator = torch.Generator(policy.device).manual_seed(config.seed)
        space, actions = policy.features.layout.space, policy.actor.layout
        readings = (path for key in config.drop_keys for path in Dotted(key).readings(space))
        dropped = [path for path in readings if not declares(space, path)]
        self._layout = Layout(space, "observation", config.text_bytes, dropped)
        self._decoders = {slot.name: policy.decoder([slot]) for slot in policy.slots}
        self._decode = policy.decoder([])
        self._features = policy.features.for_layout(self._layout)
        self._obs_codec, self._action_codec = self._layout.codec(), actions.codec()
        self._mask_size = mask_size(actions.space)
        self._mask_codec = masks.mask_codec(actions.space, self._mask_size)
        self._mask_in_obs = masks.mask_in_observation(space, self._mask_size) or (
            masks.KEY in config.drop_keys
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Agent, (self._config, self._policy, self._file), self._generator.get_state()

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
    ) -> tuple[Any, torch.Tensor]:
        """Choose the action for one observation.

        Args:
            obs: What the env's `reset` or `step` returned, with no batch axis.
            state: None at the start of each episode; after that, what the last call returned.
            action_mask: The legal actions, from the info or from `action_masks()`. A mask in the
                observation is found without this.
            deterministic: Take the likeliest action instead of sampling.
            agent: The name of the PettingZoo agent that acts. It is needed only where agents with
                observations of one shape have actions with different bounds.

        Returns:
            The action, ready for the env's `step`, and the recurrent state for the next call.

        Raises:
            InputError: `obs`, `state` or `action_mask` does not fit the agent's spaces.
            ObservationError: `obs` is not finite, or holds a category outside its space.
        """
        policy, layout = self._policy, self._layout
        slot = self._slot_of(obs, agent)
        if slot and isinstance(slot.observation_space, spaces.Box):
            obs = _padded(
                as_numbers(obs, "observation"), slot.observation_space.shape, layout.shape
            )
        row = np.zeros((1, *layout.shape), layout.dtype)
        self._obs_codec.pack(obs, row, 0)
        if action_mask is None and self._mask_in_obs and isinstance(obs, Mapping):
            action_mask = obs.get(masks.KEY)
        if slot and isinstance(slot.action_space, spaces.Discrete) and self._mask_size:
            choices = (int(slot.action_space.n),)
            given = np.ones(choices, np.bool_) if action_mask is None else action_mask
            action_mask = _padded(as_numbers(given, masks.KEY), choices, (self._mask_size,))
        mask_row = None
        if action_mask is not None:
            mask_row = np.zeros((1, self._mask_size), np.bool_)
            self._mask_codec.pack(action_mask, mask_row, 0)
        initial, first = policy.initial_state(1), np.array([state is None])
        if state is None:
            state = initial
        elif getattr(state, "shape", None) != initial.shape:
            raise InputError("state must be None, or what the last call of act returned")
        inputs = self._features(row, np.ones(1, np.bool_))
        generator = None if deterministic else self._generator
        decision = policy.act(inputs, state, first, mask_row, generator)
        actions = policy.actor.layout
        decode = self._decoders[slot.name] if slot else self._decode
        batch = decode(decision.discrete, decision.continuous)
        # Through a row, so that the action has the very types that the engine gives an env.
        packed = np.zeros((1, actions.nbytes), np.uint8)
        self._action_codec.pack(actions.nest(x[0] for x in actions.flatten(batch)), packed, 0)
        action = self._action_codec.build(packed, 0)
        if slot and isinstance(slot.action_space, spaces.Box) and action.ndim:
            action = action[tuple(map(slice, slot.action_space.shape))].copy()
        return action, decision.next_state

    def _slot_of(self, obs: Any, agent: Any) -> Slot | None:
        """Whose observation this is, where agents' spaces differ and that can be told."""
        slots = self._policy.slots
        names = [slot.name for slot in slots]
        if not slots:
            return None
        if agent is not None:
            if str(agent) not in names:
                raise InputError(f"agent {agent!r} is not among {names}.{suggest(agent, names)}")
            return slots[names.index(str(agent))]
        shape = None if self._layout.packed else as_numbers(obs, "observation").shape
        fitting = [slot for slot in slots if shape in (None, slot.observation_space.shape)]
        if not any(difference(s.action_space, fitting[0].action_space, "") for s in fitting):
            return fitting[0] if fitting else None
        if shape not in (None, self._layout.shape) or bounds_differ(fitting):
            raise InputError(
                f"this observation may be that of any of {[slot.name for slot in fitting]}, "
                "whose actions differ: pass agent="
            )
        return None  # the action is then one of the padded space


def _padded(values: NDArray[Any], own: tuple[int, ...], full: tuple[int, ...]) -> NDArray[Any]:
    if values.shape != own or own == full:
        return values
    return np.pad(values, [(0, size - part) for size, part in zip(full, own, strict=True)])


def bounds_differ(slots: list[Slot]) -> bool:
    boxes = [slot.action_space for slot in slots if isinstance(slot.action_space, spaces.Box)]
    if not boxes:
        return False
    common = tuple(map(slice, np.min([box.shape for box in boxes], 0)))
    return len({(box.low[common].tobytes(), box.high[common].tobytes()) for box in boxes}) > 1


def parts_of(agent: Agent) -> tuple[Config, Policy]:
    """A function, so that these are not among an Agent's public names."""
    return agent._config, agent._policy  # noqa: SLF001


def file_of(agent: Agent) -> Path | None:
    """The checkpoint that it was loaded from, which may be somebody else's."""
    return agent._file  # noqa: SLF001


@torch.no_grad()
def play(agent: Agent, envs: VecEnv, seed: int, deterministic: bool) -> Iterator[Batch]:
    """Each batch of `envs`, from a reset on, before the agent acts on it."""
    policy, spec = parts_of(agent)[1], engine_of(envs).spec
    policy.require_spaces(spec)
    features, decode = policy.features.for_layout(spec.obs), policy.decoder(slots_of(spec))
    generator = None if deterministic else torch.Generator(policy.device).manual_seed(seed)
    states = policy.initial_state(envs.num_agents)
    batch = envs.reset(seed=seed)
    while True:
        yield batch
        # Copies of what may be read-only views, at which torch warns.
        ids, first = policy.tensor(batch.ids.copy()), batch.first.copy()
        mask = None if batch.action_mask is None else batch.action_mask.copy()
        decision = policy.act(features(batch.obs, batch.mask), states[ids], first, mask, generator)
        states[ids] = decision.next_state
        batch = envs.step(decode(decision.discrete, decision.continuous))


def load_agent(
    path: str | os.PathLike[str],
    *,
    encoder: nn.Module | str | None = None,
    core: nn.Module | str | None = None,
    device: str = "cpu",
) -> Agent:
    """Load a trained agent, from this release or an earlier one.

    The file is read as data. All that it can have imported is a core or an encoder that it names
    as "module:factory", and that is announced on standard error.

    Args:
        path: A checkpoint file or a run folder.
        encoder: A new instance of your own module, or "module:factory", if the run had one that
            has no such name. It gets the saved weights.
        core: Likewise.
        device: "cpu", "cuda" or "auto".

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
    check_names(config, saved.path, own=[*given, "env", "wrappers", "extra_loss"])
    policy = saved.policy(config, Parts(**objects)).to(pick_device(config.device))
    return Agent(config, policy.eval(), saved.path)
